"""Families whose every layer is attention and routed experts: Mixtral, Phi-MoE, gpt-oss."""

from msgspec.structs import replace

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Experts, Mlp


def numbered_experts(c: Fields, **routing: object) -> Experts:
    """Read experts under `block_sparse_moe`, whose matrices are w1, w3 and w2."""
    found = common.experts(c, "block_sparse_moe", "intermediate_size", **routing)
    return replace(found, expert=replace(found.expert, projections=("w1", "w3", "w2")))


def _mixtral(c: Fields, **routing: object) -> Model:
    attention = common.attention(c, window=c.count("sliding_window"))
    return common.model(c, [common.layer(attention, numbered_experts(c, **routing))] * c.depth())


def _phi_moe(c: Fields) -> Model:
    found = _mixtral(c, scoring="sparsemixer", renormalise=False)
    return replace(found, norm="layer", head_bias=c.flag("lm_head_bias"))


def _gpt_oss(c: Fields) -> Model:
    limit = c.number("swiglu_limit", 7.0)
    expert = Mlp(c.size("intermediate_size"), "mlp.experts", "swiglu_oai", limit, bias=True)
    experts = Experts(common.router(c, name="mlp.router", bias=True), expert)
    windows = common.windows(c, (index % 2 == 0 for index in range(c.depth())))
    layers = [common.layer(common.attention(c, window=w, sinks=True), experts) for w in windows]
    return common.model(c, layers)


FAMILIES = (
    Family(
        _mixtral,
        "mixtral",
        "MixtralForCausalLM",
        defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8},
    ),
    Family(_phi_moe, "phimoe", "PhiMoEForCausalLM PhimoeForCausalLM"),
    Family(
        _gpt_oss,
        "gpt_oss",
        "GptOssForCausalLM",
        "hidden_act initial_context_length swiglu_alpha",
        {"head_dim": 64, "attention_bias": True, "sliding_window": 128, "rope_theta": 150_000},
    ),
)
