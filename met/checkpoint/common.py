"""Read the parts that most families spell the same way. A family overrides what differs."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from met.checkpoint import parts
from met.checkpoint.fields import Fields, Keys
from met.checkpoint.model import MAX_LAYERS, Draft, LayerGroup, Model, group_layers
from met.checkpoint.parts import Attention, Experts, Layer, Mixer, Mlp, Rope, Router, Sublayer

MAX_TOKENS = 1 << 31
_ROPE = ("rope_parameters", "rope_scaling")
_ROPE_KIND = ("rope_type", "type")
_ORIGINAL = "original_max_position_embeddings"
_CONTEXTS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")
EXPERT_COUNT = ("n_routed_experts", "num_local_experts", "num_experts")
TOPK = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts")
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
    spelt = [*parts.DTYPES, *(f"torch.{name}" for name in parts.DTYPES), "auto"]
    return parts.DTYPES.get(c.text(keys, among=spelt).removeprefix("torch."), default)


def activation(
    c: Fields, keys: Keys = ("hidden_activation", "hidden_act"), usual: str = "silu"
) -> str:
    return _ACTIVATIONS[c.text(keys, usual, among=_ACTIVATIONS)]


def rope(c: Fields, head_dim: int, layer_type: str = "", **changes: Any) -> Rope:
    table = c.child(_ROPE)
    if table.has(layer_type):
        table = table.child(layer_type)
    share = table.number("partial_rotary_factor", c.number("partial_rotary_factor", 1.0))
    found = Rope(
        dim=c.count("rotary_dim") or int(head_dim * min(share, 1.0)),
        theta=table.number("rope_theta", c.number("rope_theta", 10_000.0)),
        kind=table.text(_ROPE_KIND, "default"),
        factor=table.number("factor", 1.0),
        original_tokens=table.count(_ORIGINAL, c.count(_ORIGINAL, most=MAX_TOKENS), MAX_TOKENS),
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
    """Some scalings take what they leave unsaid from the model's own context length."""
    if found.kind not in ("dynamic", "yarn", "longrope"):
        return found
    stated = c.count("max_position_embeddings", most=MAX_TOKENS)
    original = stated if found.kind == "dynamic" else found.original_tokens or stated
    factor = found.factor if table.has("factor") or not stated else stated / original
    return replace(found, original_tokens=original, factor=factor)


def stated_tokens(c: Fields) -> int:
    """Read the context length that the config states, before RoPE stretches it."""
    # Tokenizers write 1e30 here for "no limit", and some configs copy it.
    overall = c.raw("model_max_length")
    stated = [c.size(key, most=MAX_TOKENS) for key in _CONTEXTS if c.has(key)]
    if isinstance(overall, int | float) and 1 <= overall <= MAX_TOKENS:
        return int(overall)
    return min(stated) if stated else c.size(_CONTEXTS[0], 2048, MAX_TOKENS)


def _context_tokens(c: Fields) -> tuple[int, int]:
    """Return the longest context and LongRoPE's short one, as vLLM's config/model.py does."""
    tokens, factor, unstretched = stated_tokens(c), 1.0, 0
    outer = c.child(_ROPE)
    by_layer_type = [outer.child(key) for key in outer.table if isinstance(outer.table[key], dict)]
    for table in by_layer_type or [outer]:
        kind = table.text(_ROPE_KIND)
        if kind in ("su", "longrope"):
            unstretched = c.count(_ORIGINAL, most=MAX_TOKENS)
        elif kind != "llama3":  # these three state a length that is already stretched
            factor = table.number("factor", factor)
        if kind == "yarn":
            tokens = table.count(_ORIGINAL, most=MAX_TOKENS) or tokens
    return min(max(int(tokens * factor), 1), MAX_TOKENS), unstretched


