"""Llama 4: chunked attention, with every fourth layer global and unrotated."""

from msgspec.structs import replace

from met.checkpoint import common, towers
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Experts, Extra, Layer


def _llama4(c: Fields) -> Model:
    depth, every = c.depth(), c.count("interleave_moe_layer_step") or 1
    period = c.count("no_rope_layer_interval") or 4
    rotates = c.per_layer("no_rope_layers", depth) or [(i + 1) % period for i in range(depth)]
    routed = c.items("moe_layers", int) or range(every - 1, depth, every)
    router = common.router(c, name="feed_forward.router", scoring="sigmoid", renormalise=False)
    experts = Experts(
        router,
        common.mlp(c, name="feed_forward.experts"),
        common.mlp(c, name="feed_forward.shared_expert"),
    )
    dense = common.mlp(c, "intermediate_size_mlp", name="feed_forward")
    local = common.attention(c, chunk=c.count("attention_chunk_size"))

    def layer(index: int) -> Layer:
        attention = local if rotates[index] else replace(local, rope=None, chunk=0)
        halves = common.layer(attention, experts if index in routed else dense)
        return common.with_extra(halves, Extra("query_scaling"))

    return common.model(c, map(layer, range(depth)))


FAMILIES = (
    Family(
        _llama4,
        "llama4_text",
        "Llama4ForCausalLM",
        "use_qk_norm for_llm_compressor attn_temperature_tuning attn_scale floor_scale layer_types",
        {"head_dim": 128, "attention_chunk_size": 8192},
        wrapper=Wrapper("llama4", "llama4_text", towers.llama4, towers.AROUND),
    ),
)
