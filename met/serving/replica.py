"""One design of a replica, and the hardest load that it holds in the simulator.

A load that has a pace is fixed, and gets harder as replicas are taken away. One that has none is a
closed loop on one replica, and gets harder as clients are added. Either count is called a size.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from math import ceil, inf

from msgspec import Struct
from msgspec.structs import replace

from met.engines.settings import MAX_GPUS
from met.formats import ceil_div
from met.serving.bounds import GUESSES, Regime
from met.serving.closed_form import ClosedForm
from met.serving.estimate import ServingEstimate
from met.serving.estimator import Estimator, Outcome
from met.serving.load import MAX_CONCURRENCY, Load, Targets

# The simulator is taken never to beat the closed form by more than these factors: on a time, on
# the throughput of a fleet, and on how much a time grows from one size to the next.
_SLACK, _FLEET_SLACK, _STEP_SLACK = 1.05, 1.25, 1.002
_RANKS_SLACK = 1.12  # This is the factor on a time, where ranks have batches of unlike sizes.
_USUAL_SLACK = 1.025  # It usually beats it by about this much, which sets the first size tried.
_BUSY_SHARE = 0.9  # Once a prefill pool is this busy, further clients mostly wait for it.
_LONG_SEARCH_REQUESTS = 150_000
_HEADROOM = 8  # A fleet is tried with up to this many times the replicas that its mean load needs.


class Goal:
    """The load and the targets, and the runs that were spent on them."""

    def __init__(self, load: Load, targets: Targets, *, paced: bool) -> None:
        self.load, self.targets, self.paced = load, targets, paced
        self._simulated_requests = 0
        # A lone request's times on each replica that missed the targets under its easiest load.
        self.hopeless_ms: list[tuple[float, float]] = []
        self.on_run: Callable[[], None] = lambda: None
        self.outcome = lru_cache(4)(self._outcome)  # A run of a long trace is large.

    def _outcome(self, estimator: Estimator, size: int) -> Outcome:
        load = self.at(size)
        self._simulated_requests += load.requests
        self.on_run()
        return estimator.outcome(load, self.targets)

    @property
    def has_run_long(self) -> bool:
        """A search that has takes short cuts. Counting requests keeps its answer repeatable."""
        return self._simulated_requests > _LONG_SEARCH_REQUESTS

    def at(self, size: int) -> Load:
        return replace(self.load, **{"replicas" if self.paced else "concurrency": size})


class Sketch(Struct, frozen=True):
    tpot_ms: float
    ttft_ms: float
    requests_per_s: float


class Trial:
    """One simulated run."""

    def __init__(self, replica: "Replica", size: int) -> None:
        self.replica, self.size = replica, size
        self.times_ms = self._outcome.metrics.at_ms(replica.goal.targets.percentile)
        self.overshoot = replica.goal.targets.overshoot(*self.times_ms)
        self.meets = cache(self._meets)

    @property
    def _outcome(self) -> Outcome:
        return self.replica.goal.outcome(self.replica.estimator, self.size)

    def _meets(self, at_bound: bool) -> bool:
        if self.overshoot > 1 or (at_bound and not self._outcome.meets_targets):
            return False
        # A fleet must keep up with its clients, however loose its targets are.
        return self.estimate.runs and not (self.replica.goal.paced and self.estimate.saturated)

    @cached_property
    def estimate(self) -> ServingEstimate:
        return self._outcome.estimate

    @cached_property
    def risk(self) -> str | None:
        if not self.meets(True):
            return "the bound misses a target"
        guessed = self.estimate.basis in GUESSES
        return self.replica.doubt or (f"the basis is {self.estimate.basis}" if guessed else None)

    @property
    def cost(self) -> float:
        """The GPUs of the fleet, or for a closed loop those for one output token a second."""
        if self.replica.goal.paced:
            return self.size * self.replica.gpus
        return 1 / (self.estimate.tokens_per_s_per_gpu or 1e-9)


class Replica:
    """A plain server, or `workers` that decode behind `prefill_workers` that fill prompts."""

    def __init__(
        self,
        goal: Goal,
        form: ClosedForm,
        prefill: ClosedForm | None = None,
        workers: int = 1,
        prefill_workers: int = 0,
        doubt: str | None = None,  # Why the engine may not start it.
    ) -> None:
        self.goal, self.form, self.prefill, self.doubt = goal, form, prefill, doubt
        self.workers, self.prefill_workers = workers, prefill_workers
        self.deployment = form.server.deployment
        self.estimator = Estimator(
            form.server,
            prefill.server if prefill else None,
            workers=workers,
            prefill_workers=prefill_workers,
        )
        self.gpus = self.estimator.gpus
        self.trials: dict[int, Trial] = {}
        self.sketch, self.least_cost = cache(self._sketch), cache(self._least_cost)

    @property
    def is_trusted(self) -> bool:
        return not self.doubt and self.form.basis not in GUESSES

    @cached_property
    def client_counts(self) -> list[int]:
        """One, four batch sizes for each doubling (8, 10, 12, 14) on every rank, and the most."""
        ranks = self.workers * self.form.ranks
        most = min(self.workers * self.form.most_clients, MAX_CONCURRENCY)
        steps = {size << power for size in (1, 3, 5, 7) for power in range(most.bit_length())}
        counts = sorted({step * ranks for step in steps if step * ranks < most} | {1, most})
        return counts[: bisect_left(counts, True, key=self._swamps_prefill) + 1]

    @cached_property
    def sizes(self) -> Sequence[int]:
        """Every size that may be tried, easiest first."""
        if not self.goal.paced:
            return self.client_counts
        most = min(
            ceil(_HEADROOM * max(self.filled_replicas, 0.5)), self.goal.load.concurrency or MAX_GPUS
        )
        return range(max(min(most, MAX_GPUS // self.gpus), 1), 0, -1)

    @cached_property
    def filled_replicas(self) -> float:
        """How many replicas a paced load fills on average, if they hold the targets."""
        return self._replicas(self._most_clients(True) or 1) if self.goal.paced else 1

    def may_beat(self, to_beat: float) -> bool:
        """One step's time rules most closed loops out, where `least_cost` would price many.

        Fewer clients than these cannot reach the throughput within the target, so these must.
        """
        if self.goal.paced or to_beat == inf:
            return True
        tokens_per_s, clients = self.gpus / to_beat / _SLACK, self.form.most_clients
        if tokens_per_s > self.form.most_tokens_per_s:
            return False
        if tpot_ms := self.goal.targets.tpot_ms:
            clients = min(ceil(tokens_per_s * tpot_ms / 1e3), clients)
        return 1e9 * clients / self.form.decode_ns(clients) >= tokens_per_s

    def trial(self, size: int) -> Trial:
        if size not in self.trials:
            self.trials[size] = Trial(self, size)
        return self.trials[size]

    def best(self, at_bound: bool, to_beat: float, sizes: Sequence[int] = ()) -> Trial | None:
        """The cheapest run that meets the targets, if it costs less than `to_beat`."""
        sizes, clients = sizes or self.sizes, self._most_clients(at_bound, _USUAL_SLACK) or 1
        if self.goal.paced:
            least, start = self.least_cost(at_bound), self._replicas(clients)
            sizes = [size for size in sizes if least <= size * self.gpus < to_beat]
            # Most rivals fail with the most replicas that would win, and one run shows that.
            index = 0 if to_beat < inf else sum(size >= start for size in sizes) - 1
        else:
            index = bisect_left(sizes, clients)
        met = self._walk(sizes, index, at_bound, to_beat)
        cheaper = (trial for trial in met if trial.cost < to_beat)
        return min(cheaper, key=lambda trial: trial.cost, default=None)

    def _walk(
        self, sizes: Sequence[int], index: int, at_bound: bool, to_beat: float
    ) -> list[Trial]:
        """Take ever longer strides from `index`, and then bisect. Returns the runs that held."""
        held, missed, stride, met = -1, len(sizes), 1, []
        while missed - held > 1:
            index = min(max(index, held + 1), missed - 1)
            trial = self.trial(sizes[index])
            if trial.meets(at_bound):
                held, index = index, index + stride
                met.append(trial)
                if held + 1 < missed and self._misses_next(trial, sizes[held + 1], at_bound):
                    break
            else:
                missed, index = index, index - stride
                if not self.goal.paced and trial.cost >= _SLACK * to_beat:
                    break
            stride *= 2
            if met and missed < len(sizes):
                index = (held + missed) // 2
        return met

    def sketched_overshoot(self, clients: int, at_bound: bool) -> float:
        return self.goal.targets.overshoot(*self.sketched_ms(clients, at_bound))

    def sketched_ms(self, clients: int, at_bound: bool) -> tuple[float, float]:
        sketch = self.sketch(clients)
        tpot_margin, ttft_margin = self._margins if at_bound else (1, 1)
        return sketch.tpot_ms * tpot_margin, sketch.ttft_ms * ttft_margin

    def margins(self, *, pools: bool) -> list[float]:
        """The factors that the bounds on TPOT and TTFT are expected to have."""
        tail = "_tail" if self.goal.targets.percentile else ""
        regime: Regime = "closed" if self.goal.load.concurrency else "paced"
        return [
            self.form.margin(name + tail, "pools" if pools else regime) for name in ("tpot", "ttft")
        ]

    @cached_property
    def _margins(self) -> list[float]:
        return self.margins(pools=self.prefill is not None)

    def _least_cost(self, at_bound: bool) -> float:
        """No run that meets the targets is expected to cost less."""
        slack = _RANKS_SLACK if self.form.ranks > 1 else _SLACK
        if not (clients := self._most_clients(at_bound, slack)):
            return inf
        if self.goal.paced:
            return self.gpus * ceil(self._replicas(clients) / _FLEET_SLACK)
        tokens_per_s = self.sketch(clients).requests_per_s * self.form.demand.output_tokens
        return self.gpus / tokens_per_s

    def _most_clients(self, at_bound: bool, slack: float = _SLACK) -> int:
        counts = self.client_counts
        over = bisect_left(
            counts, True, key=lambda count: self.sketched_overshoot(count, at_bound) > slack
        )
        return counts[over - 1] if over else 0

    def _replicas(self, clients: int) -> float:
        """How many replicas the mean load fills, with this many requests in flight on each."""
        load = self.goal.load
        if not (rate := load.requests_per_s):
            return (load.concurrency or load.requests) / clients
        return rate * self.form.demand.served_share / self.sketch(clients).requests_per_s

    def _misses_next(self, trial: Trial, clients: int, at_bound: bool) -> bool:
        """Whether a closed loop's TPOT, grown as the closed form's grows, is clearly too long."""
        if self.goal.paced:
            return False
        slack = _RANKS_SLACK if self.form.ranks > 1 else _STEP_SLACK
        tpot_ms = trial.times_ms[0] * (self._margins[0] if at_bound else 1)
        growth = self.sketch(clients).tpot_ms / self.sketch(trial.size).tpot_ms
        return self.goal.targets.overshoot(tpot_ms * growth, None) > slack

    def _swamps_prefill(self, clients: int) -> bool:
        if not self.prefill:
            return False
        most_per_s = 1e9 * self.prefill_workers / self.prefill.packed_prompt_ns
        return self.sketch(clients).requests_per_s >= _BUSY_SHARE * most_per_s

    def _sketch(self, clients: int) -> Sketch:
        form, filler, goal = self.form, self.prefill or self.form, self.goal
        tpot_ns = form.decode_ns(ceil_div(clients, self.workers))
        tpot_ns += 0 if self.prefill else form.stall_ns(clients)
        prompt_ns, wait_ns = filler.packed_prompt_ns / (self.prefill_workers or 1), 0.0
        if goal.load.concurrency:  # All clients start together, so the first wave's prompts queue.
            first_share = min(clients / goal.at(1 if goal.paced else clients).requests, 1)
            ahead = first_share / 2
            if percentile := goal.targets.percentile:
                ahead = max(1 - (1 - percentile / 100) / first_share, 0)
            wait_ns = ahead * (clients - 1) * prompt_ns
        # A shared GPU makes that wait up later, but a decode pool stands idle during it.
        idle_ns = wait_ns if self.prefill else 0
        cycle_ns = prompt_ns + idle_ns + tpot_ns * form.demand.output_tokens
        requests_per_s = min(1e9 * clients / cycle_ns, 1e9 / prompt_ns)
        return Sketch(tpot_ns / 1e6, max(filler.lone_prompt_ns, wait_ns) / 1e6, requests_per_s)
