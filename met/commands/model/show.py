"""`met model show`."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import typer
from msgspec import UNSET, Struct, UnsetType

from met.checkpoint import parts
from met.checkpoint.model import Model, spell_layers
from met.circuit.build import build_circuit
from met.circuit.graph import Block, Circuit, Edge, bytes_of
from met.commands.output import emit, progress
from met.commands.shared import (
    CheckpointArgument,
    OutOption,
    RevisionOption,
    TextFormat,
    TreeOption,
    open_tree,
)
from met.formats import Scheme
from met.loader.load import load_model
from met.render.text import facts_text, notes_text, sections, size, text_table


class LayerRow(Struct, frozen=True):
    layers: str
    count: int
    parts: tuple[str, ...]


class SiteRow(Struct, frozen=True):
    site: str
    layers: str
    weight_format: str
    activation_format: str
    dialect: str
    weights_bytes: int


class NodeRow(Struct, frozen=True):
    site: str
    op: str
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    weight_format: str | None


class BlockRow(Struct, frozen=True):
    part: str
    layers: str
    nodes: tuple[NodeRow, ...]


class ModelDocument(Struct, frozen=True):
    checkpoint: str
    architecture: str
    guessed: bool
    dtype: str
    text_parameters: int
    tower_parameters: int
    weights_bytes: int  # the language model and its towers, unsharded, without the draft head
    draft_bytes: int
    layers: int
    hidden: int
    vocab: int
    max_tokens: int
    tied: bool
    kv_format: str
    layer_groups: tuple[LayerRow, ...]
    formats: tuple[SiteRow, ...]
    notes: tuple[str, ...]
    graph: tuple[BlockRow, ...] | UnsetType = UNSET  # only when asked for


def show(
    checkpoint: CheckpointArgument,
    revision: RevisionOption = None,
    graph: Annotated[
        bool, typer.Option("--graph", help="Add the circuit's nodes, with each edge's format.")
    ] = False,
    format: TextFormat = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Show how a checkpoint is read: its parameters, layers, formats and every assumption.

    Example: met model show unsloth/Qwen3.8-27B-NVFP4 --graph
    """
    opened = open_tree(tree)
    with progress("Reading the checkpoint") as update:
        model = load_model(opened, checkpoint, revision, update)
    emit(describe(model, graph=graph), format, out, {"table": _text})


def describe(model: Model, *, graph: bool = False) -> ModelDocument:
    circuit = build_circuit(model)
    loaded_bytes = bytes_of((*circuit.running(), *circuit.of("tower"))) + model.correction_bytes
    groups = tuple(
        LayerRow(
            spell_layers(group.layers),
            len(group.layers),
            tuple(_in_words(sublayer.mixer) for sublayer in group.sublayers),
        )
        for group in model.groups
    )
    return ModelDocument(
        checkpoint=model.checkpoint,
        architecture=model.architecture,
        guessed=model.guessed,
        dtype=model.dtype,
        text_parameters=circuit.parameters(),
        tower_parameters=sum(t.split_parameters + t.whole_parameters for t in model.towers),
        weights_bytes=loaded_bytes,
        draft_bytes=bytes_of(circuit.blocks) + model.correction_bytes - loaded_bytes,
        layers=model.depth,
        hidden=model.hidden,
        vocab=model.vocab,
        max_tokens=model.max_tokens,
        tied=model.tied,
        kv_format=model.kv_format or model.dtype,
        layer_groups=groups,
        formats=_sites(circuit),
        notes=model.notes,
        graph=tuple(map(_block, circuit.blocks)) if graph else UNSET,
    )


def _sites(circuit: Circuit) -> tuple[SiteRow, ...]:
    """The matrices of a text step, by site and scheme."""
    layers: dict[tuple[str, Scheme], list[int]] = {}
    sizes: Counter[tuple[str, Scheme]] = Counter()
    for block in circuit.running():
        for node in block.nodes:
            if node.scheme:
                key = node.site, node.scheme
                layers.setdefault(key, []).extend(block.layers)
                sizes[key] += block.count * sum(weight.bytes for weight in node.weights)
    rows = []
    for (site, scheme), indices in layers.items():
        formats = scheme.weight, scheme.activation, scheme.dialect
        rows.append(SiteRow(site, spell_layers(sorted(indices)), *formats, sizes[site, scheme]))
    return tuple(rows)


def _block(block: Block) -> BlockRow:
    nodes = []
    for node in block.nodes:
        weight_format = node.weights[0].format if node.weights else None
        nodes.append(NodeRow(node.site, node.op.kind, node.inputs, node.outputs, weight_format))
    return BlockRow(block.part, spell_layers(block.layers), tuple(nodes))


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
            router = part.router
            return f"{router.topk} of {router.experts} experts of {part.expert.width}{more}"
        case parts.LayerInput():
            return f"own embedding of {part.width}"


def _given(**sizes: int) -> str:
    return "".join(f", {name} {value}" for name, value in sizes.items() if value)


def _text(model: ModelDocument) -> str:
    towers = f", and {model.tower_parameters:,} in towers" if model.tower_parameters else ""
    draft = f", and {size(model.draft_bytes)} for the draft head" if model.draft_bytes else ""
    shape = f"{model.layers} layers, hidden size {model.hidden}, vocabulary {model.vocab}"
    facts = {
        "Checkpoint": model.checkpoint,
        "Architecture": model.architecture + (" (guessed)" if model.guessed else ""),
        "Parameters": f"{model.text_parameters:,} for text{towers}",
        "Weights": f"{size(model.weights_bytes)}{draft}",
        "Shape": shape + (", tied head" if model.tied else ""),
        "Context": f"up to {model.max_tokens:,} tokens",
        "Types": f"{model.dtype} arithmetic, {model.kv_format} cache",
    }
    groups = ((row.count, "; ".join(row.parts), row.layers) for row in model.layer_groups)
    sites = (
        (row.site, row.weight_format, row.activation_format, size(row.weights_bytes), row.layers)
        for row in model.formats
    )
    return sections(
        facts_text(facts),
        text_table(("count", "each layer", "layers"), groups),
        text_table(("site", "weights", "input", "size", "layers"), sites),
        *map(_block_text, model.graph or ()),
        notes_text(model.notes),
    )


def _block_text(block: BlockRow) -> str:
    def edges(found: Sequence[Edge]) -> str:
        return ", ".join(f"%{edge.name}: {edge.width} {edge.format}" for edge in found)

    rows = (
        (node.site, node.op, node.weight_format or "", edges(node.inputs), edges(node.outputs))
        for node in block.nodes
    )
    title = f"Graph of {block.part} {block.layers}".rstrip()
    return f"{title}\n" + text_table(("site", "op", "weights", "reads", "gives"), rows)
