"""`met model list` and `met model pin`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.pins import find_pin, pin_path, pin_text, pinned
from met.commands.model.show import describe
from met.commands.output import emit, progress, say
from met.commands.shared import (
    CheckpointArgument,
    OutOption,
    RevisionOption,
    TableFormat,
    TreeOption,
    open_tree,
)
from met.errors import MetError
from met.files import write_text
from met.loader.load import load_model, load_pin
from met.render.text import Row, records_csv, size, text_table
from met.tree import BUILT_IN


class ModelRow(Struct, frozen=True):
    checkpoint: str
    architecture: str
    text_parameters: int
    weights_bytes: int
    weight_formats: tuple[str, ...]  # ordered by their bytes, the largest first
    source: str  # built-in, or team


class ModelsDocument(Struct, frozen=True):
    models: tuple[ModelRow, ...]


def list_models(
    format: TableFormat = "table", out: OutOption = None, tree: TreeOption = None
) -> None:
    """List the pinned checkpoints, which need no network.

    Example: met model list --format csv
    """
    paths = pinned(open_tree(tree))
    rows = tuple(_row(name, paths[name]) for name in sorted(paths, key=str.lower))
    emit(ModelsDocument(rows), format, out, {"table": _text, "csv": _csv})


def pin(
    checkpoint: CheckpointArgument,
    name: Annotated[
        str | None, typer.Option(metavar="ORG/NAME", help="Pin it under this name, not its own.")
    ] = None,
    revision: RevisionOption = None,
    tree: TreeOption = None,
) -> None:
    """Store a checkpoint's facts in your tree, so that its name plans with no network.

    Example: met model pin ./our-finetune --name acme/support-8b
    """
    opened = open_tree(tree)
    if opened.team is None:
        fix = "run `met init` to make your own, or give --tree DIR"
        raise MetError("there is no tree here to pin into", fix=fix)
    with progress("Reading the checkpoint") as update:
        model = load_model(opened, checkpoint, revision, update)
    model = replace(model, checkpoint=name or model.checkpoint)
    path = pin_path(opened.team, model.checkpoint)
    # Names ignore letter case, so a second spelling must replace the first, not hide behind it.
    if (same := find_pin(opened, model.checkpoint)) and same.parent == path.parent:
        path = same
    write_text(path, pin_text(model))
    say(f"Wrote {path}")


def _row(name: str, path: Path) -> ModelRow:
    model = describe(load_pin(path))
    sizes: Counter[str] = Counter()
    for site in model.formats:
        sizes[site.weight_format] += site.weights_bytes
    formats = tuple(format for format, _ in sizes.most_common())
    source = "built-in" if path.resolve().is_relative_to(BUILT_IN) else "team"
    return ModelRow(
        name, model.architecture, model.text_parameters, model.weights_bytes, formats, source
    )


def _csv(document: ModelsDocument) -> str:
    return records_csv(ModelRow.__struct_fields__, document.models)


def _text(document: ModelsDocument) -> str:
    def row(model: ModelRow) -> Row:
        parameters, formats = f"{model.text_parameters / 1e9:.1f} B", " ".join(model.weight_formats)
        return model.checkpoint, parameters, size(model.weights_bytes), formats, model.source

    header = ("checkpoint", "parameters", "weights", "formats", "source")
    return text_table(header, map(row, document.models))
