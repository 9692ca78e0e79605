"""The options, messages and progress bar that commands share."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands.output import write
from met.errors import MetError
from met.progress import Progress
from met.render.text import notes_text, plain
from met.tree import Tree, find_tree

_BAR_DELAY_S = 0.3  # Chosen so that a quick command shows no bar.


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
        help="An id from `met device list`, or a name.",
        autocompletion=device_ids,
    ),
]
OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", help="Write here, not to stdout.")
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


def say(message: str) -> None:
    """Tell the user something that is not data."""
    sys.stderr.write("".join(plain(line) + "\n" for line in message.split("\n")))


def say_notes(notes: Iterable[str]) -> None:
    """Print notes on stderr, for a format that has no place for them."""
    sys.stderr.write(notes_text(notes))


emit = write  # until every command calls `output.emit`


@contextmanager
def progress(title: str) -> Iterator[Progress]:
    """Yield `update(done, total)`. On a terminal, a bar appears once the work has taken a while."""
    started_s, watched = time.monotonic(), sys.stderr.isatty()
    with ExitStack() as stack:
        draw: Progress | None = None

        def update(done: int, total: int) -> None:
            nonlocal draw
            if draw is None and watched and time.monotonic() - started_s > _BAR_DELAY_S:
                draw = stack.enter_context(_bar(title))
            if draw:
                draw(done, total)

        yield update


@contextmanager
def _bar(title: str) -> Iterator[Progress]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(plain(title)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
