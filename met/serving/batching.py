"""Continuous batching in closed form: from the times of a few steps to those of a request.

Each function takes numbers or, in the fit, arrays of them, and uses only IEEE arithmetic.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from met.cost.physics import least, most
from met.serving.calibration import Coefficients
from met.serving.load import REQUESTS_PER_CLIENT
from met.serving.schedule import Pass, Schedule

Clock = Callable[[Pass, Coefficients], Any]  # a step's length in ns


class Latency(Struct, frozen=True):
    """Means, in nanoseconds."""

    decode_ns: Any  # of each later token, were no prompt in the way
    stall_ns: Any  # of each later token, behind the prompts of others
    prefill_ns: Any  # the request's own prompt
    wait_ns: Any  # for the frontend, the running step and the prompts ahead
    queue_ns: Any  # for a place in the batch
    cycle_ns: Any  # from one request of a client to its next

    @property
    def tpot_ns(self) -> Any:
        return self.decode_ns + self.stall_ns

    @property
    def ttft_ns(self) -> Any:
        return self.prefill_ns + self.wait_ns + self.queue_ns


def latency(it: Schedule, engine: Coefficients, clock: Clock) -> Latency:
    verify_ns = clock(it.decode, engine)
    step_ns = verify_ns + (it.drafts * clock(it.draft, engine) if it.draft else 0.0)
    chunk_ns = clock(it.chunk, engine)
    packed_ns = clock(it.packed, engine) / it.packed_prompts
    tokens = most(it.later_tokens, 1.0)
    # A prompt that comes alone lengthens its steps. Prompts that come together share theirs.
    alone_ns = it.chunks * most(chunk_ns - it.mixes * verify_ns, 0.0)
    others = it.running - 1
    alone = (1 - it.equal_lengths) / (1 + others * it.tokens_per_step / tokens)
    prompt_ns = alone * alone_ns + (1 - alone) * least(packed_ns, alone_ns)
    decode_ns, stall_ns = step_ns / it.tokens_per_step, others * prompt_ns / tokens
    prefill_ns = it.chunks * chunk_ns
    request_ns = 1e3 * engine.request_us
    held_ns = prefill_ns + it.later_tokens * decode_ns + others * prompt_ns
    queue_ns = held_ns * it.queued / it.running
    burst_ns = engine.burst * others * packed_ns / (2 * REQUESTS_PER_CLIENT)
    wait_ns = request_ns + engine.wait_steps * chunk_ns * others / it.running + burst_ns
    cycle_ns = held_ns + queue_ns + request_ns
    return Latency(decode_ns, stall_ns, prefill_ns, wait_ns, queue_ns, cycle_ns)
