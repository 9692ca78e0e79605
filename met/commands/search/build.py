"""Search every device for the cheapest fleet that holds a load's targets."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from met.commands.estimate.loads import LoadFlags, settings_for
from met.commands.search.document import SearchDocument
from met.commands.search.report import Results, Terms, search_document
from met.engines.settings import MAX_GPUS, Settings, check_positive, check_range
from met.errors import MetError
from met.findings import Finding, verdict_of
from met.planner.checks import limit_findings
from met.planner.deployment import Deployment
from met.planner.planner import Planner
from met.planner.release_checks import release_findings
from met.progress import Progress, silent
from met.serving.closed_form import ClosedForm, Demand
from met.serving.load import Targets
from met.serving.replica import Goal, Replica, Trial
from met.serving.search import Shortlist, nearest_miss, tuned
from met.serving.search_pools import best_pools
from met.serving.search_space import variants
from met.workspace import Subject

_FEW_DEVICES, _USUAL_TOP, _LEADING_DEVICES = 3, 3, 6
_TICKS = 100  # The progress bar has this many for each device.


class Scope(Struct, frozen=True):
    devices: tuple[str, ...] = ()  # With none, every GPU is searched, or every one with a price.
    max_gpus: int = 8  # The most GPUs that one replica may use, over both of its pools.
    prices: Mapping[str, float] = {}  # The price of one GPU for an hour, by device.
    requests_per_s: float | None = None
    top: int | None = None  # How many that hold, and how many at risk, are kept for each device.
    engines: tuple[str, ...] = ()  # With none, only the settings' engine is searched.
    pools: bool = True

    def __post_init__(self) -> None:
        check_positive("--requests-per-s", self.requests_per_s)
        check_range("--max-gpus", self.max_gpus, 1, MAX_GPUS)
        check_range("--top", self.top, 1, 1000)


class Search:
    def __init__(self, subject: Subject, flags: LoadFlags, targets: Targets, scope: Scope) -> None:
        settings, registry = subject.settings, subject.workspace.registry
        if (gpus := settings.tp * settings.pp * settings.dp) > scope.max_gpus:
            cause = f"is {scope.max_gpus}, but --tp, --pp and --dp ask for {gpus} GPUs"
            raise MetError(cause, field="--max-gpus", fix="raise it, or drop those flags")
        given: dict[str, float] = {}
        for name, price in scope.prices.items():
            check_positive("--price", price)
            if given.setdefault(registry.device(name).id, price) != price:
                raise MetError(f"gives {name} two prices", field="--price", fix="keep one")
        devices = registry.devices.values()
        self.prices = {one.id: one.price_per_hour for one in devices if one.price_per_hour} | given
        named = [registry.device(name).id for name in scope.devices] or list(self.prices)
        named = named or [device.id for device in devices if device.tensor_core is None]
        listed = [device.id for device in devices if device.id in named]
        self._devices = list(dict.fromkeys(listed + named))  # A bridged card is in no list.
        if scope.engines and "engine" in settings.given():
            raise MetError("does not go with --engine", field="--engines", fix="give one of them")
        paced = any(one is not None for one in (flags.traffic, flags.rate, flags.concurrency))
        if paced and scope.requests_per_s:
            fix = "leave it out, as that load already decides the replicas"
            cause = "does not go with --rate, --traffic or --concurrency"
            raise MetError(cause, field="--requests-per-s", fix=fix)
        load, read = (flags if paced else replace(flags, concurrency=1)).load(subject)
        if load.images and not load.image_tokens:
            raise MetError(read[0].text, field="--images", fix=read[0].fix or "")
        self.subject, self.scope = replace(subject, findings=subject.findings + read), scope
        model = subject.workspace.model(subject.checkpoint, settings, subject.revision)
        self._base = settings_for(settings, load, model)
        self._context_tokens = max(self._base.max_model_len or 0, 0) or load.longest_tokens
        self.goal = Goal(load.within(self._context_tokens), targets, paced=paced)
        self._demand = Demand.of(self.goal.load, self._context_tokens, targets.percentile)
        self._is_brief = scope.top is None and len(self._devices) > _FEW_DEVICES
        self._planners: dict[tuple[str, str], Planner] = {}
        self._refusals: list[Finding] = []  # Why layouts that fit were left out.

    def run(self, progress: Progress = silent, *, frontier: bool = True) -> SearchDocument:
        """The frontier takes further runs, so a report that does not show it can leave it out."""
        shortlists = {device: Shortlist(self.tiers(device)) for device in self._devices}
        found, skipped = self._each_devices_best(shortlists, progress)
        planned = [replica for shortlist in shortlists.values() for replica in shortlist.planned]
        nearest = None if found else nearest_miss(planned)
        if nearest and (mended := self._tuned(nearest)).meets(True):
            found, nearest = [mended], None
        elif found and (best := self._tuned(found[0])) is not found[0]:
            found.insert(0, best)
        pools = None
        if self.scope.pools and (leader := found[0] if found else nearest):
            beside_leader = shortlists[leader.replica.deployment.device.id].planned
            plain_cost = leader.cost if leader.meets(True) else inf
            pools = best_pools(beside_leader, self.scope.max_gpus, plain_cost)
        scope = self.scope
        terms = Terms(self.prices, scope.requests_per_s, scope.max_gpus, bool(scope.devices))
        results = Results(found, nearest, pools, len(planned), skipped, self._refusals)
        planner = self._planner(self._devices[0], (scope.engines or [self._base.engine])[0])
        return search_document(self.subject, planner, self.goal, terms, results, frontier=frontier)

    def tiers(self, device: str) -> Iterator[list[Replica]]:
        """The replicas that start. A brief search gets those of each size only when it asks."""
        fixed = frozenset(self.subject.settings.given())
        choices: list[Settings] = []
        for engine in dict.fromkeys(self.scope.engines or [self._base.engine]):
            planner, base = self._planner(device, engine), replace(self._base, engine=engine)
            gpu = planner.catalog.device
            choices += variants(planner.model, gpu, base, fixed, self.scope.max_gpus)
        if not self._is_brief:
            yield self._replicas(device, sorted(choices, key=_gpus))
            return
        fits = False
        for (staged, _), tier in groupby(sorted(choices, key=_tier), key=_tier):
            if staged and fits:  # Stages add room, but no speed that replicas would not.
                return
            replicas = self._replicas(device, tier)
            fits |= not staged and any(not replica.doubt for replica in replicas)
            yield replicas

    def _each_devices_best(
        self, shortlists: dict[str, Shortlist], progress: Progress
    ) -> tuple[list[Trial], list[str]]:
        """The candidates, best first, and the devices that were dropped as too dear."""
        most = self.scope.top or (1 if self._is_brief else _USUAL_TOP)
        # Memory bandwidth for the price is a fair guess at the order, and a good guess prunes more.
        device_of = self.subject.workspace.registry.device
        order = sorted(shortlists, key=lambda one: self._price(one) / device_of(one).dram_gb_per_s)
        found: list[Trial] = []
        skipped, ticks = [], 0.0

        def tick() -> None:
            """How many runs a device needs is not known, so each fills a tenth of what is left."""
            nonlocal ticks
            ticks += (_TICKS - ticks % _TICKS) / 10
            progress(int(ticks), _TICKS * (len(order) + 1))

        self.goal.on_run = tick
        for done, device in enumerate(order, 1):
            to_beat = self._cost_to_be_listed(found) / self._price(device)
            best = shortlists[device].best(most, to_beat, with_risky=not self._is_brief)
            skipped += [device] if to_beat < inf and not best else []
            found, ticks = sorted(found + best, key=self._rank), done * _TICKS
        return found, skipped

    def _cost_to_be_listed(self, found: list[Trial]) -> float:
        """A brief search keeps the leading devices, and only the best once it has run for long."""
        if not (self._is_brief and found) or found[0].risk:
            return inf
        most = len(self._devices) if self.scope.devices or self.prices else _LEADING_DEVICES
        if self.goal.has_run_long:
            most = 1
        costs = sorted(map(self._cost, found))
        return max(costs[most - 1], self._cost(found[0])) if len(costs) >= most else inf

    def _price(self, device: str) -> float:
        """A device with no price comes after all that have one."""
        return self.prices.get(device, 1e30 if self.prices else 1.0)

    def _cost(self, trial: Trial) -> float:
        return trial.cost * self._price(trial.replica.deployment.device.id)

    def _rank(self, trial: Trial) -> tuple[bool, bool, float, bool, float]:
        """Of fleets that cost the same, one that keeps its cache's type wins, then the quickest."""
        changed = trial.replica.deployment.settings.kv_dtype != self._base.kv_dtype
        return bool(trial.risk), not trial.meets(True), self._cost(trial), changed, trial.overshoot

    def _tuned(self, leader: Trial) -> Trial:
        def changed(deployment: Deployment, name: str, value: int) -> Replica | None:
            settings = replace(deployment.settings, **{name: value})
            return self._replica(deployment.device.id, settings)

        return tuned(leader, self.subject.settings.given(), changed)

    def _planner(self, device: str, engine: str) -> Planner:
        if (device, engine) not in self._planners:
            subject = replace(self.subject, settings=replace(self._base, engine=engine))
            self._planners[device, engine] = subject.planner(device)
        return self._planners[device, engine]

    def _replicas(self, device: str, choices: Iterable[Settings]) -> list[Replica]:
        """A replica that may not start is offered only where no other is known to."""
        replicas = [replica for one in choices if (replica := self._replica(device, one))]
        return [replica for replica in replicas if not replica.doubt] or replicas

    def _replica(self, device: str, settings: Settings) -> Replica | None:
        """There is none unless the engine takes the layout, has kernels, and fits every request."""
        planner, load = self._planner(device, settings.engine), self.goal.load
        deployment = planner.fitting(settings)
        if deployment and not settings.max_num_seqs and deployment.state_blocks:
            # The cache must hold a recurrent state for each sequence, even if it is a bit smaller.
            seqs = deployment.less(planner.error_bytes(deployment)).seqs_cap or deployment.seqs_cap
            deployment = planner.fitting(replace(settings, max_num_seqs=seqs))
        if not (deployment and deployment.runs):
            return None
        findings = [*limit_findings(deployment)]
        findings += release_findings(planner.catalog.launch, planner.model, settings)
        self._refusals += [one for one in findings if one.level == "refused"]
        covers = deployment.memory.limits.max_model_len >= self._context_tokens
        if (verdict := verdict_of(findings)) == "no" or not covers:
            return None
        form = ClosedForm(self.subject.workspace.server(deployment), load, self._demand)
        sure = verdict == "yes" and not planner.is_thin(deployment)
        return Replica(self.goal, form, doubt=None if sure else "the server may not start")


def _tier(settings: Settings) -> tuple[bool, int]:
    return settings.pp > 1, _gpus(settings)


def _gpus(settings: Settings) -> int:
    return settings.tp * settings.pp * settings.dp
