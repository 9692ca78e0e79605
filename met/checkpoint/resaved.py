"""transformers 5 saves some families under other field names than their publishers use.

A fine-tune has such a config. These turn it back, so that a family reads one spelling.
"""

from collections.abc import Callable
from typing import Any

from met.checkpoint.fields import Fields

_PER_LAYER = "per_layer_config"
_V4_KINDS = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")


def _gemma4(c: Fields) -> dict[str, Any]:
    layers = c.child(_PER_LAYER)
    tables = list(layers.table.values())
    if not tables:
        return {}
    if any(table != tables[0] for table in tables):
        raise c.error(_PER_LAYER, "gives the full-attention layers unlike shapes")
    own = layers.wrap(next(iter(layers.table)), tables[0])
    return {
        "global_head_dim": own.size("head_dim"),
        "num_global_key_value_heads": own.count("num_key_value_heads") or None,
    }


def _deepseek_v4(c: Fields) -> dict[str, Any]:
    if not c.has("compress_rates"):
        return {}
    rates, depth = c.child("compress_rates"), c.depth()
    routing = c.per_layer("mlp_layer_types", depth, ("hash_moe", "moe"))
    kinds = c.per_layer("layer_types", depth, _V4_KINDS)
    return {
        "compress_ratios": [rates.count(kind) for kind in kinds],
        "num_hash_layers": routing.count("hash_moe"),
    }


_RESPELLINGS: dict[str, Callable[[Fields], dict[str, Any]]] = {
    "gemma4_text": _gemma4,
    "deepseek_v4": _deepseek_v4,
}


def respell(c: Fields, model_type: str) -> None:
    """Add the publisher's fields to a table that has only transformers'."""
    if model_type in _RESPELLINGS:
        c.table = {**_RESPELLINGS[model_type](c), **c.table}
    if c.table.get(_PER_LAYER) and _PER_LAYER not in c.read:
        fix = "met cannot plan this family with shapes by layer; give the publisher's config.json"
        raise c.error(_PER_LAYER, "changes the shape of some layers", fix)
