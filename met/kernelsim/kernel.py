"""Simulate one kernel's dump on one device: lower, resolve, schedule, analyse."""

import re
from collections.abc import Sequence
from math import ceil, prod
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from met.errors import MetError
from met.formats import ceil_div
from met.hardware.device import Device
from met.kernelsim.frontends.builder import KernelJob
from met.kernelsim.frontends.llo import Llo
from met.kernelsim.frontends.lowering import Lowering
from met.kernelsim.frontends.mlir import DUMP_AGAIN, MlirFunction, functions, parse
from met.kernelsim.frontends.mosaic import Mosaic
from met.kernelsim.frontends.triton import Occupancy, Triton
from met.kernelsim.frontends.windows import lower_tpu_kernel
from met.kernelsim.program import KernelIr
from met.kernelsim.resolver import resolve
from met.kernelsim.thread_blocks import BLOCK, deal, dram_shares
from met.progress import Progress, silent
from met.timeline.analysis import Analysis, analyze
from met.timeline.events import Span, fold_runs
from met.timeline.scheduler import schedule
from met.timeline.stream import COMPUTE, DMA, TENSOR

IrDialect = Literal["mosaic", "llo", "ttgir"]
# A stream that is busy for this share of the run is named as its bottleneck. It is assumed.
_SATURATED = 0.85


class Spread(Struct, frozen=True):
    blocks: int
    sms: int  # that get a block
    resident_blocks: int


class Simulation(Struct, frozen=True):
    """On a GPU, the tree is of the SM that finishes last; FLOPs and bytes are the grid's."""

    kernel: str
    dialect: IrDialect
    device: str
    tree: Span
    analysis: Analysis
    roofline_ns: int
    bound_by: str
    unknown_ops: dict[str, int]  # how often each stands in the text
    notes: tuple[str, ...]
    spread: Spread | None = None


def simulate(
    text: str,
    device: Device,
    args: dict[str, int] | None = None,
    grid: Sequence[int] | None = None,
    *,
    progress: Progress = silent,
) -> Simulation:
    if not text.strip():
        raise MetError("is empty", fix="give a Mosaic, LLO or TTGIR dump")
    progress(0, 3)
    module = parse(text)
    found = functions(module)
    dialect = _dialect(next(iter(found.values())), text)
    if (dialect == "ttgir") != (device.mma_family != "mxu"):
        kind, example = ("GPU", "h100-sxm") if dialect == "ttgir" else ("TPU", "tpu-v6e")
        raise MetError(
            f"is a {kind} kernel, and {device.id} is not a {kind}",
            fix=f"pass a {kind}, such as --device {example}",
        )
    progress(1, 3)
    run = _Simulator(KernelJob(module, found, args or {}, device), dialect, progress)
    return run.on_gpu(grid, text) if dialect == "ttgir" else run.on_tpu(grid)


def _dialect(kernel: MlirFunction, text: str) -> IrDialect:
    if kernel.op.name == "tt.func":
        if "ttg." in text:
            return "ttgir"
        raise MetError(
            "is Triton IR from before the ttg dialect, so its copies are not laid out",
            fix='give `kernel.asm["ttgir"]`, from Triton 3.2 or later',
        )
    takes_llo = any("llo.type" in argument for argument in kernel.arguments.values())
    if takes_llo or re.search(r'[ "]llo\.', text):
        return "llo"
    if "#tpu." in text:
        return "mosaic"
    raise MetError(
        "is MLIR in an unknown dialect", fix="give a Mosaic, LLO or TTGIR dump of one kernel"
    )


