"""What a command prints: its answer on stdout or in a file, and anything else on stderr."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from met.files import write_text
from met.progress import Progress
from met.render.text import notes_text, plain, record_json

_BAR_DELAY_S = 0.3  # Chosen so that a quick command shows no bar.

Document = TypeVar("Document", bound=Struct)
Renderers = Mapping[str, Callable[[Document], str]]  # by the name of the format


def emit(document: Document, format: str, out: Path | None, renderers: Renderers[Document]) -> None:
    write(render(document, format, renderers), out)


def render(document: Document, format: str, renderers: Renderers[Document]) -> str:
    """A document in one format. JSON needs no renderer, since it is the record itself."""
    return {"json": record_json, **renderers}[format](document)


def write(text: str, out: Path | None = None) -> None:
    """Write text as UTF-8 with line feeds, whatever the locale or platform."""
    if out is not None:
        write_text(out, text)
    else:
        sys.stdout.write(text.encode("utf-8", "backslashreplace").decode())
        sys.stdout.flush()


def say(message: str) -> None:
    """Tell the user something that is not data."""
    sys.stderr.write("".join(plain(line) + "\n" for line in message.split("\n")))


def say_notes(notes: Iterable[str]) -> None:
    """Print notes on stderr, for a format that has no place for them."""
    sys.stderr.write(notes_text(notes))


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
