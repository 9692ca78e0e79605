"""Read the parts that most families spell the same way. A family overrides what differs."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from met.checkpoint import context
from met.checkpoint.context import MAX_TOKENS, ROPE
from met.checkpoint.fields import Fields, Keys
from met.checkpoint.model import MAX_LAYERS, Draft, LayerGroup, Model, group_layers
from met.checkpoint.parts import (
    Attention,
    Experts,
    Extra,
    LatentAttention,
    Layer,
    Mixer,
    Mlp,
    Rope,
    Router,
    Sublayer,
)

EXPERT_COUNT = ("n_routed_experts", "num_local_experts", "num_experts")
TOPK = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts")
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
    "swigluoai": "swiglu_oai",
    "situ": "situ",
}


def dtype(c: Fields, keys: Keys, default: str = "") -> str:
    spelt = [*DTYPES, *(f"torch.{name}" for name in DTYPES), "auto"]
    return DTYPES.get(c.text(keys, among=spelt).removeprefix("torch."), default)


def activation(
    c: Fields, keys: Keys = ("hidden_activation", "hidden_act"), usual: str = "silu"
) -> str:
    return _ACTIVATIONS[c.text(keys, usual, among=_ACTIVATIONS)]


def rope(c: Fields, head_dim: int, layer_type: str = "", **changes: Any) -> Rope:
    table = c.child(ROPE)
    if table.has(layer_type):
        table = table.child(layer_type)
    share = table.number("partial_rotary_factor", c.number("partial_rotary_factor", 1.0))
    original = "original_max_position_embeddings"
    found = Rope(
        dim=c.count("rotary_dim") or int(head_dim * min(share, 1.0)),
        theta=table.number("rope_theta", c.number("rope_theta", 10_000.0)),
        kind=table.text(("rope_type", "type"), "default"),
        factor=table.number("factor", 1.0),
        original_tokens=table.count(original, c.count(original, most=MAX_TOKENS), MAX_TOKENS),
        low_freq_factor=table.number("low_freq_factor", 1.0),
        high_freq_factor=table.number("high_freq_factor", 4.0),
        beta_fast=table.number("beta_fast", 32.0),
        beta_slow=table.number("beta_slow", 1.0),
        truncate=table.flag("truncate", True),
        attention_factor=table.number(("attention_factor", "short_mscale"), 0.0),
        mscale=table.number("mscale", 0.0),
        mscale_all_dim=table.number("mscale_all_dim", 0.0),
        short_factors=tuple(map(float, table.items("short_factor", float, int))),
        long_factors=tuple(map(float, table.items("long_factor", float, int))),
    )
    return replace(_with_implied_lengths(c, table, found), **changes)


def _with_implied_lengths(c: Fields, table: Fields, found: Rope) -> Rope:
    """Scalings that take what they leave unsaid from the model's own context length."""
    if found.kind not in ("dynamic", "yarn", "longrope"):
        return found
    stated = c.count("max_position_embeddings", most=MAX_TOKENS)
    original = stated if found.kind == "dynamic" else found.original_tokens or stated
    factor = found.factor if table.has("factor") or not stated else stated / original
    return replace(found, original_tokens=original, factor=factor)


