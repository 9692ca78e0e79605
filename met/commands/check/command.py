"""`met check`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands.check.build import check_sources
from met.commands.check.text import check_annotations, check_markdown, check_table
from met.commands.output import emit, progress
from met.commands.shared import FORMAT, CheckpointsOption, OutOption, TreeOption, device_ids, open_tree
from met.errors import MetError
from met.files import decode_text, too_large
from met.manifests.read import Source, sources_at
from met.manifests.site import MAX_FILE_BYTES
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
    sources = [Source("--command", command, format="line")] if command is not None else []
    if not (paths or sources):
        raise MetError("there is nothing to check", fix="name a file or folder, or give --command")
    for path in dict.fromkeys(paths or ()):
        sources += [_standard_input()] if str(path) == "-" else sources_at(path)
    workspace = Workspace(open_tree(tree), progress, checkpoints)
    document = check_sources(sources, workspace, device, engine, variables)
    renderers = {"table": check_table, "markdown": check_markdown, "github": check_annotations}
    emit(document, format, out, renderers)
    if document.verdict == "no" or (document.verdict == "unknown" and not allow_unknown):
        raise typer.Exit(1)


def _standard_input() -> Source:
    data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise too_large("-", MAX_FILE_BYTES)
    return Source("-", decode_text(data, "-"))
