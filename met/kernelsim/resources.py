"""What a Triton block takes of a multiprocessor: whether it launches, spills, and has company.

TTGIR comes before allocation, so each need is the most that its live values hold at one time.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec import Struct

from met.errors import MetError
from met.findings import Finding
from met.formats import ceil_div, round_up
from met.hardware.cores import Multiprocessor
from met.kernelsim.frontends.builder import KernelJob
from met.kernelsim.frontends.mlir import DUMP_AGAIN, MlirBlock, MlirOp, shapes

MAX_BLOCK_THREADS = 1024
MAX_GRID = (2**31 - 1, 65_535, 65_535)
# These two were set against ptxas. A thread needs registers for its addresses and counters. It
# shares a matmul's operand with another warp, and holds no more than a slice of it at a time.
_WORKING_REGISTERS = 30
_OPERAND_BYTES = 96
_REGISTER_GRANULE = 8
_ALLOCATIONS = {"ttg.local_alloc": "shared", "ttng.tmem_alloc": "tensor"}
_VIEW = re.compile(r"ttg\.memdesc_\w+|ttng\.tmem_subslice|tt\.(broadcast|expand_dims|splat)")


class Resources(Struct, frozen=True):
    warps: int
    threads: int
    shared_bytes: int
    tensor_memory_bytes: int
    registers: int  # that one thread would need in order not to spill; an estimate
    register_limit: int
    resident_blocks: int  # that fit on one multiprocessor together
    limited_by: str


class _Value(Struct):
    space: str
    size: int  # in bytes; in registers, for each thread
    born: int
    last_use: int


class Liveness:
    """The bytes that are live in each space at each op of the kernel."""

    def __init__(self, job: KernelJob) -> None:
        self.warps = self.all_warps = max(job.module.setting("ttg.num-warps") or 4, 1)
        self.warp_threads = max(job.module.setting("ttg.threads-per-warp") or 32, 1)
        self.cluster_blocks = max(job.module.setting("ttg.num-ctas") or 1, 1)
        self._values: list[_Value] = []
        self._lines: list[int] = []
        self._visit(next(iter(job.functions.values())).blocks, {}, self.warps)
        self.shared_bytes, self.tensor_bytes = (max(self._live(s)) for s in ("shared", "tensor"))
        self.most_shared_bytes = max(self._live("shared", "scratch"))
        needs = (ceil_div(size, 4) + _WORKING_REGISTERS for size in self._live("registers"))
        self.registers_by_line = dict(zip(self._lines, needs, strict=False))

    def _live(self, *spaces: str) -> Iterator[int]:
        changes: Counter[int] = Counter()
        for value in self._values:
            if value.space in spaces:
                changes[value.born] += value.size // self.cluster_blocks
                changes[value.last_use] -= value.size // self.cluster_blocks
        return accumulate(changes[position] for position in range(len(self._lines) + 1))

    def _new(self, space: str, size: int) -> _Value:
        self._values.append(value := _Value(space, size, len(self._lines), len(self._lines)))
        return value

    def _visit(self, blocks: list[MlirBlock], scope: dict[str, _Value], warps: int) -> list[int]:
        """Follow a region's values, and return the register bytes of each one that it yields."""
        hidden: dict[str, _Value | None] = {}
        used: list[_Value | None] = []
        for op in (op for block in blocks for op in block.ops):
            self._lines.append(op.line)
            used = [scope.get(name) for name in op.operands]
            for value in filter(None, used):
                value.last_use = len(self._lines)
            try:
                results = self._results(op, scope, warps)
            except ValueError:
                cause = f"this {op.name} has a shape that no machine holds"
                raise MetError(cause, line=op.line, fix=DUMP_AGAIN) from None
            for name, value in zip(op.results, results, strict=False):
                hidden.setdefault(name, scope.get(name))
                scope[name] = value
        for name, outer in hidden.items():
            scope[name] = outer or _Value("", 0, 0, 0)
        return [value.size if value and value.space == "registers" else 0 for value in used]

    def _results(self, op: MlirOp, scope: dict[str, _Value], warps: int) -> list[_Value]:
        if op.name == "ttg.warp_specialize":
            counts = [max(int(n), 1) for n in re.findall(r"num_warps\((\d{1,6})\)", op.text)]
            # The partitions' warps are added in whole groups of four.
            self.all_warps = max(self.all_warps, self.warps + round_up(sum(counts), 4))
            for blocks, count in zip(op.regions, [warps, *counts], strict=False):
                self._visit(blocks, scope, count)
            # The buffers that the partitions are given stay live until they all end.
            for value in filter(None, map(scope.get, op.operands)):
                value.last_use = len(self._lines)
            return []
        if op.name.startswith("scf."):
            return [self._new("registers", size) for size in self._control(op, scope, warps)]
        if _VIEW.fullmatch(op.name) or op.name == "ttng.warp_group_dot_wait":
            return [scope.get(name) or self._new("", 0) for name in op.operands]
        if not (op.results and (types := shapes(op.text))):
            return []
        if op.name in _ALLOCATIONS:
            return [self._new(_ALLOCATIONS[op.name], types[-1].bytes)]
        if op.name == "ttg.convert_layout" and "dot_op" not in op.text:
            self._new("scratch", types[-1].bytes).last_use += 1
        # Constants and indices are worked out again where they are needed.
        tile, loaded = types[-1], op.name.endswith("load")
        if op.name == "arith.constant" or not (loaded or re.match(r"b?f", tile.element)):
            return []
        if op.name == "tt.addptr" or tile.kind != "tensor":
            return []
        size = ceil_div(tile.bytes, warps * self.warp_threads)
        is_operand = "dot_op" in op.text.rpartition("->")[2]
        return [self._new("registers", min(2 * size, _OPERAND_BYTES) if is_operand else size)]

    def _control(self, op: MlirOp, scope: dict[str, _Value], warps: int) -> list[int]:
        began, outer = len(self._lines), self._values[:] if op.name != "scf.if" else []
        names = op.operands[4::2] if op.name == "scf.for" else []
        carried = [self._new("registers", 0) for _ in names]
        scope |= zip(names, carried, strict=True)
        sizes: list[int] = []
        for blocks in op.regions:
            sizes = self._visit(blocks, scope, warps)
        for value in outer:
            if value.last_use > began:  # The next trip needs it again.
                value.last_use = len(self._lines)
        for value, size in zip(carried, sizes, strict=False):
            value.size = size
        return sizes


