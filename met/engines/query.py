"""What the planner asks an engine about one op, and the answer."""

from msgspec import Struct

from met.formats import Execution, Mode, Scheme


class Query(Struct, frozen=True, kw_only=True):
    """One op as one GPU sees it. A field that the op does not have keeps its default."""

    op: str
    mode: Mode = "decode"
    rows: int = 1
    site: str = ""
    model_type: str = ""  # of the language model, such as `qwen3_5_moe_text`
    dtype: str = "bf16"
    route: str = ""  # the runtime route whose arm is being planned
    tp: int = 1
    # linear and moe
    scheme: Scheme | None = None
    n: int = 0  # output width; for moe, the intermediate width of one expert
    k: int = 0  # input width; for moe, the hidden width
    bias: bool = False
    # moe
    experts: int = 0
    topk: int = 0
    gated: bool = True
    activation: str = "silu"  # or gelu, gelu_tanh, relu2, swiglu_oai
    scoring: str = "softmax"  # or sigmoid, sqrtsoftplus, sparsemixer
    renormalise: bool = True
    expert_groups: int = 1
    score_bias: bool = False
    moe_ep: int = 1
    dp: int = 1
    # attention, mla, sparse_mla and compressed_attention
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0  # for latent attention, the latent and RoPE widths together
    v_head_dim: int = 0
    nope_dim: int = 0
    window: int = 0
    sinks: bool = False
    image_prefix: bool = False  # image tokens attend both ways: Gemma 3 and 4 with a vision tower
    index_topk: int = 0
    kv_format: str = ""  # an element type: bf16, fp16, fp8 or nvfp4


class Loss(Struct, frozen=True):
    """An earlier rule, and why it did not win."""

    rule: str
    kernel: str
    reason: str


class Choice(Struct, frozen=True, kw_only=True):
    kernel: str | None  # holds the backend's usual name; None when nothing runs the op
    rule: str  # the rule or load gate that decided
    why: str
    execution: Execution
    activation_format: str  # what the kernel multiplies; for other ops, the model's own type
    losses: tuple[Loss, ...] = ()
    n_multiple: int = 1  # the kernel pads stored weights to these
    k_multiple: int = 1
    block_tokens: int = 0  # the cache block that an attention kernel needs; 0 for any
    timed_as: tuple[str, ...] = ()  # its labels in the `kernel` column of timing tables
    guessed: bool = False  # the rule was not confirmed in the engine's source, or by running it
