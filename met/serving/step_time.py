"""The time of one whole step: its roofline, its estimate and the bound on that."""

from typing import Any

from msgspec import Struct

from met.cost.conformal import DEFAULT_ALPHA
from met.cost.fixed import scale_ns
from met.cost.kernel_call import Basis
from met.cost.kernel_pricer import KernelPricer
from met.cost.plan_pricing import PricedPlan, PricedSite, timed_host_ns
from met.findings import Finding
from met.planner.deployment import Deployment
from met.serving.bounds import ErrorBounds
from met.serving.calibration import Quantity, ServingCalibration, ServingFit
from met.serving.plan_step import plan_items
from met.serving.schedule import Pass
from met.serving.work import STEP_HOST_CALLS, durations, work_of
from met.timeline.scheduler import time_step
from met.timeline.stream import COMPUTE, HOST, LAUNCH, LINK, Item, Task


class StepTime(Struct, frozen=True):
    """Where no kernel runs some site, only the roofline can be given."""

    roofline_ns: int
    estimate_ns: int | None
    upper_ns: int | None
    bound_level: float | None
    basis: Basis
    items: list[Item]  # what was scheduled, for the timeline
    findings: tuple[Finding, ...] = ()


def time_plan(
    priced: PricedPlan,
    deployment: Deployment,
    pricer: KernelPricer,
    calibration: ServingCalibration,
) -> StepTime:
    """A plan's step, site by site."""
    plan = priced.plan
    ideal = plan_items(priced, deployment.memory, lambda each: each.ceiling.time_ns)
    if not plan.runs:
        return StepTime(time_step(ideal), None, None, None, "roofline", ideal)
    engine = calibration.coefficients(pricer.engine, pricer.device.id)
    calls = work_of((each.site.block.count, each) for each in priced.sites).host_calls
    call_ns = 0 if priced.graph else _launching_ns(calls, engine) / calls

    def duration_ns(each: PricedSite) -> int:
        kinds_ns = durations(work_of([(1, each)]), engine, not priced.graph)
        return max(sum(map(int, kinds_ns)), each.ceiling.time_ns)

    def launch_ns(each: PricedSite) -> int:
        timed_ns = timed_host_ns(each, pricer) if deployment.settings.enforce_eager else 0
        return int(call_ns * work_of([(1, each)]).host_calls) + timed_ns

    items = plan_items(priced, deployment.memory, duration_ns, launch_ns)
    items.append(_sampling(items, int(_sampling_ns(plan.step.sequences, engine))))
    estimate_ns = time_step(items)

    standing = ErrorBounds(deployment, pricer, calibration)
    context_tokens = max(batch.context_tokens for batch in plan.step.batches)
    outside = standing.outside(
        context_tokens, prefix=False, drafts=plan.mode in ("verify", "draft")
    )
    evidence = standing.evidence(outside, priced.basis)
    quantity: Quantity = "ttft" if plan.mode == "prefill" else "tpot"
    bound = standing.margin(quantity, evidence.basis, DEFAULT_ALPHA)
    upper_ns = scale_ns(estimate_ns, bound.residual)
    return StepTime(
        time_step(ideal),
        estimate_ns,
        upper_ns,
        bound.level,
        evidence.basis,
        items,
        evidence.findings,
    )


def time_pass(step: Pass, engine: ServingFit) -> int:
    """A serving step: the same streams as a plan's, with each one's tasks joined."""
    launch_ns, fetch_ns, kernels_ns, link_ns, sample_ns = stream_times(step, engine)
    return time_step(
        (
            Task("launch", LAUNCH, int(launch_ns)),
            Task("fetch", HOST, int(fetch_ns)),
            Task("kernels", COMPUTE, int(kernels_ns)),
            Task("link", LINK, int(link_ns), ("kernels",)),
            Task("sample", LAUNCH, int(sample_ns), ("link", "fetch")),
        )
    )


def stream_times(step: Pass, engine: ServingFit) -> tuple[Any, Any, Any, Any, Any]:
    """Of launching, fetching weights, kernels, links and sampling. The fit passes arrays."""
    linear, experts, attention, other, communication = durations(step.work, engine, step.eager)
    return (
        launching_ns(step, engine),
        step.fetch_ns,
        (linear + experts + attention + other) * step.stretch,
        communication * step.stretch + step.send_ns,
        _sampling_ns(step.sequences, engine),
    )


def launching_ns(step: Pass, engine: ServingFit) -> Any:
    return step.eager * _launching_ns(step.work.host_calls, engine) + step.timed_host_ns


def _launching_ns(host_calls: Any, engine: ServingFit) -> Any:
    return 1e3 * engine.launch_us * (STEP_HOST_CALLS + host_calls)


def _sampling_ns(sequences: Any, engine: ServingFit) -> Any:
    """Sampling and scheduling that the GPU's work does not hide."""
    return 1e3 * (engine.step_us + engine.sequence_us * sequences)


def _sampling(items: list[Item], duration_ns: int) -> Task:
    ends = tuple(each.name for each in items if isinstance(each, Task))
    return Task("sample and schedule", LAUNCH, duration_ns, ends[-1:])