def attention(c: Fields, layer_type: str = "", **changes: Any) -> Attention:
    """Grouped-query attention. A size given in `changes` is not read from the config."""
    heads = changes.pop("heads", 0) or c.size("num_attention_heads")
    kv_heads = changes.pop("kv_heads", 0) or c.size("num_key_value_heads", heads)
    head_dim = changes.pop("head_dim", 0) or c.size("head_dim", c.size("hidden_size") // heads)
    if heads % kv_heads:
        raise c.error("num_key_value_heads", f"{kv_heads} does not divide the {heads} query heads")
    bias = c.flag("attention_bias")
    turning = rope(c, head_dim, layer_type)
    found = Attention(heads, kv_heads, head_dim, rope=turning, qkv_bias=bias, out_bias=bias)
    return replace(found, **changes)


def latent_attention(c: Fields, **changes: Any) -> LatentAttention:
    c.skip("num_key_value_heads", "head_dim", "qk_head_dim")  # all follow from the sizes below
    rope_dim = c.size("qk_rope_head_dim")
    found = LatentAttention(
        heads=c.size("num_attention_heads"),
        q_rank=c.count("q_lora_rank"),
        kv_rank=c.size("kv_lora_rank"),
        nope_dim=c.size("qk_nope_head_dim"),
        rope_dim=rope_dim,
        v_head_dim=c.size("v_head_dim"),
        rope=rope(c, rope_dim, interleaved=c.flag("rope_interleave", True)),
    )
    return replace(found, **changes)


def windows(c: Fields, sliding: Iterable[bool]) -> list[int]:
    """Each layer's window, or 0: from `layer_types`, else from the family's own pattern."""
    depth, window = c.depth(), c.count("sliding_window")
    types = c.per_layer("layer_types", depth, ("full_attention", "sliding_attention"))
    if "sliding_attention" in types:
        window = c.size("sliding_window")
    pattern = [each == "sliding_attention" for each in types] if types else list(sliding)
    return [window if slides else 0 for slides in pattern[:depth]]


def mlp(c: Fields, width: Keys | int = "intermediate_size", **changes: Any) -> Mlp:
    size = width if isinstance(width, int) else c.size(width)
    return replace(Mlp(size, activation=activation(c), bias=c.flag("mlp_bias")), **changes)


def router(c: Fields, **changes: Any) -> Router:
    experts = c.size(EXPERT_COUNT)
    name = changes.get("name", "mlp.gate")
    biased = c.text("topk_method") == "noaux_tc"
    groups = c.count(("n_group", "num_expert_group"), most=experts) or 1
    found = Router(
        experts=experts,
        topk=c.size(TOPK, most=experts),
        scoring=c.text(("scoring_func", "moe_router_activation_func"), "softmax"),
        renormalise=c.flag(("norm_topk_prob", "moe_renormalize"), True),
        scale=c.number(("routed_scaling_factor", "moe_router_scaling_factor"), 1.0),
        groups=groups,
        topk_groups=min(c.count("topk_group") or 1, groups),
        score_bias=f"{name}.e_score_correction_bias" if biased else "",
    )
    return replace(found, **changes)


def experts(
    c: Fields, module: str = "mlp", width: Keys = "moe_intermediate_size", **routing: Any
) -> Experts:
    """Routed experts, with any shared ones as DeepSeek counts them: so many experts wide."""
    expert = mlp(c, width, name=f"{module}.experts")
    count = c.count(("n_shared_experts", "num_shared_experts"), most=64)
    shared = mlp(c, count * expert.width, name=f"{module}.shared_experts") if count else None
    return Experts(router(c, **{"name": f"{module}.gate", **routing}), expert, shared)


def routed_layers(c: Fields) -> list[bool]:
    """Which layers have experts, in each of the ways that DeepSeek's heirs say it."""
    depth, dense = c.depth(), c.count("first_k_dense_replace")
    named = c.per_layer("mlp_layer_types", depth, ("dense", "sparse"))
    if isinstance(c.raw("moe_layer_freq"), list):
        return [bool(flag) for flag in c.per_layer("moe_layer_freq", depth, (0, 1))[:depth]]
    every = c.count("moe_layer_freq") or 1
    if named:
        return [kind == "sparse" for kind in named[:depth]]
    return [index >= dense and index % every == 0 for index in range(depth)]


def feed_forwards(
    c: Fields, routed: Experts, dense_width: Keys = "intermediate_size"
) -> list[Mixer]:
    c.skip("intermediate_size")
    return [routed if has else mlp(c, dense_width) for has in routed_layers(c)]


def layer(mixer: Mixer, feed_forward: Mixer) -> Layer:
    return Sublayer(mixer, "input_layernorm"), Sublayer(feed_forward, "post_attention_layernorm")


def with_extra(halves: Layer, extra: Extra) -> Layer:
    """A layer whose first half also takes this step."""
    return replace(halves[0], extras=(extra,)), *halves[1:]


def appended_draft(c: Fields, sublayers: Layer, root: str = "model.") -> Draft | None:
    """DeepSeek's way: draft layers numbered on from the model's own."""
    count = c.count(("num_nextn_predict_layers", "num_mtp_modules"), most=MAX_LAYERS)
    if not count:
        return None
    prefix = f"{root}layers.{{layer}}."
    modules = (f"{prefix}enorm", f"{prefix}hnorm", f"{prefix}eh_proj", f"{prefix}shared_head.norm")
    return Draft(LayerGroup((c.depth(),), sublayers), prefix, modules)


def model(c: Fields, layers: Iterable[Layer], **changes: Any) -> Model:
    epsilon = ("rms_norm_eps", "layer_norm_epsilon", "layernorm_epsilon", "norm_eps")
    found = Model(
        hidden=c.size("hidden_size"),
        vocab=c.size("vocab_size"),
        max_tokens=context.max_tokens(c),
        unstretched_tokens=context.unstretched_tokens(c),
        epsilon=c.number(epsilon, 1e-6),
        tied=c.flag("tie_word_embeddings"),
        groups=group_layers(layers),
    )
    return replace(found, **changes)
