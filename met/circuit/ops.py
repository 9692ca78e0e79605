"""The circuit's ops: their attributes on one GPU, their FLOPs and what they cache.

Every value is a matrix with a row per token. FLOPs count multiply-adds as two, and only in
matrix products, convolutions and recurrences; the other ops are priced by their bytes.
"""

from typing import ClassVar, Literal

from msgspec import Struct

from met.checkpoint.parts import NormKind, Rope, Router
from met.circuit.step import Batch, Step
from met.formats import ceil_div


class Cache(Struct, frozen=True):
    """What one layer keeps for a request: bytes for each token, or one state of a fixed size."""

    token_bytes: int = 0
    state_bytes: int = 0
    window_tokens: int = 0
    chunk_tokens: int = 0
    ratio: int = 1  # tokens that share one entry of `token_bytes`


class Op(Struct, frozen=True):
    KIND: ClassVar[str] = "elementwise"

    @property
    def kind(self) -> str:
        return self.KIND

    def flops(self, step: Step) -> int:
        return 0

    def caches(self) -> tuple[Cache, ...]:
        return ()

    def cache_traffic_bytes(self, step: Step) -> int:
        """A state is read and written back once for each sequence."""
        return 2 * step.sequences * sum(cache.state_bytes for cache in self.caches())


class View(Op, frozen=True):
    """Moves no data, so no kernel runs for it."""

    KIND = "view"


class Split(View, frozen=True):
    """Cuts each of `groups` equal column groups in the ratio of the outputs' widths."""

    groups: int = 1


class Join(View, frozen=True):
    """Puts its inputs side by side."""


class Embedding(Op, frozen=True):
    KIND = "embedding"
    scale: float = 1.0


class Norm(Op, frozen=True):
    """Normalises each `group` columns. Its weight is as wide as a group or as the row."""

    KIND = "norm"
    norm: NormKind
    epsilon: float
    group: int


class GatedNorm(Op, frozen=True):
    """An RMS norm of (x, gate), times `activation(gate)` before the norm or after it."""

    KIND = "norm"
    epsilon: float
    group: int
    gate_first: bool
    activation: str = "silu"


class Quantise(Op, frozen=True):
    """Rounds its input to its output's format."""

    KIND = "quantise"


class Linear(Op, frozen=True):
    """One output for each weight matrix, all from one product; biases follow the matrices."""

    KIND = "linear"
    n: int
    k: int

    def flops(self, step: Step) -> int:
        return 2 * step.rows * self.n * self.k


class Rotate(Op, frozen=True):
    """RoPE on the first `rope.dim` elements of each head of each input, or on the last."""

    KIND = "rope"
    rope: Rope
    trailing: bool
    head_dims: tuple[int, ...]


class Activation(Op, frozen=True):
    """`function(x)`, or `function(gate) * value` given two inputs."""

    KIND = "activation"
    function: str
    limit: float = 0.0


class Add(Op, frozen=True):
    """`x + scale * y`."""

    KIND = "add"
    scale: float = 1.0


class Gate(Op, frozen=True):
    """`x * sigmoid(gate)`; a gate one column wide covers the row."""


class Scale(Op, frozen=True):
    """`factor * x`, then `softcap * tanh(x / softcap)` if there is a cap."""

    factor: float = 1.0
    softcap: float = 0.0


class Unmodelled(Op, frozen=True):
    """Sized and priced by its bytes, but its arithmetic is not in the circuit."""

    name: str


class Route(Op, frozen=True):
    """Logits to each token's experts and their weights."""

    KIND = "route"
    router: Router


