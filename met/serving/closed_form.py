"""Continuous batching in closed form: from the times of a few typical steps to a request's.

`latency` takes numbers or, in the fit, arrays of them, and uses only IEEE arithmetic.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from met.circuit.step import Batch
from met.cost.physics import least, most
from met.formats import ceil_div
from met.planner.deployment import Deployment
from met.serving.calibration import ServingFit
from met.serving.load import REQUESTS_PER_CLIENT, Load
from met.serving.step_timer import IDLE, StepParts, StepShape, StepTimer, launching_ns, step_ns

BatchLimit = Literal["cache", "max_num_seqs", "max_num_batched_tokens"]

# While the host launches a prefill's kernels, it can neither admit a request nor send a token.
# A new request waits for this many such launches. It was fitted by hand to the serving runs.
_PREFILL_LAUNCHES_WAITED = 1.75
# A prompt waits this many steps for the other ranks to have one. It was fitted in the same way.
_STEPS_HELD = 30
# Replies this long are assumed to end at scattered times, as no shorter ones of varying length ran.
_WAVES_END_TOKENS = 1024
_IN_WAVE = 0.25  # After the first wave, about this share of the clients still arrive together.


class SteadyState(Struct, frozen=True, kw_only=True):
    """A server under a steady load. In the fit, each number is an array over the runs."""

    decode: StepParts
    draft: StepParts = IDLE
    chunk: StepParts  # This step holds one prompt's chunk, beside the sequences that decode.
    packed: StepParts  # This step is full of prompts.
    chunks_in_turn: float  # One prompt takes this many steps; in a pipeline, its chunks overlap.
    packed_prompts: float  # A packed step gets through this many, on all ranks and stages.
    mixes: float  # This is 1 if sequences decode in a step that holds a prompt, and else 0.
    gathered: float  # The engine holds back this many prompts, to prefill on all ranks at once.
    running: float
    queued: float
    drafts: float
    tokens_per_step: float
    input_tokens: float
    output_tokens: float
    equal_lengths: float


class Latency(Struct, frozen=True):
    """The means over a server's requests."""

    decode_ns: Any  # Each later token would take this long, were no prompt in the way.
    stall_ns: Any  # Each token waits this long behind the prompts of other requests.
    prefill_ns: Any
    wait_ns: Any  # A request waits for the frontend, the running step and the prompts ahead.
    queue_ns: Any  # It waits for room in the batch.
    cycle_ns: Any  # This runs from one request of a client to its next.

    @property
    def tpot_ns(self) -> Any:
        return self.decode_ns + self.stall_ns

    @property
    def ttft_ns(self) -> Any:
        return self.prefill_ns + self.wait_ns + self.queue_ns


