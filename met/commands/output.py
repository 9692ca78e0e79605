"""Write a command's answer to stdout or to a file."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from met.files import write_text
from met.render.text import record_json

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
        return
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader left early, as `head` does. This keeps Python from complaining as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
