"""EXAONE 4: norms after each half of a layer; where some layers slide, only they rotate."""

from msgspec.structs import replace

from met.checkpoint import common
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.model import Model
from met.checkpoint.parts import Layer


def _exaone4(c: Fields) -> Model:
    key = "sliding_window_pattern"  # a period, or one spelt out as LLLG
    period = (len(c.text(key)) if isinstance(c.raw(key), str) else c.count(key)) or 4
    windows = common.periodic_windows(c, period)
    attention, mlp, hybrid = common.attention(c, qk_norm="head"), common.mlp(c), any(windows)

    def layer(window: int) -> Layer:
        rope = attention.rope if window or not hybrid else None
        return common.post_norm_layer(replace(attention, window=window, rope=rope), mlp)

    return common.model(c, map(layer, windows))


_DEFAULTS = {"sliding_window": 4096, "rms_norm_eps": 1e-5}

FAMILIES = (Family(_exaone4, "exaone4", "Exaone4ForCausalLM", defaults=_DEFAULTS),)