class Moe(Op, frozen=True):
    """The routed experts of (x, routing). Weights: input matrices, the output one, biases."""

    KIND = "moe"
    router: Router
    hidden: int
    width: int  # this GPU's slice of one expert
    gated: bool
    activation: str
    limit: float
    moe_tp: int
    moe_ep: int
    dp: int  # ranks whose tokens all pass through these experts

    def flops(self, step: Step) -> int:
        visits = step.rows * self.dp * self.router.topk
        return 2 * visits * (3 if self.gated else 2) * self.hidden * self.width // self.moe_ep

    def share_touched(self, step: Step) -> float:
        """The expected share of experts that get a token, assuming that routing is even."""
        # This squares by hand, because `pow` may round differently on another platform.
        missed, idle, tokens = 1 - self.router.topk / self.router.experts, 1.0, step.rows * self.dp
        while tokens:
            idle *= missed if tokens & 1 else 1.0
            missed, tokens = missed * missed, tokens >> 1
        return 1 - idle


class Attend(Op, frozen=True):
    """Causal attention of (q, k, v). Its one weight, if it has one, is a sink for each head."""

    KIND = "attention"
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    scale: float  # 0 for one over the root of `head_dim`
    kv_format: str
    token_bytes: int
    softcap: float = 0.0
    window: int = 0
    chunk: int = 0
    topk: int = 0
    shares_kv: bool = False

    def flops(self, step: Step) -> int:
        pairs = sum(batch.pairs(self.window or self.topk, self.chunk) for batch in step.batches)
        return 2 * pairs * self.heads * (self.head_dim + self.v_head_dim)

    def caches(self) -> tuple[Cache, ...]:
        own = Cache(self.token_bytes, window_tokens=self.window, chunk_tokens=self.chunk)
        return () if self.shares_kv else (own,)

    def cache_traffic_bytes(self, step: Step) -> int:
        return _keys(step, self.window or self.topk, self.chunk) * self.token_bytes


class AttendLatent(Op, frozen=True):
    """Attention of (q, latent, rotated key), with the matrix that expands a latent to K and V.

    A long prompt expands every latent that it reads. Otherwise the matrix is absorbed into the
    query and the output, and the heads attend to the latents themselves.
    """

    ABSORB_UP_TO_TOKENS: ClassVar[int] = 16  # assumed: more new tokens than this are a prompt
    heads: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_head_dim: int
    rope: Rope | None  # YaRN's `mscale_all_dim` also scales the scores
    kv_format: str
    token_bytes: int
    topk: int = 0

    @property
    def kind(self) -> str:
        return "sparse_mla" if self.topk else "mla"

    @property
    def expanded_width(self) -> int:
        return self.heads * (self.nope_dim + self.v_head_dim)

    def absorbs(self, batch: Batch) -> bool:
        return bool(self.topk) or batch.new_tokens <= self.ABSORB_UP_TO_TOKENS

    def flops(self, step: Step) -> int:
        total = 0
        for batch in step.batches:
            if self.absorbs(batch):
                projected, width = batch.new_tokens, 2 * self.kv_rank
            else:
                projected, width = batch.context_tokens, self.nope_dim + self.v_head_dim
            total += batch.sequences * projected * self.expanded_width * self.kv_rank
            total += batch.pairs(self.topk) * self.heads * (width + self.rope_dim)
        return 2 * total

    def caches(self) -> tuple[Cache, ...]:
        return (Cache(self.token_bytes),)

    def cache_traffic_bytes(self, step: Step) -> int:
        return _keys(step, self.topk) * self.token_bytes


