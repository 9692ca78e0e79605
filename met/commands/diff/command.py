"""`met circuit diff`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands.shared import FORMAT, OutOption, emit
from met.render.text import record_json


def diff(
    old: Annotated[Path, typer.Argument(help="Saved with --format plan or json.")],
    new: Annotated[Path, typer.Argument(help="The plan to compare it with.")],
    format: Annotated[Literal["table", "markdown", "json", "html"], FORMAT] = "table",
    out: OutOption = None,
) -> None:
    """Say what moved between two saved plans. Exit 1 if they differ.

    Example: met circuit diff h100.plan b200.plan --format markdown
    """
    from met.commands.diff.build import compare, read_plan
    from met.commands.diff.page import diff_page
    from met.commands.diff.text import diff_markdown, diff_text

    document = compare(read_plan(old), read_plan(new))
    renderers = {
        "table": diff_text,
        "markdown": diff_markdown,
        "json": record_json,
        "html": diff_page,
    }
    emit(renderers[format](document), out)
    if document.differs:
        raise typer.Exit(1)
