"""Which function runs each op, what it caches, and what none of them implements."""

from collections.abc import Callable
from typing import Any

from met.circuit import ops
from met.executor.kernels import attention, basic, experts, recurrent, rope
from met.executor.kernels.context import OpContext, Results
from met.executor.protocol import LastRow

KERNELS: dict[type[ops.Op], Callable[[Any, OpContext], Results]] = {
    ops.Split: basic.split,
    ops.Join: basic.join,
    LastRow: basic.last_row,
    ops.Embedding: basic.embedding,
    ops.Norm: basic.norm,
    ops.GatedNorm: basic.gated_norm,
    ops.Quantise: basic.quantise,
    ops.Linear: basic.linear,
    ops.Activation: basic.activation,
    ops.Add: basic.add,
    ops.Gate: basic.gate,
    ops.Scale: basic.scale,
    ops.Rotate: rope.rotate,
    ops.Attend: attention.attend,
    ops.AttendLatent: attention.attend_latent,
    ops.Conv: recurrent.conv,
    ops.DeltaRule: recurrent.delta_rule,
    ops.Scan: recurrent.scan,
    ops.Route: experts.route,
    ops.Moe: experts.moe,
}


def refusal(op: ops.Op) -> str:
    """The name of what this op needs and no kernel has; empty if it runs."""
    match op:
        case ops.Unmodelled(name=name):
            return name
        case ops.Attend(topk=topk) | ops.AttendLatent(topk=topk) if topk:
            return "sparse attention"
        case ops.Attend() if op.chunk:
            return "chunked attention"
        case ops.Attend(shares_kv=True):
            return "attention to another layer's cache"
        case ops.DeltaRule(decay_per_channel=True):
            return "KDA (a delta rule that decays each channel)"
        case ops.Scan() if op.heads % op.groups:
            return f"{op.heads} Mamba heads in {op.groups} groups"
        case ops.Rotate():
            return rope.refusal(op)
        case ops.Route(router=router) if router.scoring not in experts.SCORINGS:
            return f"router scoring {router.scoring!r}"
        case ops.Route(router=router) if router.experts % router.groups:
            return f"{router.experts} experts in {router.groups} groups"
        case ops.Activation(function=name, limit=limit) | ops.Moe(activation=name, limit=limit):
            if name == "swiglu_oai" and not limit:
                return "activation 'swiglu_oai' with no limit"
            return "" if name in basic.ACTIVATIONS else f"activation {name!r}"
    if type(op) in KERNELS:
        return ""
    return type(op).__name__.lower() if op.kind == ops.Op.KIND else op.kind


def cache_shape(op: ops.Op, tokens: int) -> tuple[int, ...]:
    match op:
        case ops.Attend():
            return tokens, op.kv_heads * (op.head_dim + op.v_head_dim)
        case ops.AttendLatent():
            return tokens, op.kv_rank + op.rope_dim
        case ops.Conv():
            return op.taps - 1, op.channels
        case ops.DeltaRule():
            return op.v_heads, op.k_dim, op.v_dim
        case ops.Scan():
            return op.heads, op.state_dim, op.head_dim
    return (0,)
