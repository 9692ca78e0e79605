"""Gemma 1 to 4."""

import math
from typing import Any

from msgspec.structs import replace

from met.checkpoint import common, parts, towers
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Attention, Experts, Extra, Layer, Mixer, Sublayer, Tensor


def _model(c: Fields, layers: list[Layer], **changes: Any) -> Model:
    return common.model(
        c,
        layers,
        **{"norm": "rms_offset", **changes},
        embedding_scale=math.sqrt(c.size("hidden_size")),
        logit_softcap=c.number("final_logit_softcapping", 0.0),
    )


def _sandwich(attention: Attention, feed_forward: Mixer, *extras: Extra) -> Layer:
    return (
        Sublayer(attention, "input_layernorm", "post_attention_layernorm"),
        Sublayer(feed_forward, "pre_feedforward_layernorm", "post_feedforward_layernorm", extras),
    )


def _windows(c: Fields) -> list[int]:
    keys = ("sliding_window_pattern", "_sliding_window_pattern")
    c.skip(*keys)
    period = (not c.has("layer_types") and c.count(keys)) or 2
    return common.periodic_windows(c, period)


def _gemma(c: Fields) -> Model:
    # The first release says `gelu`, and means its tanh form.
    mlp = common.mlp(c, activation="gelu_tanh")
    return _model(c, [common.layer(common.attention(c), mlp)] * c.depth())


def _gemma2(c: Fields, **changes: Any) -> Model:
    scale = 1 / math.sqrt(c.number("query_pre_attn_scalar", 256.0) or 256.0)
    softcap = c.number("attn_logit_softcapping", 0.0)
    local_theta = c.number("rope_local_base_freq", 0.0)

    def attention(window: int) -> Attention:
        kind = "sliding_attention" if window else "full_attention"
        found = common.attention(c, kind, window=window, scale=scale, softcap=softcap, **changes)
        if window and local_theta and not c.child("rope_parameters").has(kind):
            local = common.rope(c, found.head_dim, theta=local_theta, kind="default", factor=1.0)
            return replace(found, rope=local)
        return found

    layers = [_sandwich(attention(window), common.mlp(c)) for window in _windows(c)]
    return _model(c, layers, overflows_fp16=True)


def _gemma3(c: Fields) -> Model:
    # vLLM does not stretch this family's context by its RoPE factor.
    return replace(_gemma2(c, qk_norm="head"), max_tokens=common.stated_tokens(c), stated_tokens=0)


def _gemma4(c: Fields) -> Model:
    hidden, first_shared = c.size("hidden_size"), c.depth() - c.count("num_kv_shared_layers")
    key_is_value, routed = c.flag("attention_k_eq_v"), c.flag("enable_moe_block")
    global_kv_heads = c.count("num_global_key_value_heads") if key_is_value else 0
    input_width, doubled = c.count("hidden_size_per_layer_input"), c.flag("use_double_wide_mlp")

    def layer(index: int, window: int) -> Layer:
        shared = index >= first_shared
        both = {"scale": 1.0, "qk_norm": "head", "shares_kv": shared, "window": window}
        wide = {"head_dim": c.size("global_head_dim"), "kv_heads": global_kv_heads}
        attention = (
            common.attention(c, "sliding_attention", **both)
            if window
            else common.attention(c, "full_attention", key_is_value=key_is_value, **both, **wide)
        )
        mlp = common.mlp(c, c.size("intermediate_size") * (2 if shared and doubled else 1))
        scalar = Extra("layer_scalar", (Tensor("layer_scalar", (1,), parameter=False),))
        found = _sandwich(attention, mlp, scalar)
        if routed:
            width = ("moe_intermediate_size", "expert_intermediate_size")
            router = common.router(c, name="router.proj")
            experts = Experts(router, common.mlp(c, width, name="experts"), shared=mlp)
            norms = ("post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
            names = [f"{name}.weight" for name in (*norms, "pre_feedforward_layernorm_2")]
            tensors = [Tensor(name, (hidden,)) for name in (*names, "router.scale")]
            tensors.append(Tensor("router.per_expert_scale", (router.experts,)))
            found = _sandwich(attention, experts, scalar, Extra("branch_norms", tuple(tensors)))
        if input_width:
            own = parts.LayerInput(input_width, c.size("vocab_size_per_layer_input"))
            found += (Sublayer(own, post_norm="post_per_layer_input_norm"),)
        return found

    return _model(c, [layer(*pair) for pair in enumerate(_windows(c))], norm="rms")


def _respell_gemma4(c: Fields) -> dict[str, Any]:
    layers = c.child("per_layer_config")
    tables = list(layers.table.values())
    if not tables:
        return {}
    if any(table != tables[0] for table in tables):
        raise c.error("per_layer_config", "gives the full-attention layers different shapes")
    own = layers.wrap(next(iter(layers.table)), tables[0])
    return {
        "global_head_dim": own.size("head_dim"),
        "num_global_key_value_heads": own.count("num_key_value_heads") or None,
    }


_ALL = {"head_dim": 256, "tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA2 = _ALL | {"sliding_window": 4096}
# Gemma 3's multimodal configs list only what differs from these.
_GEMMA3 = _ALL | {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GEMMA3_VISION = Wrapper("gemma3", "gemma3_text", towers.siglip, towers.AROUND)

FAMILIES = (
    Family(_gemma, "gemma", "GemmaForCausalLM", defaults=_ALL),
    Family(_gemma2, "gemma2", "Gemma2ForCausalLM", "sliding_window_size", _GEMMA2),
    Family(_gemma3, "gemma3_text", "Gemma3ForCausalLM", defaults=_GEMMA3, wrapper=_GEMMA3_VISION),
    Family(
        _gemma4,
        "gemma4_text",
        "Gemma4ForCausalLM",
        "use_bidirectional_attention vocab_size_per_layer_input num_global_key_value_heads",
        _ALL | {"global_head_dim": 512, "sliding_window": 512, "sliding_window_pattern": 6},
        wrapper=Wrapper("gemma4", "gemma4_text", towers.gemma4, towers.INSIDE),
        respell=_respell_gemma4,
    ),
)
