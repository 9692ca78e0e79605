"""What the planner asks an engine about one op, and the answer."""

from msgspec import Struct

from met.formats import Execution, Mode, Scheme


class Query(Struct, frozen=True, kw_only=True):
    """One op as one GPU sees it. A field that the op does not have keeps its default."""

    op: str
    mode: Mode = "decode"
    rows: int = 1
    site: str = ""
    model_type: str = ""  # The language model's type, such as `qwen3_5_moe_text`.
    dtype: str = "bf16"
    route: str = ""  # The runtime route whose arm is being planned.
    tp: int = 1
    aiter: str = ""  # This is "on" or "off" if the server's settings choose.
    # These describe linear layers and experts.
    scheme: Scheme | None = None
    n: int = 0  # The output width, or the intermediate width of one expert.
    k: int = 0  # The input width, or the experts' hidden width.
    bias: bool = False
    # These describe experts alone.
    experts: int = 0
    topk: int = 0
    gated: bool = True
    activation: str = "silu"  # The others are gelu, gelu_tanh, relu2 and swiglu_oai.
    scoring: str = "softmax"  # The others are sigmoid, sqrtsoftplus and sparsemixer.
    renormalise: bool = True
    expert_groups: int = 1
    score_bias: bool = False
    moe_ep: int = 1
    dp: int = 1
    # These describe every kind of attention.
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0  # For latent attention, this is the latent and RoPE widths together.
    v_head_dim: int = 0
    nope_dim: int = 0
    window: int = 0
    sinks: bool = False
    image_prefix: bool = False  # The tokens of an image attend both ways.
    index_topk: int = 0
    kv_format: str = ""  # The cache's element type: bf16, fp16, fp8 or nvfp4.
    kv_dtype: str = ""  # The flag's own value, which may say more, as `fp8_e5m2` does.


class Loss(Struct, frozen=True):
    """An earlier rule, and why it did not win."""

    rule: str
    kernel: str
    reason: str


class Choice(Struct, frozen=True, kw_only=True):
    kernel: str | None  # This holds the backend's usual name, or is None if nothing runs the op.
    rule: str  # The rule or load gate that decided.
    why: str
    execution: Execution
    activation_format: str  # What the kernel multiplies. Other ops have the model's own type.
    losses: tuple[Loss, ...] = ()
    n_multiple: int = 1  # The kernel pads stored weights to these multiples.
    k_multiple: int = 1
    block_tokens: int = 0  # The cache block that an attention kernel needs, or 0 for any.
    timed_as: tuple[str, ...] = ()  # Its labels in the `kernel` column of timing tables.
    guessed: bool = False  # The rule was not confirmed in the engine's source, or by running it.
