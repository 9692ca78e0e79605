"""Turn the runs that a search kept into its document."""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil

from msgspec import Struct
from msgspec.structs import asdict, replace

from met.commands.estimate.document import LoadFacts
from met.commands.search import document as doc
from met.engines.settings import Settings
from met.findings import Finding, gravest_first, texts_of, verdict_of
from met.planner.checks import check, model_findings
from met.planner.deployment import Deployment
from met.planner.planner import Planner
from met.planner.release_checks import launch_line
from met.serving.load import Targets
from met.serving.replica import Goal, Trial
from met.workspace import Subject

_FRONTIERS = 4
_POOLS_GAIN = 1.1  # Pools need a router and a fast link, which a smaller gain does not repay.


class Terms(Struct, frozen=True):
    prices: Mapping[str, float]
    requests_per_s: float | None
    max_gpus: int
    names_devices: bool


class Results(Struct, frozen=True):
    found: Sequence[Trial]  # The best is first.
    nearest: Trial | None
    pools: Trial | None
    deployments: int
    skipped_devices: Sequence[str]
    refusals: Sequence[Finding]


def search_document(
    subject: Subject,
    planner: Planner,
    goal: Goal,
    terms: Terms,
    results: Results,
    *,
    frontier: bool,
) -> doc.SearchDocument:
    found, nearest = results.found, results.nearest
    leaders: dict[str, Trial] = {}
    for trial in [nearest] if nearest else found:
        leaders.setdefault(trial.replica.deployment.device.id, trial)
    shown, best = list(leaders.values())[:_FRONTIERS], next(iter(leaders.values()), None)
    if best:
        findings = gravest_first((*subject.findings, *_findings(subject, terms, results, best)))
    else:
        text = f"No layout of up to {terms.max_gpus} GPUs both fits and has kernels."
        no_layout = Finding(
            "no_layout", "refused", text, "Raise --max-gpus, or see why with `met plan`."
        )
        cause = results.refusals[0] if results.refusals else no_layout
        findings = gravest_first((*subject.findings, cause, *model_findings(planner)))
    priced, unpriced = ("cost_per_million_tokens", "tokens_per_s_per_gpu")
    if goal.paced:
        priced, unpriced = "cost_per_hour", "fleet_gpus"
    return doc.SearchDocument(
        checkpoint=planner.model.checkpoint,
        guessed=planner.model.guessed,
        engine=(best.replica.deployment if best else planner).catalog.engine,
        load=LoadFacts.of(goal.load, subject.settings),
        targets=goal.targets,
        ranked_by=priced if terms.prices else unpriced,
        deployments=results.deployments,
        candidates=tuple(_candidate(subject, terms, trial) for trial in found),
        nearest=_candidate(subject, terms, nearest) if nearest else None,
        limited_by=_limit(nearest, goal.targets) if nearest else None,
        separate_pools=_pools(subject, terms, results.pools, best) if best else None,
        frontier=tuple(_frontier(subject, trial) for trial in shown if frontier),
        notes=texts_of(findings),
        verdict=verdict_of(findings),
        findings=findings,
    )


def _candidate(subject: Subject, terms: Terms, trial: Trial) -> doc.Candidate:
    deployment, estimate = trial.replica.deployment, trial.estimate
    settings, limits, gpus = deployment.settings, deployment.memory.limits, trial.replica.gpus
    replicas = trial.size if trial.replica.goal.paced else None
    if terms.requests_per_s:
        replicas = ceil(terms.requests_per_s / (estimate.requests_per_s or 1e-6))
    price = terms.prices.get(deployment.device.id)
    tokens_per_hour = 3600 * (estimate.tokens_per_s_per_gpu or 1e-6)
    return doc.Candidate(
        **asdict(estimate),
        device=deployment.device.id,
        engine=deployment.catalog.engine,
        gpus=gpus,
        tp=settings.tp,
        pp=settings.pp,
        dp=settings.dp,
        expert_parallel=settings.expert_parallel,
        kv_dtype=settings.kv_dtype,
        max_model_len=limits.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        layout=_layout_words(subject, deployment),
        at_risk=trial.risk is not None,
        risk=trial.risk,
        cost_per_million_tokens=price and round(price * 1e6 / tokens_per_hour, 6),
        replicas=replicas,
        fleet_gpus=replicas and replicas * gpus,
        cost_per_hour=round(price * replicas * gpus, 6) if price and replicas else None,
        command=_command(subject, deployment),
    )


def _command(subject: Subject, deployment: Deployment) -> str:
    stored = subject.workspace.model(subject.checkpoint, Settings(), subject.revision)
    return launch_line(deployment, stored, subject.checkpoint, subject.revision)


