"""Render what `met model list` and `met model show` found."""

from collections.abc import Sequence

from msgspec import UNSET, Struct, UnsetType

from met.render.text import csv_text, facts_text, notes_text, size, text_table


class Listed(Struct, frozen=True):
    checkpoint: str
    architecture: str
    text_parameters: int
    weights_bytes: int
    weight_formats: tuple[str, ...]  # the one that holds most bytes first
    source: str  # built-in, or team


class ModelsDocument(Struct, frozen=True):
    models: tuple[Listed, ...]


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


class EdgeRow(Struct, frozen=True):
    name: str
    width: int
    format: str


class NodeRow(Struct, frozen=True):
    site: str
    op: str
    inputs: tuple[EdgeRow, ...]
    outputs: tuple[EdgeRow, ...]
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


def list_csv(document: ModelsDocument) -> str:
    rows = (
        (
            each.checkpoint,
            each.architecture,
            each.text_parameters,
            each.weights_bytes,
            " ".join(each.weight_formats),
            each.source,
        )
        for each in document.models
    )
    return csv_text(Listed.__struct_fields__, rows)


def list_text(document: ModelsDocument) -> str:
    rows = (
        (
            each.checkpoint,
            f"{each.text_parameters / 1e9:.1f} B",
            size(each.weights_bytes),
            " ".join(each.weight_formats),
            each.source,
        )
        for each in document.models
    )
    return text_table(("checkpoint", "parameters", "weights", "formats", "source"), rows)


def show_text(model: ModelDocument) -> str:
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
    groups = ((each.count, "; ".join(each.parts), each.layers) for each in model.layer_groups)
    sites = (
        (
            each.site,
            each.weight_format,
            each.activation_format,
            size(each.weights_bytes),
            each.layers,
        )
        for each in model.formats
    )
    sections = [
        facts_text(facts),
        text_table(("count", "each layer", "layers"), groups),
        text_table(("site", "weights", "input", "size", "layers"), sites),
        *map(_block_text, model.graph or ()),
    ]
    if model.notes:
        sections.append(notes_text(model.notes))
    return "\n".join(sections)


def _block_text(block: BlockRow) -> str:
    def edges(found: Sequence[EdgeRow]) -> str:
        return ", ".join(f"%{edge.name}: {edge.width} {edge.format}" for edge in found)

    rows = (
        (node.site, node.op, node.weight_format or "", edges(node.inputs), edges(node.outputs))
        for node in block.nodes
    )
    title = f"Graph of {block.part} {block.layers}".rstrip()
    return f"{title}\n" + text_table(("site", "op", "weights", "reads", "gives"), rows)
