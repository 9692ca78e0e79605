"""Llama, and the dense families that differ from it in a few constants."""

from typing import Any

from msgspec.structs import replace

from met.checkpoint import common, towers
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Layer, Sublayer
from met.formats import round_up


def _llama(c: Fields, **changes: Any) -> Model:
    layer = common.layer(common.attention(c, **changes), common.mlp(c))
    return common.model(c, [layer] * c.depth())


def _mistral(c: Fields) -> Model:
    mlp = common.mlp(c)
    windows = common.windows(c, [True] * c.depth())
    return common.model(c, [common.layer(common.attention(c, window=w), mlp) for w in windows])


def with_granite_scales(c: Fields, model: Model) -> Model:
    return replace(
        model,
        embedding_scale=c.number("embedding_multiplier", 1.0),
        residual_scale=c.number("residual_multiplier", 1.0),
        logit_scale=1 / (c.number("logits_scaling", 1.0) or 1.0),
    )


def _granite(c: Fields) -> Model:
    return with_granite_scales(c, _llama(c, scale=c.number("attention_multiplier", 1.0)))


def _phi3(c: Fields) -> Model:
    attention = common.attention(c, fused=True, window=c.count("sliding_window"))
    mlp = common.mlp(c, projections=("gate_up_proj", "down_proj"))
    return common.model(c, [common.layer(attention, mlp)] * c.depth())


def _smollm3(c: Fields) -> Model:
    every, depth = c.count("no_rope_layer_interval") or 4, c.depth()
    rotates = c.per_layer("no_rope_layers", depth) or [(i + 1) % every for i in range(depth)]
    windows = common.windows(c, [c.flag("use_sliding_window") and not flag for flag in rotates])
    base, mlp = common.attention(c), common.mlp(c)
    layers = [
        common.layer(replace(base, rope=base.rope if rotated else None, window=window), mlp)
        for rotated, window in zip(rotates, windows, strict=False)
    ]
    return common.model(c, layers)


def _olmo(c: Fields) -> Model:
    def layer(window: int) -> Layer:
        kind = "sliding_attention" if window else "full_attention"
        attention = common.attention(c, kind, window=window, qk_norm="layer")
        if window and attention.rope:  # only the full layers stretch their positions
            plain = replace(attention.rope, kind="default", factor=1.0, attention_factor=0.0)
            attention = replace(attention, rope=plain)
        return common.post_norm_layer(attention, common.mlp(c))

    return common.model(c, map(layer, common.periodic_windows(c, 4)))


def _nemotron_nas(c: Fields) -> Model:
    """An architecture search gave each layer its own widths, and may have left out either half."""
    blocks, layers = c.items("block_configs", dict), []
    if len(blocks) != c.depth():
        raise c.error("block_configs", f"has {len(blocks)} entries for {c.depth()} layers")
    for index, table in enumerate(blocks):
        block = c.wrap(f"block_configs[{index}]", table)
        attention, ffn, layer = block.child("attention"), block.child("ffn"), []
        for half in (attention, ffn):
            if half.flag("replace_with_linear") or half.has(("sparsify", "window_length")):
                raise half.error("replace_with_linear", "vLLM does not load this kind of block")
        if not attention.flag("no_op"):
            heads = c.size("num_attention_heads")
            kv_heads = heads // attention.size("n_heads_in_group", most=heads)
            layer.append(Sublayer(common.attention(c, kv_heads=kv_heads), "input_layernorm"))
        if not ffn.flag("no_op"):
            width = round_up(int(2 * ffn.number("ffn_mult", 0) * c.size("hidden_size") / 3), 256)
            mlp = common.mlp(c, ffn.whole_number("ffn_mult", width, 1))
            layer.append(Sublayer(mlp, "post_attention_layernorm"))
        layers.append(tuple(layer))
    return common.model(c, layers)


FAMILIES = (
    Family(_llama, "llama", "LlamaForCausalLM LLaMAForCausalLM"),
    Family(
        _mistral,
        "mistral ministral",
        "MistralForCausalLM MinistralForCausalLM",
        defaults={"sliding_window": 4096, "num_key_value_heads": 8},
        wrapper=Wrapper("mistral3", "mistral", towers.pixtral, towers.AROUND),
    ),
    Family(_granite, "granite", "GraniteForCausalLM"),
    Family(_phi3, "phi3", "Phi3ForCausalLM", defaults={"rms_norm_eps": 1e-5}),
    Family(
        _smollm3,
        "smollm3",
        "SmolLM3ForCausalLM",
        "max_window_layers",
        {"tie_word_embeddings": True, "rope_theta": 2e6},
    ),
    Family(_olmo, "olmo2", "Olmo2ForCausalLM"),
    Family(_olmo, "olmo3", "Olmo3ForCausalLM", defaults={"sliding_window": 4096}),
    Family(_nemotron_nas, "nemotron-nas nemotron_nas", "DeciLMForCausalLM"),
)
