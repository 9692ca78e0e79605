"""Multimodal wrappers: where each keeps its language model, and the size of its encoders."""

from collections.abc import Callable

from msgspec import Struct

from met.checkpoint.fields import Fields
from met.checkpoint.model import MAX_LAYERS, Names, Tower


def _linear(rows: int, columns: int) -> int:
    return rows * (columns + 1)


def _encoder(v: Fields, *, gated: bool = False, biased: bool = True) -> tuple[int, int]:
    """The width of a transformer encoder, and the parameters of its layers."""
    width = v.size(("embed_dim", "vt_hidden_size", "hidden_size"))
    inner = v.count(("vt_intermediate_size", "intermediate_size")) or v.size("mlp_ratio") * width
    heads_width = v.count("qkv_hidden_size") or width
    depth = v.size(("depth", "vt_num_hidden_layers", "num_hidden_layers"), most=MAX_LAYERS)
    inputs = 2 if gated else 1
    matrices = 4 * width * heads_width + (inputs + 1) * width * inner
    vectors = 3 * heads_width + inputs * inner + 6 * width if biased else 2 * width
    return width, depth * (matrices + vectors)


def _patches(v: Fields, width: int, frames: int = 1) -> int:
    return _linear(width, 3 * frames * v.size("patch_size") ** 2)


def _qwen(v: Fields, hidden: int) -> Tower:
    width, layers = _encoder(v, gated=v.has("fullatt_block_indexes"))
    merged = width * v.size("spatial_merge_size", 2) ** 2
    deep = len(v.items("deepstack_visual_indexes", int))
    mergers = (1 + deep) * (_linear(merged, merged) + _linear(hidden, merged))
    whole = _patches(v, width, v.size("temporal_patch_size", 2)) + 2 * (width + deep * merged)
    return Tower("vision", layers + mergers, whole + v.count("num_position_embeddings") * width)


def _siglip(v: Fields, hidden: int) -> Tower:
    width, layers = _encoder(v)
    positions = (v.size("image_size") // v.size("patch_size")) ** 2
    return Tower("vision", layers, _patches(v, width) + (positions + hidden + 3) * width)


def _gemma4(v: Fields, hidden: int) -> Tower:
    width, layers = _encoder(v, gated=True, biased=False)
    positions = 2 * v.size("position_embedding_size")
    return Tower("vision", 0, layers + _patches(v, width) + (positions + hidden) * width)


def _llama4(v: Fields, hidden: int) -> Tower:
    width, layers = _encoder(v)
    positions = (v.size("image_size") // v.size("patch_size")) ** 2
    joined = v.size("projector_input_dim")
    adapter = joined * (v.size("intermediate_size") + v.size("projector_output_dim") + hidden)
    return Tower("vision", layers + adapter, _patches(v, width) + (positions + 5) * width)


def _kimi(v: Fields, hidden: int) -> Tower:
    width, layers = _encoder(v)
    positions = v.size("init_pos_emb_height") * v.size("init_pos_emb_width")
    projector = _linear(4 * width, 4 * width) + _linear(hidden, 4 * width)
    return Tower("vision", layers, _patches(v, width) + (positions + 4) * width + projector)


def _minimax(v: Fields, hidden: int) -> Tower:
    width, layers = _encoder(v)
    projector = _linear(hidden, width) + 2 * _linear(hidden, hidden) + _linear(hidden, 4 * hidden)
    return Tower("vision", layers + projector, _patches(v, width, 2) + width)


def _pixtral(v: Fields, hidden: int) -> Tower:
    width, layers = _encoder(v, gated=True, biased=False)
    return Tower("vision", layers, _patches(v, width) + 4 * width**2 + hidden * (width + hidden))


def _step(v: Fields, hidden: int) -> Tower:
    width = v.size(("width", "hidden_size"), 1536)
    depth = v.size(("layers", "num_hidden_layers"), 47, MAX_LAYERS)
    inner = int(width * min(v.number("mlp_ratio", 8960 / 1536), 64))
    layer = 4 * _linear(width, width) + _linear(inner, width) + _linear(width, inner) + 6 * width
    positions = (v.size("image_size", 728) // v.size("patch_size")) ** 2
    shrink = _linear(2 * width, 9 * width) + _linear(4 * width, 18 * width)
    whole = _patches(v, width) + (positions + 1) * width + shrink
    return Tower("vision", depth * layer + 4 * width * hidden, whole)


def _any_vision(v: Fields, hidden: int) -> Tower:
    width, layers = _encoder(v)
    return Tower("vision", layers, hidden * (width + hidden))


def conformer(a: Fields, hidden: int) -> Tower:
    """Gemma 4's audio encoder: two MLPs, attention and a gated convolution in each layer."""
    width, out = a.size("hidden_size"), a.size("output_proj_dims")
    layer = 24 * width**2 + (9 + a.size("conv_kernel_size")) * width
    return Tower("audio", 0, a.depth() * layer + width**2 + _linear(out, width) + hidden * out)


class Wrapper(Struct, frozen=True):
    vision: Callable[[Fields, int], Tower]
    names: Names
    text_type: str = ""  # where its `text_config` names none; empty for an unknown wrapper


_INSIDE = Names("model.language_model.")
_AROUND = Names("language_model.model.", head="language_model.lm_head")

UNKNOWN_WRAPPER = Wrapper(_any_vision, _INSIDE)
WRAPPERS = {
    "qwen2_vl": Wrapper(_qwen, Names(), "qwen2_vl"),
    "qwen2_5_vl": Wrapper(_qwen, Names(), "qwen2_5_vl"),
    "qwen3_vl": Wrapper(_qwen, _INSIDE, "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper(_qwen, _INSIDE, "qwen3_vl_moe_text"),
    "qwen3_5": Wrapper(_qwen, _INSIDE, "qwen3_5_text"),
    "qwen3_5_moe": Wrapper(_qwen, _INSIDE, "qwen3_5_moe_text"),
    "gemma3": Wrapper(_siglip, _AROUND, "gemma3_text"),
    "gemma4": Wrapper(_gemma4, _INSIDE, "gemma4_text"),
    "llama4": Wrapper(_llama4, _AROUND, "llama4_text"),
    "kimi_k25": Wrapper(_kimi, _AROUND, "kimi_k2"),
    "kimi_k3": Wrapper(_kimi, _AROUND, "kimi_linear"),
    "minimax_m3_vl": Wrapper(_minimax, _AROUND, "minimax_m3_vl"),
    "step3p7": Wrapper(_step, Names(), "step3p5"),
    "mistral3": Wrapper(_pixtral, _AROUND, "mistral"),
}