def attention(c: Fields, layer_type: str = "", **changes: Any) -> Attention:
    """Read grouped-query attention. A size given in `changes` is not read from the config."""
    heads = changes.pop("heads", 0) or c.size("num_attention_heads")
    kv_heads = changes.pop("kv_heads", 0) or c.size("num_key_value_heads", heads)
    head_dim = changes.pop("head_dim", 0) or c.size("head_dim", c.size("hidden_size") // heads)
    if heads % kv_heads:
        raise c.error("num_key_value_heads", f"{kv_heads} does not divide the {heads} query heads")
    bias = c.flag("attention_bias")
    rotary = rope(c, head_dim, layer_type, interleaved=changes.pop("interleaved", False))
    found = Attention(heads, kv_heads, head_dim, rope=rotary, qkv_bias=bias, out_bias=bias)
    return replace(found, **changes)


def latent_attention(c: Fields, **changes: Any) -> parts.LatentAttention:
    c.skip("num_key_value_heads", "head_dim", "qk_head_dim")  # all follow from the sizes below
    rope_dim = c.size("qk_rope_head_dim")
    found = parts.LatentAttention(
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
    """Give each layer its window, or 0. `layer_types` overrides the family's `sliding` pattern."""
    depth, window = c.depth(), c.count("sliding_window")
    types = c.per_layer("layer_types", depth, ("full_attention", "sliding_attention"))
    if "sliding_attention" in types:
        window = c.size("sliding_window")
    pattern = [kind == "sliding_attention" for kind in types] if types else list(sliding)
    return [window if slides else 0 for slides in pattern[:depth]]


def periodic_windows(c: Fields, period: int) -> list[int]:
    """Give each layer its window, where the last layer of every period has full attention."""
    return windows(c, ((index + 1) % period > 0 for index in range(c.depth())))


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
    """Read routed experts. As in DeepSeek, shared experts make one MLP of their summed width."""
    expert = mlp(c, width, name=f"{module}.experts")
    count = c.count(("n_shared_experts", "num_shared_experts"), most=64)
    shared = mlp(c, count * expert.width, name=f"{module}.shared_experts") if count else None
    return Experts(router(c, **{"name": f"{module}.gate", **routing}), expert, shared)


def routed_layers(c: Fields) -> list[bool]:
    """Say which layers have experts. Models that follow DeepSeek spell this in three ways."""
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
    return [routed if is_routed else mlp(c, dense_width) for is_routed in routed_layers(c)]


def layer(mixer: Mixer, feed_forward: Mixer) -> Layer:
    return Sublayer(mixer, "input_layernorm"), Sublayer(feed_forward, "post_attention_layernorm")


def post_norm_layer(mixer: Mixer, feed_forward: Mixer) -> Layer:
    attending = Sublayer(mixer, post_norm="post_attention_layernorm")
    return attending, Sublayer(feed_forward, post_norm="post_feedforward_layernorm")


def with_extra(halves: Layer, extra: parts.Extra) -> Layer:
    """Add a small step to the first half of a layer."""
    return replace(halves[0], extras=(extra,)), *halves[1:]


def appended_draft(c: Fields, sublayers: Layer, root: str = "model.") -> Draft | None:
    """Read draft layers that are numbered on from the model's own, as DeepSeek's are."""
    count = c.count(("num_nextn_predict_layers", "num_mtp_modules"), most=MAX_LAYERS)
    if not count:
        return None
    prefix = f"{root}layers.{{layer}}."
    modules = (f"{prefix}enorm", f"{prefix}hnorm", f"{prefix}eh_proj", f"{prefix}shared_head.norm")
    return Draft(LayerGroup((c.depth(),), sublayers), prefix, modules)


def model(c: Fields, layers: Iterable[Layer], **changes: Any) -> Model:
    epsilon = ("rms_norm_eps", "layer_norm_epsilon", "layernorm_epsilon", "norm_eps")
    hidden, vocab = c.size("hidden_size"), c.size("vocab_size")
    max_tokens, unstretched_tokens = _context_tokens(c)
    found = Model(
        hidden=hidden,
        vocab=vocab,
        max_tokens=max_tokens,
        unstretched_tokens=unstretched_tokens,
        stated_tokens=0 if stated_tokens(c) == max_tokens else stated_tokens(c),
        epsilon=c.number(epsilon, 1e-6),
        tied=c.flag("tie_word_embeddings"),
        groups=group_layers(layers),
    )
    return replace(found, **changes)