class AttendCompressed(Op, frozen=True):
    """Attention to a window of tokens and to pooled entries, all or the best `topk`."""

    KIND = "compressed_attention"
    heads: int
    head_dim: int
    window: int
    ratio: int
    topk: int
    kv_format: str
    token_bytes: int

    def pooled(self, tokens: int) -> int:
        entries = tokens // self.ratio if self.ratio else 0
        return min(entries, self.topk or entries)

    def flops(self, step: Step) -> int:
        pairs = sum(
            batch.pairs(self.window)
            + batch.sequences
            * batch.new_tokens
            * self.pooled(batch.context_tokens - batch.new_tokens // 2)
            for batch in step.batches
        )
        return 4 * pairs * self.heads * self.head_dim

    def caches(self) -> tuple[Cache, ...]:
        recent = Cache(self.token_bytes, window_tokens=self.window)
        return (recent, Cache(self.token_bytes, ratio=self.ratio)) if self.ratio else (recent,)

    def cache_traffic_bytes(self, step: Step) -> int:
        pooled = sum(batch.sequences * self.pooled(batch.context_tokens) for batch in step.batches)
        return (_keys(step, self.window) + pooled) * self.token_bytes


class Compress(Op, frozen=True):
    """Pools (values, scores) over each `span` tokens, keeping them in FP32 until it can."""

    span: int
    width: int

    def caches(self) -> tuple[Cache, ...]:
        return (Cache(2 * self.width * 4, window_tokens=self.span),)


class Index(Op, frozen=True):
    """Scores every cached key against (q, k), and picks the best."""

    KIND = "indexer"
    heads: int
    head_dim: int
    kv_format: str
    token_bytes: int
    ratio: int = 1

    def flops(self, step: Step) -> int:
        pairs = sum(batch.pairs() for batch in step.batches) // self.ratio
        return 2 * pairs * self.heads * self.head_dim

    def caches(self) -> tuple[Cache, ...]:
        return (Cache(self.token_bytes, ratio=self.ratio),)

    def cache_traffic_bytes(self, step: Step) -> int:
        return ceil_div(_keys(step), self.ratio) * self.token_bytes


class Conv(Op, frozen=True):
    """A causal depthwise convolution, then SiLU. Weights: the taps, then a bias if any."""

    KIND = "conv1d"
    channels: int
    taps: int
    element_bytes: int

    def flops(self, step: Step) -> int:
        return 2 * step.rows * self.channels * self.taps

    def caches(self) -> tuple[Cache, ...]:
        return (Cache(state_bytes=self.channels * (self.taps - 1) * self.element_bytes),)


class DeltaRule(Op, frozen=True):
    """The gated delta rule of (q, k, v, b, a), on L2-normalised q and k; A_log and dt_bias."""

    k_heads: int
    v_heads: int
    k_dim: int
    v_dim: int
    element_bytes: int
    decay_per_channel: bool = False

    @property
    def kind(self) -> str:
        return "kda" if self.decay_per_channel else "gated_delta"

    def flops(self, step: Step) -> int:
        # Read the state with k, add an outer product to it, read it with q.
        return 6 * step.rows * self.v_heads * self.k_dim * self.v_dim

    def caches(self) -> tuple[Cache, ...]:
        return (Cache(state_bytes=self.v_heads * self.k_dim * self.v_dim * self.element_bytes),)


class Scan(Op, frozen=True):
    """Mamba2's selective scan of (x, B, C, dt). Weights: A_log, dt_bias and D."""

    KIND = "mamba2"
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    element_bytes: int

    def flops(self, step: Step) -> int:
        # Add an outer product to the state, and read it with C.
        return 4 * step.rows * self.heads * self.head_dim * self.state_dim

    def caches(self) -> tuple[Cache, ...]:
        elements = self.heads * self.head_dim * self.state_dim
        return (Cache(state_bytes=elements * self.element_bytes),)


class Collective(Op, frozen=True):
    collective: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]
    gpus: int
    span_gpus: int  # neighbouring GPUs that the group reaches across
    row_bytes: int  # of the whole buffer, for each of this rank's rows

    @property
    def kind(self) -> str:
        return self.collective

    def link_bytes(self, step: Step) -> int:
        """Count the fewest bytes that one GPU must send."""
        buffer_bytes = step.rows * self.row_bytes
        if self.collective == "send":
            return buffer_bytes
        passes = 2 if self.collective == "all_reduce" else 1
        return passes * buffer_bytes * (self.gpus - 1) // self.gpus


def _keys(step: Step, reach_tokens: int = 0, chunk_tokens: int = 0) -> int:
    return sum(batch.sequences * batch.keys(reach_tokens, chunk_tokens) for batch in step.batches)
