"""Turn what the stages of a plan found into the parts of its report."""

from collections import Counter

from met.checkpoint.model import spell_layers
from met.commands.plan import document as doc
from met.cost.kernel_pricer import KernelPricer
from met.cost.plan_pricing import PricedPlan, PricedSite, gap_of
from met.planner.deployment import Deployment
from met.planner.plan import Arm
from met.planner.planner import Planner
from met.serving.plan_step import StepTime
from met.timeline.analysis import analyze
from met.timeline.scheduler import step_tree
from met.timeline.stream import Item


def memory_of(planner: Planner, deployment: Deployment, *, fits: bool) -> doc.Memory:
    fit = deployment.memory
    stage, tokens = fit.fullest, fit.limits.max_model_len
    concurrency = fit.concurrency(tokens)
    return doc.Memory(
        total_bytes=deployment.device.memory_bytes,
        weights_bytes=stage.weights_bytes,
        offloaded_bytes=stage.offloaded_bytes,
        activation_bytes=fit.activation_bytes,
        non_torch_bytes=fit.non_torch_bytes,
        graph_bytes=stage.graph_bytes,
        kv_cache_bytes=stage.cache_bytes,
        kv_cache_tokens=int(concurrency * tokens + 1e-6),
        request_cache_bytes=fit.request_bytes,
        block_tokens=stage.pool.block_tokens,
        max_concurrency=int(concurrency * 100) / 100,  # Round down, so 0.999 is not shown as 1.
        longest_request_tokens=fit.longest_tokens,
        fits=fits,
        remedies=tuple(planner.remedies(deployment)),
    )


def groups_of(priced: PricedPlan, pricer: KernelPricer) -> tuple[doc.Group, ...]:
    alike: dict[tuple[object, ...], list[PricedSite]] = {}
    for member in priced.sites:
        site, choice = member.site, member.site.choice
        key = (site.name, site.node.op.kind, site.weight_format, choice.activation_format)
        alike.setdefault((*key, choice.kernel, choice.rule), []).append(member)
    total_ns = sum(each.site.block.count * each.estimate_ns for each in priced.sites)
    return tuple(_group(members, pricer, total_ns) for members in alike.values())


def _group(members: list[PricedSite], pricer: KernelPricer, total_ns: int) -> doc.Group:
    first = members[0]
    site, choice = first.site, first.site.choice
    counted = [(each.site.block.count, each) for each in members]
    estimate_ns = sum(count * each.estimate_ns for count, each in counted)
    layers = sorted({layer for each in members for layer in each.site.block.layers})
    return doc.Group(
        site=site.name,
        op=site.node.op.kind,
        count=sum(count for count, _ in counted),
        layers=spell_layers(layers),
        kernel=choice.kernel,
        weight_format=site.weight_format,
        activation_format=choice.activation_format,
        kv_format=site.kv_format,
        execution=choice.execution,
        device_execution=site.device_execution,
        gap=gap_of(first, pricer),
        rule=choice.rule,
        why=choice.why,
        losses=choice.losses,
        flops=sum(count * each.ceiling.flops for count, each in counted),
        traffic_bytes=sum(count * each.ceiling.traffic_bytes for count, each in counted),
        roofline_us=sum(count * each.ceiling.time_ns for count, each in counted) / 1e3,
        bound_by=first.ceiling.bound_by,
        estimate_us=estimate_ns / 1e3 if choice.kernel else None,
        basis=first.basis if choice.kernel else None,
        share=round(estimate_ns / total_ns, 4),
    )


def route_of(arm: Arm) -> doc.RouteArm:
    moved = (doc.ArmKernel(site.name, site.choice.kernel, site.choice.rule) for site in arm.sites)
    return doc.RouteArm(arm.route.id, arm.route.eager, arm.route.why, tuple(dict.fromkeys(moved)))


def time_of(priced: PricedPlan, timed: StepTime) -> doc.Time:
    limits: Counter[str] = Counter()
    for site in priced.sites:
        limits[site.ceiling.bound_by] += site.site.block.count * site.ceiling.time_ns
    # Only copies from the host can make a step longer than the sum of its sites.
    limits["pcie"] = timed.roofline_ns if 10 * timed.roofline_ns > 11 * limits.total() else 0
    return doc.Time(
        roofline_us=timed.roofline_ns / 1e3,
        bound_by=limits.most_common(1)[0][0],
        estimate_us=_microseconds(timed.estimate_ns),
        upper_us=_microseconds(timed.upper_ns),
        basis=timed.basis,
        bound_level=timed.bound_level,
    )


def streams_of(items: list[Item]) -> tuple[doc.Stream, ...]:
    return tuple(
        doc.Stream(
            use.stream,
            use.busy_ns / 1e3,
            use.idle_ns / 1e3,
            _microseconds(use.exposed_ns),
            _microseconds(use.hidden_ns),
        )
        for use in analyze(step_tree(items)).streams
    )


def _microseconds(time_ns: int | None) -> float | None:
    return None if time_ns is None else time_ns / 1e3
