"""Seed-OSS: a Llama whose attention has biases on its inputs alone."""

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model


def _seed_oss(c: Fields) -> Model:
    attention = common.attention(c, out_bias=c.flag("attention_out_bias"))
    return common.model(c, [common.layer(attention, common.mlp(c))] * c.depth())


_DEFAULTS = {"attention_bias": True, "head_dim": 128, "num_key_value_heads": 8}

FAMILIES = (Family(_seed_oss, "seed_oss", "SeedOssForCausalLM", defaults=_DEFAULTS),)