class ClosedForm:
    """Chooses the few steps that stand for a load. No fitted coefficient enters them."""

    def __init__(
        self, deployment: Deployment, timer: StepTimer, draft_timer: StepTimer | None
    ) -> None:
        self._deployment, self._draft_timer = deployment, draft_timer
        self._limits, self._drafts = deployment.memory.limits, deployment.settings.draft_tokens
        layout, depth = deployment.circuit.layout, deployment.circuit.model.depth
        # Ranks that share experts take every step together; others are servers of their own.
        self.ranks = layout.dp if layout.moe_tp * layout.moe_ep > 1 else 1
        self.replicas = layout.dp // self.ranks
        self._stages = layout.pp
        self._stretch = layout.pp * ceil_div(depth, layout.pp) / depth
        self._parts = cache(lambda shape: timer.parts(shape, exact=True))
        self._cached_requests = cache(self._count_cached_requests)

    def max_running_requests(self, load: Load) -> tuple[int, BatchLimit]:
        """The largest batch on one rank, and the limit that sets it."""
        # A request is in the batch for a step of each output token.
        request_rows = load.output_tokens * (1 + self._drafts) + load.prefill_tokens
        budget_rows = self._limits.max_num_batched_tokens * self._stages
        limits: dict[BatchLimit, float] = {
            "cache": self._cached_requests(load.tokens, load.prefix_tokens),
            "max_num_seqs": self._limits.max_num_seqs,
            "max_num_batched_tokens": budget_rows * load.output_tokens / request_rows,
        }
        limit = min(limits, key=lambda name: limits[name])
        return max(int(limits[limit]), 1), limit

    def steady_state(self, load: Load, max_running: int) -> SteadyState:
        clients, policy = (
            ceil_div(load.concurrency, self.replicas),
            self._deployment.catalog.scheduler,
        )
        running = min(clients, max_running * self.ranks)
        on_rank = ceil_div(running, self.ranks)
        sequences = ceil_div(on_rank, self._stages)  # Each pipeline stage has a batch of its own.
        context_tokens = load.input_tokens + load.output_tokens // 2 + self._drafts + 1
        decoding = StepShape(sequences, sequences * context_tokens)
        mixes = policy.mixes_prefill and running > 1
        chunks, chunk = self.chunk(load, decoding if mixes else StepShape())
        packed, prompts = self.packed(load)
        stretch = self._stretch if on_rank >= self._stages else 1.0
        return SteadyState(
            decode=replace(self._parts(decoding), stretch=stretch),
            draft=self._draft_timer.parts(decoding, exact=True) if self._draft_timer else IDLE,
            chunk=chunk,
            packed=packed,
            chunks_in_turn=chunks,
            packed_prompts=prompts,
            mixes=mixes,
            gathered=self.ranks if policy.balances_ranks else 1,
            running=running,
            queued=clients - running,
            drafts=self._drafts,
            tokens_per_step=load.tokens_per_step(self._drafts),
            input_tokens=load.input_tokens,
            output_tokens=load.output_tokens,
            equal_lengths=load.equal_lengths,
        )

    def chunk(self, load: Load, decoding: StepShape) -> tuple[float, StepParts]:
        """How many steps in turn a prompt takes, and the mean of the steps that hold them."""
        chunks = ceil_div(load.prefill_tokens, self._limits.max_num_batched_tokens)
        rows = ceil_div(load.prefill_tokens, chunks)
        routed_rows = decoding.decode_sequences * (1 + self._drafts) + ceil_div(rows, self.ranks)
        shape = replace(decoding, chunks=_mean_chunks(load, 1, rows), routed_rows=routed_rows)
        return 1 + (chunks - 1) / self._stages, self._parts(shape)

    def packed(self, load: Load) -> tuple[StepParts, float]:
        """A step that is full of prompts, and how many it gets through."""
        rows = min(load.prefill_tokens, self._limits.max_num_batched_tokens)
        sequences = min(self._limits.max_num_batched_tokens // rows, self._limits.max_num_seqs)
        step = self._parts(StepShape(chunks=_mean_chunks(load, sequences, rows)))
        prompts = step.rows / load.prefill_tokens * self.ranks * self._stages
        return replace(step, stretch=self._stretch), prompts

    def _count_cached_requests(self, tokens: int, prefix_tokens: int) -> float:
        """Each request needs room for its whole length, and all share the prefix."""
        counts = []
        for stage in self._deployment.memory.stages:
            shared_bytes = sum(
                group.block_bytes * (prefix_tokens // group.block_tokens)
                for group in stage.pool.groups
                if group.cache.token_bytes
                and not (group.cache.window_tokens or group.cache.chunk_tokens)
            )
            own_bytes = stage.pool.request_bytes(tokens, 1) - shared_bytes
            counts.append((stage.usable_bytes - shared_bytes) / max(own_bytes, 1))
        return min(counts)


def _mean_chunks(load: Load, sequences: int, rows: int) -> tuple[Batch]:
    return (Batch(sequences, rows, load.input_tokens - (load.prefill_tokens - rows) // 2),)


def latency(state: SteadyState, fit: ServingFit, rounded: Callable[[Any], Any] = int) -> Latency:
    verify_ns, draft_ns, chunk_ns, packed_ns = (
        step_ns(step, fit, rounded)
        for step in (state.decode, state.draft, state.chunk, state.packed)
    )
    round_ns, others = verify_ns + state.drafts * draft_ns, state.running - 1
    # A prompt that comes alone lengthens its steps, and may hide in a step's slack. A step has
    # that slack only once, so prompts that come together each pay their share of a full step.
    packed_ns = packed_ns / state.packed_prompts
    lone_ns = state.chunks_in_turn * most(chunk_ns - state.mixes * verify_ns, 0.0)
    lone_ns = most(lone_ns, state.decode.eager * packed_ns)  # A slow host hides no prompt's work.
    arrivals_per_step = others * state.tokens_per_step / state.output_tokens
    lone_share = (1 - state.equal_lengths) / (1 + arrivals_per_step) / state.gathered
    # In the life of one request, each other client has one prompt prefilled.
    stall_ns = others * (lone_share * lone_ns + (1 - lone_share) * packed_ns) / state.output_tokens
    decode_ns, prefill_ns = round_ns / state.tokens_per_step, state.chunks_in_turn * chunk_ns
    later_ns = (state.output_tokens - 1) * (decode_ns + stall_ns)

    # Short replies differ little in length, so their clients still reach the frontend in waves.
    waves = most(state.equal_lengths, 1 - least(state.output_tokens / _WAVES_END_TOKENS, 1.0))
    busy, launch_ns = others / state.running, launching_ns(state.chunk, fit)
    # The frontend takes requests in turn, so each waits for half of those in its wave.
    ahead = others / 2 * most(waves * _IN_WAVE, 1 / REQUESTS_PER_CLIENT)
    frontend_us = fit.request_us + (fit.client_us + fit.token_us * state.input_tokens) * (1 + ahead)
    wave_ahead_ns = state.equal_lengths * most(chunk_ns - launch_ns, 0.0)
    behind_ns = busy * (_PREFILL_LAUNCHES_WAITED * launch_ns + wave_ahead_ns)
    # The first request of each client waits for half of the others' first prompts.
    start_ns = others * packed_ns / (2 * REQUESTS_PER_CLIENT)
    held_steps = least(state.output_tokens / 2, _STEPS_HELD)
    held_ns = busy * (1 - 1 / state.gathered) * held_steps * round_ns
    wait_ns = 1e3 * frontend_us + behind_ns + start_ns + held_ns + stall_ns

    served_ns = prefill_ns + wait_ns + later_ns
    queue_ns = served_ns * state.queued / state.running
    return Latency(decode_ns, stall_ns, prefill_ns, wait_ns, queue_ns, served_ns + queue_ns)
