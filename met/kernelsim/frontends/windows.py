"""The grid and its window copies, which a Pallas dump only implies.

The order is that of the compiler's own bundles. A step starts the copies of the next step's input
blocks, waits for its own, computes, starts the copy of each finished output block, and waits for
the one before. A block is copied only when its index changes.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from met.errors import MetError
from met.findings import Finding
from met.kernelsim.frontends.mlir import DUMP_AGAIN, MlirFunction
from met.kernelsim.frontends.tpu import WORD_BYTES, Buffer, TpuLowering
from met.kernelsim.program import Assume, KernelIr, KernelOp, Start, Wait, reachable, sources
from met.timeline.stream import Work

MAX_GRID_AXES = 16
_ON_CHIP = ("vmem", "smem")


class _Window(Struct, frozen=True):
    buffer: Buffer
    index_map: MlirFunction | None  # None for a single block, which is copied once
    buffers: int
    output: bool


def lower_tpu_kernel(lowering: TpuLowering, grid: Sequence[int] | None) -> KernelIr:
    kernel = lowering.kernel
    bounds = _bounds(kernel, grid)
    lowering.grid = [lowering.register(bound) for bound in bounds]
    indices = [lowering.register(0) for _ in bounds]
    buffers = _bind_arguments(lowering, indices)
    with lowering.nested() as body:
        lowering.region(kernel.blocks)

    prefetched = [each.address for each in buffers[: kernel.op.attribute("scalar_prefetch") or 0]]
    windows = _windows(lowering, buffers, len(prefetched))
    _check_vmem(lowering, buffers, windows)
    pipeline = _Pipeline(lowering, windows, indices, prefetched)
    pipeline.fill()
    step = pipeline.step(body)
    for axis in reversed(range(len(bounds))):
        step = [lowering.counting(f"grid axis {axis}", indices[axis], lowering.grid[axis], step)]
    lowering.emit(*step)
    pipeline.drain()
    missing = {
        ~buffer.address: buffer.name
        for buffer in buffers[: len(buffers) - (kernel.op.attribute("scratch_operands") or 0)]
        if isinstance(lowering.registers[buffer.unwritten], str)
        and len(lowering.memory.get(buffer.address, ())) < buffer.shape.elements
    }
    return KernelIr(lowering.registers, lowering.out, lowering.memory, missing)


def _bounds(kernel: MlirFunction, grid: Sequence[int] | None) -> Sequence[int]:
    bounds = kernel.op.array("iteration_bounds")
    if len(bounds) > MAX_GRID_AXES:
        raise MetError(f"its grid has more than the limit of {MAX_GRID_AXES} axes", fix=DUMP_AGAIN)
    example = ",".join(str(bound) if bound > 0 else "N" for bound in bounds)
    if grid is None and "N" in example:
        raise MetError(
            "its grid is known only at run time", line=kernel.op.line, fix=f"pass --grid {example}"
        )
    if grid is not None and len(grid) != len(bounds):
        raise MetError(
            f"the kernel's grid has {len(bounds)} axes, not {len(grid)}",
            field="--grid",
            fix=f"pass --grid {example}" if bounds else "leave --grid out",
        )
    return grid or bounds


def _bind_arguments(lowering: TpuLowering, indices: list[int]) -> list[Buffer]:
    arguments, overrides = list(lowering.kernel.arguments.items()), lowering.overrides
    buffers = [lowering.buffer(name, text) for name, text in arguments[len(indices) :]]
    registers = [*indices, *(each.address for each in buffers)]
    lowering.scope |= zip(lowering.kernel.arguments, registers, strict=True)
    scalars = {each.name: each for each in buffers if each.space == "smem"}
    for name in [*overrides.arguments, *overrides.elements]:
        given = overrides.elements.get(name, {})
        if name not in scalars or any(index >= scalars[name].shape.elements for index in given):
            known = ", ".join(f"{n}[0..{b.shape.elements - 1}]" for n, b in scalars.items())
            raise MetError(
                f"{name} is not scalar memory, or has no such element",
                field="--arg",
                fix=f"name one of {known}" if known else "name a scalar that an op defines",
            )
        buffer = scalars[name]
        lowering.registers[buffer.unwritten] = overrides.arguments.get(name, name)
        base = buffer.base
        lowering.memory[buffer.address] = {base + WORD_BYTES * i: v for i, v in given.items()}
    return buffers


def _windows(lowering: TpuLowering, buffers: list[Buffer], prefetched: int) -> list[_Window]:
    op = lowering.kernel.op
    operands = buffers[: len(buffers) - (op.attribute("scratch_operands") or 0)]
    listed = re.findall(
        r"\{([^{}]*)\}", op.text.partition("window_params")[2].partition("}]")[0] + "}"
    )
    windows = []
    for position, buffer in enumerate(operands):
        if buffer.space not in _ON_CHIP:
            continue
        text = listed[position - prefetched] if 0 <= position - prefetched < len(listed) else ""
        name = re.search(r"transform_indices = @([\w$.]+)", text)
        if name and name[1] not in lowering.functions:
            raise MetError(
                f"is truncated: @{name[1]} is missing", fix="dump or copy the file again"
            )
        index_map = lowering.functions[name[1]] if name else None
        count = 2 if index_map and "synchronous" not in text else 1
        # The text does not say where inputs end, so an output is an operand that is stored to.
        output = position >= prefetched and buffer.address in lowering.written
        windows.append(_Window(buffer, index_map, count, output))
    return windows


def _check_vmem(lowering: TpuLowering, buffers: list[Buffer], windows: list[_Window]) -> None:
    counts = {window.buffer.address: window.buffers for window in windows}
    in_vmem = [buffer for buffer in buffers if buffer.space == "vmem"]
    used_bytes = sum(buffer.shape.bytes * counts.get(buffer.address, 1) for buffer in in_vmem)
    if used_bytes > lowering.core.vmem_mib << 20:
        text = (
            f"Its buffers take {used_bytes / 2**20:.1f} MiB, and {lowering.device.id} has "
            f"{lowering.core.vmem_mib} MiB of VMEM: this kernel would not compile there."
        )
        lowering.findings.append(Finding("vmem_limit", "refused", text, "Use smaller blocks."))


class _Pipeline:
    def __init__(
        self,
        lowering: TpuLowering,
        windows: list[_Window],
        indices: list[int],
        prefetched: list[int],
    ) -> None:
        self.lowering, self.windows = lowering, windows
        self.indices, self.prefetched = indices, prefetched
        self.line = lowering.kernel.op.line

    def fill(self) -> None:
        inputs = [window for window in self.windows if not window.output]
        for window in inputs:
            self._start(window, self.lowering.one)
        for window in inputs:
            if window.index_map is None:
                self._wait(window, self.lowering.zero)

    def drain(self) -> None:
        outputs = [window for window in self.windows if window.output]
        for window in outputs:
            self._start(window, self.lowering.one)
        for window in outputs:
            self._wait(window, self.lowering.zero)

    def step(self, body: list[KernelOp]) -> list[KernelOp]:
        lowering = self.lowering
        with lowering.nested() as step:
            following, more = self._following()
            moving = [
                (window, lowering.scalar("and", more, self._changes(window.index_map, following)))
                for window in self.windows
                if window.index_map
            ]
            cycles = len(moving) * lowering.core.window_cycles
            lowering.charge(lowering.kernel.op, "scalar", cycles * lowering.cycle_ns)
            for window, changes in moving:
                if not window.output and window.buffers == 2:
                    self._start(window, changes)
            for window, changes in moving:
                if not window.output:
                    self._wait(window, changes if window.buffers == 2 else lowering.zero)
            lowering.emit(*body)
            for window, changes in moving:
                if window.output or window.buffers == 1:
                    self._start(window, changes)
            for window, changes in moving:
                if window.output:
                    self._wait(window, changes if window.buffers == 2 else lowering.zero)
        return step

    def _following(self) -> tuple[list[int], int]:
        """The next step's grid indices, and whether there is a next step."""
        lowering = self.lowering
        following, carry = [], lowering.one
        for index, bound in zip(self.indices[::-1], lowering.grid[::-1], strict=True):
            moved = lowering.scalar("add", index, carry)
            carry = lowering.scalar("ge", moved, bound)
            following.append(lowering.choose(carry, lowering.zero, moved))
        return following[::-1], lowering.scalar("eq", carry, lowering.zero)

    def _changes(self, index_map: MlirFunction, following: list[int]) -> int:
        """Whether the next step's block is another one."""
        lowering, begin = self.lowering, len(self.lowering.out)
        block = lowering.inline(index_map, [*self.indices, *self.prefetched])
        made_from = reachable(block, sources(lowering.out[begin:]))
        changes = self._differ(block, lowering.inline(index_map, [*following, *self.prefetched]))
        axes = [axis for axis, index in enumerate(self.indices) if index in made_from]
        fallback = self._differ([self.indices[a] for a in axes], [following[a] for a in axes])
        note = (
            f"@{index_map.name} reads {{}} at run time, so its block was taken to change whenever "
            "a grid index that it uses does. Give the values with --arg '{}[I]=N'."
        )
        lowering.out.append(Assume(result := lowering.register(0), changes, fallback, note))
        return result

    def _differ(self, firsts: list[int], seconds: list[int]) -> int:
        lowering, differ = self.lowering, self.lowering.zero
        for first, second in zip(firsts, seconds, strict=True):
            differ = lowering.scalar("or", differ, lowering.scalar("ne", first, second))
        return differ

    def _start(self, window: _Window, when: int) -> None:
        lowering, buffer = self.lowering, window.buffer
        work = Work(f"window {buffer.name}", self.line)
        size, price = lowering.register(buffer.shape.bytes), lowering.dma_price(work, window.output)
        lowering.emit(Start(buffer.address, size, size, price, when, self.line))

    def _wait(self, window: _Window, keep: int) -> None:
        work = Work("wait", self.line)
        self.lowering.emit(Wait(window.buffer.address, keep, True, self.lowering.one, work))
