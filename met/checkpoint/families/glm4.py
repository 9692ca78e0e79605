"""The dense GLM-4: half of each head is rotated, and the 0414 release norms each output too."""

from msgspec.structs import replace

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Sublayer


def _glm(c: Fields, post_norms: tuple[str, str] = ("", "")) -> Model:
    attention = common.attention(c, interleaved=True, out_bias=False)
    mlp = common.mlp(c, projections=("gate_up_proj", "down_proj"))
    layer = (
        Sublayer(attention, "input_layernorm", post_norms[0]),
        Sublayer(mlp, "post_attention_layernorm", post_norms[1]),
    )
    return common.model(c, [layer] * c.depth())


def _glm4(c: Fields) -> Model:
    found = _glm(c, ("post_self_attn_layernorm", "post_mlp_layernorm"))
    return replace(found, overflows_fp16=True)


_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 128,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1.5625e-7,
}

FAMILIES = (
    Family(_glm, "glm", "GlmForCausalLM", defaults=_DEFAULTS),
    Family(_glm4, "glm4", "Glm4ForCausalLM", defaults=_DEFAULTS),
)
