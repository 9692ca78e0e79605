"""`met circuit diff`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from met.cli.shared import OutOption, emit


def diff(
    old: Annotated[Path, typer.Argument(help="Saved with --format plan or json.")],
    new: Annotated[Path, typer.Argument(help="The plan to compare it with.")],
    format: Annotated[
        Literal["table", "markdown", "json", "html"], typer.Option("--format")
    ] = "table",
    out: OutOption = None,
) -> None:
    """Say what moved between two saved plans. Exit 1 if they differ.

    Example: met circuit diff h100.plan b200.plan --format markdown
    """
    from met.report.diff import diff_markdown, diff_text
    from met.report.html.diff import diff_page
    from met.report.text import record_json
    from met.workflows.diff import compare, read_plan

    found = compare(read_plan(old), read_plan(new))
    renderers = {
        "table": lambda: diff_text(found),
        "markdown": lambda: diff_markdown(found),
        "json": lambda: record_json(found),
        "html": lambda: diff_page(found),
    }
    emit(renderers[format](), out)
    raise typer.Exit(int(found.differs))
