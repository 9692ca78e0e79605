"""What a simulated run leaves behind. Times are nanoseconds from its start."""

from array import array
from collections import defaultdict
from typing import NamedTuple

from met.serving.scheduler import BatchLimit
from met.serving.step_timer import StepShape

GAP_UNIT_NS = 1000  # Gaps between tokens are counted in bins of this width.


class LoggedSteps(NamedTuple):
    """One step, or a run of like ones with the shape of its middle step."""

    start_ns: float
    end_ns: float
    shape: StepShape
    steps: int
    worker: int
    prefill_pool: bool


class Sample(NamedTuple):
    """The whole service at one moment."""

    time_s: float
    waiting: int
    running: int
    cache_used: float


class Run:
    """Each column has a value for every request. One that was rejected keeps its zeros."""

    def __init__(self, requests: int, *, logs_steps: bool) -> None:
        times, counts = array("d", [0]) * requests, array("i", [0]) * requests
        self.input_tokens, self.output_tokens = counts[:], counts[:]
        self.sent_ns = times[:]
        self.ready_ns = times[:]  # The frontend hands it to the engine.
        self.start_ns = times[:]  # Its first step starts.
        self.first_ns, self.end_ns = times[:], times[:]  # Its first and last tokens come.
        self.cached_tokens, self.preemptions = counts[:], counts[:]
        self.worker = counts[:]  # This one decoded it. Workers are counted over all replicas.

        self.rejected: list[int] = []
        self.steps = self.computed_tokens = self.most_running = 0
        self.most_cache_used = 0.0
        self.gaps: defaultdict[float, int] = defaultdict(int)
        # A step adds its decoding sequences to the first, and their square to the second.
        self.decoded = self.decoded_squared = 0
        # In the worker with the most queueing, requests waited for this share of the run, mostly
        # because of this limit.
        self.queueing_share = 0.0
        self.limit: BatchLimit | None = None
        self.samples: list[Sample] = []
        self.log: list[LoggedSteps] | None = [] if logs_steps else None
        # A run that was cut short stands for a longer one, in which these requests come again.
        self.repeated: list[int] = []
