"""Step 3.5 and 3.7: windowed layers have more heads, and each head has a gate."""

from msgspec.structs import replace

from met.checkpoint import common, towers
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Attention, Experts, Extra, Layer, Mixer, Rope, Router, Tensor


def _routed(c: Fields) -> list[bool]:
    key = "moe_layers_enum"
    if not c.has(key):
        return common.routed_layers(c)
    spelt = c.text(key).split(",") if isinstance(c.raw(key), str) else c.items(key, int)
    listed = {str(item).strip() for item in spelt} - {""}
    if not all(item.isdecimal() for item in listed):
        raise c.error(key, "is not a list of layer numbers")
    return [str(index) in listed for index in range(c.depth())]


def _attention(c: Fields, index: int, window: int) -> Attention:
    own = c.child("attention_other_setting") if window and c.has("attention_other_setting") else c
    stated = c.count("num_sliding_attention_heads") if window else 0
    heads = stated or own.size("num_attention_heads")
    kv_heads, dim = c.size(("num_attention_groups", "num_key_value_heads")), c.size("head_dim")
    if heads % kv_heads:
        raise c.error("num_attention_groups", f"{kv_heads} does not divide the {heads} query heads")
    share = min(c.number_at("partial_rotary_factors", index, 1.0), 1.0)
    rope = Rope(int(dim * share), c.number_at("rope_theta", index, 10_000.0))
    return Attention(heads, kv_heads, dim, rope=rope, window=window, qk_norm="head")


def _step3p5(c: Fields) -> Model:
    count = c.size(("moe_num_experts", "n_routed_experts"))
    topk = c.size(("moe_top_k", "num_experts_per_tok"), most=count)
    scale = c.number("moe_router_scaling_factor", 1.0)
    experts = Experts(
        Router(count, topk, "moe.gate", "sigmoid", scale=scale, score_bias="moe.router_bias"),
        common.mlp(c, "moe_intermediate_size", name="moe.experts"),
        common.mlp(c, ("share_expert_dim", "share_expert_dims"), name="share_expert"),
    )

    def layer(index: int, window: int, feed_forward: Mixer) -> Layer:
        attention = _attention(c, index, window)
        gates = Tensor("self_attn.g_proj.weight", (attention.heads, c.size("hidden_size")))
        halves = common.layer(attention, feed_forward)
        return common.with_extra(halves, Extra("head_gates", (gates,)))

    windows, dense = common.windows(c, [False] * c.depth()), common.mlp(c)
    mixers = [experts if is_routed else dense for is_routed in _routed(c)]
    layers = [layer(i, windows[i], mixer) for i, mixer in enumerate(mixers)]
    draft = common.appended_draft(c, layer(0, max(windows), dense))
    return common.model(c, layers, norm="rms_offset", draft=draft)


def _abridged(c: Fields) -> Model:
    bias = "moe.router_bias" if c.flag("use_moe_router_bias") else ""
    experts = Experts(
        common.router(c, name="moe.gate", score_bias=bias),
        common.mlp(c, "moe_intermediate_size", name="moe.experts"),
        common.mlp(c, "share_expert_dim", name="share_expert"),
    )
    attention, layers = common.attention(c, qk_norm="head"), []
    windows = common.windows(c, [False] * c.depth())
    for window, feed_forward in zip(windows, common.feed_forwards(c, experts), strict=True):
        halves = common.layer(replace(attention, window=window), feed_forward)
        layers.append(common.with_extra(halves, Extra("head_gates")))
    return common.model(c, layers, norm="rms_offset", draft=common.appended_draft(c, layers[0]))


_IGNORED = (
    "att_impl_type moe_every_n_layer moe_router_activation need_fp32_gate "
    "norm_expert_weight swiglu_limits swiglu_limits_shared use_head_wise_attn_gate use_moe "
    "use_moe_router_bias use_qk_norm yarn_only_types zero_centered query_pre_attn_scalar "
    "per_layer_config mtp_layer_types mtp_mlp_layer_types"
)
_DEFAULTS = {"head_dim": 128, "first_k_dense_replace": 3, "rms_norm_eps": 1e-5}
_VISION = Wrapper("step3p7", "step3p5", towers.step)
_CAVEATS = {
    "Step3p7FlashForCausalLM": (
        "This Step-3.7 config is abridged, and its structure unconfirmed: it does not describe "
        "the head gates, or the windowed layers' own head count, which transformers' model has."
    )
}

FAMILIES = (
    Family(_step3p5, "step3p5", "Step3p5ForCausalLM", _IGNORED, _DEFAULTS, _VISION),
    Family(_abridged, "step3p7", "Step3p7FlashForCausalLM", "n_shared_experts", caveats=_CAVEATS),
)
