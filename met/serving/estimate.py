"""What an estimate of a service says. These records are part of the commands' JSON."""

from msgspec import Struct

from met.cost.kernel_call import Basis
from met.findings import Finding
from met.serving.load import Targets
from met.serving.metrics import Latency
from met.serving.scheduler import BatchLimit


class TokenTime(Struct, frozen=True):
    """Where the time per output token goes, in milliseconds."""

    linear: float
    experts: float
    attention: float
    other: float
    communication: float
    host: float  # This includes waits for offloaded weights and for the longest pipeline stage.
    draft: float
    prefill_stalls: float


class FirstTokenTime(Struct, frozen=True):
    """Where the time to the first token goes, in milliseconds."""

    prefill: float
    scheduling: float  # It waits for the frontend, the running step and the prompts ahead.
    queue: float  # It waits for room in the batch.


class AtPercentile(Struct, frozen=True):
    """The times at the percentile that was asked for. A bound is None if none is calibrated."""

    percentile: float
    ttft_ms: float
    ttft_upper_ms: float | None
    tpot_ms: float
    tpot_upper_ms: float | None


class ServingEstimate(Struct, frozen=True, kw_only=True):
    """Times are means over requests unless they say otherwise, and None if no server starts."""

    concurrency: int  # At a rate, this is the mean number of requests in flight.
    ttft_ms: float | None = None
    ttft_upper_ms: float | None = None
    tpot_ms: float | None = None
    tpot_upper_ms: float | None = None
    tokens_per_s_per_gpu: float | None = None  # This counts output tokens.
    requests_per_s: float | None = None  # This is for all replicas.
    fits: bool
    runs: bool
    basis: Basis
    bound_level: float | None = None
    running: int = 0  # At most this many requests ran at once.
    limited_by: BatchLimit | None = None  # This limit kept requests waiting most of the time.
    tpot_parts_ms: TokenTime | None = None
    ttft_parts_ms: FirstTokenTime | None = None
    latency: Latency | None = None
    at_percentile: AtPercentile | None = None
    share_within_targets: float | None = None  # This is of single requests, with no margin.
    requests: int = 0  # This many were sent.
    rejected: int = 0
    steps: int = 0
    computed_tokens: int = 0
    preemptions: int = 0
    prefix_hit_rate: float | None = None
    peak_cache_used: float | None = None
    saturated: bool | None = None  # Requests are sent faster than they can be served.
    # Near saturation, the targeted TTFT with steps as much faster and slower as our error allows.
    ttft_range_ms: tuple[float, float] | None = None
    peak_requests_per_s: float | None = None  # This is the throughput with no regard for latency.
    capacity_requests_per_s: float | None = None  # This is the highest rate that meets the targets.
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()

    def overshoot(self, targets: Targets) -> float:
        times = self.at_percentile or self
        return targets.overshoot(times.tpot_ms, times.ttft_ms)

    @property
    def judged_ms(self) -> tuple[float | None, float | None]:
        """The TPOT and TTFT that targets are held against: their upper bounds, if they have any."""
        times = self.at_percentile or self
        unbounded_ms = self.ttft_range_ms[1] if self.ttft_range_ms else times.ttft_ms
        return times.tpot_upper_ms or times.tpot_ms, times.ttft_upper_ms or unbounded_ms

    def meets(self, targets: Targets) -> bool:
        """Whether the server starts and keeps up, and its upper bounds are within the targets."""
        swamped = any(finding.code == "saturated" for finding in self.findings)
        return self.tpot_ms is not None and not swamped and targets.overshoot(*self.judged_ms) <= 1
