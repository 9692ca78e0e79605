"""Plan one step of one deployment, from its kernels to its time."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from met.commands.plan import document as doc
from met.commands.plan.parts import groups_of, memory_of, route_of, streams_of, time_of
from met.cost.plan_pricing import price_plan
from met.engines.settings import MAX_DRAFT_TOKENS
from met.findings import Finding, gravest_first, sentence, texts_of, verdict_of
from met.formats import Mode
from met.planner.checks import check, runs_and_fits
from met.planner.deployment import Deployment
from met.planner.plan import DEFAULT_CONTEXT_TOKENS, DEFAULT_ROWS, Plan, digest, step_of
from met.planner.planner import Planner
from met.serving.plan_step import time_plan
from met.timeline.events import Span
from met.timeline.scheduler import step_tree
from met.timeline.stream import Item
from met.workspace import Subject


class StepChoice(Struct, frozen=True):
    """The step that a plan shows. What is None follows from the rest."""

    mode: Mode | None = None
    rows: int | None = None
    context_tokens: int | None = None

    def resolved(self, max_model_len: int = DEFAULT_CONTEXT_TOKENS) -> tuple[Mode, int, int]:
        mode, rows, tokens = self.mode or "decode", self.rows, self.context_tokens
        if rows is None:
            rows = tokens if mode == "prefill" and tokens else DEFAULT_ROWS[mode]
        if tokens is None:
            tokens = rows if mode == "prefill" else min(DEFAULT_CONTEXT_TOKENS, max_model_len)
        return "multi_seq" if mode == "decode" and rows > 1 else mode, rows, tokens


class PlanResult(Struct, frozen=True):
    document: doc.PlanDocument
    items: list[Item]

    def timeline(self) -> Span:
        return step_tree(self.items)


def plan_model(
    subject: Subject, device: str, shown: StepChoice, *, grow: bool = False
) -> PlanResult:
    """With `grow`, a deployment that does not fit gives way to the smallest one that does."""
    planner, settings = subject.planner(device), subject.settings
    mode, rows, _ = shown.resolved()
    if mode in ("verify", "draft") and planner.model.draft and not settings.draft_tokens:
        drafts = rows - 1 if mode == "verify" else 1
        settings = replace(settings, draft_tokens=min(max(drafts, 1), MAX_DRAFT_TOKENS))
    deployment = planner.deploy(settings)
    if grow:
        if not deployment.memory.fits:
            deployment = next(planner.larger(deployment), deployment)
        deployment = planner.with_enough_states(deployment)
    return _plan_deployment(subject, planner, deployment, shown)


def _plan_deployment(
    subject: Subject, planner: Planner, deployment: Deployment, shown: StepChoice
) -> PlanResult:
    workspace, model, device = subject.workspace, planner.model, deployment.device
    circuit, limits, roofline = deployment.circuit, deployment.memory.limits, device.roofline
    mode, rows, context_tokens = shown.resolved(limits.max_model_len)
    plan = deployment.plan(mode, step_of(mode, rows, context_tokens))
    arms, pricer = deployment.arms(plan), workspace.pricer(deployment)
    priced = price_plan(plan, pricer, graph=deployment.replays_graph(mode, plan.step))
    timed = time_plan(priced, deployment, pricer, workspace.serving)
    target = workspace.catalogs.target(model, device)
    found = [*subject.findings, *_step_findings(plan, deployment)]
    found += [*check(planner, deployment, plan), *timed.findings]
    if note := target.note:
        found.append(Finding("target_note", "info", sentence(note)))
    findings = gravest_first(found)
    runs, fits = runs_and_fits(findings)
    memory, parameters = (
        memory_of(planner, deployment, fits=fits),
        planner.circuits(deployment.settings).whole.parameters(),
    )
    document = doc.PlanDocument(
        digest=digest(plan, arms),
        engine=deployment.catalog.engine,
        target=target.name,
        precision=deployment.settings.precision,
        runs=runs,
        model=doc.ModelFacts(model.checkpoint, model.architecture, parameters, model.guessed),
        device=doc.DeviceFacts(
            device.id,
            device.arch,
            roofline.basis,
            roofline.dram_gb_per_s,
            {str(name): rate for name, rate in roofline.peak_tflops.items()},
        ),
        layout=circuit.layout,
        step=doc.StepFacts(mode, plan.step.rows, plan.step.batches[0].context_tokens, priced.graph),
        server=doc.ServerFacts(
            circuit.kv_format,
            limits.utilization,
            limits.max_model_len,
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
        ),
        groups=groups_of(priced, pricer),
        routes=tuple(map(route_of, arms)),
        memory=memory,
        time=time_of(priced, timed),
        streams=streams_of(timed.items)
        if circuit.layout.gpus > 1 or memory.offloaded_bytes
        else (),
        notes=texts_of(findings),
        verdict=verdict_of(findings),
        findings=findings,
    )
    return PlanResult(document, timed.items)


def _step_findings(plan: Plan, deployment: Deployment) -> Iterator[Finding]:
    memory, batch = deployment.memory, plan.step.batches[0]
    if memory.fits and memory.concurrency(batch.context_tokens, batch.new_tokens) < batch.sequences:
        text = "The step shown holds more tokens than the cache does."
        yield Finding("step_beyond_cache", "info", text)
    if batch.context_tokens > memory.limits.max_model_len:
        yield Finding("step_too_long", "info", "The step shown is longer than --max-model-len.")
    if plan.circuit.layout.dp > 1:
        text = "Rows, cache and concurrency are those of one data-parallel rank."
        yield Finding("figures_of_one_rank", "info", text)
    if plan.mode == "verify" and plan.circuit.model.draft is None:
        text = "This model has no MTP head, so its drafts must come from elsewhere."
        yield Finding("no_draft_head", "assumed", text)
    if plan.step.rows > 1 and any(site.node.op.kind == "moe" for site in plan.sites):
        text = "The roofline takes routing to be even; skewed routing reads fewer experts."
        yield Finding("routing_even", "assumed", text, brief="routing to experts is even")
