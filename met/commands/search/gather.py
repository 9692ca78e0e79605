"""Gather what a search found into its report."""

from collections.abc import Iterator, Mapping
from math import ceil

from msgspec import Struct
from msgspec.structs import asdict

from met.checkpoint.model import Model
from met.commands.estimate.document import LoadFacts
from met.commands.search import document as doc
from met.engines.launchers import launch_command
from met.engines.settings import Settings
from met.planner.deployment import Deployment
from met.planner.notes import device_notes, engine_notes
from met.serving.load import Load, Targets
from met.serving.search import OperatingPoint
from met.serving.search_pools import PoolPair, ServerPool
from met.serving.server import Server, ServingEstimate


class Question(Struct, frozen=True):
    checkpoint: str  # as it was given, which is how the commands name it
    revision: str | None
    settings: Settings
    load: Load
    targets: Targets
    max_gpus: int
    named_devices: bool
    requests_per_s: float | None
    prices: Mapping[str, float]  # by device id: those given, over the tree's

    def cost(self, found: OperatingPoint) -> float | None:
        """Of a million output tokens."""
        price = self.prices.get(found.server.deployment.device.id)
        return None if price is None else price * 1e6 / (3600 * found.rate)


class Answer(Struct, frozen=True):
    model: Model
    engine: str
    deployments: int
    found: list[OperatingPoint]  # best first
    nearest: OperatingPoint | None  # when none was found
    pools: PoolPair | None  # on the best one's device
    curves: list[tuple[Server, list[ServingEstimate]]]


def search_document(question: Question, answer: Answer) -> doc.SearchDocument:
    load, found, nearest = question.load, answer.found, answer.nearest
    return doc.SearchDocument(
        checkpoint=answer.model.checkpoint,
        guessed=answer.model.guessed,
        engine=answer.engine,
        load=LoadFacts.of(load),
        targets=question.targets,
        ranked_by="cost_per_million_tokens" if question.prices else "tokens_per_s_per_gpu",
        deployments=answer.deployments,
        candidates=tuple(_candidate(each, question) for each in found),
        nearest=_candidate(nearest, question) if nearest else None,
        limited_by=_limit(nearest, question.targets) if nearest else None,
        separate_pools=_pools(answer.pools, found[0], load) if answer.pools else None,
        frontier=tuple(_frontier(*each) for each in answer.curves),
        notes=tuple(dict.fromkeys((*_notes(question, answer), *_doubts(answer)))),
    )


def _layout_words(deployment: Deployment) -> str:
    settings = deployment.settings
    sizes = {"tp": settings.tp, "pp": settings.pp, "dp": settings.dp}
    words = [f"{name}{size}" for name, size in sizes.items() if size > 1] or ["tp1"]
    if settings.expert_parallel:
        words.append("ep")
    if settings.kv_dtype != "auto":
        words.append(f"{settings.kv_dtype}-kv")
    return " ".join(words)


def _candidate(found: OperatingPoint, question: Question) -> doc.Candidate:
    deployment, estimate = found.server.deployment, found.estimate
    settings, limits, cost = deployment.settings, deployment.memory.limits, question.cost(found)
    risk = replicas = None
    if wanted_per_s := question.requests_per_s:
        replicas = ceil(wanted_per_s / (estimate.requests_per_s or 1e-6))
    if found.at_risk:
        bounded = estimate.meets(question.targets)
        risk = f"the basis is {estimate.basis}" if bounded else "the bound misses a target"
    return doc.Candidate(
        **asdict(estimate),
        device=deployment.device.id,
        gpus=deployment.circuit.layout.gpus,
        tp=settings.tp,
        pp=settings.pp,
        dp=settings.dp,
        expert_parallel=settings.expert_parallel,
        kv_dtype=settings.kv_dtype,
        max_model_len=limits.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        layout=_layout_words(deployment),
        at_risk=found.at_risk,
        risk=risk,
        cost_per_million_tokens=None if cost is None else round(cost, 6),
        replicas=replicas,
        command=launch_command(
            deployment.catalog.timings, question.checkpoint, settings, question.revision
        ),
    )


