"""`met circuit search`: every device, layout and concurrency, best first."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model
from met.circuit.layout import LayoutRefused
from met.commands.estimate.build import check_targets, settings_for
from met.commands.search.document import SearchDocument
from met.commands.search.gather import Answer, Question, search_document
from met.engines.settings import MAX_GPUS, Settings, check_positive, check_range
from met.errors import MetError
from met.hardware.device import Device
from met.planner.deployment import deploy
from met.progress import Progress, silent
from met.serving.load import Load, Targets
from met.serving.search import OperatingPoint, curve, search_device, variants
from met.serving.search_pools import best_pools
from met.serving.server import Server
from met.workspace import Workspace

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
    load: Load,
    targets: Targets,
    scope: Scope,
    revision: str | None = None,
    progress: Progress = silent,
) -> SearchDocument:
    _check(settings, targets, scope)
    prices = _prices(workspace, scope)
    devices = _devices(workspace, scope, prices)
    model = workspace.model(checkpoint, settings, revision)
    question = Question(
        checkpoint=checkpoint,
        revision=revision,
        settings=settings,
        load=load,
        targets=targets,
        max_gpus=scope.max_gpus,
        named_devices=bool(scope.devices),
        requests_per_s=scope.requests_per_s,
        prices=prices,
    )
    base = settings_for(settings, load)
    found: list[OperatingPoint] = []
    misses: list[OperatingPoint] = []
    tried: dict[str, list[Server]] = {}
    for device in devices:
        tried[device.id] = list(servers_of(workspace, model, device, base, scope))
        shortlist = search_device(tried[device.id], load, targets, scope.top)
        found += shortlist.best()
        misses += [shortlist.nearest] if shortlist.nearest else []
        progress(len(tried), len(devices))

    def rank(each: OperatingPoint) -> tuple[bool, float, float]:
        cost = question.cost(each)
        return each.at_risk, float("inf") if cost is None else cost, -each.rate

    found.sort(key=rank)
    nearest = pools = None
    if found:
        beside_best = tried[found[0].server.deployment.device.id]
        unstaged = [each for each in beside_best if each.deployment.settings.pp == 1]
        pools = best_pools(unstaged, load, targets, scope.max_gpus)
    elif misses:
        nearest = min(misses, key=lambda each: each.estimate.overshoot(targets))
    leaders = {each.server.deployment.device.id: each for each in reversed(found)}
    leading = [nearest] if nearest else sorted(leaders.values(), key=rank)[:_FRONTIERS]
    answer = Answer(
        model=model,
        engine=workspace.catalogs.of(settings.engine, model, devices[0]).engine,
        deployments=sum(map(len, tried.values())),
        found=found,
        nearest=nearest,
        pools=pools,
        curves=[(each.server, list(curve(each.server, load))) for each in leading],
    )
    return search_document(question, answer)


def servers_of(
    workspace: Workspace,
    model: Model,
    device: Device,
    base: Settings,
    scope: Scope,
) -> Iterator[Server]:
    """The variants that the engine starts: it takes the layout, has kernels, and they fit."""
    catalog = workspace.catalogs.of(base.engine, model, device)
    circuits = workspace.circuits(model)
    for settings in variants(model, device, base, scope.fixed, scope.max_gpus):
        if not circuits.might_fit(model, device, settings):
            continue
        try:
            it = deploy(model, device, catalog, settings, workspace.overhead, circuits)
        except LayoutRefused:
            continue
        if not (it.runs and it.memory.fits):
            continue
        if slots := it.memory.seqs_cap:
            if base.max_num_seqs:
                continue
            capped = replace(settings, max_num_seqs=slots)
            it = deploy(model, device, catalog, capped, workspace.overhead, circuits)
        yield workspace.server(it)


def _check(settings: Settings, targets: Targets, scope: Scope) -> None:
    check_targets(targets.tpot_ms, targets.ttft_ms)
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
