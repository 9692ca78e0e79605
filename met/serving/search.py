"""Find the best deployments and concurrencies of one device, holding targets at the bound."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from met.cost.fixed import ONE
from met.serving.bounds import GUESSES, WIDENING
from met.serving.load import Load
from met.serving.search_space import concurrencies
from met.serving.server import Server, ServingEstimate

# More concurrency never makes a request faster by more than this factor.
_SLACK = 1.05


class Goal(Struct, frozen=True):
    load: Load  # its concurrency is searched
    tpot_ms: float | None = None
    ttft_ms: float | None = None

    def overshoot(self, estimate: ServingEstimate, *, at_bound: bool = False) -> float:
        """The worse of the two times, as a multiple of its target."""
        times = (
            (estimate.tpot_upper_ms, estimate.ttft_upper_ms)
            if at_bound
            else (estimate.tpot_ms, estimate.ttft_ms)
        )
        pairs = zip(times, (self.tpot_ms, self.ttft_ms), strict=True)
        return max(((time or 0) / target for time, target in pairs if target), default=0.0)

    def at_risk(self, estimate: ServingEstimate) -> bool:
        return estimate.basis in GUESSES or not estimate.meets(self.tpot_ms, self.ttft_ms)


class Found(Struct, frozen=True):
    server: Server
    estimate: ServingEstimate
    at_risk: bool

    @property
    def rate(self) -> float:
        return self.estimate.tokens_per_s_per_gpu or 0.0


class Shortlist:
    """One device's best: up to `most` that hold, then up to `most` at risk that would beat them.

    Each deployment enters each list once. Ties go to the one that was offered first.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: dict[bool, list[Found]] = {False: [], True: []}
        self.nearest: Found | None = None

    def to_beat(self, server: Server, *, at_risk: bool) -> float:
        kept = self._kept[at_risk]
        rivals = [each for each in kept if each.server is server] + kept[self._most - 1 :]
        if at_risk:
            rivals += self._kept[False][:1]
        return max((each.rate for each in rivals), default=0.0)

    def offer(self, found: Found) -> None:
        if found.rate > self.to_beat(found.server, at_risk=found.at_risk):
            others = [each for each in self._kept[found.at_risk] if each.server is not found.server]
            ranked = sorted([*others, found], key=lambda each: -each.rate)
            self._kept[found.at_risk] = ranked[: self._most]

    def best(self) -> list[Found]:
        safe = self._kept[False]
        return safe + [each for each in self._kept[True] if not safe or each.rate > safe[0].rate]


def search_device(servers: Iterable[Server], goal: Goal, most: int) -> Shortlist:
    shortlist = Shortlist(most)
    for server in servers:
        _search_server(server, goal, shortlist)
    return shortlist


def curve(server: Server, load: Load) -> list[ServingEstimate]:
    return [server.estimate(replace(load, concurrency=each)) for each in grid(server, load)]


def grid(server: Server, load: Load) -> list[int]:
    most = server.most_concurrency(load)
    return concurrencies(most, server.deployment.circuit.layout.dp) if most else []


def _search_server(server: Server, goal: Goal, shortlist: Shortlist) -> None:
    """Branch and bound: a point bounds the times, and so the throughput, of all above it."""
    counts = grid(server, goal.load)
    may_hold = not server.extrapolates(goal.load)

    def visit(index: int) -> ServingEstimate:
        estimate = server.estimate(replace(goal.load, concurrency=counts[index]))
        if estimate.runs:
            found = Found(server, estimate, goal.at_risk(estimate))
            missed_by = goal.overshoot(estimate)
            if missed_by <= 1:
                shortlist.offer(found)
            elif not shortlist.nearest or missed_by < goal.overshoot(shortlist.nearest.estimate):
                shortlist.nearest = found
        return estimate

    def above(low: int, known: ServingEstimate, high: int) -> None:
        """Search the points after `low`, up to and with `high`."""
        if high <= low or not known.runs or goal.overshoot(known) > _SLACK:
            return
        ceiling = _SLACK * (known.tokens_per_s_per_gpu or 0) * counts[high] / counts[low]
        # A larger batch may spend less of its time in guessed kernels, and so lose their widening.
        widened = WIDENING / ONE if known.basis in GUESSES else 1
        holds = may_hold and goal.overshoot(known, at_bound=True) <= _SLACK * widened
        lists = (True, False) if holds else (True,)
        if any(ceiling > shortlist.to_beat(server, at_risk=each) for each in lists):
            middle = (low + high + 1) // 2
            above(middle, visit(middle), high)
            above(low, known, middle - 1)

    if counts:
        above(0, visit(0), len(counts) - 1)
