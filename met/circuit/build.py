"""Build a model's circuit for one layout."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from met.checkpoint import parts
from met.checkpoint.model import Draft, LayerGroup, Model, Role, Tower
from met.circuit import attention, feed_forward, ops, recurrent
from met.circuit.builder import Builder
from met.circuit.graph import Block, Circuit, Edge, Weight
from met.circuit.layout import Layout, LayoutRefused
from met.formats import Scheme, ceil_div, round_up

_VOCAB_MULTIPLE = 64  # read from vLLM, which pads a vocabulary to a multiple of this many rows
_TOKENS = Edge("tokens", 1, "fp32")  # ids take four bytes

_MIXERS: dict[type, Callable[[Builder, Any, Edge], Edge]] = {
    parts.Attention: attention.attention,
    parts.LatentAttention: attention.latent_attention,
    parts.CompressedAttention: attention.compressed_attention,
    parts.GatedDelta: recurrent.gated_delta,
    parts.Kda: recurrent.kda,
    parts.Mamba2: recurrent.mamba2,
    parts.Mlp: feed_forward.mlp,
    parts.Experts: feed_forward.experts,
    parts.LayerInput: feed_forward.layer_input,
}


def mixers(model: Model) -> Iterator[parts.Mixer]:
    return (sublayer.mixer for group in model.groups for sublayer in group.sublayers)


def has_experts(model: Model) -> bool:
    return any(isinstance(mixer, parts.Experts) for mixer in mixers(model))


def build_circuit(model: Model, layout: Layout | None = None, kv_format: str = "") -> Circuit:
    """Build the graph on one GPU of `layout`. The default is one GPU and a 16-bit cache."""
    layout, kv_format = layout or Layout(), kv_format or model.dtype
    if layout.pp > model.depth:
        raise LayoutRefused(f"{model.depth} layers are too few for {layout.pp} pipeline stages")
    schemes: dict[int | None, dict[str, Scheme]] = {}
    for stored in model.stored:
        for layer in stored.layers or (None,):
            schemes.setdefault(layer, {})[stored.module] = stored.scheme

    def builder(prefix: str = "", layer: int | None = None) -> Builder:
        return Builder(model, layout, kv_format, prefix, schemes.get(layer, {}).get)

    def same_formats(group: LayerGroup) -> list[tuple[int, ...]]:
        """Split a group's layers where their formats differ."""
        found: dict[frozenset[tuple[str, Scheme]], list[int]] = {}
        for layer in group.layers:
            found.setdefault(frozenset(schemes.get(layer, {}).items()), []).append(layer)
        return [tuple(layers) for layers in found.values()]

    layer_blocks = []
    for group in model.groups:
        for layers in same_formats(group):
            b = builder(f"{model.names.root}layers.{{layer}}.", layers[0])
            _layer(b, group.sublayers, b.hidden)
            layer_blocks.append(Block("layers", tuple(b.nodes), layers))
    layer_blocks.sort(key=lambda block: block.layers)
    blocks = [_embedding(builder()), *layer_blocks, _head(builder())]
    if model.draft:
        blocks.append(_draft(builder(layer=model.draft.group.layers[0]), model.draft))
    blocks += [_tower(builder(), tower) for tower in model.towers]
    return Circuit(model, layout, kv_format, tuple(blocks))


def _layer(b: Builder, sublayers: parts.Layer, hidden: Edge) -> Edge:
    for sublayer in sublayers:
        mixer = sublayer.mixer
        x = b.norm(sublayer.norm, hidden) if sublayer.norm else hidden
        for extra in sublayer.extras:
            x = b.extra(extra, x)
        y = _MIXERS[type(mixer)](b, mixer, x)
        if not isinstance(mixer, parts.LayerInput):
            y = b.collective("residual", "all_reduce", y)
        if sublayer.post_norm:
            y = b.norm(sublayer.post_norm, y)
        hidden = b.apply("residual", ops.Add(b.model.residual_scale), hidden, y)
    return hidden


def _table(b: Builder, name: str, vocab: int, *width: int) -> Weight:
    """Make a weight with a row for each token id. It is padded, and then split."""
    padded = round_up(vocab, _VOCAB_MULTIPLE)
    rows = b.share(padded, "rows of the padded vocabulary")
    return replace(b.weight(name, rows, *width), padding_rows=padded - vocab)


def _look_up(b: Builder, name: str, vocab: int, width: int) -> Edge:
    table = _table(b, f"{b.model.names.root}{name}.weight", vocab, width)
    op = ops.Embedding(b.model.embedding_scale)
    rows = b.apply(name, op, _TOKENS, width=width, weights=[table])
    return b.collective(name, "all_reduce", rows)


def _embedding(b: Builder) -> Block:
    model, root = b.model, b.model.names.root
    hidden = _look_up(b, model.names.embedding, model.vocab, model.hidden)
    if part := next((part for part in mixers(model) if isinstance(part, parts.LayerInput)), None):
        width = model.depth * part.width
        own = _look_up(b, "embed_tokens_per_layer", part.vocab, width)
        mixed = b.linear(f"{root}per_layer_model_projection", hidden, b.share(width, "inputs"))
        mixed = b.norm(f"{root}per_layer_projection_norm", mixed, part.width)
        b.apply("per_layer_input", ops.Unmodelled("per-layer embeddings"), hidden, own, mixed)
    return Block("embedding", tuple(b.nodes))


def _head(b: Builder) -> Block:
    model, names, x = b.model, b.model.names, b.hidden
    for extra in model.head_extras:
        x = b.extra(extra, x)
    x = b.norm(names.root + names.norm, x)
    b.nodes[-1] = replace(b.nodes[-1], site=names.norm)
    name = names.root + names.embedding if model.tied else names.head
    weights: tuple[Weight, ...] = (_table(b, f"{name}.weight", model.vocab, model.hidden),)
    if model.head_bias:
        weights += (_table(b, f"{names.head}.bias", model.vocab),)
    op = ops.Linear(*weights[0].shape)
    role: Role | None = None if model.tied else "head"
    (logits,) = b.multiply("lm_head", op, (x,), [op.n], weights, role=role, module=names.head)
    logits = b.collective("lm_head", "all_gather", logits)
    if model.logit_scale != 1 or model.logit_softcap:
        b.apply("logits", ops.Scale(model.logit_scale, model.logit_softcap), logits)
    return Block("head", tuple(b.nodes))


def _draft(b: Builder, draft: Draft) -> Block:
    model = b.model
    embedding_norm, hidden_norm, join, last_norm = draft.modules
    embedded = _look_up(b, model.names.embedding, model.vocab, model.hidden)
    both = b.join(b.norm(embedding_norm, embedded), b.norm(hidden_norm, b.hidden))
    hidden = b.linear(join, both, model.hidden, whole=True, role=None)
    b.prefix = draft.prefix
    hidden = _layer(b, draft.group.sublayers, hidden)
    b.prefix = ""
    b.norm(last_norm, hidden)
    short = [replace(node, site=node.site.rpartition("{layer}.")[2]) for node in b.nodes]
    return Block("draft", tuple(short), draft.group.layers)


def _tower(b: Builder, tower: Tower) -> Block:
    weights = (
        b.weight(f"{tower.name}.split", ceil_div(tower.split_parameters, b.layout.tp)),
        b.whole(f"{tower.name}.whole", tower.whole_parameters),
    )
    b.apply(tower.name, ops.Unmodelled(tower.name), b.hidden, weights=weights)
    return Block("tower", tuple(b.nodes))
