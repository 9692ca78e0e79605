"""ERNIE 4.5, dense and routed."""

from msgspec.structs import replace

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Experts, Extra, Layer, Router, Tensor


def _dense_layer(c: Fields) -> Layer:
    bias = c.flag("use_bias")
    attention = common.attention(c, interleaved=True, qkv_bias=bias, out_bias=bias)
    return common.layer(attention, common.mlp(c, bias=bias))


def _ernie(c: Fields) -> Model:
    return common.model(c, [_dense_layer(c)] * c.depth())


def _ernie_moe(c: Fields) -> Model:
    count, depth, dense = c.size("moe_num_experts"), c.depth(), _dense_layer(c)
    expert = common.mlp(c, "moe_intermediate_size", name="mlp.experts")
    width = c.count("moe_num_shared_experts", most=64) * expert.width
    shared = replace(expert, width=width, name="mlp.shared_experts", bias=c.flag("use_bias"))
    experts = Experts(Router(count, c.size("moe_k", most=count)), expert, shared if width else None)
    # This family stores the bias as a parameter, not as a buffer, so it counts as one.
    shift = Extra("score_bias", (Tensor("mlp.moe_statics.e_score_correction_bias", (count,)),))
    routed = dense[0], replace(dense[1], mixer=experts, extras=(shift,))
    first, every = c.count("moe_layer_start_index"), c.count("moe_layer_interval") or 1
    end = "moe_layer_end_index"
    last = depth if c.raw(end) in (None, -1) else c.count(end)
    layers = [
        routed if first <= i <= last and (i + 1) % every == 0 else dense for i in range(depth)
    ]
    return common.model(c, layers, draft=common.appended_draft(c, dense))


_ALL = {"tie_word_embeddings": True, "rope_theta": 500_000, "rms_norm_eps": 1e-5}

FAMILIES = (
    Family(_ernie, "ernie4_5", "Ernie4_5ForCausalLM", defaults=_ALL | {"head_dim": 128}),
    Family(
        _ernie_moe,
        "ernie4_5_moe",
        "Ernie4_5_MoeForCausalLM",
        "moe_capacity moe_gate moe_norm_min moe_use_aux_free",
        _ALL | {"moe_num_shared_experts": 2, "moe_layer_start_index": 1},
    ),
)
