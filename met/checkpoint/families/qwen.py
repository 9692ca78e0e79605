"""Qwen2 and Qwen3, dense and routed, and the Gated DeltaNet hybrids."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from met.checkpoint import common, towers
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.fields import Fields
from met.checkpoint.model import Draft, LayerGroup, Model
from met.checkpoint.parts import Experts, GatedDelta, Mixer


def feed_forwards_of(c: Fields, routed: bool) -> list[Mixer]:
    dense_only, every = c.items("mlp_only_layers", int), c.count("decoder_sparse_step") or 1
    if not routed:
        return [common.mlp(c)] * c.depth()
    c.skip("intermediate_size")
    experts = Experts(common.router(c), common.mlp(c, "moe_intermediate_size", name="mlp.experts"))
    if width := c.count("shared_expert_intermediate_size"):
        shared = common.mlp(c, width, name="mlp.shared_expert")
        experts = replace(experts, shared=shared, shared_gate="mlp.shared_expert_gate")
    return [
        common.mlp(c) if index in dense_only or (index + 1) % every else experts
        for index in range(c.depth())
    ]


def _qwen(c: Fields, routed: bool = False, **changes: Any) -> Model:
    first, slides = c.count("max_window_layers", 28), c.flag("use_sliding_window")
    windows = common.windows(c, (slides and index >= first for index in range(c.depth())))
    attention = common.attention(c, **changes)
    layers = [
        common.layer(replace(attention, window=window), feed_forward)
        for window, feed_forward in zip(windows, feed_forwards_of(c, routed), strict=True)
    ]
    return common.model(c, layers, draft=common.appended_draft(c, layers[-1]))


def _gated_delta(c: Fields, interleaved: bool) -> GatedDelta:
    found = GatedDelta(
        k_heads=c.size("linear_num_key_heads"),
        v_heads=c.size("linear_num_value_heads"),
        k_dim=c.size("linear_key_head_dim"),
        v_dim=c.size("linear_value_head_dim"),
        taps=c.size("linear_conv_kernel_dim"),
        state_format=common.dtype(c, "mamba_ssm_dtype"),
        interleaved=interleaved,
    )
    if found.v_heads % found.k_heads:
        raise c.error("linear_num_key_heads", f"does not divide the {found.v_heads} value heads")
    return found


def hybrid(c: Fields, routed: bool = False, interleaved: bool = False) -> Model:
    depth, every = c.depth(), c.count("full_attention_interval") or 4
    kinds = c.per_layer("layer_types", depth, ("full_attention", "linear_attention"))
    periodic = [(index + 1) % every == 0 for index in range(depth)]
    full = [kind == "full_attention" for kind in kinds] or periodic
    c.text("output_gate_type", among=("swish", "silu"))
    attention = common.attention(c, qk_norm="head", output_gate=c.flag("attn_output_gate", True))
    linear, feed_forwards = _gated_delta(c, interleaved), feed_forwards_of(c, routed)
    layers = [
        common.layer(attention if is_full else linear, feed_forward)
        for is_full, feed_forward in zip(full, feed_forwards, strict=False)
    ]
    # Qwen3-Next has a draft head that its config does not mention.
    drafts = c.count(("mtp_num_hidden_layers", "num_nextn_predict_layers")) or interleaved
    modules = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    group = LayerGroup((0,), common.layer(attention, feed_forwards[-1]))
    draft = Draft(group, "mtp.layers.{layer}.", modules) if drafts else None
    return common.model(c, layers, norm="rms_offset", draft=draft)


def _vision(model_type: str) -> Wrapper:
    if model_type in ("qwen2_vl", "qwen2_5_vl"):  # these keep the text fields at the top level
        return Wrapper(model_type, model_type, towers.qwen)
    return Wrapper(model_type, f"{model_type}_text", towers.qwen, towers.INSIDE)


_qwen2 = partial(_qwen, qkv_bias=True, out_bias=False)
_qwen3 = partial(_qwen, qk_norm="head")
_HYBRID = {"head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
_ROUTED_HYBRID = _HYBRID | {"shared_expert_intermediate_size": 512}

FAMILIES = (
    Family(_qwen2, "qwen2 mimo", "Qwen2ForCausalLM MiMoForCausalLM", "use_mrope"),
    Family(_qwen2, "qwen2_vl qwen2_vl_text", "", wrapper=_vision("qwen2_vl")),
    Family(_qwen2, "qwen2_5_vl qwen2_5_vl_text", "", wrapper=_vision("qwen2_5_vl")),
    Family(
        partial(_qwen2, routed=True),
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        "qkv_bias",
        {"norm_topk_prob": False, "shared_expert_intermediate_size": 5632},
    ),
    Family(
        _qwen3,
        "qwen3 qwen3_vl_text",
        "Qwen3ForCausalLM",
        defaults={"head_dim": 128},
        wrapper=_vision("qwen3_vl"),
    ),
    Family(
        partial(_qwen3, routed=True),
        "qwen3_moe qwen3_vl_moe_text",
        "Qwen3MoeForCausalLM",
        defaults={"norm_topk_prob": False},
        wrapper=_vision("qwen3_vl_moe"),
    ),
    Family(
        partial(hybrid, routed=True, interleaved=True),
        "qwen3_next",
        "Qwen3NextForCausalLM",
        defaults=_ROUTED_HYBRID,
    ),
    Family(hybrid, "qwen3_5_text", "Qwen3_5ForCausalLM", "", _HYBRID, _vision("qwen3_5")),
    Family(
        partial(hybrid, routed=True),
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        defaults=_ROUTED_HYBRID,
        wrapper=_vision("qwen3_5_moe"),
    ),
)
