"""Estimate one deployment's latency and throughput, at each concurrency."""

import shlex
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict, replace

from met.commands.estimate import document as doc
from met.engines.settings import Settings, check_positive, format_setting
from met.errors import MetError
from met.findings import Finding, gravest_first, texts_of, verdict_of
from met.planner.checks import check, runs_and_fits
from met.planner.deployment import Deployment
from met.planner.plan import step_of
from met.serving.load import REQUESTS_PER_CLIENT, Load, Targets
from met.serving.server import ServingEstimate
from met.workspace import Subject


def check_targets(targets: Targets) -> None:
    check_positive("--tpot-ms", targets.tpot_ms)
    check_positive("--ttft-ms", targets.ttft_ms)


def acceptance_of(settings: Settings, acceptance: float | None) -> float:
    """No acceptance is assumed for the user, as it decides what speculation gains."""
    if bool(settings.draft_tokens) != (acceptance is not None):
        raise MetError(
            "--draft-tokens and --acceptance go together",
            field="--acceptance" if acceptance is not None else "--draft-tokens",
            fix="give both, such as --draft-tokens 2 --acceptance 0.7, or neither",
        )
    return acceptance or 0.0


def settings_for(settings: Settings, load: Load) -> Settings:
    """A server for this load: as long as its requests, unless a length was given."""
    if 0 < (settings.max_model_len or 0) < load.tokens:
        raise MetError(
            f"is {settings.max_model_len:,}, and a request has {load.tokens:,} tokens",
            field="--max-model-len",
            fix="raise it, or shorten --input-tokens or --output-tokens",
        )
    return replace(settings, max_model_len=settings.max_model_len or load.tokens)


def estimate_model(
    subject: Subject, device: str, loads: Sequence[Load], targets: Targets
) -> doc.EstimateDocument | doc.SweepDocument:
    """The loads differ only in their concurrency."""
    check_targets(targets)
    planner, load = subject.planner(device), loads[0]
    deployment = planner.with_enough_states(planner.deploy(settings_for(subject.settings, load)))
    plans = (
        deployment.plan("decode", step_of("decode", 1, load.input_tokens)),
        deployment.plan("prefill", step_of("prefill", load.prefill_tokens, load.input_tokens)),
    )
    shared = (
        *subject.findings,
        *_assumptions(deployment, subject.settings, load),
        *check(planner, deployment, *plans),
    )
    server, (runs, fits) = subject.workspace.server(deployment), runs_and_fits(shared)

    def point(load: Load) -> doc.Point:
        estimate = ServingEstimate(
            concurrency=load.concurrency, fits=fits, runs=runs, basis="roofline"
        )
        if runs and fits:
            estimate = server.estimate(load)
        findings = gravest_first((*estimate.findings, *_doubts(estimate, load, runs), *shared))
        return doc.Point(
            **asdict(replace(estimate, findings=findings, notes=texts_of(findings))),
            verdict=verdict_of(findings),
            meets_targets=None if targets == Targets() else estimate.meets(targets),
            check_command=check_command(deployment, load),
        )

    points, model, layout = tuple(map(point, loads)), planner.model, deployment.circuit.layout
    setup = doc.ServerSummary(
        checkpoint=model.checkpoint,
        guessed=model.guessed,
        device=deployment.device.id,
        engine=deployment.catalog.engine,
        gpus=layout.gpus,
        layout=layout,
        kv_format=deployment.circuit.kv_format,
        max_model_len=deployment.memory.limits.max_model_len,
    )
    facts = doc.LoadFacts.of(load, subject.settings)
    if len(points) == 1:
        return doc.EstimateDocument(**asdict(points[0]), setup=setup, load=facts, targets=targets)
    found = gravest_first(finding for one in points for finding in one.findings)
    return doc.SweepDocument(
        setup, facts, targets, points, texts_of(found), verdict_of(found), found
    )


def check_command(deployment: Deployment, load: Load) -> str:
    """The benchmark that the estimate predicts. `met cost` reads the file that it saves."""
    circuit, settings = deployment.circuit, deployment.settings
    described = {
        "device": deployment.device.id,
        "engine": settings.engine,
        "tp": settings.tp,
        # The context is left out, since a run's own lengths imply it.
        **{name: value for name, value in settings.changed().items() if name != "max_model_len"},
        "moe_ep": circuit.layout.moe_ep if circuit.layout.moe_ep > 1 else None,
        "kv_format": circuit.kv_format,
        "prefix_tokens": load.prefix_tokens,
        "acceptance": load.acceptance,
        "equal_lengths": int(load.equal_lengths),
    }
    metadata = (f"{name}={format_setting(value)}" for name, value in described.items() if value)
    words = [
        *("vllm", "bench", "serve", "--model", circuit.model.checkpoint),
        *("--dataset-name", "random"),
        *("--random-input-len", load.prefill_tokens, "--random-output-len", load.output_tokens),
        *(("--random-prefix-len", load.prefix_tokens) if load.prefix_tokens else ()),
        *(() if load.equal_lengths else ("--random-range-ratio", 0.1)),
        *("--max-concurrency", load.concurrency),
        *("--num-prompts", REQUESTS_PER_CLIENT * load.concurrency, "--ignore-eos", "--save-result"),
        *("--metadata", *metadata),
    ]
    return shlex.join(map(str, words))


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
    if asked.max_model_len is None:
        varied = "" if load.equal_lengths else " The check's longest requests need 10% more."
        text = f"--max-model-len is taken to be {load.tokens:,}, the length of a request.{varied}"
        yield Finding("context_assumed", "assumed", text)
    if (seqs := deployment.settings.max_num_seqs) != asked.max_num_seqs:
        yield Finding(
            "max_num_seqs_assumed",
            "assumed",
            f"--max-num-seqs is taken to be {seqs}. {deployment.catalog.engine} will not start "
            "with its default, as the cache has only that many blocks for recurrent states.",
        )
    if load.output_tokens == 1:
        text = "A reply of one token has no later tokens, so only the time to the first one counts."
        yield Finding("one_token_reply", "info", text)
    if load.prefix_tokens and deployment.memory.fullest.pool.recurrent:
        text = "The engine is taken to cache the prefix's recurrent state, which not all do."
        yield Finding("state_prefix_assumed", "assumed", text)
    if asked.draft_tokens and deployment.circuit.model.draft is None:
        text = "This model has no MTP head, so its drafts are taken to be free, as n-grams are."
        yield Finding("no_draft_head", "assumed", text)
