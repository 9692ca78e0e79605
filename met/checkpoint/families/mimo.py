"""MiMo-V2: windowed layers with sinks and their own head counts, and values narrower than keys."""

from msgspec.structs import replace

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model


def _mimo_v2(c: Fields) -> Model:
    full = common.attention(
        c,
        v_head_dim=c.size("v_head_dim"),
        value_scale=c.number("attention_value_scale", 1.0),
        sinks=c.flag("add_full_attention_sink_bias"),
        sinks_tensor="attention_sink_bias",
    )
    local = replace(
        full,
        heads=c.size("swa_num_attention_heads"),
        kv_heads=c.size("swa_num_key_value_heads"),
        head_dim=c.size("swa_head_dim"),
        v_head_dim=c.size("swa_v_head_dim"),
        rope=common.rope(c, c.size("swa_head_dim"), theta=c.number("swa_rope_theta", 1e4)),
        window=c.size(("sliding_window", "sliding_window_size")),
        sinks=c.flag("add_swa_attention_sink_bias"),
    )
    pattern = c.per_layer("hybrid_layer_pattern", c.depth(), (0, 1))
    if not pattern:
        raise c.error("hybrid_layer_pattern", "is missing")
    pairs = zip(pattern, common.feed_forwards(c, common.experts(c)), strict=False)
    layers = [common.layer(local if slides else full, mixer) for slides, mixer in pairs]
    return common.model(c, layers)


FAMILIES = (
    Family(
        _mimo_v2,
        "mimo_v2_flash mimo_v2",
        "MiMoV2FlashForCausalLM MiMoV2ForCausalLM",
        "attention_chunk_size layer_types",
    ),
)
