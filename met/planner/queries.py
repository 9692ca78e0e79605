"""Describe a node to the catalog."""

from typing import Any

from met.circuit import ops
from met.circuit.graph import Node
from met.engines.query import Query


def query_of(node: Node, common: dict[str, Any]) -> Query:
    """`common` holds the fields that every node of the block shares."""
    return Query(op=node.op.kind, site=node.site, **common, **_shape(node))


def _shape(node: Node) -> dict[str, Any]:
    biased = len(node.weights) > len(node.matrices)
    match op := node.op:
        case ops.Linear():
            return {"scheme": node.scheme, "n": op.n, "k": op.k, "bias": biased}
        case ops.Moe():
            return {
                "scheme": node.scheme,
                "n": op.width,
                "k": op.hidden,
                "bias": biased,
                "experts": op.router.experts,
                "topk": op.router.topk,
                "gated": op.gated,
                "activation": op.activation,
                "scoring": op.router.scoring,
                "renormalise": op.router.renormalise,
                "expert_groups": op.router.groups,
                "score_bias": bool(op.router.score_bias),
                "moe_ep": op.moe_ep,
                "dp": op.dp,
            }
        case ops.Attend():
            return _heads(op, op.kv_heads, op.head_dim, op.v_head_dim) | {
                "window": op.window or op.chunk,
                "sinks": bool(node.weights),
            }
        case ops.AttendLatent():
            return _heads(op, 1, op.kv_rank + op.rope_dim, op.v_head_dim) | {
                "nope_dim": op.nope_dim
            }
        case ops.AttendCompressed():
            return _heads(op, 1, op.head_dim, op.head_dim) | {"window": op.window, "sinks": True}
        case ops.Index():
            return {"heads": op.heads, "head_dim": op.head_dim, "kv_format": op.kv_format}
        case ops.DeltaRule():
            return {"heads": op.v_heads, "head_dim": op.k_dim, "v_head_dim": op.v_dim}
    return {}


def _heads(
    op: ops.Attend | ops.AttendLatent | ops.AttendCompressed, kv_heads: int, dim: int, v_dim: int
) -> dict[str, Any]:
    return {
        "heads": op.heads,
        "kv_heads": kv_heads,
        "head_dim": dim,
        "v_head_dim": v_dim,
        "index_topk": op.topk,
        "kv_format": op.kv_format,
    }
