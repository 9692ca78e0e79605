"""The layouts and concurrencies that a search tries."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from msgspec.structs import replace

from met.checkpoint.model import Model
from met.circuit.build import has_experts
from met.engines.settings import Settings
from met.hardware.device import Device

AXES = ("tp", "pp", "dp", "expert_parallel", "kv_dtype")
MOST_STAGES = 8


def variants(
    model: Model, device: Device, base: Settings, fixed: frozenset[str], max_gpus: int
) -> Iterator[Settings]:
    """`base` in every layout worth trying, fewest GPUs first. Axes in `fixed` keep their value."""
    routed = has_experts(model)
    sizes = [1 << power for power in range(max_gpus.bit_length())]
    usual: dict[str, list[Any]] = {
        # Tensor parallelism leaves its node only where a node is one GPU, and then only in pairs.
        "tp": [size for size in sizes if size <= max(min(device.gpus_per_node, 8), 2)],
        "pp": [size for size in sizes if size <= MOST_STAGES],
        "dp": sizes if routed else [1],  # ranks of a dense model are just replicas
        "expert_parallel": [False, True] if routed else [False],
        "kv_dtype": ["auto"] if model.kv_format == "fp8" else ["auto", "fp8"],
    }
    choices = [[getattr(base, axis)] if axis in fixed else usual[axis] for axis in AXES]
    for values in sorted(product(*choices), key=lambda each: each[0] * each[1] * each[2]):
        tp, pp, dp, spread, _ = values
        unusual = (
            (dp > 1 and pp > 1 and not {"dp", "pp"} <= fixed)
            or (dp > 1 and routed and not spread and "expert_parallel" not in fixed)
            or (spread and tp * dp == 1 and "expert_parallel" not in fixed)
        )
        if tp * pp * dp <= max_gpus and not unusual:
            yield replace(base, **dict(zip(AXES, values, strict=True)))


def concurrencies(most: int, ranks: int) -> list[int]:
    """For each rank four to an octave (8, 10, 12, 14, 16), then all that it holds."""
    steps = {size << power for size in (1, 3, 5, 7) for power in range(most.bit_length())}
    return sorted({step * ranks for step in steps if step * ranks < most} | {most})
