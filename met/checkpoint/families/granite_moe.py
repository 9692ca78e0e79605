"""Granite's routed models, and Granite 4, where most layers are Mamba2."""

from msgspec.structs import replace

from met.checkpoint import common
from met.checkpoint.families.llama import with_granite_scales
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Experts, Mamba2, Mixer

_KINDS = ("mamba", "linear_attention", "attention", "full_attention")


def _feed_forward(c: Fields) -> Mixer:
    width = c.count("shared_intermediate_size")
    shared = common.mlp(c, width, name="shared_mlp") if width else None
    if shared and not c.count("num_local_experts"):
        c.skip("intermediate_size", "num_experts_per_tok")
        return shared
    router = common.router(c, name="block_sparse_moe.router.layer")
    return Experts(router, common.mlp(c, name="block_sparse_moe.experts"), shared)


def _model(c: Fields, mixers: list[Mixer]) -> Model:
    feed_forward = _feed_forward(c)
    layers = [common.layer(mixer, feed_forward) for mixer in mixers]
    return with_granite_scales(c, common.model(c, layers))


def _granite_moe(c: Fields) -> Model:
    return _model(c, [common.attention(c, scale=c.number("attention_multiplier", 1.0))] * c.depth())


def _hybrid(c: Fields) -> Model:
    attention = common.attention(c, scale=c.number("attention_multiplier", 1.0))
    if c.text("position_embedding_type") != "rope":
        attention = replace(attention, rope=None)
    heads, inner = c.size("mamba_n_heads"), c.size("mamba_expand") * c.size("hidden_size")
    if inner % heads or c.raw("mamba_d_head") not in (None, "auto", inner // heads):
        raise c.error("mamba_d_head", f"times {heads} heads is not the expanded width, {inner}")
    mamba = Mamba2(
        heads=heads,
        head_dim=inner // heads,
        groups=c.size("mamba_n_groups"),
        state_dim=c.size("mamba_d_state"),
        taps=c.size("mamba_d_conv"),
        name="mamba",
        conv_bias=c.flag("mamba_conv_bias", True),
        bias=c.flag("mamba_proj_bias"),
    )
    kinds = c.per_layer("layer_types", c.depth(), _KINDS)[: c.depth()] or ["mamba"] * c.depth()
    return _model(c, [mamba if kind in _KINDS[:2] else attention for kind in kinds])


FAMILIES = (
    Family(
        _granite_moe,
        "granitemoe granitemoeshared",
        "GraniteMoeForCausalLM GraniteMoeSharedForCausalLM",
    ),
    Family(
        _hybrid,
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        "init_method mamba_chunk_size normalization_function time_step_limit",
        {"shared_intermediate_size": 1024, "num_local_experts": 8, "mamba_expand": 2},
    ),
)
