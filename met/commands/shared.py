"""The options and arguments that commands share."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands.output import say
from met.errors import MetError
from met.tree import Tree, find_tree


def device_ids(incomplete: str) -> list[str]:
    """Complete a device's id in the shell."""
    from met.hardware.registry import load_registry

    return _starting(incomplete, lambda tree: load_registry(tree).devices)


def pinned_names(incomplete: str) -> list[str]:
    """Complete a pinned checkpoint's name in the shell."""
    from met.checkpoint.pins import pinned

    return _starting(incomplete, pinned)


def _starting(incomplete: str, names_of: Callable[[Tree], Iterable[str]]) -> list[str]:
    try:
        names = names_of(find_tree(None, Path.cwd()))
    except MetError:
        return []
    return [name for name in names if name.startswith(incomplete)]


TreeOption = Annotated[
    Path | None,
    typer.Option("--tree", metavar="DIR", help="Your kernel tree. The default is the nearest one."),
]
DeviceOption = Annotated[
    str,
    typer.Option(
        "--device",
        metavar="ID",
        help="An id from `met device list`, a name, or `local` for this machine's GPU.",
        autocompletion=device_ids,
    ),
]
OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", help="Write here, not to stdout.")
]
CheckpointsOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A folder with each ORG--NAME/config.json.")
]
RevisionOption = Annotated[
    str | None, typer.Option("--revision", metavar="REV", help="A Hub branch, tag or commit.")
]
# A command with other choices than the two sets below puts this after its own `Literal`.
FORMAT = typer.Option("--format", case_sensitive=False, help="The format of the output.")
TextFormat = Annotated[Literal["table", "json"], FORMAT]
TableFormat = Annotated[Literal["table", "json", "csv"], FORMAT]
CHECKPOINT_HELP = "A pinned name, a folder, a config.json or a Hub id."
CheckpointArgument = Annotated[
    str, typer.Argument(help=CHECKPOINT_HELP, autocompletion=pinned_names)
]


def open_tree(given: Path | None) -> Tree:
    tree = find_tree(given, Path.cwd())
    if len(tree.roots) > 1:
        say(f"Using the tree at {tree.team}")
    return tree
