"""Map an unknown architecture by its fields alone. The caller refuses one with fields left over."""

import re
from typing import Any

from met.checkpoint import common
from met.checkpoint.families import deepseek, qwen
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Mixer

ADD_THE_FAMILY = "upgrade met, or add the family as docs/checkpoints.md shows"
# Fields that a guess understands, even where it fails before it has read them.
GUESSED_FROM = re.compile(
    "attention_bias|head_dim|hidden_(act|size)|intermediate_size|max_position_embeddings"
    "|num_(attention_heads|hidden_layers|key_value_heads)|rms_norm_eps"
    "|rope_(parameters|scaling|theta)|tie_word_embeddings|vocab_size"
)


def guess(c: Fields) -> Model:
    routed = bool(c.count(common.EXPERT_COUNT))
    if (activation := common.activation(c)) != "silu":
        # SiLU is always gated. With any other, a third of the MLP's weights would be a guess.
        cause = f"is {activation}, and nothing says whether this architecture's MLP is gated"
        raise c.error("hidden_act", cause, ADD_THE_FAMILY)
    if c.has("linear_num_key_heads"):
        return qwen.hybrid(c, routed)
    if c.has("kv_lora_rank") and routed:
        return deepseek.latent(c)
    first, slides = c.count("max_window_layers"), c.flag("use_sliding_window", True)
    windows = common.windows(c, (slides and index >= first for index in range(c.depth())))
    details = _attention_details(c)
    layers = []
    for window, feed_forward in zip(windows, _feed_forwards(c, routed), strict=True):
        attention: Mixer = (
            common.latent_attention(c)
            if c.has("kv_lora_rank") and not window
            else common.attention(c, window=window, **details)
        )
        layers.append(common.layer(attention, feed_forward))
    return common.model(c, layers, draft=common.appended_draft(c, layers[-1]))


def _attention_details(c: Fields) -> dict[str, Any]:
    """Qwen's configs, known by `max_window_layers`, leave its biases and query norms unsaid."""
    qwen_like = c.has("max_window_layers")
    if qwen_like and not c.has("attention_bias"):  # the field came with Qwen3, as did the norms
        return {"qkv_bias": True}
    return {"qk_norm": "head" if c.flag(("use_qk_norm", "qk_norm"), qwen_like) else ""}


def _feed_forwards(c: Fields, routed: bool) -> list[Mixer]:
    if not routed:
        return [common.mlp(c)] * c.depth()
    if c.has(("decoder_sparse_step", "mlp_only_layers", "shared_expert_intermediate_size")):
        return qwen.feed_forwards_of(c, routed)
    experts = common.experts(c, width=("moe_intermediate_size", "intermediate_size"))
    return common.feed_forwards(c, experts)
