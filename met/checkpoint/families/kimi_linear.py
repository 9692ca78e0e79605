"""Kimi Linear and Kimi K3: delta attention, with latent attention in some layers."""

from msgspec.structs import replace

from met.checkpoint import common, towers
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Extra, Kda, Layer, Mixer, Tensor


def _kimi_linear(c: Fields) -> Model:
    linear, hidden = c.child("linear_attn_config"), c.size("hidden_size")
    kda = Kda(
        heads=linear.size("num_heads"),
        head_dim=linear.size("head_dim"),
        taps=linear.size("short_conv_kernel_size"),
        full_rank_gate=linear.flag("use_full_rank_gate"),
    )
    latent = common.latent_attention(c, output_gate=c.flag("mla_use_output_gate"))
    if c.flag("mla_use_nope"):
        latent = replace(latent, rope=None)
    module = "block_sparse_moe"
    experts = common.experts(c, module)
    experts = replace(
        experts,
        expert=replace(experts.expert, projections=("w1", "w3", "w2")),
        latent=c.count("routed_expert_hidden_size"),
        latent_projections=(f"{module}.routed_expert_down_proj", f"{module}.routed_expert_up_proj"),
    )
    recurrent = linear.items("kda_layers", int)  # counted from 1
    if not recurrent:
        raise linear.error("kda_layers", "is missing")
    mixes_depths = c.count("attn_res_block_size")

    def layer(index: int, feed_forward: Mixer) -> Layer:
        halves = common.layer(kda if index + 1 in recurrent else latent, feed_forward)
        if not mixes_depths:
            return halves
        return tuple(
            replace(half, extras=(_attention_residual(name, hidden),))
            for half, name in zip(halves, ("self_attention", "mlp"), strict=True)
        )

    return common.model(c, [layer(*pair) for pair in enumerate(common.feed_forwards(c, experts))])


def _attention_residual(name: str, hidden: int) -> Extra:
    tensors = (Tensor(f"{name}_res_{part}.weight", (hidden,)) for part in ("norm", "proj"))
    return Extra("attention_residuals", tuple(tensors))


_K3_CAVEAT = (
    "Kimi-K3's structure is unconfirmed: its gates, latent experts and attention residuals "
    "are inferred from the config's field names, with no outside parameter count to check."
)

FAMILIES = (
    Family(
        _kimi_linear,
        "kimi_linear",
        "KimiLinearForCausalLM",
        "activation_situ_beta activation_situ_linear_beta latent_moe_use_norm use_grouped_topk",
        {"topk_method": "noaux_tc", "n_shared_experts": 1},
        wrapper=Wrapper("kimi_k3", "kimi_linear", towers.kimi, towers.AROUND),
        caveats={"KimiK3ForConditionalGeneration": _K3_CAVEAT},
    ),
)
