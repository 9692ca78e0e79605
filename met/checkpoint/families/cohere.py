"""Command R and A: attention and the MLP read one norm, side by side."""

from msgspec.structs import replace

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Attention, Extra, Sublayer


def _attention(c: Fields) -> Attention:
    return common.attention(c, interleaved=True, qk_norm="layer" if c.flag("use_qk_norm") else "")


def _model(c: Fields, attentions: list[Attention]) -> Model:
    mlp = Sublayer(common.mlp(c), extras=(Extra("parallel_block"),))
    layers = [(Sublayer(attention, "input_layernorm"), mlp) for attention in attentions]
    scale, epsilon = c.number("logit_scale", 0.0625), c.number("layer_norm_eps", 1e-5)
    return common.model(c, layers, logit_scale=scale, epsilon=epsilon)


def _cohere(c: Fields) -> Model:
    return _model(c, [_attention(c)] * c.depth())


def _cohere2(c: Fields) -> Model:
    period, local = c.count("sliding_window_pattern") or 4, _attention(c)
    windows = common.periodic_windows(c, period)
    # Only the windowed layers rotate.
    return _model(c, [replace(local, window=w, rope=local.rope if w else None) for w in windows])


_DEFAULTS = {"tie_word_embeddings": True, "rope_theta": 500_000}

FAMILIES = (
    Family(_cohere, "cohere", "CohereForCausalLM", defaults=_DEFAULTS),
    Family(
        _cohere2,
        "cohere2",
        "Cohere2ForCausalLM",
        "layer_switch order_of_interleaved_layers position_embedding_type rotary_pct "
        "use_embedding_sharing use_gated_activation use_parallel_block use_parallel_embedding",
        _DEFAULTS | {"rope_theta": 10_000, "sliding_window": 4096},
    ),
)
