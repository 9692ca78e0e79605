"""`met circuit diff`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from met.cli.shared import FORMAT, OutOption, emit
from met.report.text import record_json


def diff(
    old: Annotated[Path, typer.Argument(help="Saved with --format plan or json.")],
    new: Annotated[Path, typer.Argument(help="The plan to compare it with.")],
    format: Annotated[Literal["table", "markdown", "json", "html"], FORMAT] = "table",
    out: OutOption = None,
) -> None:
    """Say what moved between two saved plans. Exit 1 if they differ.

    Example: met circuit diff h100.plan b200.plan --format markdown
    """
    from met.report.diff import diff_markdown, diff_text
    from met.report.html.diff import diff_page
    from met.workflows.diff import compare, read_plan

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
