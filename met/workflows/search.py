"""`met circuit search`: every device, layout and concurrency, best first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import ceil

from msgspec import Struct
from msgspec.structs import asdict, replace

from met.checkpoint.model import Model
from met.circuit.layout import LayoutRefused
from met.errors import MetError
from met.hardware.device import Device
from met.planner.deployment import Deployment, deploy
from met.planner.launch import launch_command
from met.planner.settings import MAX_GPUS, Settings, check_positive, check_range
from met.report import search as doc
from met.report.estimate_document import LoadFacts, Targets
from met.serving.search import Found, Goal, curve, search_device
from met.serving.search_pools import Pool, best_pools
from met.serving.search_space import variants
from met.serving.server import Server
from met.workflows.estimate import settings_for
from met.workflows.workspace import Workspace

_FRONTIERS = 4


class Scope(Struct, frozen=True):
    devices: tuple[str, ...] = ()  # none means every GPU, or every one with a price
    max_gpus: int = 8  # of one replica
    prices: Mapping[str, float] = {}  # for one GPU and hour, by device
    requests_per_s: float | None = None
    top: int = 3  # candidates for each device, of those that hold and of those at risk
    fixed: frozenset[str] = frozenset()  # settings that the search may not vary


def search_model(
    workspace: Workspace,
    checkpoint: str,
    settings: Settings,
    goal: Goal,
    scope: Scope,
    revision: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> doc.SearchDocument:
    _check(settings, goal, scope)
    prices = _prices(workspace, scope)
    devices = _devices(workspace, scope, prices)
    model = workspace.model(checkpoint, settings, revision)
    base = settings_for(settings, goal.load)
    found: list[Found] = []
    misses: list[Found] = []
    tried: dict[str, list[Server]] = {}
    for device in devices:
        tried[device.id] = list(servers_of(workspace, model, device, base, scope))
        shortlist = search_device(tried[device.id], goal, scope.top)
        found += shortlist.best()
        misses += [shortlist.nearest] if shortlist.nearest else []
        progress(len(tried), len(devices))

    def candidate(each: Found) -> doc.Candidate:
        return _candidate(each, goal, checkpoint, revision, prices, scope.requests_per_s)

    def rank(each: Found) -> tuple[bool, float, float]:
        cost = _cost(each, prices)
        return each.at_risk, float("inf") if cost is None else cost, -each.rate

    found.sort(key=rank)
    nearest = (
        None if found else min(misses, key=lambda it: goal.overshoot(it.estimate), default=None)
    )
    leaders = {each.server.deployment.device.id: each for each in reversed(found)}
    leading = sorted(leaders.values(), key=rank)[:_FRONTIERS] or ([nearest] if nearest else [])
    deployments = sum(map(len, tried.values()))
    return doc.SearchDocument(
        checkpoint=model.checkpoint,
        engine=workspace.catalog(settings.engine, model, devices[0]).engine,
        load=LoadFacts(*(getattr(goal.load, name) for name in LoadFacts.__struct_fields__)),
        targets=Targets(goal.tpot_ms, goal.ttft_ms),
        ranked_by="cost_per_million_tokens" if prices else "tokens_per_s_per_gpu",
        deployments=deployments,
        candidates=tuple(map(candidate, found)),
        nearest=candidate(nearest) if nearest else None,
        limited_by=_limit(nearest, goal) if nearest else None,
        separate_pools=_pools(found[0], tried, goal, scope.max_gpus) if found else None,
        frontier=tuple(_frontier(each.server, goal) for each in leading),
        notes=(*_notes(settings, goal, scope, prices, found, deployments), *model.notes),
    )


def servers_of(
    workspace: Workspace,
    model: Model,
    device: Device,
    base: Settings,
    scope: Scope,
) -> Iterator[Server]:
    """The variants that the engine starts: it takes the layout, has kernels, and they fit."""
    catalog, circuits = workspace.catalog(base.engine, model, device), workspace.circuits(model)
    least_bytes = circuits.whole(model).weight_bytes() - base.offload_gib * 2**30 * scope.max_gpus
    for settings in variants(model, device, base, scope.fixed, scope.max_gpus):
        if least_bytes > settings.tp * settings.pp * settings.dp * device.memory_bytes:
            continue
        try:
            it = deploy(model, device, catalog, settings, workspace.overhead, circuits)
        except LayoutRefused:
            continue
        if not (it.runs and it.memory.fits):
            continue
        slots = it.memory.state_slots
        if slots and slots < it.memory.limits.max_num_seqs and it.memory.limits.graph_rows:
            if base.max_num_seqs:
                continue
            capped = replace(settings, max_num_seqs=slots)
            it = deploy(model, device, catalog, capped, workspace.overhead, circuits)
        yield workspace.server(it)


def _check(settings: Settings, goal: Goal, scope: Scope) -> None:
    check_positive("--tpot-ms", goal.tpot_ms)
    check_positive("--ttft-ms", goal.ttft_ms)
    check_positive("--requests-per-s", scope.requests_per_s)
    check_range("--max-gpus", scope.max_gpus, 1, MAX_GPUS)
    check_range("--top", scope.top, 1, 1000)
    if (gpus := settings.tp * settings.pp * settings.dp) > scope.max_gpus:
        cause = f"is {scope.max_gpus}, but --tp, --pp and --dp ask for {gpus} GPUs"
        raise MetError(cause, field="--max-gpus", fix="raise it, or drop those flags")


def _prices(workspace: Workspace, scope: Scope) -> dict[str, float]:
    registry = workspace.registry
    given: dict[str, float] = {}
    for name, price in scope.prices.items():
        check_positive("--price", price)
        if given.setdefault(registry.device(name).id, price) != price:
            raise MetError(f"gives {name} two prices", field="--price", fix="keep one")
    stored = {it.id: it.price_per_hour for it in registry.devices.values() if it.price_per_hour}
    return stored | given


def _devices(workspace: Workspace, scope: Scope, prices: Mapping[str, float]) -> list[Device]:
    registry = workspace.registry
    gpus = [name for name, each in registry.devices.items() if each.tensor_core is None]
    named = [registry.device(name).id for name in scope.devices] or list(prices) or gpus
    return [device for name, device in registry.devices.items() if name in named]


def _cost(found: Found, prices: Mapping[str, float]) -> float | None:
    price = prices.get(found.server.deployment.device.id)
    return None if price is None else price * 1e6 / (3600 * found.rate)


def _layout_words(deployment: Deployment) -> str:
    it = deployment.settings
    sizes = [
        f"{name}{size}" for name, size in (("tp", it.tp), ("pp", it.pp), ("dp", it.dp)) if size > 1
    ]
    cache = [f"{it.kv_dtype}-kv"] * (it.kv_dtype != "auto")
    return " ".join((sizes or ["tp1"]) + ["ep"] * it.expert_parallel + cache)


def _candidate(
    found: Found,
    goal: Goal,
    checkpoint: str,
    revision: str | None,
    prices: Mapping[str, float],
    requests_per_s: float | None,
) -> doc.Candidate:
    deployment, estimate = found.server.deployment, found.estimate
    settings, limits, cost = deployment.settings, deployment.memory.limits, _cost(found, prices)
    risk = None
    if found.at_risk:
        bounded = estimate.meets(goal.tpot_ms, goal.ttft_ms)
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
        replicas=ceil(requests_per_s / (estimate.requests_per_s or 1e-6))
        if requests_per_s
        else None,
        command=launch_command(deployment.catalog.timings, checkpoint, settings, revision),
    )


def _limit(nearest: Found, goal: Goal) -> str:
    it = nearest.estimate
    slow_tokens = goal.tpot_ms and goal.overshoot(it) == (it.tpot_ms or 0) / goal.tpot_ms
    name, time_ms, parts = (
        ("TPOT", it.tpot_ms, it.tpot_parts_ms)
        if slow_tokens
        else ("TTFT", it.ttft_ms, it.ttft_parts_ms)
    )
    part, part_ms = max(asdict(parts).items(), key=lambda each: each[1]) if parts else ("", 0)
    return f"{name} is {time_ms:,.1f} ms, and {part_ms:,.1f} ms of it is {part.replace('_', ' ')}."


def _pools(
    best: Found, tried: Mapping[str, Sequence[Server]], goal: Goal, max_gpus: int
) -> doc.SeparatePools | None:
    def facts(pool: Pool, servers: int) -> doc.PoolFacts:
        return doc.PoolFacts(servers, pool.gpus, _layout_words(pool.server.deployment))

    device = best.server.deployment.device.id
    unstaged = [each for each in tried[device] if each.deployment.settings.pp == 1]
    if (pools := best_pools(unstaged, goal, max_gpus)) is None:
        return None
    return doc.SeparatePools(
        device=device,
        calibrated=False,
        gpus=pools.gpus,
        prefill=facts(pools.prefill, pools.prefill_servers),
        decode=facts(pools.decode, pools.decode_servers),
        decode_concurrency=pools.decode.concurrency,
        transfer_ms=round(pools.transfer_ms, 3),
        ttft_ms=round(pools.prefill.phase.time_ms + pools.transfer_ms, 3),
        tpot_ms=pools.decode.phase.time_ms,
        tokens_per_s_per_gpu=round(pools.requests_per_s * goal.load.output_tokens / pools.gpus, 3),
        shared_tokens_per_s_per_gpu=best.rate,
    )


def _frontier(server: Server, goal: Goal) -> doc.Frontier:
    keys = doc.FrontierPoint.__struct_fields__
    points = (
        doc.FrontierPoint(*(getattr(each, key) for key in keys))
        for each in curve(server, goal.load)
        if each.runs
    )
    return doc.Frontier(
        server.deployment.device.id, _layout_words(server.deployment), tuple(points)
    )


def _notes(
    settings: Settings,
    goal: Goal,
    scope: Scope,
    prices: Mapping[str, float],
    found: list[Found],
    deployments: int,
) -> Iterator[str]:
    if not deployments:
        yield (
            f"No layout of up to {scope.max_gpus} GPUs both fits and has kernels. Raise "
            "--max-gpus, or see why with `met plan`."
        )
        return
    yield (
        f"Times are means in ms, and each bound holds {100 * (1 - goal.load.alpha):g}% of "
        f"the time. {deployments:,} deployments of up to {scope.max_gpus} GPUs were compared."
    )
    if prices:
        yield "Cost is for a million output tokens." + (
            "" if scope.devices else " Only the devices that have a price were searched."
        )
    if settings.max_model_len is None:
        yield f"Commands allow {goal.load.tokens:,} tokens; --max-model-len allows more."
    if any(each.server.deployment.settings.kv_dtype == "fp8" for each in found):
        yield "An FP8 cache changes the model's output a little; --kv-dtype auto rules it out."
    if settings.weights or settings.precision == "recipe" or goal.load.draft_tokens:
        yield "Commands neither quantise the checkpoint nor turn speculation on."
    if any(
        each.server.deployment.circuit.layout.gpus > each.server.deployment.device.gpus_per_node
        for each in found
    ):
        yield "A layout that spans nodes also needs the engine's own multi-node flags."