def _limit(nearest: OperatingPoint, targets: Targets) -> str:
    it = nearest.estimate
    slow_tokens = targets.tpot_ms and it.overshoot(targets) == (it.tpot_ms or 0) / targets.tpot_ms
    name, time_ms, parts = (
        ("TPOT", it.tpot_ms, it.tpot_parts_ms)
        if slow_tokens
        else ("TTFT", it.ttft_ms, it.ttft_parts_ms)
    )
    part, part_ms = max(asdict(parts).items(), key=lambda each: each[1]) if parts else ("", 0)
    return f"{name} is {time_ms:,.1f} ms, and {part_ms:,.1f} ms of it is {part.replace('_', ' ')}."


def _pools(pools: PoolPair, best: OperatingPoint, load: Load) -> doc.SeparatePools:
    def facts(pool: ServerPool, servers: int) -> doc.PoolFacts:
        return doc.PoolFacts(servers, pool.gpus, _layout_words(pool.server.deployment))

    return doc.SeparatePools(
        device=best.server.deployment.device.id,
        calibrated=False,
        gpus=pools.gpus,
        prefill=facts(pools.prefill, pools.prefill_servers),
        decode=facts(pools.decode, pools.decode_servers),
        decode_concurrency=pools.decode.concurrency,
        transfer_ms=round(pools.transfer_ms, 3),
        ttft_ms=round(pools.prefill.phase.time_ms + pools.transfer_ms, 3),
        tpot_ms=pools.decode.phase.time_ms,
        tokens_per_s_per_gpu=round(pools.requests_per_s * load.output_tokens / pools.gpus, 3),
        shared_tokens_per_s_per_gpu=best.rate,
    )


def _frontier(server: Server, curve: list[ServingEstimate]) -> doc.Frontier:
    keys = doc.FrontierPoint.__struct_fields__
    points = (
        doc.FrontierPoint(*(getattr(each, key) for key in keys)) for each in curve if each.runs
    )
    return doc.Frontier(
        server.deployment.device.id, _layout_words(server.deployment), tuple(points)
    )


def _notes(question: Question, answer: Answer) -> Iterator[str]:
    settings, load, max_gpus = question.settings, question.load, question.max_gpus
    deployments, listed = answer.deployments, [each.server.deployment for each in answer.found]
    if not deployments:
        yield (
            f"No layout of up to {max_gpus} GPUs both fits and has kernels. Raise "
            "--max-gpus, or see why with `met plan`."
        )
        return
    yield (
        f"Times are means in ms, and each bound holds {100 * (1 - load.alpha):g}% of "
        f"the time. {deployments:,} deployments of up to {max_gpus} GPUs were compared."
    )
    if question.prices:
        yield "Cost is for a million output tokens." + (
            "" if question.named_devices else " Only the devices that have a price were searched."
        )
    if settings.max_model_len is None:
        yield f"Commands allow {load.tokens:,} tokens; --max-model-len allows more."
    if any(each.settings.kv_dtype == "fp8" for each in listed):
        yield "An FP8 cache changes the model's output a little; --kv-dtype auto rules it out."
    if settings.weights or settings.precision == "recipe" or load.draft_tokens:
        yield "Commands neither quantise the checkpoint nor turn speculation on."
    if any(each.circuit.layout.gpus > each.device.gpus_per_node for each in listed):
        yield "A layout that spans nodes also needs the engine's own multi-node flags."


def _doubts(answer: Answer) -> Iterator[str]:
    """What the deployment that is put forward leans on."""
    best = answer.found[0] if answer.found else answer.nearest
    if best is None:
        yield from answer.model.notes
        return
    deployment = best.server.deployment
    name = f"{deployment.device.id}, {_layout_words(deployment)}"
    yield from (f"{name}: {note}" for note in best.estimate.notes)
    yield from engine_notes(deployment)
    yield from deployment.circuit.model.notes
    yield from device_notes(deployment)
