"""A server's mean times from a few typical steps, with no queue and no bursts.

The search uses them to choose what to simulate. No report holds a figure from here.
"""

from functools import cache, cached_property
from itertools import compress

from msgspec import Struct

from met.circuit.step import Batch
from met.cost.fixed import ONE
from met.cost.kernel_call import Basis
from met.formats import ceil_div
from met.serving.bounds import Regime
from met.serving.load import Load
from met.serving.server import Server
from met.serving.step_timer import StepShape

# Ranks that step together also end requests together, so more prompts share a step. This factor
# was set by hand against the simulator.
_BUNCHING = 3
_ALWAYS_READ_TOKENS = 2048  # Sparse attention may leave the rest of a context unread.


class Demand(Struct, frozen=True):
    """The mean request of a load, if every prefix that could be cached is."""

    input_tokens: int
    output_tokens: int
    prefill_tokens: int
    judged_tokens: int  # The request whose TTFT meets the target has this much to prefill.
    served_share: float = 1.0  # The other requests are too long, and are rejected.

    @classmethod
    def of(cls, load: Load, context_tokens: int, percentile: float | None) -> "Demand":
        if not (traffic := load.traffic):
            own = load.prefill_tokens
            return cls(load.input_tokens, load.output_tokens, own, own)
        lengths = map(int.__add__, traffic.input_tokens, traffic.output_tokens)
        served = [tokens <= context_tokens for tokens in lengths]
        prompts = sorted(compress(traffic.input_tokens, served)) or [1]
        inputs = ceil_div(sum(prompts), len(prompts))
        outputs = ceil_div(sum(compress(traffic.output_tokens, served)) or 1, len(prompts))
        judged = prompts[int((len(prompts) - 1) * percentile / 100)] if percentile else inputs
        new, blocks = len(set(traffic.block_ids)) or 1, len(traffic.block_ids) or 1
        own, judged = ceil_div(inputs * new, blocks), ceil_div(judged * new, blocks)
        return cls(inputs, outputs, own, judged, len(prompts) / len(traffic))


class ClosedForm:
    """One worker. Counts of clients are over all of its ranks."""

    def __init__(self, server: Server, load: Load, demand: Demand) -> None:
        self.server, self.demand, self._alpha = server, demand, load.alpha
        self.outside, self._pool = server.outside(load), server.pool(load)
        self._gain = load.tokens_per_step(self._pool.cache.draft_tokens)
        self._step_ns = cache(self._pool.step_ns)
        self.gpus, self.ranks = server.deployment.circuit.layout.gpus, self._pool.ranks
        self._together = self.ranks if self._pool.lockstep else 1

    @cached_property
    def most_clients(self) -> int:
        """Beyond this many, requests wait for the cache or for `max_num_seqs`."""
        layout, demand = self._pool.cache, self.demand
        shared_tokens = demand.input_tokens - demand.prefill_tokens if layout.keeps_prefixes else 0
        shared_bytes = shared_tokens // layout.block_tokens * layout.block_bytes
        own_bytes = layout.request_bytes(demand.input_tokens + demand.output_tokens) - shared_bytes
        cached = (layout.total_bytes - shared_bytes) // max(own_bytes, 1)
        return self.ranks * max(min(cached, self._pool.max_num_seqs), 1)

    @property
    def most_tokens_per_s(self) -> float:
        """Each token reads its request's own cache from memory. This needs no kernel's price."""
        layout, demand = self._pool.cache, self.demand
        tokens = min(demand.prefill_tokens + demand.output_tokens // 2, _ALWAYS_READ_TOKENS)
        read_bytes = max(tokens // layout.block_tokens * layout.block_bytes, 1)
        bytes_per_s = 1e9 * self.server.deployment.device.dram_gb_per_s
        return self.ranks * self._gain * bytes_per_s / read_bytes

    @cached_property
    def basis(self) -> Basis:
        shapes = self._decoding(self.most_clients), StepShape(chunks=self._chunk(1))
        kernels = () if self.outside else [self.server.timer.parts(one) for one in shapes]
        return self.server.bounds.evidence(self.outside, *(one.cost.basis for one in kernels))[0]

    def margin(self, quantity: str, regime: Regime) -> float:
        if quantity not in self.server.calibration.residuals:
            return 1.0
        return self.server.bounds.margin(quantity, self.basis, self._alpha, regime).residual / ONE

    @cached_property
    def lone_prompt_ns(self) -> float:
        """The prefill of the request that the target judges, on an idle worker."""
        tokens = self.demand.judged_tokens
        steps = ceil_div(tokens, self._pool.max_num_batched_tokens)
        rows = ceil_div(tokens, steps)
        chunk = Batch(1, rows, (tokens + rows) // 2)
        step_ns = self._step_ns(StepShape(0, 0, (chunk,), ceil_div(rows, self._together)))
        return step_ns * (1 + (steps - 1) / self._pool.stages)

    @cached_property
    def packed_prompt_ns(self) -> float:
        """The worker gets through a prompt this often, when its steps are full of them."""
        pool, tokens = self._pool, self.demand.prefill_tokens
        (chunk,) = self._chunk(min(pool.max_num_batched_tokens // tokens or 1, pool.max_num_seqs))
        prompts = self.ranks * chunk.sequences * chunk.new_tokens / tokens
        return self._step_ns(StepShape(chunks=(chunk,))) * pool.stage_share / prompts

    def decode_ns(self, clients: int) -> float:
        """The time for each token, were no prompt in the way."""
        return self._step_ns(self._decoding(clients)) / self._gain

    def stall_ns(self, clients: int) -> float:
        """What prompts add to each token. In one request's life, each other client sends one."""
        decoding, independent = self._decoding(clients), self.ranks // self._together
        arrivals = (ceil_div(clients, independent) - 1) / self.demand.output_tokens
        packed_ns, (chunk,) = self.packed_prompt_ns * independent, self._chunk(1)
        # A prompt that comes alone may hide in a step's slack, or hold up other ranks and stages.
        sequences, context_tokens = decoding.decode_sequences, decoding.decode_context_tokens
        routed_rows = sequences + ceil_div(chunk.new_tokens, self._together)
        mixed_ns = self._step_ns(StepShape(sequences, context_tokens, (chunk,), routed_rows))
        lone_ns = max(mixed_ns - self._step_ns(decoding), 0)
        lone_ns *= self.demand.prefill_tokens / chunk.new_tokens
        bunching = _BUNCHING if self._together > 1 else 1
        lone_share = 1 / (1 + bunching * arrivals * self._gain)
        return arrivals * (lone_share * lone_ns + (1 - lone_share) * packed_ns)

    def _decoding(self, clients: int) -> StepShape:
        sequences = ceil_div(clients, self.ranks * self._pool.stages)
        context_tokens = self.demand.input_tokens + ceil_div(self.demand.output_tokens, 2)
        return StepShape(sequences, sequences * context_tokens)

    def _chunk(self, sequences: int) -> tuple[Batch]:
        demand = self.demand
        steps = ceil_div(demand.prefill_tokens, self._pool.max_num_batched_tokens)
        rows = ceil_div(demand.prefill_tokens, steps)
        return (Batch(sequences, rows, demand.input_tokens - (demand.prefill_tokens - rows) // 2),)
