"""Simulate one kernel's dump on one device: lower, resolve, schedule, analyse."""

import re
from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from met.cost.dump_model import DumpModel, DumpTerms, factor_of
from met.cost.fixed import multiply_ns
from met.errors import MetError
from met.findings import Finding, gravest_first, texts_of, verdict_of
from met.hardware.device import Device
from met.kernelsim.frontends.builder import KernelJob
from met.kernelsim.frontends.llo import Llo
from met.kernelsim.frontends.lowering import Lowering
from met.kernelsim.frontends.mlir import DUMP_AGAIN, MlirFunction, functions, parse
from met.kernelsim.frontends.mosaic import Mosaic
from met.kernelsim.frontends.windows import lower_tpu_kernel
from met.kernelsim.gpu import GpuRun, Spread
from met.kernelsim.resolver import resolve
from met.kernelsim.resources import Resources
from met.kernelsim.thread_blocks import with_tasks
from met.progress import Progress, silent
from met.timeline.analysis import Analysis, analyze
from met.timeline.events import Span, fold_runs
from met.timeline.scheduler import schedule
from met.timeline.stream import COMPUTE, DMA, LAUNCH, TENSOR, Item, Task, Work

IrDialect = Literal["mosaic", "llo", "ttgir"]
# A stream that is busy for this share of the run is named as its bottleneck. It is assumed.
_SATURATED = 0.85
_GRID_TOTALS = ("flops", "padded_flops", "loaded_bytes", "stored_bytes")
_UNFITTED = Finding(
    "outside_fit",
    "assumed",
    "No kernel like this one was timed on this GPU, so its bound is wider and its level nominal.",
    "Time some of your own kernels, and pass their table with --fit.",
)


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
    findings: tuple[Finding, ...]
    # The rest are for a GPU.
    spread: Spread | None = None
    resources: Resources | None = None
    terms: DumpTerms | None = None  # None for a kernel that cannot launch, and so has no time
    upper_ns: int | None = None
    bound_level: float | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        return texts_of(self.findings)

    @property
    def launchable(self) -> bool | None:
        return {"yes": True, "no": False}.get(verdict_of(self.findings))

    @property
    def total_ns(self) -> int | None:
        return None if self.spread and not self.terms else self.analysis.total_ns


def simulate(
    text: str,
    device: Device,
    args: dict[str, int] | None = None,
    grid: Sequence[int] | None = None,
    *,
    model: DumpModel | None = None,
    progress: Progress = silent,
) -> Simulation:
    """Without `model`, a GPU's time is that of the rules alone, and has no bound."""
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
    return run.on_gpu(grid, model) if dialect == "ttgir" else run.on_tpu(grid)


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
        findings = _assumptions(resolved.notes)
        if self.dialect == "llo" and analysis.flops:
            text = "LLO hides padding within a register; the Mosaic dump has exact FLOPs."
            findings.append(Finding("llo_padding", "info", text))
        if resolved.unawaited:
            text = f"Copies that nothing waits for: {resolved.unawaited:,}."
            findings.append(Finding("unawaited_copies", "info", text))
        memory_ns = analysis.dma_bytes / lowering.device.roofline.dram_gb_per_s
        return self._result(lowering, tree, analysis, memory_ns, findings)

    def on_gpu(self, grid: Sequence[int] | None, model: DumpModel | None) -> Simulation:
        run = GpuRun(self.job, grid)
        self.progress(2, 3)
        lowering, findings = run.lowering, [*run.findings, *_assumptions(run.notes)]
        name, items, terms, margin = lowering.kernel.name, [], None, None
        totals = {field: run.total(field) for field in _GRID_TOTALS}
        if verdict_of(findings) != "no":
            items = [*_launch(run.sm.launch_ns), *run.items]
        tree = schedule(items, name)
        if items:
            matmul_ns = _roofline_ns(lowering, totals["flops"], 0)
            terms = _terms(analyze(tree, overlap=False), run.sm.launch_ns, matmul_ns)
        if terms and model:
            # The timeline is stretched to the corrected time, which never beats the roofline.
            least_ns = _roofline_ns(lowering, totals["flops"], run.dram_ns)
            factor = max(factor_of(model.fit.coefficients, terms), least_ns / max(tree.end_ns, 1))
            stretch = partial(_stretched, factor)
            tree = schedule([with_tasks(item, stretch) for item in items], name)
            margin = model.margin(terms)
            if not model.covers(terms):
                findings.append(_UNFITTED)
        # A GPU's threads write their own results, so only its loads count as copies.
        analysis = replace(analyze(tree, overlap=False), dma_bytes=totals["loaded_bytes"], **totals)
        result = self._result(lowering, tree, analysis, run.dram_ns, findings)
        return replace(
            result,
            bound_by=_bound_by(analysis, terms) if terms else "cannot launch",
            spread=run.spread,
            resources=run.resources,
            terms=terms,
            upper_ns=multiply_ns(analysis.total_ns, margin.residual) if margin else None,
            bound_level=margin.level if margin else None,
        )

    def _result(
        self,
        lowering: Lowering,
        tree: Span,
        analysis: Analysis,
        memory_ns: float,
        findings: list[Finding],
    ) -> Simulation:
        return Simulation(
            kernel=lowering.kernel.name,
            dialect=self.dialect,
            device=lowering.device.id,
            tree=fold_runs(tree),
            analysis=analysis,
            roofline_ns=_roofline_ns(lowering, analysis.flops, memory_ns),
            bound_by=_bound_by(analysis),
            unknown_ops=dict(sorted(lowering.unknown_ops.items())),
            findings=gravest_first([*findings, *lowering.findings]),
        )


