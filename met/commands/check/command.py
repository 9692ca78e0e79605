"""`met check`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands.check.build import CheckRequest, check_request
from met.commands.check.text import check_annotations, check_markdown, check_table
from met.commands.output import emit, progress
from met.commands.shared import (
    FORMAT,
    CheckpointsOption,
    OutOption,
    TreeOption,
    device_ids,
    open_tree,
)
from met.errors import MetError
from met.workspace import Workspace


def check(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE|DIR|-]...", help="Deployment files, or folders of them."),
    ] = None,
    command: Annotated[
        str | None, typer.Option("--command", metavar="TEXT", help="A launch line to check.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            metavar="ID",
            help="The GPU, whatever the files say. Use `local` for this machine's.",
            autocompletion=device_ids,
        ),
    ] = None,
    engine: Annotated[
        str | None,
        typer.Option("--engine", metavar="E", help="NAME@VERSION, whatever the files say."),
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option("--env", metavar="NAME=VALUE", help="A variable that the files leave unset."),
    ] = None,
    checkpoints: CheckpointsOption = None,
    allow_unknown: Annotated[
        bool, typer.Option("--allow-unknown", help="Exit 0 unless a server will not start.")
    ] = False,
    allow_empty: Annotated[
        bool, typer.Option("--allow-empty", help="Take files with no server for no error.")
    ] = False,
    format: Annotated[Literal["table", "markdown", "json", "github"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Say whether the servers in deployment files will start, and mend those that will not.

    Nothing is run. The exit code is 0 if all will start, 1 if any may not, and 2 on bad input.

    Example: met check deploy/ --device h100-sxm
    """
    variables = {}
    for pair in env or ():
        name, equals, variables[name] = pair.partition("=")
        if not (equals and name):
            raise MetError("is not NAME=VALUE", field="--env", fix="write it as in --env TP=2")
    request = CheckRequest(
        tuple(map(str, paths or ())), command, device, engine, variables, allow_empty
    )
    document = check_request(request, Workspace(open_tree(tree), progress, checkpoints))
    renderers = {"table": check_table, "markdown": check_markdown, "github": check_annotations}
    emit(document, format, out, renderers)
    if document.verdict == "no" or (document.verdict == "unknown" and not allow_unknown):
        raise typer.Exit(1)
