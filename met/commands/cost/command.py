"""`met cost fit`, `predict` and `score`."""

from pathlib import Path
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
from met.files import atomic_writer
from met.render.text import record_json

Tables = Annotated[
    list[Path],
    typer.Argument(metavar="TABLE...", help="CSV or Parquet, or `vllm bench serve` results."),
]
AlphaOption = Annotated[
    float, typer.Option("--alpha", metavar="F", help="The share of times that may pass the bound.")
]
CheckpointsOption = Annotated[
    Path | None,
    typer.Option(
        "--checkpoints", metavar="DIR", help="Holds ORG--NAME/config.json for runs' models."
    ),
]


def fit(
    tables: Tables,
    out: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Your tree's calibration folder.")
    ],
    checkpoints: CheckpointsOption = None,
    alpha: AlphaOption = 0.1,
    format: Annotated[Literal["table", "json", "csv"], FORMAT] = "table",
    tree: TreeOption = None,
) -> None:
    """Fit a calibration to your own timings. In your tree, it overrides the built-in one.

    Example: met cost fit gemm.csv --out kernels/calibration
    """
    from met.commands.cost import build as cost
    from met.commands.cost.text import fits_csv, fits_table

    opened, folder = open_tree(tree), cost.calibration_folder(out)
    with progress("Fitting") as update:
        fits = cost.fit(tables, folder, cost.Calibrator(opened, alpha, checkpoints, update))
    renderers = {"table": fits_table, "json": record_json, "csv": fits_csv}
    emit(renderers[format](fits))
    if folder.resolve().name != "calibration" or not (folder / "../DEVICES.toml").is_file():
        say("To use this calibration, move its files to kernels/calibration in your tree.")


def predict(
    table: Annotated[
        Path, typer.Argument(help="Kernel calls or serving runs: CSV, Parquet or JSON.")
    ],
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE.csv", help="Write here, not to stdout.")
    ] = None,
    checkpoints: CheckpointsOption = None,
    alpha: AlphaOption = 0.1,
    format: Annotated[Literal["table", "json", "csv"], FORMAT] = "table",
    tree: TreeOption = None,
) -> None:
    """Write a table's rows again as CSV, each with its estimate and upper bound.

    Example: met cost predict gemm.csv --out priced.csv
    """
    from met.commands.cost import build as cost
    from met.commands.cost.text import (
        prediction_csv,
        prediction_document,
        summary_csv,
        summary_text,
    )

    opened = open_tree(tree)
    with progress("Pricing") as update:
        prediction = cost.predict(table, out, cost.Calibrator(opened, alpha, checkpoints, update))
    renderers = {"table": summary_text, "json": record_json, "csv": summary_csv}
    summary = renderers[format](prediction_document(prediction))
    if out is None:
        for chunk in prediction_csv(prediction):
            emit(chunk.decode())
        say(summary.rstrip())
        return
    with progress("Writing"), atomic_writer(out) as stream:
        stream.writelines(prediction_csv(prediction))
    emit(summary)


def score(
    tables: Tables,
    checkpoints: CheckpointsOption = None,
    alpha: AlphaOption = 0.1,
    format: Annotated[Literal["table", "json", "csv"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Compare the estimates with measured times: the error, and how often the bound holds.

    Example: met cost score gemm.csv
    """
    from met.commands.cost import build as cost
    from met.commands.cost.text import scores_csv, scores_table

    opened = open_tree(tree)
    with progress("Scoring") as update:
        scores = cost.score(tables, cost.Calibrator(opened, alpha, checkpoints, update))
    renderers = {"table": scores_table, "json": record_json, "csv": scores_csv}
    emit(renderers[format](scores), out)
