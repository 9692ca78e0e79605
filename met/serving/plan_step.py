"""Time a plan's step site by site, on streams for launches, kernels, links and host copies."""

from collections.abc import Callable
from math import ceil

from msgspec import Struct

from met.circuit import ops
from met.circuit.graph import Block
from met.cost.conformal import DEFAULT_ALPHA
from met.cost.fixed import scale_ns
from met.cost.kernel_call import Basis
from met.cost.kernel_pricer import KernelPricer
from met.cost.plan_pricing import PricedPlan, PricedSite, timed_host_ns
from met.findings import Finding
from met.planner.deployment import Deployment
from met.serving.bounds import ErrorBounds
from met.serving.calibration import ServingCalibration
from met.serving.platforms import overlaps_steps, platform_of, replays_pieces
from met.serving.step_cost import (
    cost_of,
    fetched_bytes,
    host_calls_ns,
    kind_times_ns,
    logits_ns,
    sampling_ns,
    scheduling_ns,
    send_ns,
)
from met.timeline.scheduler import time_step
from met.timeline.stream import COMPUTE, HOST, LAUNCH, LINK, Item, Repeat, Task, Work

SiteTime = Callable[[PricedSite], int]


class StepTime(Struct, frozen=True):
    """Where no kernel runs some site, only the roofline can be given."""

    roofline_ns: int
    basis: Basis
    items: list[Item]  # The timeline draws these.
    estimate_ns: int | None = None
    upper_ns: int | None = None
    bound_level: float | None = None
    findings: tuple[Finding, ...] = ()


def time_plan(
    priced: PricedPlan,
    deployment: Deployment,
    pricer: KernelPricer,
    calibration: ServingCalibration,
) -> StepTime:
    plan = priced.plan
    ideal = _items(priced, deployment, lambda site: site.ceiling.time_ns)
    if not plan.runs:
        return StepTime(time_step(ideal), "roofline", ideal)
    fit = calibration.coefficients(platform_of(deployment))
    piecewise = replays_pieces(deployment, plan.mode, plan.step.rows)
    eager, sequences = not (priced.graph or piecewise), plan.step.sequences

    share = 1 if plan.mode == "prefill" else fit.decode_launches

    def duration_ns(site: PricedSite) -> int:
        kinds_ns = kind_times_ns(cost_of([(1, site)]), fit, eager)
        return max(sum(map(int, kinds_ns)), site.ceiling.time_ns)

    def launch_ns(site: PricedSite) -> int:
        timed_ns = timed_host_ns(site, pricer) if deployment.settings.enforce_eager else 0
        return int(share * host_calls_ns(cost_of([(1, site)]), fit, eager, piecewise)) + timed_ns

    items = _items(priced, deployment, duration_ns, launch_ns)
    last = tuple(item.name for item in items if isinstance(item, Task))[-1:]
    hidden_ns = scheduling_ns(sequences, fit, eager)
    sample_ns = int(sampling_ns(sequences, fit, logits_ns(deployment)))
    if not overlaps_steps(deployment):
        sample_ns += int(scheduling_ns(sequences, fit))
        hidden_ns -= scheduling_ns(sequences, fit)
    # The host prepares the next step while the GPU runs this one.
    items.append(Task("prepare the next step", LAUNCH, int(hidden_ns)))
    items.append(Task("sample and schedule", LAUNCH, sample_ns, last))
    estimate_ns = time_step(items)

    bounds = ErrorBounds(deployment, pricer, calibration)
    context_tokens = max(batch.context_tokens for batch in plan.step.batches)
    outside = bounds.outside(context_tokens, drafts=plan.mode in ("verify", "draft"))
    basis, findings = bounds.evidence(outside, priced.basis)
    bound = bounds.margin("ttft" if plan.mode == "prefill" else "tpot", basis, DEFAULT_ALPHA)
    upper_ns = scale_ns(estimate_ns, bound.residual)
    return StepTime(time_step(ideal), basis, items, estimate_ns, upper_ns, bound.level, findings)


def _items(
    priced: PricedPlan,
    deployment: Deployment,
    duration_ns: SiteTime,
    launch_ns: SiteTime | None = None,
) -> list[Item]:
    """One pass, stage after stage. `launch_ns` is the host's time for each eager kernel."""
    circuit, step = deployment.circuit, priced.plan.step
    by_nodes: dict[int, list[PricedSite]] = {}
    for priced_site in priced.sites:
        by_nodes.setdefault(id(priced_site.site.block.nodes), []).append(priced_site)
    items: list[Item] = []
    last: tuple[str, ...] = ()
    for index, stage_blocks in enumerate(circuit.stages()):
        stream = COMPUTE if circuit.layout.pp == 1 else f"stage {index}"
        blocks = [block for block in stage_blocks if id(block.nodes) in by_nodes]
        if last and blocks:
            items.append(Task(f"send to stage {index}", LINK, send_ns(deployment, step.rows), last))
            last = (f"send to stage {index}",)
        for block in sorted(blocks, key=lambda block: block.part == "head"):
            fetch: list[Task] = []
            if size := fetched_bytes(block, stage_blocks, deployment.memory.stages[index], step):
                fetch_ns = ceil(size / deployment.device.host_gb_per_s)
                fetch = [Task("fetch weights", HOST, fetch_ns, last, work=Work(loaded_bytes=size))]
            start = (*last, *(task.name for task in fetch))
            tasks = _tasks(block, by_nodes[id(block.nodes)], stream, start, duration_ns, launch_ns)
            if tasks:
                items.append(Repeat(block.count, [*fetch, *tasks], block.part))
                last = (f"end of {block.part} {len(items)}",)
                items.append(Task(last[0], stream, 0, (tasks[-1].name,)))
    return items


def _tasks(
    block: Block,
    sites: list[PricedSite],
    stream: str,
    start: tuple[str, ...],
    duration_ns: SiteTime,
    launch_ns: SiteTime | None,
) -> list[Task]:
    """A task waits for the tasks that made its inputs; its stream's order does the rest."""
    priced = {id(each.site.node): each for each in sites}
    made_by: dict[str, tuple[Task, ...]] = {}
    tasks: list[Task] = []
    for node in block.nodes:
        sources = tuple(task for edge in node.inputs for task in made_by.get(edge.name, ()))
        if priced_site := priced.get(id(node)):
            own_stream = LINK if isinstance(node.op, ops.Collective) else stream
            after = [task.name for task in sources if task.stream != own_stream] + list(start)
            if launch_ns and (host_ns := launch_ns(priced_site)):
                tasks.append(Task("launch", LAUNCH, host_ns))
                after.append("launch")
            name, work = priced_site.site.name, Work(flops=priced_site.ceiling.flops)
            task = Task(name, own_stream, duration_ns(priced_site), tuple(after), work=work)
            tasks.append(task)
            sources, start = (task,), ()  # Only the block's first task waits for `start`.
        made_by |= dict.fromkeys((edge.name for edge in node.outputs), sources)
    return tasks
