"""The parts that layers are made of. Sizes are the whole model's, before sharding.

A part's `name` is its module's within a layer, as the checkpoint's tensors spell it.
Pins store these records, so a field may be added, with a default, but never renamed.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
MAX_DIMENSION = 1 << 24
Size = Annotated[int, Meta(gt=0, le=MAX_DIMENSION)]
SizeOrZero = Annotated[int, Meta(ge=0, le=MAX_DIMENSION)]
NormKind = Literal["rms", "rms_offset", "layer"]  # rms_offset multiplies by 1 + weight


class Fact(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Rope(Fact, frozen=True):
    dim: SizeOrZero  # rotated elements of each head
    theta: float
    kind: str = "default"  # or linear, dynamic, llama3, yarn, longrope, proportional
    interleaved: bool = False  # pairs are neighbours, not the two halves
    factor: float = 1.0
    original_tokens: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 0.0  # 0 where it follows from `factor` and the two below
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()


class Indexer(Fact, frozen=True):
    """Scores every cached token cheaply, to pick those that sparse attention reads."""

    heads: Size
    head_dim: Size


class Attention(Fact, frozen=True, tag="attention", tag_field="kind"):
    heads: Size
    kv_heads: Size
    head_dim: Size
    name: str = "self_attn"
    v_head_dim: SizeOrZero = 0  # 0 where it equals `head_dim`
    rope: Rope | None = None
    scale: float = 0.0  # 0 for one over the root of `head_dim`
    softcap: float = 0.0
    value_scale: float = 1.0
    window: SizeOrZero = 0
    chunk: SizeOrZero = 0
    topk: SizeOrZero = 0
    indexer: Indexer | None = None
    sinks: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["", "head", "layer"] = ""
    output_gate: bool = False  # q_proj holds a gate after each head's query
    fused: bool = False  # one qkv_proj tensor
    key_is_value: bool = False
    shares_kv: bool = False  # reads an earlier layer's cache
    sinks_tensor: str = "sinks"


class LatentAttention(Fact, frozen=True, tag="latent_attention", tag_field="kind"):
    heads: Size
    q_rank: SizeOrZero
    kv_rank: Size
    nope_dim: Size
    rope_dim: Size
    v_head_dim: Size
    rope: Rope | None = None
    name: str = "self_attn"
    topk: SizeOrZero = 0
    indexer: Indexer | None = None  # None with `topk`: reuses an earlier layer's picks
    output_gate: bool = False


class CompressedAttention(Fact, frozen=True, tag="compressed_attention", tag_field="kind"):
    """DeepSeek-V4: a short window, plus one pooled entry for every `ratio` older tokens."""

    heads: Size
    head_dim: Size
    q_rank: Size
    out_rank: Size
    out_groups: Size
    window: Size
    rope: Rope
    ratio: SizeOrZero = 0
    topk: SizeOrZero = 0
    indexer: Indexer | None = None
    name: str = "attn"


class GatedDelta(Fact, frozen=True, tag="gated_delta", tag_field="kind"):
    k_heads: Size
    v_heads: Size
    k_dim: Size
    v_dim: Size
    taps: Size
    state_format: str = ""  # empty for the model's own type
    interleaved: bool = False  # two projections, laid out key head by key head
    name: str = "linear_attn"


class Kda(Fact, frozen=True, tag="kda", tag_field="kind"):
    """Kimi's delta attention: a gated delta rule that decays each channel on its own."""

    heads: Size
    head_dim: Size
    taps: Size
    full_rank_gate: bool = False
    name: str = "self_attn"


class Mamba2(Fact, frozen=True, tag="mamba2", tag_field="kind"):
    heads: Size
    head_dim: Size
    groups: Size
    state_dim: Size
    taps: Size
    state_format: str = ""
    conv_bias: bool = True
    bias: bool = False
    name: str = "mixer"


class Mlp(Fact, frozen=True, tag="mlp", tag_field="kind"):
    width: Size
    name: str = "mlp"
    activation: str = "silu"
    limit: float = 0.0  # clamps the gate and the value; 0 for none
    # The input projections, then the output one. Two inputs, or `gate_up_proj`, make it gated.
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    bias: bool = False

    @property
    def gated(self) -> bool:
        return len(self.projections) == 3 or self.projections[0] == "gate_up_proj"


class Router(Fact, frozen=True):
    experts: Size
    topk: Size
    name: str = "mlp.gate"
    scoring: str = "softmax"
    renormalise: bool = True
    scale: float = 1.0
    groups: Size = 1
    topk_groups: Size = 1
    bias: bool = False  # on the logits
    score_bias: str = ""  # the tensor that shifts which experts win, but not their weights


class Experts(Fact, frozen=True, tag="experts", tag_field="kind"):
    router: Router
    expert: Mlp
    shared: Mlp | None = None
    shared_gate: str = ""
    latent: SizeOrZero = 0  # routed experts work at this width, between two projections
    latent_projections: tuple[str, str] = ("", "")


class LayerInput(Fact, frozen=True, tag="layer_input", tag_field="kind"):
    """Gemma 4: a second, narrow embedding for each layer."""

    width: Size
    vocab: Size


Mixer = (
    Attention
    | LatentAttention
    | CompressedAttention
    | GatedDelta
    | Kda
    | Mamba2
    | Mlp
    | Experts
    | LayerInput
)


class Tensor(Fact, frozen=True):
    name: str
    shape: tuple[Size, ...]
    parameter: bool = True  # false for a buffer


class Extra(Fact, frozen=True):
    """A small step that the circuit sizes and names, but does not spell out."""

    name: str
    tensors: tuple[Tensor, ...] = ()


class Sublayer(Fact, frozen=True):
    """`hidden + post_norm(mixer(norm(hidden)))`; an empty name leaves that norm out."""

    mixer: Mixer
    norm: str = ""
    post_norm: str = ""
    extras: tuple[Extra, ...] = ()


Layer = tuple[Sublayer, ...]