def _findings(subject: Subject, terms: Terms, results: Results, best: Trial) -> Iterator[Finding]:
    """What holds for the whole search, and then for the deployment that it puts forward."""
    goal, deployment = best.replica.goal, best.replica.deployment
    listed = [trial.replica.deployment for trial in results.found]
    times = f"at p{goal.targets.percentile:g}" if goal.targets.percentile else "means"
    texts = {
        "search_scope": f"Times are {times} in ms, and each bound holds "
        f"{100 * (1 - goal.load.alpha):g}% of the time. {results.deployments:,} deployments of up "
        f"to {terms.max_gpus} GPUs were compared."
    }
    if terms.prices:
        priced = "" if terms.names_devices else " Only the devices that have a price were searched."
        texts["cost_unit"] = f"Cost/M is for a million output tokens.{priced}"
    if results.skipped_devices:
        texts["devices_not_listed"] = (
            f"{len(results.skipped_devices)} devices that do no better than these are left out; "
            "--top or --device lists them."
        )
    if subject.settings.max_model_len is None:
        tokens = f"{deployment.memory.limits.max_model_len:,} tokens"
        texts["context_assumed"] = f"Commands allow {tokens}; --max-model-len sets another limit."
    if any(one.settings.kv_dtype != subject.settings.kv_dtype for one in listed):
        texts["fp8_cache_chosen"] = (
            "An FP8 cache changes the model's output a little; --kv-dtype auto rules it out."
        )
    if subject.settings.precision == "recipe":
        texts["command_incomplete"] = "Commands serve the checkpoint as it is, with no recipe."
    if any(one.circuit.layout.gpus > one.device.gpus_per_node for one in listed):
        texts["needs_multi_node_flags"] = (
            "A layout that spans nodes also needs the engine's multi-node flags; --emit adds them."
        )
    yield from (Finding(code, "info", text) for code, text in texts.items())
    name = f"{deployment.device.id}, {_layout_words(subject, deployment)}"
    yield from (replace(one, text=f"{name}: {one.text}") for one in best.estimate.findings)
    planner = replace(subject, settings=deployment.settings).planner(deployment.device.id)
    yield from check(planner, deployment)


def _layout_words(subject: Subject, deployment: Deployment) -> str:
    settings, asked = deployment.settings, subject.settings
    sizes = {"tp": settings.tp, "pp": settings.pp, "dp": settings.dp}
    words = [f"{name}{size}" for name, size in sizes.items() if size > 1] or ["tp1"]
    further = {
        "ep": settings.expert_parallel,
        f"{settings.kv_dtype}-kv": settings.kv_dtype != "auto",
        f"{settings.max_num_batched_tokens}-tok": (
            settings.max_num_batched_tokens != asked.max_num_batched_tokens
        ),
        f"{settings.max_num_seqs}-seq": settings.max_num_seqs != asked.max_num_seqs,
        settings.engine: settings.engine != asked.engine,
    }
    return " ".join(words + [word for word, applies in further.items() if applies])


def _limit(nearest: Trial, targets: Targets) -> str:
    estimate, (tpot_ms, ttft_ms) = nearest.estimate, nearest.times_ms
    if nearest.overshoot <= 1:
        return "Requests are sent faster than they can be served."
    name, time_ms, parts = (
        ("TPOT", tpot_ms, estimate.tpot_parts_ms)
        if targets.overshoot(tpot_ms, None) == nearest.overshoot
        else ("TTFT", ttft_ms, estimate.ttft_parts_ms)
    )
    part, part_ms = max(asdict(parts).items(), key=lambda pair: pair[1]) if parts else ("", 0)
    whole = "the mean" if targets.percentile else "it"
    cause = f"{part_ms:,.1f} ms of {whole} is {part.replace('_', ' ')}"
    return f"{name} is {time_ms:,.1f} ms, and {cause}."


def _pools(
    subject: Subject, terms: Terms, pools: Trial | None, best: Trial
) -> doc.SeparatePools | None:
    if not (pools and (prefill := pools.replica.prefill)):
        return None
    replica, whole = pools.replica, _candidate(subject, terms, pools)

    def facts(deployment: Deployment, servers: int) -> doc.PoolFacts:
        words, command = _layout_words(subject, deployment), _command(subject, deployment)
        return doc.PoolFacts(servers, deployment.circuit.layout.gpus, words, command)

    load, shared = replica.goal.load, _candidate(subject, terms, best)
    gain = best.cost / pools.cost
    if shared.fleet_gpus and whole.fleet_gpus:
        gain = shared.fleet_gpus / whole.fleet_gpus
    as_safe = not pools.risk or bool(best.risk)
    decoders = replica.workers * (pools.size if replica.goal.paced else 1)
    return doc.SeparatePools(
        device=whole.device,
        calibrated="pools" in prefill.server.calibration.spreads["tpot"],
        gpus=replica.gpus,
        prefill=facts(prefill.server.deployment, replica.prefill_workers),
        decode=facts(replica.deployment, replica.workers),
        decode_concurrency=ceil(whole.concurrency / decoders),
        transfer_ms=round(replica.estimator.service(load).transfer_ns(load.input_tokens) / 1e6, 3),
        ttft_ms=whole.ttft_ms or 0,
        tpot_ms=whole.tpot_ms or 0,
        tokens_per_s_per_gpu=whole.tokens_per_s_per_gpu or 0,
        shared_tokens_per_s_per_gpu=shared.tokens_per_s_per_gpu or 0,
        pays=not best.meets(True) or (as_safe and gain >= _POOLS_GAIN),
        candidate=whole,
    )


def _frontier(subject: Subject, leader: Trial) -> doc.Frontier:
    """Runs at some loads on either side of the leader's."""
    replica, keys = leader.replica, doc.FrontierPoint.__struct_fields__
    if replica.goal.paced:
        sizes = {2 * leader.size, leader.size}
    else:
        heavier = min(leader.size * 3 // 2 + 1, replica.client_counts[-1])
        sizes = {1, heavier, *(leader.size >> halvings or 1 for halvings in range(6))}
    estimates = (replica.trial(size).estimate for size in sorted(sizes))
    points = (
        doc.FrontierPoint(*(getattr(point, key) for key in keys))
        for point in estimates
        if point.runs
    )
    words = _layout_words(subject, replica.deployment)
    return doc.Frontier(replica.deployment.device.id, words, tuple(points))
