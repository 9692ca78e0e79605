"""Ministral 3 and Mistral Small 4, which scale each query by its position."""

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Extra, Layer, Mixer


def _layer(attention: Mixer, feed_forward: Mixer) -> Layer:
    return common.with_extra(common.layer(attention, feed_forward), Extra("query_scaling"))


def _ministral3(c: Fields) -> Model:
    attention = common.attention(c, window=c.count("sliding_window"))
    return common.model(c, [_layer(attention, common.mlp(c))] * c.depth())


def _mistral4(c: Fields) -> Model:
    rope = common.rope(c, 0, dim=c.size("qk_rope_head_dim"), interleaved=True)
    attention = common.latent_attention(c, rope=rope)
    feed_forwards = common.feed_forwards(c, common.experts(c))
    return common.model(c, [_layer(attention, mlp) for mlp in feed_forwards])


FAMILIES = (
    Family(
        _ministral3,
        "ministral3",
        "Ministral3ForCausalLM",
        defaults={"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    ),
    Family(
        _mistral4,
        "mistral4",
        "Mistral4ForCausalLM",
        defaults={"q_lora_rank": 1024, "n_shared_experts": 1},
    ),
)
