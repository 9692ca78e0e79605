"""`met model list`, `show` and `pin`."""

from enum import StrEnum
from typing import Annotated

import typer

from met.cli.shared import CheckpointArgument, TreeOption, emit, open_tree, progress, say
from met.report.text import csv_text, json_text


class ListFormat(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


class ShowFormat(StrEnum):
    table = "table"
    json = "json"


RevisionOption = Annotated[
    str | None,
    typer.Option("--revision", metavar="REV", help="A branch, tag or commit on the Hub."),
]


def list_models(
    style: Annotated[ListFormat, typer.Option("--format", help="How to print.")] = ListFormat.table,
    tree: TreeOption = None,
) -> None:
    """List the pinned checkpoints, which need no network.

    Example: met model list --format csv
    """
    from met.report import model as report
    from met.workflows import model as workflow

    models = workflow.list_models(open_tree(tree))
    if style is ListFormat.json:
        emit(json_text({"models": models}))
    elif style is ListFormat.csv:
        emit(csv_text(report.Listed.__struct_fields__, report.list_rows(models)))
    else:
        emit(report.list_text(models))


def show(
    checkpoint: CheckpointArgument,
    revision: RevisionOption = None,
    graph: Annotated[
        bool, typer.Option("--graph", help="Add the circuit's nodes, with each edge's format.")
    ] = False,
    style: Annotated[ShowFormat, typer.Option("--format", help="How to print.")] = ShowFormat.table,
    tree: TreeOption = None,
) -> None:
    """Show how a checkpoint is read: its parameters, layers, formats and every assumption.

    Example: met model show unsloth/Qwen3.8-27B-NVFP4 --graph
    """
    from msgspec import to_builtins

    from met.report.model import show_text
    from met.workflows.checkpoint import load_model
    from met.workflows.model import describe

    found = open_tree(tree)
    with progress("Reading the checkpoint") as update:
        shown = describe(load_model(found, checkpoint, revision, update), graph=graph)
    emit(json_text(to_builtins(shown)) if style is ShowFormat.json else show_text(shown))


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
    from met.workflows.model import pin_model

    found = open_tree(tree)
    with progress("Reading the checkpoint") as update:
        path = pin_model(found, checkpoint, name, revision, update)
    say(f"Wrote {path}")
