"""List, describe and pin checkpoints."""

from collections import Counter
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from met.checkpoint import parts
from met.checkpoint.model import Model, spell_layers
from met.checkpoint.pins import find_pin, pin_path, pin_text, pinned
from met.circuit.build import build_circuit
from met.circuit.graph import Block, Circuit, Edge, distinct_weights
from met.commands.model.text import (
    BlockRow,
    EdgeRow,
    LayerRow,
    Listed,
    ModelDocument,
    ModelsDocument,
    NodeRow,
    SiteRow,
)
from met.errors import MetError
from met.files import write_text
from met.formats import Scheme
from met.loader.load import load_model, load_pin
from met.progress import Progress, silent
from met.tree import BUILT_IN, Tree


def list_models(tree: Tree) -> ModelsDocument:
    listed = []
    for name, path in sorted(pinned(tree).items(), key=lambda item: item[0].lower()):
        model = load_pin(path)
        circuit = build_circuit(model)
        held: Counter[str] = Counter()
        for row in _sites(circuit):
            held[row.weight_format] += row.weights_bytes
        formats = tuple(each for each, _ in held.most_common())
        source = "built-in" if path.resolve().is_relative_to(BUILT_IN) else "team"
        figures = circuit.parameters(), _weights_bytes(circuit)
        listed.append(Listed(name, model.architecture, *figures, formats, source))
    return ModelsDocument(tuple(listed))


def describe(model: Model, *, graph: bool = False) -> ModelDocument:
    circuit = build_circuit(model)
    loaded = _weights_bytes(circuit)
    return ModelDocument(
        checkpoint=model.checkpoint,
        architecture=model.architecture,
        guessed=model.guessed,
        dtype=model.dtype,
        text_parameters=circuit.parameters(),
        tower_parameters=sum(t.split_parameters + t.whole_parameters for t in model.towers),
        weights_bytes=loaded,
        draft_bytes=_bytes(circuit.blocks) + model.correction_bytes - loaded,
        layers=model.depth,
        hidden=model.hidden,
        vocab=model.vocab,
        max_tokens=model.max_tokens,
        tied=model.tied,
        kv_format=model.kv_format or model.dtype,
        layer_groups=tuple(
            LayerRow(
                spell_layers(group.layers),
                len(group.layers),
                tuple(_in_words(sublayer.mixer) for sublayer in group.sublayers),
            )
            for group in model.groups
        ),
        formats=_sites(circuit),
        notes=model.notes,
        graph=tuple(map(_block, circuit.blocks)) if graph else UNSET,
    )


def pin_model(
    tree: Tree,
    checkpoint: str,
    name: str | None,
    revision: str | None,
    progress: Progress = silent,
) -> Path:
    """Write a checkpoint's facts into the tree, and return the file."""
    if tree.team is None:
        raise MetError(
            "there is no tree here to pin into",
            fix="run `met init` to make your own, or give --tree DIR",
        )
    model = load_model(tree, checkpoint, revision, progress)
    model = replace(model, checkpoint=name or model.checkpoint)
    path = pin_path(tree.team, model.checkpoint)
    # Names ignore letter case, so a second spelling must replace the first, not hide behind it.
    if (same := find_pin(tree, model.checkpoint)) and same.parent == path.parent:
        path = same
    write_text(path, pin_text(model))
    return path


def _bytes(blocks: tuple[Block, ...]) -> int:
    return sum(count * weight.bytes for _, weight, count in distinct_weights(blocks))


def _weights_bytes(circuit: Circuit) -> int:
    return _bytes((*circuit.running(), *circuit.of("tower"))) + circuit.model.correction_bytes


def _sites(circuit: Circuit) -> tuple[SiteRow, ...]:
    """The matrices of a text step, by site and scheme."""
    layers: dict[tuple[str, Scheme], list[int]] = {}
    held: Counter[tuple[str, Scheme]] = Counter()
    for block in circuit.running():
        for node in block.nodes:
            if node.scheme:
                key = node.site, node.scheme
                layers.setdefault(key, []).extend(block.layers)
                held[key] += block.count * sum(weight.bytes for weight in node.weights)
    return tuple(
        SiteRow(site, spell_layers(sorted(where)), s.weight, s.activation, s.dialect, held[site, s])
        for (site, s), where in layers.items()
    )


def _block(block: Block) -> BlockRow:
    def edges(found: tuple[Edge, ...]) -> tuple[EdgeRow, ...]:
        return tuple(EdgeRow(edge.name, edge.width, edge.format) for edge in found)

    nodes = tuple(
        NodeRow(
            node.site,
            node.op.kind,
            edges(node.inputs),
            edges(node.outputs),
            node.weights[0].format if node.weights else None,
        )
        for node in block.nodes
    )
    return BlockRow(block.part, spell_layers(block.layers), nodes)


def _in_words(part: parts.Mixer) -> str:
    match part:
        case parts.Attention():
            shared = ", shared cache" if part.shares_kv else ""
            reach = _given(window=part.window, chunk=part.chunk, top=part.topk) + shared
            return f"attention, {part.heads} heads of {part.head_dim}, {part.kv_heads} KV{reach}"
        case parts.LatentAttention():
            return f"latent attention, {part.heads} heads{_given(rank=part.kv_rank, top=part.topk)}"
        case parts.CompressedAttention():
            reach = _given(window=part.window, ratio=part.ratio, top=part.topk)
            return f"compressed attention, {part.heads} heads{reach}"
        case parts.GatedDelta():
            return f"gated delta rule, {part.v_heads} heads of {part.v_dim}"
        case parts.Kda():
            return f"Kimi delta attention, {part.heads} heads of {part.head_dim}"
        case parts.Mamba2():
            return f"Mamba2, {part.heads} heads of {part.head_dim}, state {part.state_dim}"
        case parts.Mlp():
            return f"MLP of {part.width}"
        case parts.Experts():
            more = _given(shared=part.shared.width if part.shared else 0, latent=part.latent)
            return (
                f"{part.router.topk} of {part.router.experts} experts of {part.expert.width}{more}"
            )
        case parts.LayerInput():
            return f"own embedding of {part.width}"


def _given(**sizes: int) -> str:
    return "".join(f", {name} {value}" for name, value in sizes.items() if value)
