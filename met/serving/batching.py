"""Continuous batching in closed form: from the times of a few steps to those of a request.

`latency` takes numbers or, in the fit, arrays of them, and uses only IEEE arithmetic.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from met.cost.physics import least, most
from met.serving.calibration import ServingFit
from met.serving.load import REQUESTS_PER_CLIENT
from met.serving.schedule import Pass, Schedule
from met.serving.step_time import launching_ns

Clock = Callable[[Pass, ServingFit], Any]  # a step's length in ns

# A host that is launching a prompt neither admits a request nor sends out a token.
_LAUNCHES_WAITED = 1.75
_WAVES_END_TOKENS = 1024  # assumed: the shortest replies of varying length that were run
_STEPS_HELD = 30  # on average, of a prompt that waits for the other ranks to have one


class Latency(Struct, frozen=True):
    """Means, in nanoseconds."""

    decode_ns: Any  # of each later token, were no prompt in the way
    stall_ns: Any  # of each token, behind the prompts of others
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


def latency(it: Schedule, engine: ServingFit, clock: Clock) -> Latency:
    verify_ns, chunk_ns = clock(it.decode, engine), clock(it.chunk, engine)
    step_ns = verify_ns + (it.drafts * clock(it.draft, engine) if it.draft else 0.0)
    others = it.running - 1
    # A prompt that comes alone lengthens its steps, and may hide in a step's slack. A step has
    # that slack only once, so prompts that come together each pay their share of a full step.
    packed_ns = clock(it.packed, engine) / it.packed_prompts
    alone_ns = it.chunks_in_turn * most(chunk_ns - it.mixes * verify_ns, 0.0)
    alone_ns = most(alone_ns, it.decode.eager * packed_ns)  # a slow host hides no prompt's work
    arrivals_per_step = others * it.tokens_per_step / it.output_tokens
    alone = (1 - it.equal_lengths) / (1 + arrivals_per_step) / it.gathered
    # In the life of one request, each other client has one prompt filled.
    stall_ns = others * (alone * alone_ns + (1 - alone) * packed_ns) / it.output_tokens
    decode_ns, prefill_ns = step_ns / it.tokens_per_step, it.chunks_in_turn * chunk_ns
    later_ns = (it.output_tokens - 1) * (decode_ns + stall_ns)

    # Short replies differ little in length, so their clients still reach the frontend in waves.
    waves = most(it.equal_lengths, 1 - least(it.output_tokens / _WAVES_END_TOKENS, 1.0))
    busy, launch_ns = others / it.running, launching_ns(it.chunk, engine)
    frontend_us = engine.request_us + engine.token_us * it.input_tokens + engine.client_us * others
    frontend_us = frontend_us + waves * (busy * engine.wave_us + engine.wave_client_us * others)
    wave_ahead_ns = it.equal_lengths * most(chunk_ns - launch_ns, 0.0)
    behind_ns = busy * (_LAUNCHES_WAITED * launch_ns + wave_ahead_ns)
    # The first request of each client waits for half of the others' first prompts.
    start_ns = others * packed_ns / (2 * REQUESTS_PER_CLIENT)
    held_ns = busy * (1 - 1 / it.gathered) * least(it.output_tokens / 2, _STEPS_HELD) * step_ns
    wait_ns = 1e3 * frontend_us + behind_ns + start_ns + held_ns + stall_ns

    served_ns = prefill_ns + wait_ns + later_ns
    queue_ns = served_ns * it.queued / it.running
    return Latency(decode_ns, stall_ns, prefill_ns, wait_ns, queue_ns, served_ns + queue_ns)
