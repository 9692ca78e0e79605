"""Estimate a service's latency and throughput, under one load or at several concurrencies."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from met.commands.estimate import document as doc
from met.commands.estimate.benchmark import TRACE_FILE, check_command
from met.commands.estimate.loads import LoadFlags, PoolFlags, pools_of, settings_for
from met.engines.settings import MAX_GPUS, Settings
from met.errors import MetError
from met.findings import Finding, gravest_first, texts_of, verdict_of
from met.planner.checks import check, runs_and_fits
from met.planner.deployment import Deployment
from met.planner.plan import step_of
from met.progress import Progress, silent
from met.serving.estimate import ServingEstimate
from met.serving.estimator import Estimator
from met.serving.load import LENGTH_SPREAD, Load, Targets
from met.serving.run import Run
from met.workspace import Subject

_MOST_GPUS = 16 * MAX_GPUS


class Question(Struct, frozen=True):
    flags: LoadFlags
    targets: Targets
    prefill: str | None = None
    decode: str | None = None
    concurrencies: Sequence[int] = ()  # With several, each takes the place of the load's own.
    trace_file: str | None = None  # The benchmark's copy of a trace is written here.


class Answer(Struct, frozen=True):
    document: doc.EstimateDocument | doc.SweepDocument
    load: Load
    run: Run | None  # This is the last point's, if the service starts.
    estimator: Estimator


def estimate_model(
    subject: Subject, device: str, question: Question, progress: Progress = silent
) -> Answer:
    targets, (load, read) = question.targets, question.flags.load(subject)
    decode, prefill = pools_of(subject.settings, question.prefill, question.decode)
    deployment, findings = _deploy(subject, device, decode, load, "Decode" if prefill else "")
    sender = None
    if prefill:
        sender, more = _deploy(subject, device, prefill, load, "Prefill")
        findings += [*more, *_pool_findings(sender, deployment)]
    context_tokens = min(
        each.memory.limits.max_model_len for each in (deployment, sender or deployment)
    )
    load = load.within(context_tokens)
    shared = (*subject.findings, *read, *_load_findings(question, load), *findings)
    runs, fits = runs_and_fits(shared)
    fits = fits and (bool(load.traffic) or load.tokens <= context_tokens)
    estimator = Estimator(
        subject.workspace.server(deployment),
        subject.workspace.server(sender) if sender else None,
        workers=decode.workers,
        prefill_workers=prefill.workers if prefill else 0,
        progress=progress,
    )
    if (gpus := estimator.gpus * load.replicas) > _MOST_GPUS:
        cause = f"comes to {gpus:,} GPUs, over the limit of {_MOST_GPUS:,}"
        raise MetError(cause, field="--replicas", fix="estimate a share of the fleet and its load")

    points, run = [], None
    rates: dict[str, float] = {}  # These are the same at every concurrency.
    for clients in question.concurrencies or [load.concurrency]:
        load = replace(load, concurrency=clients)
        estimate = ServingEstimate(concurrency=clients, fits=fits, runs=runs, basis="roofline")
        if runs and fits and (load.image_tokens or not load.images):
            outcome = estimator.outcome(load, targets)
            estimate, run = outcome.estimate, outcome.run
        if estimate.latency:
            rates = rates or {
                "peak_requests_per_s": estimator.peak_requests_per_s(load),
                "capacity_requests_per_s": estimator.capacity_requests_per_s(load, targets),
            }
        found = gravest_first((*estimate.findings, *_doubts(estimate, load, runs), *shared))
        point = doc.Point(
            **asdict(replace(estimate, findings=found, notes=texts_of(found), **rates)),
            verdict=verdict_of(found),
            meets_targets=estimate.meets(targets) if targets else None,
            check_command=check_command(deployment, load, question.trace_file or TRACE_FILE),
        )
        points.append(point)

    model = deployment.circuit.model
    setup = doc.ServerSummary(
        checkpoint=model.checkpoint,
        guessed=model.guessed,
        device=deployment.device.id,
        engine=deployment.catalog.engine,
        gpus=gpus,
        layout=deployment.circuit.layout,
        kv_format=deployment.circuit.kv_format,
        max_model_len=context_tokens,
        prefill=doc.PoolSummary(prefill.workers, sender.circuit.layout)
        if prefill and sender
        else None,
        decode=doc.PoolSummary(decode.workers, deployment.circuit.layout) if prefill else None,
    )
    facts = doc.LoadFacts.of(load, subject.settings)
    if len(points) == 1:
        single = doc.EstimateDocument(**asdict(points[0]), setup=setup, load=facts, targets=targets)
        return Answer(single, load, run, estimator)
    found = gravest_first(finding for point in points for finding in point.findings)
    sweep = doc.SweepDocument(
        setup, facts, targets, (*points,), texts_of(found), verdict_of(found), found
    )
    return Answer(sweep, load, run, estimator)


def _deploy(
    subject: Subject, device: str, pool: PoolFlags, load: Load, role: str
) -> tuple[Deployment, list[Finding]]:
    planner = subject.planner(device)
    settings = settings_for(pool.settings, load, planner.model)
    try:
        deployment = planner.with_enough_states(planner.deploy(settings))
    except MetError as error:
        raise (error.at(field=f"--{role.lower()}") if role else error) from None
    plans = (
        deployment.plan("decode", step_of("decode", 1, load.input_tokens)),
        deployment.plan("prefill", step_of("prefill", load.prefill_tokens, load.input_tokens)),
    )
    findings = [*_assumptions(deployment, pool.settings, load)]
    for finding in check(planner, deployment, *plans):
        named = role and finding.level == "refused"
        findings.append(replace(finding, text=f"{role} pool: {finding.text}") if named else finding)
    return deployment, findings


def _pool_findings(sender: Deployment, receiver: Deployment) -> Iterator[Finding]:
    if (sent := sender.circuit.kv_format) != (received := receiver.circuit.kv_format):
        cause = f"has a {sent} cache, which a decode pool with a {received} cache cannot take"
        raise MetError(cause, field="--prefill", fix="give both pools the same --kv-dtype")
    text = (
        "Workers are taken to fill their nodes in turn, and every cache to cross the link between "
        "the first GPU and the last."
    )
    yield Finding("pool_placement_assumed", "assumed", text)


def _load_findings(question: Question, load: Load) -> Iterator[Finding]:
    if load.length_spread < LENGTH_SPREAD:
        text = (
            f"Lengths vary by {100 * load.spread:g}% here and in the check, not by the usual "
            f"{100 * LENGTH_SPREAD:g}%, so that every request fits the context."
        )
        yield Finding("lengths_narrowed", "assumed", text)
    if load.output_tokens == 1:
        text = "A reply of one token has no later tokens, so only the time to the first one counts."
        yield Finding("one_token_reply", "info", text)
    if load.traffic and not question.trace_file:
        text = f"The check replays {TRACE_FILE}; write it with --benchmark-trace {TRACE_FILE}."
        yield Finding("check_needs_trace", "info", text)


def _doubts(estimate: ServingEstimate, load: Load, checked_to_run: bool) -> Iterator[Finding]:
    if checked_to_run and not estimate.runs:
        text = "It does not run: some op has no kernel at the batch size of this load."
        yield Finding("no_kernel", "refused", text, "See which with `met plan --rows`.")
    if estimate.bound_level is not None and estimate.bound_level < 1 - load.alpha - 1e-9:
        yield Finding(
            "bound_level_lower",
            "assumed",
            f"There are too few calibrated runs for a {100 * (1 - load.alpha):g}% bound; this one "
            f"holds {100 * estimate.bound_level:g}% of the time.",
        )


def _assumptions(deployment: Deployment, asked: Settings, load: Load) -> Iterator[Finding]:
    limits = deployment.memory.limits
    if asked.max_model_len is None:
        covers = limits.max_model_len >= load.longest_tokens
        reason = "the length of the longest request" if covers else "the most that it can be"
        text = f"--max-model-len is taken to be {limits.max_model_len:,}, {reason}."
        yield Finding("context_assumed", "assumed", text)
    if (seqs := deployment.settings.max_num_seqs) != asked.max_num_seqs:
        yield Finding(
            "max_num_seqs_assumed",
            "assumed",
            f"--max-num-seqs is taken to be {seqs}. {deployment.catalog.engine} will not start "
            "with its default, as the cache has only that many blocks for recurrent states.",
        )
    shares = load.prefix_tokens or (load.traffic and load.traffic.block_ids)
    if shares and not limits.prefix_caching:
        text = "Prefix caching is off on this server, so every prompt is computed whole."
        fix = "Add --enable-prefix-caching."
        yield Finding("prefix_caching_off", "info", text, fix, "enable_prefix_caching")
    elif shares and deployment.memory.fullest.pool.recurrent:
        text = "The engine is taken to cache the prefix's recurrent state, which not all do."
        yield Finding("state_prefix_assumed", "assumed", text)
    if asked.draft_tokens and deployment.circuit.model.draft is None:
        text = "This model has no MTP head, so its drafts are taken to be free, as n-grams are."
        yield Finding("no_draft_head", "assumed", text)