class _Simulator(Struct, frozen=True):
    job: KernelJob
    dialect: IrDialect
    progress: Progress

    def on_tpu(self, grid: Sequence[int] | None) -> Simulation:
        lowering = (Llo if self.dialect == "llo" else Mosaic)(self.job)
        try:
            program = lower_tpu_kernel(lowering, grid)
        except ValueError:
            raise MetError(
                "its grid, arguments and index maps do not match",
                line=lowering.kernel.op.line,
                fix=DUMP_AGAIN,
            ) from None
        self.progress(2, 3)
        resolved = resolve(program)
        tree = schedule(resolved.items, lowering.kernel.name)
        analysis = analyze(tree, overlap=False)
        notes = list(resolved.notes)
        if self.dialect == "llo" and analysis.flops:
            notes.append("LLO hides padding within a register; the Mosaic dump has exact FLOPs.")
        if resolved.unawaited:
            notes.append(f"Copies that nothing waits for: {resolved.unawaited:,}.")
        memory_ns = analysis.dma_bytes / lowering.device.roofline.dram_gb_per_s
        return self._result(lowering, tree, analysis, memory_ns, notes)

    def on_gpu(self, given: Sequence[int] | None, text: str) -> Simulation:
        if given is None or len(given) > 3:
            raise MetError(
                "does not hold its launch grid, of up to three axes",
                fix="pass it, for example --grid 32,32",
            )
        grid, blocks = (*given, 1, 1)[:3], prod(given)
        # The kernel is lowered twice, because a load's cost depends on which blocks share it.
        share = Occupancy(min(self.job.device.sms, blocks))
        lowering = Triton(self.job, grid, share)
        program = KernelIr(lowering.registers, lowering.lower_block())
        warps = re.search(r'num-warps" = ([1-9]\d{0,3})', text)
        limits = (
            (lowering.sm.shared_kib << 10) // max(lowering.shared_bytes, 1),
            lowering.sm.warps // (int(warps[1]) if warps else 4),
            ceil_div(blocks, lowering.device.sms),
        )
        resident = max(min(limits), 1)
        running = share.active_sms * resident
        from_dram = dram_shares(
            program, lowering.loads, lowering.block_ids, lowering.arguments, grid, running
        )
        lowering = Triton(self.job, grid, Occupancy(share.active_sms, resident, from_dram))
        body = lowering.lower_block()
        self.progress(2, 3)

        axes = zip(lowering.block_ids, lowering.grid, (BLOCK, "row", "plane"), strict=True)
        for index, bound, trip in axes:
            body = [lowering.counting("grid", index, bound, body, trip)]
        resolved = resolve(KernelIr(lowering.registers, body))
        dealt = deal(resolved.items, lowering.device.sms)
        tree = schedule(dealt.last_sm, lowering.kernel.name)
        kinds = [(analyze(schedule([block], ""), overlap=False), n) for block, n in dealt.kinds]
        totals = {
            field: sum(getattr(one, field) * count for one, count in kinds)
            for field in ("flops", "padded_flops", "loaded_bytes", "stored_bytes")
        }
        # A GPU's threads write their own results, so only its loads count as copies.
        analysis = replace(analyze(tree, overlap=False), dma_bytes=totals["loaded_bytes"], **totals)
        dram_ns = sum(u.busy_ns * n for one, n in kinds for u in one.units if u.unit == "dram")
        notes = [*resolved.notes, *_gpu_notes(lowering.device, text)]
        result = self._result(lowering, tree, analysis, dram_ns / share.active_sms, notes)
        return replace(result, spread=Spread(blocks, share.active_sms, resident))

    def _result(
        self, lowering: Lowering, tree: Span, analysis: Analysis, memory_ns: float, notes: list[str]
    ) -> Simulation:
        matrix_ns = analysis.flops / lowering.peak_tflops / 1e3 if analysis.flops else 0
        return Simulation(
            kernel=lowering.kernel.name,
            dialect=self.dialect,
            device=lowering.device.id,
            tree=fold_runs(tree),
            analysis=analysis,
            roofline_ns=ceil(max(matrix_ns, memory_ns)),
            bound_by=_bound_by(analysis),
            unknown_ops=dict(sorted(lowering.unknown_ops.items())),
            notes=(*notes, *lowering.notes),
        )


def _gpu_notes(device: Device, text: str) -> list[str]:
    notes = ["A tile that is partly masked counts whole, and the launch itself is not timed."]
    if device.multiprocessor is None:
        notes.append("The clock, L2 rate and latencies are assumed, not measured on this GPU.")
    target = re.search(r'ttg\.target = "\w+:(\w+)"', text)
    if target and not re.fullmatch(rf"(sm_)?{target[1]}[af]?", device.arch):
        notes.append(f"It was compiled for {target[1]}, and the device is {device.arch}.")
    return notes


def _bound_by(analysis: Analysis) -> str:
    """A saturated stream, else whatever the compute stream spends longest on."""
    for stream, name in ((TENSOR, "compute"), (DMA, "memory bandwidth")):
        if analysis.stream(stream).utilisation >= _SATURATED:
            return name
    on_tensor_ns = sum(stall.total_ns for stall in analysis.stalls if stall.cause == TENSOR)
    spent_ns = {
        "compute": analysis.stream(COMPUTE).busy_ns + on_tensor_ns,
        "waiting for copies": analysis.dma_stall_ns,
        "waiting for results": analysis.stall_ns - analysis.dma_stall_ns - on_tensor_ns,
    }
    return max(spent_ns, key=spent_ns.__getitem__)
