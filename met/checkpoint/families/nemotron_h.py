"""Nemotron-H and Nemotron 3: each layer is one of Mamba2, attention, an MLP or experts."""

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import MAX_LAYERS, Draft, LayerGroup, Model, Names
from met.checkpoint.parts import Experts, Mamba2, Mixer, Mlp, Sublayer

_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_KINDS = {"linear_attention": "mamba", "full_attention": "attention"}


def _kinds(c: Fields, listed: str, spelt: str) -> list[str]:
    named, letters = c.items(listed, str), c.text(spelt)
    kinds = [_KINDS.get(name, name) for name in named] or [_LETTERS.get(x, x) for x in letters]
    if unknown := sorted(set(kinds) - set(_LETTERS.values())):
        raise c.error(listed if named else spelt, f"holds {unknown[0]!r}, which met cannot plan")
    if len(kinds) > MAX_LAYERS:
        raise c.error(listed if named else spelt, f"has more than {MAX_LAYERS} layers")
    return kinds


def _mlp(c: Fields, width: str, name: str) -> Mlp:
    activation = common.activation(c, "mlp_hidden_act", "relu2")
    ungated = ("up_proj", "down_proj")
    return common.mlp(c, width, name=name, activation=activation, projections=ungated)


def _mixer(c: Fields, kind: str) -> Mixer:
    if kind == "attention":
        head_dim = c.size(("head_dim", "attention_head_dim"), 128)
        return common.attention(c, name="mixer", head_dim=head_dim, rope=None)
    if kind == "mlp":
        return _mlp(c, "intermediate_size", "mixer")
    if kind == "mamba":
        return Mamba2(
            heads=c.size("mamba_num_heads"),
            head_dim=c.size("mamba_head_dim"),
            groups=c.size(("n_groups", "mamba_n_groups")),
            state_dim=c.size("ssm_state_size"),
            taps=c.size(("conv_kernel", "mamba_d_conv")),
            state_format=common.dtype(c, "mamba_ssm_cache_dtype", "fp32"),
            conv_bias=c.flag(("use_conv_bias", "mamba_conv_bias"), True),
            bias=c.flag("use_bias"),
        )
    shared = "moe_shared_expert_intermediate_size"
    return Experts(
        common.router(c, name="mixer.gate"),
        _mlp(c, "moe_intermediate_size", "mixer.experts"),
        _mlp(c, shared, "mixer.shared_experts") if c.count("n_shared_experts", 1) else None,
        latent=c.count("moe_latent_size"),
        latent_projections=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
    )


def _nemotron_h(c: Fields) -> Model:
    kinds = _kinds(c, "layers_block_type", "hybrid_override_pattern")
    if not kinds or len(kinds) != c.count("num_hidden_layers", len(kinds)):
        raise c.error("hybrid_override_pattern", f"has {len(kinds)} layers, not num_hidden_layers")
    drafted = _kinds(c, "mtp_layers_block_type", "mtp_hybrid_override_pattern")
    sublayers = {kind: Sublayer(_mixer(c, kind), "norm") for kind in dict.fromkeys(kinds + drafted)}
    draft = None
    if c.count("num_nextn_predict_layers") and drafted:
        first = "mtp.layers.0."
        modules = (f"{first}enorm", f"{first}hnorm", f"{first}eh_proj", "mtp.final_layernorm")
        group = LayerGroup((0,), tuple(sublayers[kind] for kind in drafted))
        draft = Draft(group, "mtp.layers.{layer}.", modules)
    names = Names("backbone.", "embeddings", "norm_f")
    return common.model(c, [(sublayers[kind],) for kind in kinds], names=names, draft=draft)


FAMILIES = (
    Family(
        _nemotron_h,
        "nemotron_h",
        "NemotronHForCausalLM",
        "chunk_size expand intermediate_size mamba_hidden_act moe_shared_expert_overlap "
        "rescale_prenorm_residual residual_in_fp32 time_step_floor time_step_max time_step_min "
        "time_step_limit time_step_rank use_mamba_kernels",
        {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "rms_norm_eps": 1e-5},
    ),
)
