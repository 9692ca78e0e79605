"""`met circuit matrix`."""

from typing import Annotated, Literal

import typer

from met.cli.shared import OutOption, TreeOption, emit, open_tree, progress, say
from met.errors import MetError


def matrix(
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; exit 1 if plans/ is out of date.")
    ] = False,
    kernels_only: Annotated[
        bool, typer.Option("--kernels-only", help="With --check, compare digests alone.")
    ] = False,
    format: Annotated[
        Literal["table", "markdown", "json", "csv", "html"], typer.Option("--format")
    ] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Write every golden plan and the matrix under plans/, or check that they are current.

    Example: met circuit matrix --check --format markdown
    """
    from met.report import matrix as report
    from met.report.html.matrix import matrix_page
    from met.report.text import record_json
    from met.workflows.matrix import make_goldens
    from met.workflows.plans_folder import find_drifts, plans_folder, write_plans
    from met.workflows.workspace import Workspace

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
        "table": lambda: report.drift_text(document),
        "markdown": lambda: (
            report.drift_markdown(document) if check else report.matrix_markdown(document.cells)
        ),
        "json": lambda: record_json(document),
        "csv": lambda: report.matrix_csv(document.cells),
        "html": lambda: matrix_page(document),
    }
    emit(renderers[format](), out)
    raise typer.Exit(int(bool(drifts)))
