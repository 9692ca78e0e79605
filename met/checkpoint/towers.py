"""Count the parameters of vision and audio encoders, from their tables in a config."""

from met.checkpoint.fields import Fields
from met.checkpoint.model import MAX_LAYERS, Names, Tower

# Where a multimodal checkpoint keeps its language model: inside `model`, or around it.
INSIDE = Names("model.language_model.")
AROUND = Names("language_model.model.", head="language_model.lm_head")


def _linear(rows: int, columns: int) -> int:
    return rows * (columns + 1)


def _encoder(c: Fields, *, gated: bool = False, biased: bool = True) -> tuple[int, int]:
    """Return a transformer encoder's width, and the parameters of its layers."""
    width = c.size(("embed_dim", "vt_hidden_size", "hidden_size"))
    inner = c.count(("vt_intermediate_size", "intermediate_size")) or c.size("mlp_ratio") * width
    heads_width = c.count("qkv_hidden_size") or width
    depth = c.size(("depth", "vt_num_hidden_layers", "num_hidden_layers"), most=MAX_LAYERS)
    inputs = 2 if gated else 1
    matrices = 4 * width * heads_width + (inputs + 1) * width * inner
    vectors = 3 * heads_width + inputs * inner + 6 * width if biased else 2 * width
    return width, depth * (matrices + vectors)


def _patches(c: Fields, width: int, frames: int = 1) -> int:
    return _linear(width, 3 * frames * c.size("patch_size") ** 2)


def qwen(c: Fields, hidden: int) -> Tower:
    width, layers = _encoder(c, gated=c.has("fullatt_block_indexes"))
    merged = width * c.size("spatial_merge_size", 2) ** 2
    deep = len(c.items("deepstack_visual_indexes", int))
    mergers = (1 + deep) * (_linear(merged, merged) + _linear(hidden, merged))
    whole = _patches(c, width, c.size("temporal_patch_size", 2)) + 2 * (width + deep * merged)
    return Tower("vision", layers + mergers, whole + c.count("num_position_embeddings") * width)


def siglip(c: Fields, hidden: int) -> Tower:
    width, layers = _encoder(c)
    positions = (c.size("image_size") // c.size("patch_size")) ** 2
    return Tower("vision", layers, _patches(c, width) + (positions + hidden + 3) * width)


def gemma4(c: Fields, hidden: int) -> Tower:
    width, layers = _encoder(c, gated=True, biased=False)
    positions = 2 * c.size("position_embedding_size")
    return Tower("vision", 0, layers + _patches(c, width) + (positions + hidden) * width)


def llama4(c: Fields, hidden: int) -> Tower:
    width, layers = _encoder(c)
    positions = (c.size("image_size") // c.size("patch_size")) ** 2
    joined = c.size("projector_input_dim")
    adapter = joined * (c.size("intermediate_size") + c.size("projector_output_dim") + hidden)
    return Tower("vision", layers + adapter, _patches(c, width) + (positions + 5) * width)


def kimi(c: Fields, hidden: int) -> Tower:
    width, layers = _encoder(c)
    positions = c.size("init_pos_emb_height") * c.size("init_pos_emb_width")
    projector = _linear(4 * width, 4 * width) + _linear(hidden, 4 * width)
    return Tower("vision", layers, _patches(c, width) + (positions + 4) * width + projector)


def minimax(c: Fields, hidden: int) -> Tower:
    width, layers = _encoder(c)
    projector = _linear(hidden, width) + 2 * _linear(hidden, hidden) + _linear(hidden, 4 * hidden)
    return Tower("vision", layers + projector, _patches(c, width, 2) + width)


def pixtral(c: Fields, hidden: int) -> Tower:
    width, layers = _encoder(c, gated=True, biased=False)
    return Tower("vision", layers, _patches(c, width) + 4 * width**2 + hidden * (width + hidden))


def step(c: Fields, hidden: int) -> Tower:
    width = c.size(("width", "hidden_size"), 1536)
    depth = c.size(("layers", "num_hidden_layers"), 47, MAX_LAYERS)
    inner = int(width * min(c.number("mlp_ratio", 8960 / 1536), 64))
    layer = 4 * _linear(width, width) + _linear(inner, width) + _linear(width, inner) + 6 * width
    positions = (c.size("image_size", 728) // c.size("patch_size")) ** 2
    shrink = _linear(2 * width, 9 * width) + _linear(4 * width, 18 * width)
    whole = _patches(c, width) + (positions + 1) * width + shrink
    return Tower("vision", depth * layer + 4 * width * hidden, whole)


def any_vision(c: Fields, hidden: int) -> Tower:
    width, layers = _encoder(c)
    return Tower("vision", layers, hidden * (width + hidden))


def conformer(c: Fields, hidden: int) -> Tower:
    """Gemma 4's audio encoder: two MLPs, attention and a gated convolution in each layer."""
    width, out = c.size("hidden_size"), c.size("output_proj_dims")
    layer = 24 * width**2 + (9 + c.size("conv_kernel_size")) * width
    return Tower("audio", 0, c.depth() * layer + width**2 + _linear(out, width) + hidden * out)
