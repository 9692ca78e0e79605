"""One kernel call in the words of the timing tables, and its price."""

from typing import Literal

from msgspec import Struct

Basis = Literal["measured", "borrowed", "extrapolated", "roofline"]
TableName = Literal[
    "gemm",
    "attention_prefill",
    "attention_decode",
    "mla",
    "moe",
    "linear_attention",
    "all_reduce",
    "collectives",
    "generic",
]


class KernelCall(Struct, frozen=True, cache_hash=True):
    """One layer's call on one GPU. Set the columns of its table, and leave the rest."""

    table: TableName
    labels: tuple[str, ...] = ()  # the kernel's names in the `kernel` column; none if never timed
    graph: bool = True  # whether a captured graph replays the call
    format: str = "bf16"  # a key of `FORMATS`; `table_format` finds it for a plan's formats
    kv_format: str = "bf16"
    # gemm
    m: int = 1
    n: int = 1
    k: int = 1
    # attention, mla and linear_attention
    phase: str = "decode"  # or prefill; attention has a table for each instead
    batch: int = 1
    query_tokens: int = 1  # for each sequence
    kv_tokens: int = 0  # counting the new ones; 0 means no cached prefix
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 128
    window: int = 0
    scope: str = "kernel"  # or module, which adds MLA's projections
    weight_format: str = "none"  # of those projections
    stage: str = "recurrence"  # or conv
    k_heads: int = 1
    v_heads: int = 1
    k_dim: int = 128
    v_dim: int = 128
    conv_width: int = 4
    # moe: sizes before sharding, and the tokens of the whole expert-parallel group
    tokens: int = 1
    hidden: int = 1
    intermediate: int = 1
    experts: int = 1
    topk: int = 1
    gated: bool = True
    moe_tp: int = 1
    moe_ep: int = 1
    routing: str = "power_law_1.01"
    # all_reduce and collectives
    collective: str = "all_reduce"  # or all_gather, reduce_scatter, alltoall
    launch: str = "graph"  # of a table's row; a plan's call follows `graph`
    message_bytes: int = 1
    gpus: int = 2
    link_gb_per_s: float = 0  # 0 means the device's own, for that many GPUs
    # generic: an op that no table times
    moved_bytes: int = 0
    flops: int = 0
    launches: int = 1


class KernelPrice(Struct, frozen=True):
    estimate_ns: int
    upper_ns: int
    level: float  # that the bound really reaches
    basis: Basis


class TableFormat(Struct, frozen=True):
    weight_bytes: float  # for each element, with its share of the scales
    peak: str  # the units that multiply it
    unpacked: bool = False  # weights only: widened to 16 bits on the way in


FORMATS = {
    "bf16": TableFormat(2.0, "bf16"),
    "fp16": TableFormat(2.0, "fp16"),
    "fp32": TableFormat(4.0, "fp32"),
    "fp8": TableFormat(1.0, "fp8"),
    "fp8_block": TableFormat(1.0, "fp8"),
    "int8": TableFormat(1.0, "int8"),
    "int8_sq": TableFormat(1.0, "int8"),
    "nvfp4": TableFormat(0.5625, "nvfp4"),
    "mxfp4": TableFormat(0.53125, "mxfp4"),
    "w4a8_mxfp4_mxfp8": TableFormat(0.53125, "fp8"),
    "w4a8_int8": TableFormat(0.515625, "int8"),
    "fp8_wo": TableFormat(1.0, "bf16", unpacked=True),
    "int8_wo": TableFormat(1.0, "bf16", unpacked=True),
    "int4_wo": TableFormat(0.515625, "bf16", unpacked=True),
    "nvfp4_wo": TableFormat(0.5625, "bf16", unpacked=True),
    "nf4": TableFormat(0.515625, "bf16", unpacked=True),
    "w4a16_mxfp4": TableFormat(0.53125, "bf16", unpacked=True),
}
ROUTINGS = ("balanced", "power_law_1.01", "power_law_1.2")

_WEIGHT_ONLY = {
    "fp8": "fp8_wo",
    "mxfp8": "fp8_wo",
    "int8": "int8_wo",
    "nvfp4": "nvfp4_wo",
    "mxfp4": "w4a16_mxfp4",
    "nf4": "nf4",
}


def table_format(weight_format: str, activation_format: str) -> str:
    """The tables' name for the formats that a kernel multiplies, such as `fp8/block128`."""
    weight, _, scales = weight_format.partition("/")
    activation = activation_format.partition("/")[0]
    if weight in ("bf16", "fp16", "fp32"):
        return "fp32" if weight == "fp32" else "bf16"
    if activation in ("bf16", "fp16", "fp32"):
        return _WEIGHT_ONLY.get(weight, "int4_wo")
    if weight in ("fp8", "mxfp8"):
        return "fp8_block" if scales.startswith(("block", "g")) else "fp8"
    if activation in ("nvfp4", "mxfp4"):
        return activation
    if activation == "int8":
        return "int8_sq" if weight == "int8" else "w4a8_int8"
    return "w4a8_mxfp4_mxfp8"
