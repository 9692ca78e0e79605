"""`met circuit matrix`."""

from typing import Annotated, Literal

import typer

from met.commands.shared import (
    FORMAT,
    OutOption,
    TreeOption,
    emit,
    open_tree,
    progress,
    say,
)
from met.errors import MetError
from met.render.text import record_json


def matrix(
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; exit 1 if plans/ is out of date.")
    ] = False,
    kernels_only: Annotated[
        bool, typer.Option("--kernels-only", help="With --check, compare digests alone.")
    ] = False,
    format: Annotated[Literal["table", "markdown", "json", "csv", "html"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Write every golden plan and the matrix under plans/, or check that they are current.

    Example: met circuit matrix --check --format markdown
    """
    from met.commands.matrix import text as report
    from met.commands.matrix.build import make_goldens
    from met.commands.matrix.page import matrix_page
    from met.commands.matrix.plans_folder import find_drifts, plans_folder, write_plans
    from met.workspace import Workspace

    if kernels_only and not check:
        raise MetError("only narrows a check", field="--kernels-only", fix="add --check")
    found = open_tree(tree)
    folder = plans_folder(found)
    with progress("Planning") as update:
        goldens = make_goldens(Workspace(found), update)
    drifts = find_drifts(folder, goldens, kernels_only=kernels_only) if check else []
    if not check:
        for name in write_plans(folder, goldens):
            say(f"plans/{name} is not a golden; it was kept, and --check will report it.")
    document = report.MatrixDocument(len(goldens.files), tuple(drifts), goldens.cells)
    renderers = {
        "table": report.drift_text,
        "markdown": report.drift_markdown if check else report.matrix_markdown,
        "json": record_json,
        "csv": report.matrix_csv,
        "html": matrix_page,
    }
    emit(renderers[format](document), out)
    if drifts:
        raise typer.Exit(1)
