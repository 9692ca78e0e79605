"""How far apart a tensor's indices or pointers lie, and so how many sectors an access touches."""

from typing import TypeAlias

from met.formats import round_up

# The stride and the length of each range that was added into the tensor. A scalar has none.
Strides: TypeAlias = tuple[tuple[int, int], ...]
SECTOR_BYTES = 32  # A GPU moves global memory in pieces of this size.
FAR = 1 << 20  # This stands for a stride that is known only at run time.
_MOST_RANGES = 8


def combined(operation: str, left: Strides, right: Strides, constant: int | None) -> Strides:
    """The strides of an integer op's result. `constant` is its uniform operand, if it is known."""
    if operation == "shl":
        operation, constant = "mul", None if constant is None else 1 << constant % 64
    if operation == "mul" and not (left and right):
        scale = FAR if constant is None else abs(constant)
        return tuple((min(stride * scale, FAR), length) for stride, length in left + right if scale)
    if operation in ("div", "shr") and constant and constant > 0 and not right:
        divisor = constant if operation == "div" else 1 << constant % 64
        return tuple(
            (max(stride // divisor, 1), min(length, (length - 1) * stride // divisor + 1))
            for stride, length in left
        )
    if operation == "rem" and constant and constant > 0:
        return tuple((stride, min(length, max(constant // stride, 1))) for stride, length in left)
    return tuple(dict.fromkeys(left + right))[:_MOST_RANGES]


def contiguous_runs(strides: Strides, elements: int, element_bytes: int) -> tuple[int, int]:
    """How many runs of memory one access touches, and the bytes of the sectors in each."""
    run_bytes, runs = element_bytes * (1 if strides else elements), 1
    for stride, length in sorted(strides):
        if stride < FAR and stride * element_bytes <= max(run_bytes, SECTOR_BYTES):
            run_bytes += (length - 1) * stride * element_bytes
        else:
            runs *= length
    runs = min(runs, max(elements, 1))
    return runs, min(round_up(run_bytes, SECTOR_BYTES), elements // runs * SECTOR_BYTES)
