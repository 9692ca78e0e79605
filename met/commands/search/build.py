"""Search every device, layout and concurrency, and report the best first."""

from collections.abc import Iterator, Mapping
from math import ceil, inf

from msgspec import Struct
from msgspec.structs import asdict, replace

from met.commands.estimate.document import LoadFacts
from met.commands.estimate.loads import settings_for
from met.commands.search import document as doc
from met.engines.settings import MAX_GPUS, Settings, check_positive, check_range
from met.errors import MetError
from met.findings import Finding, gravest_first, texts_of, verdict_of
from met.planner.checks import check, limit_findings, model_findings
from met.planner.deployment import Deployment
from met.planner.release_checks import launch_line, release_findings
from met.progress import Progress, silent
from met.serving.load import Load, Targets
from met.serving.search import OperatingPoint, curve, search_device, variants
from met.serving.search_pools import PoolPair, ServerPool, best_pools
from met.serving.server import Server
from met.workspace import Subject

_FRONTIERS = 4


class Scope(Struct, frozen=True):
    devices: tuple[str, ...] = ()  # With none, every GPU is searched, or every one with a price.
    max_gpus: int = 8  # The most GPUs that one replica may use.
    prices: Mapping[str, float] = {}  # The price of one GPU for an hour, by device.
    requests_per_s: float | None = None
    top: int = 3  # How many that hold, and how many at risk, are kept for each device.

    def __post_init__(self) -> None:
        check_positive("--requests-per-s", self.requests_per_s)
        check_range("--max-gpus", self.max_gpus, 1, MAX_GPUS)
        check_range("--top", self.top, 1, 1000)


