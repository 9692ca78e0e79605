"""What the simulator needs to know of a service. It holds no model, so a test can make one up."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from met.engines.defaults import SchedulerPolicy
from met.serving.block_cache import CacheLayout
from met.serving.step_timer import StepShape


class Pool(Struct, frozen=True, kw_only=True):
    """Like workers. A worker is one engine, whose ranks each have a scheduler and a cache."""

    step_ns: Callable[[StepShape], float]  # The time of a step through every pipeline stage.
    cache: CacheLayout
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    policy: SchedulerPolicy = SchedulerPolicy()
    chunks_prefill: bool = True
    overlaps_steps: bool = True  # The next step is scheduled while this one runs.
    workers: int = 1
    ranks: int = 1
    lockstep: bool = False  # Ranks that share experts take every step together.
    stages: int = 1
    stage_share: float = 1.0  # The longest pipeline stage takes this share of a step.

    def slowed(self, factor: float) -> "Pool":
        return replace(self, step_ns=lambda shape: factor * self.step_ns(shape))


class Frontend(Struct, frozen=True):
    """The process before each rank, which takes requests one at a time and tokenises them."""

    request_ns: float = 0.0
    token_ns: float = 0.0
    latency_ns: float = 0.0  # Every request also waits this long, without holding up the others.


class Service(Struct, frozen=True):
    """One replica. Its pool does everything, or only decodes if there is a `prefill` pool."""

    pool: Pool
    frontend: Frontend = Frontend()
    prefill: Pool | None = None
    transfer_ns: Callable[[int], float] = lambda tokens: 0.0  # To send a prompt's cache across.
