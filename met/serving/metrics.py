"""A run's latencies and rates, defined as `vllm bench serve` defines them."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from math import fsum

from msgspec import Struct

from met.serving.load import Load, Targets
from met.serving.run import GAP_UNIT_NS, Run

_PERCENTILES = (50, 90, 95, 99)


class Spread(Struct, frozen=True):
    """How one time varies over requests, in milliseconds. This is not our error."""

    mean: float
    p50: float
    p90: float
    p95: float
    p99: float


class Latency(Struct, frozen=True):
    ttft_ms: Spread
    tpot_ms: Spread  # For each request, this is its time after the first token, per later token.
    itl_ms: Spread  # This is over single gaps between the steps that give a request tokens.
    e2e_ms: Spread


class Metrics:
    """Each list of times is sorted, and has one in nanoseconds for each request that was served."""

    def __init__(self, run: Run, load: Load) -> None:
        self._run, self._load = run, load
        rejected = set(run.rejected)
        listed = (*range(len(run.sent_ns)), *run.repeated)
        self.served = [index for index in listed if index not in rejected]
        self.ttft_ns = sorted(self._between(run.sent_ns, run.first_ns))
        self.tpot_ns = sorted(self._tpot_ns(i) for i in self.served if run.output_tokens[i] > 1)

    @cached_property
    def latency(self) -> Latency:
        statistics_ms = self.statistics_ms((None, *_PERCENTILES))
        return Latency(**{name: Spread(*times_ms) for name, times_ms in statistics_ms.items()})

    def statistics_ms(self, percentiles: Sequence[float | None]) -> dict[str, list[float]]:
        """Each of `Latency`'s times at some percentiles. None stands for the mean."""
        e2e_ns = sorted(self._between(self._run.sent_ns, self._run.end_ns))
        ttft_ms, tpot_ms, e2e_ms = (
            [_statistic_ms(sorted_ns, at) for at in percentiles]
            for sorted_ns in (self.ttft_ns, self.tpot_ns, e2e_ns)
        )
        itl_ms = self._gaps_ms(percentiles)
        return {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "itl_ms": itl_ms, "e2e_ms": e2e_ms}

    @cached_property
    def duration_s(self) -> float:
        run = self._run
        repeated_ns = fsum(run.end_ns[index] - run.sent_ns[index] for index in run.repeated)
        return (max(run.end_ns) + repeated_ns / (self._load.concurrency or 1)) / 1e9

    @property
    def requests_per_s(self) -> float:
        return len(self.served) / self.duration_s

    @property
    def output_tokens_per_s(self) -> float:
        return self._total(self._run.output_tokens) / self.duration_s

    @property
    def prefix_hit_rate(self) -> float:
        """The share of prompt tokens that were found in the cache when they were first needed."""
        return self._total(self._run.cached_tokens) / self._total(self._run.input_tokens)

    def mean_ns(self, since_ns: Sequence[float], until_ns: Sequence[float]) -> float:
        return fsum(self._between(since_ns, until_ns)) / len(self.served)

    def at_ms(self, percentile: float | None) -> tuple[float, float]:
        """TPOT and TTFT at a percentile, or their means."""
        return _statistic_ms(self.tpot_ns, percentile), _statistic_ms(self.ttft_ns, percentile)

    def share_within(self, targets: Targets) -> float:
        """The share of all requests, rejected ones included, that are within both targets."""
        run = self._run
        ttft_ns = self._between(run.sent_ns, run.first_ns)
        within = sum(
            targets.overshoot(self._tpot_ns(index) / 1e6, first_ns / 1e6) <= 1
            for index, first_ns in zip(self.served, ttft_ns, strict=True)
        )
        return within / (len(run.sent_ns) + len(run.repeated))

    def _between(self, since_ns: Sequence[float], until_ns: Sequence[float]) -> Iterable[float]:
        return (until_ns[index] - since_ns[index] for index in self.served)

    def _total(self, column: Sequence[int]) -> int:
        return sum(map(column.__getitem__, self.served))

    def _tpot_ns(self, index: int) -> float:
        run = self._run
        return (run.end_ns[index] - run.first_ns[index]) / (run.output_tokens[index] - 1 or 1)

    def _gaps_ms(self, percentiles: Sequence[float | None]) -> list[float]:
        bins = sorted(self._run.gaps.items()) or [(0, 1)]
        counts = list(accumulate(gaps for _, gaps in bins))
        mean = fsum(units * gaps for units, gaps in bins) / counts[-1]
        ranked = (
            mean if at is None else bins[bisect_left(counts, counts[-1] * at / 100)][0]
            for at in percentiles
        )
        return [to_ms(GAP_UNIT_NS * units) for units in ranked]


def to_ms(time_ns: float) -> float:
    return int(time_ns / 1e3 + 0.5) / 1e3


def _statistic_ms(sorted_ns: Sequence[float], percentile: float | None) -> float:
    """The mean, or a percentile that is interpolated as NumPy's is. No times give 0."""
    if not sorted_ns or percentile is None:
        return to_ms(fsum(sorted_ns) / (len(sorted_ns) or 1))
    below, share = divmod((len(sorted_ns) - 1) * percentile / 100, 1)
    low, high = sorted_ns[int(below)], sorted_ns[min(int(below) + 1, len(sorted_ns) - 1)]
    return to_ms(low + (high - low) * share)