class Search:
    def __init__(self, subject: Subject, load: Load, targets: Targets, scope: Scope) -> None:
        self.subject, self.load, self.targets, self.scope = subject, load, targets, scope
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
        self._prices = {one.id: one.price_per_hour for one in devices if one.price_per_hour} | given
        named = [registry.device(name).id for name in scope.devices] or list(self._prices)
        named = named or [device.id for device in devices if device.tensor_core is None]
        listed = [device.id for device in devices if device.id in named]
        self._devices = list(dict.fromkeys(listed + named))  # A bridged card is in no list.
        self._refusals: list[Finding] = []  # Why layouts that fit were left out.

    def servers(self, device: str) -> Iterator[Server]:
        """The variants that the engine starts: it takes the layout, has kernels, and they fit."""
        planner, asked = self.subject.planner(device), self.subject.settings
        base, fixed = settings_for(asked, self.load, planner.model), frozenset(asked.given())
        gpu = planner.catalog.device
        judged: dict[str, list[Deployment]] = {"yes": [], "unknown": [], "no": []}
        for settings in variants(planner.model, gpu, base, fixed, self.scope.max_gpus):
            if (deployment := planner.fitting(settings)) and deployment.runs:
                deployment = planner.with_enough_states(deployment)
                findings = [*limit_findings(deployment)]
                findings += release_findings(planner.catalog.launch, planner.model, settings)
                self._refusals += [one for one in findings if one.level == "refused"]
                judged[verdict_of(findings)].append(deployment)
        # A layout that may not start is offered only where no other is known to.
        yield from map(self.subject.workspace.server, judged["yes"] or judged["unknown"])

    def run(self, progress: Progress = silent) -> doc.SearchDocument:
        load, targets = self.load, self.targets
        found: list[OperatingPoint] = []
        misses: list[OperatingPoint] = []
        tried: dict[str, list[Server]] = {}
        for device in self._devices:
            tried[device] = list(self.servers(device))
            shortlist = search_device(tried[device], load, targets, self.scope.top)
            found += shortlist.best()
            misses += [shortlist.nearest] if shortlist.nearest else []
            progress(len(tried), len(self._devices))
        found.sort(key=self._rank)
        nearest = pools = None
        if found:
            beside_best = tried[found[0].server.deployment.device.id]
            unstaged = [server for server in beside_best if server.deployment.settings.pp == 1]
            pools = best_pools(unstaged, load, targets, self.scope.max_gpus)
        elif misses:
            nearest = min(misses, key=lambda miss: miss.estimate.overshoot(targets))
        leaders = {point.server.deployment.device.id: point for point in reversed(found)}
        leading = [nearest] if nearest else sorted(leaders.values(), key=self._rank)[:_FRONTIERS]
        planner, deployments = self.subject.planner(self._devices[0]), sum(map(len, tried.values()))
        findings = gravest_first(self._findings(found, nearest, deployments))
        return doc.SearchDocument(
            checkpoint=planner.model.checkpoint,
            guessed=planner.model.guessed,
            engine=planner.catalog.engine,
            load=LoadFacts.of(load, self.subject.settings),
            targets=targets,
            ranked_by="cost_per_million_tokens" if self._prices else "tokens_per_s_per_gpu",
            deployments=deployments,
            candidates=tuple(map(self._candidate, found)),
            nearest=self._candidate(nearest) if nearest else None,
            limited_by=_limit(nearest, targets) if nearest else None,
            separate_pools=_pools(pools, found[0], load) if pools else None,
            frontier=tuple(_frontier(point.server, load) for point in leading),
            notes=texts_of(findings),
            verdict=verdict_of(findings),
            findings=findings,
        )

    def _cost(self, point: OperatingPoint) -> float | None:
        """The cost of a million output tokens."""
        price = self._prices.get(point.server.deployment.device.id)
        return None if price is None else price * 1e6 / (3600 * point.rate)

    def _rank(self, point: OperatingPoint) -> tuple[bool, float, float]:
        return point.at_risk, self._cost(point) or inf, -point.rate

    def _candidate(self, point: OperatingPoint) -> doc.Candidate:
        deployment, estimate, subject = point.server.deployment, point.estimate, self.subject
        settings, limits, cost = deployment.settings, deployment.memory.limits, self._cost(point)
        stored = subject.workspace.model(subject.checkpoint, Settings(), subject.revision)
        risk = replicas = None
        if wanted_per_s := self.scope.requests_per_s:
            replicas = ceil(wanted_per_s / (estimate.requests_per_s or 1e-6))
        if point.at_risk:
            bounded = estimate.meets(self.targets)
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
            at_risk=point.at_risk,
            risk=risk,
            cost_per_million_tokens=None if cost is None else round(cost, 6),
            replicas=replicas,
            command=launch_line(deployment, stored, subject.checkpoint, subject.revision),
        )

    def _findings(
        self, found: list[OperatingPoint], nearest: OperatingPoint | None, deployments: int
    ) -> Iterator[Finding]:
        """What holds for the whole search, and then for the deployment that it puts forward."""
        settings, max_gpus = self.subject.settings, self.scope.max_gpus
        yield from self.subject.findings
        if (best := found[0] if found else nearest) is None:
            text = f"No layout of up to {max_gpus} GPUs both fits and has kernels."
            fix = "Raise --max-gpus, or see why with `met plan`."
            yield from self._refusals[:1] or [Finding("no_layout", "refused", text, fix)]
            yield from model_findings(self.subject.planner(self._devices[0]))
            return
        listed = [point.server.deployment for point in found]
        priced = "" if self.scope.devices else " Only the devices that have a price were searched."
        texts = {
            "search_scope": f"Times are means in ms, and each bound holds "
            f"{100 * (1 - self.load.alpha):g}% of the time. {deployments:,} deployments of up to "
            f"{max_gpus} GPUs were compared."
        }
        if self._prices:
            texts["cost_unit"] = f"Cost is for a million output tokens.{priced}"
        if settings.max_model_len is None:
            tokens = f"{best.server.deployment.memory.limits.max_model_len:,} tokens"
            texts["context_assumed"] = f"Commands allow {tokens}; --max-model-len allows more."
        if any(deployment.settings.kv_dtype == "fp8" for deployment in listed):
            texts["fp8_cache_chosen"] = (
                "An FP8 cache changes the model's output a little; --kv-dtype auto rules it out."
            )
        if settings.precision == "recipe":
            texts["command_incomplete"] = "Commands serve the checkpoint as it is, with no recipe."
        if any(one.circuit.layout.gpus > one.device.gpus_per_node for one in listed):
            texts["needs_multi_node_flags"] = (
                "A layout that spans nodes also needs the engine's own multi-node flags."
            )
        yield from (Finding(code, "info", text) for code, text in texts.items())
        deployment = best.server.deployment
        name = f"{deployment.device.id}, {_layout_words(deployment)}"
        yield from (replace(one, text=f"{name}: {one.text}") for one in best.estimate.findings)
        yield from check(self.subject.planner(deployment.device.id), deployment)


def _layout_words(deployment: Deployment) -> str:
    settings = deployment.settings
    sizes = {"tp": settings.tp, "pp": settings.pp, "dp": settings.dp}
    words = [f"{name}{size}" for name, size in sizes.items() if size > 1] or ["tp1"]
    if settings.expert_parallel:
        words.append("ep")
    if settings.kv_dtype != "auto":
        words.append(f"{settings.kv_dtype}-kv")
    return " ".join(words)


def _limit(nearest: OperatingPoint, targets: Targets) -> str:
    estimate = nearest.estimate
    slow_tokens = (
        targets.tpot_ms and estimate.overshoot(targets) == (estimate.tpot_ms or 0) / targets.tpot_ms
    )
    name, time_ms, parts = (
        ("TPOT", estimate.tpot_ms, estimate.tpot_parts_ms)
        if slow_tokens
        else ("TTFT", estimate.ttft_ms, estimate.ttft_parts_ms)
    )
    part, part_ms = max(asdict(parts).items(), key=lambda pair: pair[1]) if parts else ("", 0)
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


def _frontier(server: Server, load: Load) -> doc.Frontier:
    estimates = curve(server, load)
    keys = doc.FrontierPoint.__struct_fields__
    points = (
        doc.FrontierPoint(*(getattr(point, key) for key in keys))
        for point in estimates
        if point.runs
    )
    return doc.Frontier(
        server.deployment.device.id, _layout_words(server.deployment), tuple(points)
    )
