"""One kernel call in the words of the timing tables, and its price."""

from typing import Literal, get_args

from msgspec import Struct

Basis = Literal["measured", "borrowed", "extrapolated", "roofline"]
BASES: tuple[Basis, ...] = get_args(Basis)  # The strongest comes first.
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
    labels: tuple[
        str, ...
    ] = ()  # The kernel has these names in the `kernel` column, if it was timed.
    graph: bool = True  # A captured graph replays the call.
    format: str = "bf16"  # This is a key of `FORMATS`, which `table_format` finds for a plan.
    kv_format: str = "bf16"
    # gemm
    m: int = 1
    n: int = 1
    k: int = 1
    # attention, mla and linear_attention
    phase: str = "decode"  # It may be "prefill". Plain attention has a table for each instead.
    batch: int = 1
    query_tokens: int = 1  # Each sequence has this many.
    kv_tokens: int = 0  # This counts the new tokens too. With 0, there is no cached prefix.
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 128
    window: int = 0
    scope: str = "kernel"  # It may be "module", which adds MLA's projections.
    weight_format: str = "none"  # This is the format of those projections.
    stage: str = "recurrence"  # It may be "conv".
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
    collective: str = "all_reduce"  # It may be "all_gather", "reduce_scatter" or "alltoall".
    launch: str = "graph"  # A table's row sets this, and a plan's call follows `graph`.
    message_bytes: int = 1
    gpus: int = 2
    link_gb_per_s: float = 0  # With 0, it is the device's own link between that many GPUs.
    # generic: an op that no table times
    moved_bytes: int = 0
    flops: int = 0
    launches: int = 1


class KernelPrice(Struct, frozen=True):
    estimate_ns: int
    upper_ns: int
    level: float  # The bound really reaches this level.
    basis: Basis


ROUTINGS = ("balanced", "power_law_1.01", "power_law_1.2")