def resources_of(live: Liveness, sm: Multiprocessor) -> Resources:
    threads = live.all_warps * live.warp_threads
    # Specialised warps give most of their registers to the ones that do the arithmetic.
    most = sm.registers // (live.warps * live.warp_threads) // _REGISTER_GRANULE * _REGISTER_GRANULE
    limit = max(min(sm.registers_per_thread, most), 1)
    registers = max(live.registers_by_line.values(), default=_WORKING_REGISTERS)
    held = threads * round_up(min(registers, limit), _REGISTER_GRANULE)
    shared_bytes = live.shared_bytes + (sm.reserved_shared_kib << 10)
    room = {
        "blocks": sm.blocks,
        "warps": sm.warps // live.all_warps,
        "shared memory": (sm.shared_kib << 10) // max(shared_bytes, 1),
        # A kernel with specialised warps is launched with every register of the multiprocessor.
        "registers": sm.registers // held if live.all_warps == live.warps else 1,
    }
    if live.tensor_bytes:
        room["tensor memory"] = (sm.tensor_memory_kib << 10) // live.tensor_bytes
    scarcest = min(room, key=room.__getitem__)
    needs = (live.all_warps, threads, live.shared_bytes, live.tensor_bytes, registers, limit)
    return Resources(*needs, max(room[scarcest], 1), scarcest)


def launch_findings(live: Liveness, sm: Multiprocessor, grid: Sequence[int]) -> Iterator[Finding]:
    threads = live.all_warps * live.warp_threads
    shared_limit = (sm.shared_kib - sm.reserved_shared_kib) << 10
    smaller = "Use smaller tiles, or fewer stages."
    limits = [
        ("shared_memory", "B of shared memory", live.shared_bytes, shared_limit, smaller),
        ("threads", "threads", threads, MAX_BLOCK_THREADS, "Use fewer warps."),
    ]
    if tensor_limit := sm.tensor_memory_kib << 10:
        tensor_bytes = live.tensor_bytes
        limits.append(("tensor_memory", "B of tensor memory", tensor_bytes, tensor_limit, smaller))
    for axis, blocks, most in zip("xyz", grid, MAX_GRID, strict=True):
        limits.append(("grid", f"blocks along {axis}", blocks, most, "Spread them over the axes."))
    for code, what, needed, most, fix in limits:
        if needed > most:
            text = f"It cannot launch: it needs {needed:,} {what}, and the limit is {most:,}."
            yield Finding(f"{code}_limit", "refused", text, fix)
    if live.shared_bytes <= shared_limit < live.most_shared_bytes:
        text = (
            f"Its buffers fit, but a change of layout may take its shared memory as far as "
            f"{live.most_shared_bytes:,} B, and the limit is {shared_limit:,}."
        )
        yield Finding("shared_memory_tight", "unknown", text, "Check `kernel.metadata.shared`.")
