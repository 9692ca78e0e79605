"""`met model list`, `show` and `pin`."""

from typing import Annotated, Literal

import typer

from met.commands.shared import (
    FORMAT,
    CheckpointArgument,
    OutOption,
    RevisionOption,
    TreeOption,
    emit,
    open_tree,
    progress,
    say,
)
from met.render.text import record_json


def list_models(
    format: Annotated[Literal["table", "json", "csv"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """List the pinned checkpoints, which need no network.

    Example: met model list --format csv
    """
    from met.commands.model import build as workflow
    from met.commands.model.text import list_csv, list_text

    document = workflow.list_models(open_tree(tree))
    renderers = {"table": list_text, "json": record_json, "csv": list_csv}
    emit(renderers[format](document), out)


def show(
    checkpoint: CheckpointArgument,
    revision: RevisionOption = None,
    graph: Annotated[
        bool, typer.Option("--graph", help="Add the circuit's nodes, with each edge's format.")
    ] = False,
    format: Annotated[Literal["table", "json"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Show how a checkpoint is read: its parameters, layers, formats and every assumption.

    Example: met model show unsloth/Qwen3.8-27B-NVFP4 --graph
    """
    from met.commands.model.build import describe
    from met.commands.model.text import show_text
    from met.loader.load import load_model

    found = open_tree(tree)
    with progress("Reading the checkpoint") as update:
        document = describe(load_model(found, checkpoint, revision, update), graph=graph)
    renderers = {"table": show_text, "json": record_json}
    emit(renderers[format](document), out)


def pin(
    checkpoint: CheckpointArgument,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="ORG/NAME", help="Pin it as this; else as its own name."),
    ] = None,
    revision: RevisionOption = None,
    tree: TreeOption = None,
) -> None:
    """Store a checkpoint's facts in your tree, so that its name plans with no network.

    Example: met model pin ./our-finetune --name acme/support-8b
    """
    from met.commands.model.build import pin_model

    found = open_tree(tree)
    with progress("Reading the checkpoint") as update:
        path = pin_model(found, checkpoint, name, revision, update)
    say(f"Wrote {path}")
