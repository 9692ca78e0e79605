"""DeepSeek V2 to V4, and the families built on their blocks: Kimi K2 and GLM."""

from typing import Any

from msgspec.structs import replace

from met.checkpoint import common, towers
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.fields import Fields
from met.checkpoint.model import Draft, LayerGroup, Model, Names
from met.checkpoint.parts import CompressedAttention, Extra, Indexer, Layer, Sublayer, Tensor

_V4_KINDS = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")


def _indexer(c: Fields) -> Indexer:
    return Indexer(c.size("index_n_heads"), c.size("index_head_dim"))


def _own_indexers(c: Fields) -> list[bool]:
    """Say which layers pick tokens for themselves. The others reuse the last picks."""
    every, offset = c.count("index_topk_freq") or 1, c.count("index_skip_topk_offset", 2)
    key = "index_topk_pattern"
    pattern = c.text(key).ljust(c.depth(), "F") if c.has(key) else ""
    kinds = c.per_layer("indexer_types", c.depth(), ("full", "shared"))
    return (
        [kind == "full" for kind in kinds]
        or [letter != "S" for letter in pattern]
        or [max(index - offset + 1, 0) % every == 0 for index in range(c.depth())]
    )


def latent(c: Fields) -> Model:
    attention = common.latent_attention(c, topk=c.count("index_topk"))
    indexed = replace(attention, indexer=_indexer(c)) if attention.topk else attention
    feed_forwards = common.feed_forwards(c, common.experts(c))
    layers = [
        common.layer(indexed if own else attention, feed_forward)
        for own, feed_forward in zip(_own_indexers(c), feed_forwards, strict=False)
    ]
    draft = common.appended_draft(c, common.layer(indexed, feed_forwards[-1]))
    return common.model(c, layers, draft=draft)


def _glm4_moe(c: Fields) -> Model:
    qk_norm = "head" if c.flag("use_qk_norm") else ""
    attention = common.attention(c, out_bias=False, qk_norm=qk_norm)
    layers = [common.layer(attention, mlp) for mlp in common.feed_forwards(c, common.experts(c))]
    return common.model(c, layers, draft=common.appended_draft(c, layers[-1]))


def _streams(c: Fields, name: str, outputs: int, scales: int) -> Extra:
    """Hyper-connections: the residual is several streams, mixed around each sublayer."""
    width = c.size("hc_mult") * c.size("hidden_size")
    shapes = {"fn": (outputs, width), "base": (outputs,), "scale": (scales,)}
    return Extra("hyper_connections", tuple(Tensor(f"{name}_{k}", v) for k, v in shapes.items()))


def _v4(c: Fields) -> Model:
    streams, hashed = c.size("hc_mult"), c.count("num_hash_layers")
    ratios = c.per_layer("compress_ratios", c.depth(), (0, 4, 128))
    if not ratios:
        raise c.error("compress_ratios", "is missing")
    attention = CompressedAttention(
        heads=c.size("num_attention_heads"),
        head_dim=c.size("head_dim"),
        q_rank=c.size("q_lora_rank"),
        out_rank=c.size("o_lora_rank"),
        out_groups=c.size("o_groups"),
        window=c.size("sliding_window"),
        rope=common.rope(c, c.size("qk_rope_head_dim"), interleaved=True),
    )
    experts = common.experts(c, "ffn", score_bias="ffn.gate.bias")
    spelt = {"projections": ("w1", "w3", "w2"), "limit": c.number("swiglu_limit", 10.0)}
    shared = experts.shared and replace(experts.shared, **spelt)
    experts = replace(experts, expert=replace(experts.expert, **spelt), shared=shared)
    table = Tensor("ffn.gate.tid2eid", (c.size("vocab_size"), experts.router.topk), parameter=False)

    def layer(index: int, ratio: int) -> Layer:
        mixer = replace(attention, ratio=ratio)
        if ratio == 4:
            mixer = replace(mixer, topk=c.size("index_topk"), indexer=_indexer(c))
        mixes = [
            (_streams(c, f"hc_{half}", (2 + streams) * streams, 3),) for half in ("attn", "ffn")
        ]
        routing = (Extra("hash_routing", (table,)),) if index < hashed else ()
        return (
            Sublayer(mixer, "attn_norm", extras=mixes[0]),
            Sublayer(experts, "ffn_norm", extras=mixes[1] + routing),
        )

    modules = ("mtp.0.enorm", "mtp.0.hnorm", "mtp.0.eh_proj", "mtp.0.norm")
    draft = Draft(LayerGroup((0,), layer(hashed, 0)), "mtp.{layer}.", modules)
    return common.model(
        c,
        [layer(index, ratio) for index, ratio in enumerate(ratios[: c.depth()])],
        names=Names("", "embed", "norm", "head"),
        head_extras=(_streams(c, "hc_head", streams, 1),),
        draft=draft if c.count("num_nextn_predict_layers") else None,
        kv_format="fp8",  # its kernels read no other cache
    )


def _respell_v4(c: Fields) -> dict[str, Any]:
    if not c.has("compress_rates"):
        return {}
    rates, depth = c.child("compress_rates"), c.depth()
    routing = c.per_layer("mlp_layer_types", depth, ("hash_moe", "moe"))
    kinds = c.per_layer("layer_types", depth, _V4_KINDS)
    return {
        "compress_ratios": [rates.count(kind) for kind in kinds],
        "num_hash_layers": routing.count("hash_moe"),
    }


_V2 = {"norm_topk_prob": False, "n_shared_experts": 2, "q_lora_rank": 1536}
_V3 = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "q_lora_rank": 1536,
}
_GLM4 = _V3 | {"first_k_dense_replace": 1, "partial_rotary_factor": 0.5}
_GLM4_LITE = _V3 | {"first_k_dense_replace": 1, "q_lora_rank": 768}
_SPARSE = _V3 | {"index_topk": 2048}
_UNUSED = "indexer_rope_interleave index_share_for_mtp_iteration layer_types moe_router_dtype"
_KIMI_K25 = Wrapper("kimi_k25", "kimi_k2", towers.kimi, towers.AROUND)

FAMILIES = (
    Family(latent, "deepseek_v2", "DeepseekV2ForCausalLM", defaults=_V2),
    Family(latent, "deepseek_v3 kimi_k2", "DeepseekV3ForCausalLM", _UNUSED, _V3, _KIMI_K25),
    Family(latent, "deepseek_v32", "DeepseekV32ForCausalLM", _UNUSED, _SPARSE),
    Family(latent, "glm_moe_dsa", "GlmMoeDsaForCausalLM", _UNUSED, _SPARSE | {"q_lora_rank": 2048}),
    Family(latent, "glm4_moe_lite", "Glm4MoeLiteForCausalLM", _UNUSED, _GLM4_LITE),
    Family(_glm4_moe, "glm4_moe", "Glm4MoeForCausalLM", defaults=_GLM4),
    Family(
        _v4,
        "deepseek_v4 deepseek_ref",
        "DeepseekV4ForCausalLM",
        "hc_eps hc_sinkhorn_iters compress_rope_theta num_key_value_heads expert_dtype",
        {"n_shared_experts": 1},
        respell=_respell_v4,
    ),
)
