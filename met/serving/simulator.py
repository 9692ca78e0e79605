"""The event loop: requests are sent and routed, workers wake, and requests end.

run = simulate(server.service(load), load)
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, cycle, islice
from math import fsum, inf

from met.progress import Progress, silent
from met.serving.load import Load
from met.serving.requests import Request, arrivals_ns, requests_of
from met.serving.run import Run, Sample
from met.serving.scheduler import Scheduler
from met.serving.service import Pool, Service
from met.serving.worker import FRACTIONS, DecodeTimes, Worker

_GOLDEN = 0.6180339887498949  # Its multiples, less their whole parts, spread evenly.
_MOST_SAMPLES = 256
_REQUESTS_PER_UPDATE = 4096
# As in SGLang's router, a replica with this share of a prompt cached gets the request, unless it
# has both this many more requests than the idlest replica and this many times as many.
_CACHED_SHARE, _IMBALANCE, _IMBALANCE_RATIO = 0.3, 64, 1.5


def simulate(
    service: Service,
    load: Load,
    *,
    most_waves: int | None = None,
    logs_steps: bool = False,
    skips: bool = True,
    progress: Progress = silent,
) -> Run:
    """With `most_waves`, each client of a closed loop sends at most that many requests, or 3.

    Its last but one then stands for the rest, as `Run.repeated` lists.
    Without `skips`, every step is taken alone, which is slower and gives the same times.
    """
    clients, requests = load.concurrency, load.requests
    if most_waves and clients and not load.traffic:
        requests = min(requests, max(most_waves, 3) * clients)
    run = Run(requests, logs_steps=logs_steps)
    for _ in _Simulation(service, load, run, skips).play(progress):
        pass
    steady = range(requests - 2 * clients, requests - clients)
    run.repeated += islice(cycle(steady), load.requests - requests)
    return run


def midstream_ends_ns(service: Service, load: Load, under_way: int, ends: int) -> list[float]:
    """When the first requests end, in a run that starts with some `under_way` in their replies."""
    run = Run(load.requests, logs_steps=False)
    simulation = _Simulation(service, load, run, skips=True)
    return list(islice(simulation.play(silent, under_way), ends))


class _Simulation:
    def __init__(self, service: Service, load: Load, run: Run, skips: bool) -> None:
        self._service, self._load, self._run, self._skips = service, load, run, skips
        # Of events at one time, requests end first, and then workers wake.
        self._ends: list[tuple[float, int, Request, Scheduler]] = []
        self._wakes: list[tuple[float, int]] = []
        self._workers: list[Worker] = []
        self._worker_of: dict[Scheduler, Worker] = {}
        self._decoders = self._entries = self._start(service.pool, prefill_only=False)
        self._decoders_after: dict[Scheduler, list[Scheduler]] = {}
        if service.prefill:
            self._entries = self._start(service.prefill, prefill_only=True)
            for senders, receivers in zip(self._entries, self._decoders, strict=True):
                self._decoders_after |= dict.fromkeys(senders, receivers)
        self._turns = cycle(self._entries)
        self._ties = count()
        # Each rank's frontend, and its link to the decode pool, takes one request at a time.
        self._frontend_free_ns: defaultdict[Scheduler, float] = defaultdict(float)
        self._link_free_ns: defaultdict[Scheduler, float] = defaultdict(float)
        self._longest_tokens = longest_tokens(service)

    def _start(self, pool: Pool, *, prefill_only: bool) -> list[list[Scheduler]]:
        """The ranks of one pool in each replica. Ranks that share nothing are workers too."""
        load, times = self._load, DecodeTimes(pool)
        gain = round(FRACTIONS * load.tokens_per_step(pool.cache.draft_tokens)) / FRACTIONS
        replicas: list[list[Scheduler]] = [[] for _ in range(load.replicas)]
        for ranks in replicas:
            while len(ranks) < pool.workers * pool.ranks:
                worker = Worker(
                    len(self._workers),
                    pool,
                    times,
                    self._run,
                    lambda ns, request, rank: heappush(
                        self._ends, (ns, request.index, request, rank)
                    ),
                    tokens_per_step=gain if pool.cache.draft_tokens else 1,
                    prefill_only=prefill_only,
                    skips=self._skips,
                )
                self._workers.append(worker)
                self._worker_of |= dict.fromkeys(worker.ranks, worker)
                ranks += worker.ranks
            for rank in ranks if load.prefix_tokens and load.prefix_groups == 1 else ():
                rank.cache.warm((0, load.prefix_tokens))
        return replicas

    def play(self, progress: Progress, under_way: int = 0) -> Iterator[float]:
        """Yield the time at which each request ends."""
        run, ends, wakes, workers = self._run, self._ends, self._wakes, self._workers
        total = len(run.sent_ns)
        requests, arrivals = requests_of(self._load, total), arrivals_ns(self._load, total)
        idle_clients, due_ns = self._load.concurrency or total, next(arrivals)
        now_ns = sample_ns = 0.0
        sample_gap_ns = 1e6
        while True:
            send_ns = due_ns if idle_clients else inf
            end_ns = ends[0][0] if ends else inf
            wake_ns = wakes[0][0] if wakes else inf
            if end_ns <= send_ns and end_ns <= wake_ns:
                if not ends:
                    break
                now_ns, _, request, rank = heappop(ends)
                if self._end(request, rank, now_ns):
                    idle_clients += 1
                    yield now_ns
            elif send_ns <= wake_ns:
                now_ns, request = max(now_ns, send_ns), next(requests)
                if request.index < under_way:
                    request.prefilled = True
                    request.made_tokens = int(request.index * _GOLDEN % 1 * request.output_tokens)
                idle_clients -= self._send(request, now_ns)
                due_ns = next(arrivals, inf)
                if not request.index % _REQUESTS_PER_UPDATE:
                    progress(request.index, total)
            else:
                now_ns, number = heappop(wakes)
                worker = workers[number]
                if worker.wake_ns == now_ns:  # Otherwise a request has since woken it earlier.
                    worker.wake()
                    if worker.wake_ns < inf:
                        heappush(wakes, (worker.wake_ns, number))
                    if now_ns >= sample_ns:
                        self._sample(now_ns)
                        if len(run.samples) == _MOST_SAMPLES:
                            del run.samples[1::2]
                            sample_gap_ns = now_ns / len(run.samples)
                        sample_ns = now_ns + sample_gap_ns
        self._count()

    def _send(self, request: Request, now_ns: float) -> bool:
        """It is false if the request is rejected."""
        run, index, frontend = self._run, request.index, self._service.frontend
        run.input_tokens[index], run.output_tokens[index] = (
            request.input_tokens,
            request.output_tokens,
        )
        run.sent_ns[index] = now_ns
        if request.input_tokens + request.output_tokens > self._longest_tokens:
            run.rejected.append(index)
            return False
        rank = self._route(request)
        if request.made_tokens:  # It was under way when the run began.
            self._deliver(request, rank, now_ns)
            return True
        work_ns = (frontend.request_ns + frontend.token_ns * request.input_tokens) // 1
        free_ns = self._frontend_free_ns[rank] = max(self._frontend_free_ns[rank], now_ns) + work_ns
        run.ready_ns[index] = ready_ns = free_ns + frontend.latency_ns // 1
        self._deliver(request, rank, ready_ns)
        return True

    def _end(self, request: Request, rank: Scheduler, now_ns: float) -> bool:
        """It is false if the request goes on, to the decode pool."""
        rank.in_flight -= 1
        if (receivers := self._decoders_after.get(rank)) is None:
            return True
        receiver, link_free_ns = self._idlest(receivers), self._link_free_ns
        start_ns = max(now_ns, link_free_ns[rank], link_free_ns[receiver])
        ready_ns = start_ns + self._service.transfer_ns(request.input_tokens) // 1
        link_free_ns[rank] = link_free_ns[receiver] = ready_ns
        # The client's first token is the one that the decode worker makes.
        request.prefilled = True
        request.made_tokens -= 1
        self._deliver(request, receiver, ready_ns)
        return False

    def _deliver(self, request: Request, rank: Scheduler, ready_ns: float) -> None:
        rank.in_flight += 1
        worker = self._worker_of[rank]
        asleep_until_ns = worker.wake_ns
        worker.receive(request, rank, ready_ns)
        if worker.wake_ns != asleep_until_ns:
            heappush(self._wakes, (worker.wake_ns, worker.number))

    def _route(self, request: Request) -> Scheduler:
        """The router picks a replica, and the replica picks its idlest rank."""
        replicas, router = self._entries, self._load.router
        if router == "round-robin" or len(replicas) == 1:
            return self._idlest(next(self._turns))
        loads = [
            sum(rank.in_flight for rank in {*entries, *decoders})
            for entries, decoders in zip(replicas, self._decoders, strict=True)
        ]
        least, most = min(loads), max(loads)
        balanced = most - least <= _IMBALANCE or most <= _IMBALANCE_RATIO * least
        scores = [(0, -requests) for requests in loads]
        if router == "prefix-aware" and balanced and request.segments:
            for index, ranks in enumerate(replicas):
                cached = max(rank.cache.cached_tokens(request) for rank in ranks)
                if cached > _CACHED_SHARE * request.input_tokens:
                    scores[index] = cached, -loads[index]
        best = max(self._in_turn(len(replicas)), key=scores.__getitem__)
        return self._idlest(replicas[best])

    def _idlest(self, ranks: Sequence[Scheduler]) -> Scheduler:
        return ranks[0] if len(ranks) == 1 else min(ranks, key=lambda rank: rank.in_flight)

    def _in_turn(self, replicas: int) -> list[int]:
        """Every replica, from a new one each time, so that ties do not all go to the first."""
        first = next(self._ties) % replicas
        return [*range(first, replicas), *range(first)]

    def _sample(self, now_ns: float) -> None:
        """Note the queues and caches."""
        samples, ranks = self._run.samples, self._worker_of
        caches = [rank.cache for replica in self._decoders for rank in replica]
        total_bytes = len(caches) * self._service.pool.cache.total_bytes
        waiting = sum(len(rank.waiting) for rank in ranks)
        running = sum(len(rank.running) for rank in ranks)
        used = 1 - sum(cache.free_bytes for cache in caches) / total_bytes
        samples.append(Sample(now_ns / 1e9, waiting, running, used))

    def _count(self) -> None:
        run, layout = self._run, self._service.pool.cache
        decoders = [rank for replica in self._decoders for rank in replica]
        run.computed_tokens = sum(rank.computed_tokens for rank in self._worker_of)
        run.most_running = sum(rank.most_running for rank in decoders)
        least_free_bytes = min(rank.cache.least_free_bytes for rank in decoders)
        run.most_cache_used = 1 - least_free_bytes / max(layout.total_bytes, 1)
        waits = (worker.limited_ns for worker in self._workers)
        if limited_ns := max(waits, key=lambda limited_ns: fsum(limited_ns.values())):
            run.queueing_share = fsum(limited_ns.values()) / max(run.end_ns)
            run.limit = max(limited_ns, key=limited_ns.__getitem__)


def longest_tokens(service: Service) -> int:
    return min(_longest_tokens(pool) for pool in (service.pool, service.prefill) if pool)


def _longest_tokens(pool: Pool) -> int:
    """The longest request that a pool can serve: within its context, and within its whole cache."""
    layout = pool.cache
    spare_bytes = layout.total_bytes - layout.bounded_bytes(pool.max_model_len)
    return min(pool.max_model_len, spare_bytes // layout.block_bytes * layout.block_tokens)
