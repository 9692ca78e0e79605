"""What the planner asks an engine about one op, and the answer."""

from typing import Annotated

from msgspec import Struct

from met.formats import Execution, Mode, Scheme


class Query(Struct, frozen=True, kw_only=True):
    """One op as one GPU sees it. A field that the op does not have keeps its default.

    An annotated field is a fact that a rule may test, and its text is what a reason calls it.
    """

    op: str
    mode: Annotated[Mode, "mode"] = "decode"
    rows: Annotated[int, "rows"] = 1
    site: Annotated[str, "site"] = ""
    model_type: Annotated[str, "model type"] = ""  # The language model's, and not a wrapper's.
    dtype: Annotated[str, "model dtype"] = "bf16"
    route: Annotated[str, "route"] = ""  # The runtime route whose arm is being planned.
    tp: Annotated[int, "tp"] = 1
    aiter: Annotated[str, "AITER"] = ""  # This is "on" or "off" if the server's settings choose.
    # These describe linear layers and experts.
    scheme: Scheme | None = None
    n: Annotated[int, "N"] = 0  # The output width, or one expert's intermediate width.
    k: Annotated[int, "K"] = 0  # The input width, or the experts' hidden width.
    bias: Annotated[bool, "a bias"] = False
    # These describe experts alone.
    experts: Annotated[int, "experts"] = 0
    topk: Annotated[int, "experts per token"] = 0
    gated: Annotated[bool, "gated experts"] = True
    activation: Annotated[str, "activation"] = "silu"  # Or gelu, gelu_tanh, relu2, swiglu_oai.
    scoring: str = "softmax"  # The others are sigmoid, sqrtsoftplus and sparsemixer.
    renormalise: bool = True
    expert_groups: Annotated[int, "expert groups"] = 1
    score_bias: bool = False
    moe_ep: Annotated[int, "expert parallelism"] = 1
    dp: Annotated[int, "data parallelism"] = 1
    # These describe every kind of attention.
    heads: Annotated[int, "heads"] = 0
    kv_heads: Annotated[int, "KV heads"] = 0
    head_dim: Annotated[int, "head size"] = 0  # A latent head counts its RoPE width too.
    v_head_dim: Annotated[int, "value head size"] = 0
    nope_dim: Annotated[int, "nope size"] = 0
    window: Annotated[int, "window"] = 0
    sinks: Annotated[bool, "attention sinks"] = False
    image_prefix: Annotated[bool, "two-way attention over images"] = False
    index_topk: Annotated[int, "index_topk"] = 0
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
