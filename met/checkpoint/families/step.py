"""Step 3.5 and 3.7: mostly windowed attention, and experts after the first layers."""

from msgspec.structs import replace

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Experts, Extra


def _step(c: Fields) -> Model:
    bias = "moe.router_bias" if c.flag("use_moe_router_bias") else ""
    experts = Experts(
        common.router(c, name="moe.gate", score_bias=bias),
        common.mlp(c, "moe_intermediate_size", name="moe.experts"),
        common.mlp(c, "share_expert_dim", name="share_expert"),
    )
    attention, layers = common.attention(c, qk_norm="head"), []
    pairs = zip(
        common.windows(c, [False] * c.depth()), common.feed_forwards(c, experts), strict=True
    )
    for window, feed_forward in pairs:
        halves = common.layer(replace(attention, window=window), feed_forward)
        layers.append(common.with_extra(halves, Extra("head_gates")))
    return common.model(c, layers, norm="rms_offset", draft=common.appended_draft(c, layers[0]))


FAMILIES = (Family(_step, "step3p7", "Step3p7FlashForCausalLM", "n_shared_experts"),)
