"""OLMoE: experts in every layer, and one norm across all of a token's queries or keys."""

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model


def _olmoe(c: Fields) -> Model:
    attention = common.attention(c, qk_norm="layer")
    experts = common.experts(c, width="intermediate_size")
    return common.model(c, [common.layer(attention, experts)] * c.depth())


FAMILIES = (
    Family(
        _olmoe,
        model_types="olmoe",
        architectures="OlmoeForCausalLM",
        defaults={"norm_topk_prob": False, "rms_norm_eps": 1e-5},
    ),
)