def _assumptions(notes: Sequence[str]) -> list[Finding]:
    return [Finding("run_time_value", "assumed", note) for note in notes]


def _roofline_ns(lowering: Lowering, flops: int, memory_ns: float) -> int:
    return ceil(max(flops / lowering.peak_tflops / 1e3 if flops else 0, memory_ns))


def _launch(time_ns: int) -> list[Item]:
    launch = Task("launch", LAUNCH, time_ns, work=Work("launch"))
    return [launch, Task("start", COMPUTE, 0, (launch.name,))]


def _stretched(factor: float, task: Task) -> Task:
    duration_ns, latency_ns = ceil(task.duration_ns * factor), round(task.latency_ns * factor)
    work = replace(task.work, unit_ns=tuple((unit, ns * factor) for unit, ns in task.work.unit_ns))
    return replace(task, duration_ns=duration_ns, latency_ns=latency_ns, work=work)


def _terms(analysis: Analysis, launch_ns: int, matmul_ns: int) -> DumpTerms:
    """Split the time into the launch, computing, copying and waiting with nothing to copy."""
    work_ns = max(analysis.total_ns - launch_ns, 1)
    threads = analysis.stream(COMPUTE)
    on_copies_ns = sum(
        s.total_ns for s in analysis.stalls if s.stream == COMPUTE and s.cause == DMA
    )
    threads_ns = threads.busy_ns + threads.stall_ns - launch_ns - on_copies_ns
    compute_ns = min(max(threads_ns, analysis.stream(TENSOR).busy_ns), work_ns)
    latency_ns = max(work_ns - max(compute_ns, analysis.stream(DMA).busy_ns), 0)
    copying_ns = work_ns - compute_ns - latency_ns
    busy_ns = {unit.unit: unit.busy_ns for unit in analysis.units}
    dram_ns, l2_ns = (max(busy_ns.get(unit, 0), 1) for unit in ("dram", "l2"))
    from_dram_ns = copying_ns * dram_ns / (dram_ns + l2_ns)
    terms_ns = (launch_ns, compute_ns, from_dram_ns, copying_ns - from_dram_ns, latency_ns)
    return DumpTerms(terms_ns, dram_ns / work_ns, matmul_ns / (work_ns + launch_ns))


def _bound_by(analysis: Analysis, terms: DumpTerms | None = None) -> str:
    """A saturated stream, else whatever the kernel spends longest on."""
    for stream, name in ((TENSOR, "compute"), (DMA, "memory bandwidth")):
        if analysis.stream(stream).utilisation >= _SATURATED:
            return name
    spent_ns: dict[str, float] = {
        "compute": analysis.stream(COMPUTE).busy_ns,
        "waiting for copies": analysis.dma_stall_ns,
        "waiting for results": analysis.stall_ns - analysis.dma_stall_ns,
    }
    if terms:
        launch_ns, compute_ns, dram_ns, l2_ns, latency_ns = terms.terms_ns
        spent_ns = {
            "compute": compute_ns,
            "memory bandwidth": dram_ns + l2_ns,
            "waiting for copies": latency_ns,
            "its launch": launch_ns,
        }
    return max(spent_ns, key=spent_ns.__getitem__)
