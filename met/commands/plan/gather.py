"""Gather what the stages of a plan found into its report."""

from collections import Counter
from collections.abc import Iterator

from met.checkpoint.model import spell_layers
from met.commands.plan import document as doc
from met.cost.kernel_pricer import KernelPricer
from met.cost.plan_pricing import PricedPlan, PricedSite, gap_of
from met.findings import texts_of
from met.planner.deployment import Deployment
from met.planner.notes import deployment_notes
from met.planner.plan import Arm, Plan, digest
from met.planner.verdicts import no_kernel_words, no_room_words
from met.serving.plan_step import StepTime
from met.timeline.analysis import analyze
from met.timeline.scheduler import step_tree
from met.timeline.stream import Item
from met.workspace import Workspace


def plan_document(
    workspace: Workspace,
    deployment: Deployment,
    plan: Plan,
    arms: tuple[Arm, ...],
    priced: PricedPlan,
    timed: StepTime,
) -> doc.PlanDocument:
    circuit, device, limits = deployment.circuit, deployment.device, deployment.memory.limits
    model, roofline, batch = circuit.model, device.roofline, plan.step.batches[0]
    target, memory = workspace.catalogs.target(model, device), _memory(workspace, deployment)
    notes = [
        *_verdicts(plan, deployment, memory),
        *deployment_notes(deployment, workspace.overhead),
        *texts_of(timed.findings),
        *([f"{target.note[0].upper()}{target.note[1:]}."] if target.note else []),
    ]
    parameters = workspace.circuits(model).whole(model).parameters()
    return doc.PlanDocument(
        digest=digest(plan, arms),
        engine=deployment.catalog.engine,
        target=target.name,
        precision=deployment.settings.precision,
        runs=plan.runs,
        model=doc.ModelFacts(model.checkpoint, model.architecture, parameters, model.guessed),
        device=doc.DeviceFacts(
            device.id,
            device.arch,
            roofline.basis,
            roofline.dram_gb_per_s,
            {str(name): rate for name, rate in roofline.peak_tflops.items()},
        ),
        layout=circuit.layout,
        step=doc.StepFacts(plan.mode, plan.step.rows, batch.context_tokens, priced.graph),
        server=doc.ServerFacts(
            circuit.kv_format,
            limits.utilization,
            limits.max_model_len,
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
        ),
        groups=_groups(priced, workspace.pricer(deployment)),
        routes=tuple(map(_route, arms)),
        memory=memory,
        time=_time(priced, timed),
        streams=_streams(timed.items) if circuit.layout.gpus > 1 or memory.offloaded_bytes else (),
        notes=tuple(dict.fromkeys(notes)),
    )


def _verdicts(plan: Plan, deployment: Deployment, memory: doc.Memory) -> Iterator[str]:
    limits, batch = deployment.memory.limits, plan.step.batches[0]
    for site in plan.sites:
        if site.choice.kernel is None:
            yield no_kernel_words(site)
        elif site.choice.guessed:
            yield f"The choice of {site.choice.kernel} is a guess: its rule was not confirmed."
    if not memory.fits:
        yield no_room_words(deployment.memory, memory.remedies)
    elif deployment.memory.concurrency(batch.context_tokens, batch.new_tokens) < batch.sequences:
        yield "The step shown holds more tokens than the cache does."
    if batch.context_tokens > limits.max_model_len:
        yield "The step shown is longer than --max-model-len."
    if plan.circuit.layout.dp > 1:
        yield "Rows, cache and concurrency are those of one data-parallel rank."
    if plan.mode == "verify" and plan.circuit.model.draft is None:
        yield "This model has no MTP head, so its drafts must come from elsewhere."
    if plan.step.rows > 1 and any(site.node.op.kind == "moe" for site in plan.sites):
        yield "The roofline takes routing to be even; skewed routing reads fewer experts."


def _memory(workspace: Workspace, deployment: Deployment) -> doc.Memory:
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
        max_concurrency=int(concurrency * 100) / 100,  # down, so that 0.999 never reads as 1
        longest_request_tokens=fit.longest_tokens,
        fits=fit.fits,
        remedies=tuple(workspace.remedies(deployment)),
    )


def _groups(priced: PricedPlan, pricer: KernelPricer) -> tuple[doc.Group, ...]:
    alike: dict[tuple[object, ...], list[PricedSite]] = {}
    for each in priced.sites:
        site, choice = each.site, each.site.choice
        key = (site.name, site.node.op.kind, site.weight_format, choice.activation_format)
        alike.setdefault((*key, choice.kernel, choice.rule), []).append(each)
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


def _route(arm: Arm) -> doc.RouteArm:
    moved = (doc.ArmKernel(site.name, site.choice.kernel, site.choice.rule) for site in arm.sites)
    return doc.RouteArm(arm.route.id, arm.route.eager, arm.route.why, tuple(dict.fromkeys(moved)))


def _time(priced: PricedPlan, timed: StepTime) -> doc.Time:
    limits: Counter[str] = Counter()
    for each in priced.sites:
        limits[each.ceiling.bound_by] += each.site.block.count * each.ceiling.time_ns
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


def _streams(items: list[Item]) -> tuple[doc.Stream, ...]:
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
