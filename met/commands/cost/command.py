"""`met cost fit`, `predict` and `score`."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct

from met.calibrate.outcomes import Fitted, Notes, Score
from met.calibrate.tables import Calibrator
from met.commands.cost.priced_csv import prediction_csv
from met.commands.output import emit, progress, render, say, say_notes, write
from met.commands.shared import CheckpointsOption, OutOption, TableFormat, TreeOption, open_tree
from met.cost.calibration import FOLDER
from met.cost.conformal import DEFAULT_ALPHA
from met.errors import MetError
from met.files import atomic_writer
from met.render.text import Row, records_csv, text_table
from met.tree import BUILT_IN
from met.workspace import Workspace

Tables = Annotated[
    list[Path],
    typer.Argument(metavar="TABLE...", help="CSV or Parquet, or `vllm bench serve` results."),
]
AlphaOption = Annotated[
    float, typer.Option(metavar="F", help="The share of times that may exceed the upper bound.")
]


class PredictionDocument(Struct, frozen=True):
    """How many rows were priced. The prices themselves are CSV."""

    table: str
    rows: int
    priced: int


class ScoreDocument(Struct, frozen=True):
    scores: tuple[Score, ...]
    notes: tuple[str, ...] = ()


class FitDocument(Struct, frozen=True):
    fits: tuple[Fitted, ...]
    notes: tuple[str, ...] = ()


def fit(
    tables: Tables,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Your tree's calibration folder.")],
    checkpoints: CheckpointsOption = None,
    alpha: AlphaOption = DEFAULT_ALPHA,
    format: TableFormat = "table",
    tree: TreeOption = None,
) -> None:
    """Fit a calibration to your own timings. In your tree, it overrides the built-in one.

    Example: met cost fit gemm.csv --out kernels/calibration
    """
    workspace = Workspace(open_tree(tree), checkpoints=checkpoints)
    folder, notes = calibration_folder(out), Notes()
    with progress("Fitting") as update:
        fits = Calibrator(workspace, alpha, update, notes).fit(tables, folder)
    report_fits(fits, notes, folder, format, None)


def report_fits(
    fits: list[Fitted], notes: Notes, folder: Path, format: str, out: Path | None
) -> None:
    if folder.resolve().name != FOLDER:
        notes.texts.append(
            "To use this calibration, move its files to kernels/calibration in your tree."
        )
    elif not (folder / "../DEVICES.toml").is_file():
        notes.texts.append(
            f"This has no effect yet, as {folder.parent} is not a tree. `met init` makes it one."
        )
    document = FitDocument(tuple(fits), tuple(notes.texts))
    as_csv = records_csv(Fitted.__struct_fields__, document.fits)
    emit(document, format, out, {"table": _fits_text, "csv": lambda _: as_csv})
    say_notes(document.notes)


def predict(
    table: Annotated[
        Path, typer.Argument(help="Kernel calls or serving runs: CSV, Parquet or JSON.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write here, not to stdout.")
    ] = None,
    checkpoints: CheckpointsOption = None,
    alpha: AlphaOption = DEFAULT_ALPHA,
    format: TableFormat = "table",
    tree: TreeOption = None,
) -> None:
    """Write a table's rows again as CSV, each with its estimate and upper bound.

    Example: met cost predict gemm.csv --out priced.csv
    """
    workspace = Workspace(open_tree(tree), checkpoints=checkpoints)
    if out and (out.resolve() == table.resolve() or out.suffix.lower() == ".parquet"):
        raise MetError("cannot take the predictions", file=out, fix="give --out a new .csv file")
    with progress("Pricing") as update:
        prediction = Calibrator(workspace, alpha, update, Notes()).predict(table)
    document = PredictionDocument(prediction.table, len(prediction.sheet), prediction.priced)
    summary = render(document, format, {"table": _summary_text, "csv": _summary_csv})
    if out is None:
        for chunk in prediction_csv(prediction):
            write(chunk.decode())
        say(summary.rstrip())
        return
    with progress("Writing"), atomic_writer(out) as stream:
        stream.writelines(prediction_csv(prediction))
    write(summary)


def score(
    tables: Tables,
    checkpoints: CheckpointsOption = None,
    alpha: AlphaOption = DEFAULT_ALPHA,
    format: TableFormat = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Compare the estimates with measured times: the error, and how often the bound holds.

    Example: met cost score gemm.csv
    """
    workspace, notes = Workspace(open_tree(tree), checkpoints=checkpoints), Notes()
    with progress("Scoring") as update:
        scores = Calibrator(workspace, alpha, update, notes).score(tables)
    as_csv = records_csv(Score.__struct_fields__, scores)
    document = ScoreDocument(tuple(scores), tuple(notes.texts))
    emit(document, format, out, {"table": _scores_text, "csv": lambda _: as_csv})
    say_notes(document.notes)


def calibration_folder(out: Path) -> Path:
    """Where a fit goes: `out`, or its calibration folder if `out` is a tree."""
    folder = out / FOLDER if (out / "DEVICES.toml").is_file() else out
    if folder.resolve() == BUILT_IN / FOLDER:
        fix = "write to your own tree, which `met init` makes"
        raise MetError("holds the built-in calibration", file=folder, fix=fix)
    if folder.exists() and not folder.is_dir():
        fix = "give --out a folder, such as kernels/calibration"
        raise MetError("is not a folder", file=folder, fix=fix)
    return folder


def _summary_csv(document: PredictionDocument) -> str:
    return records_csv(document.__struct_fields__, [document])


def _summary_text(document: PredictionDocument) -> str:
    rows, priced = document.rows, document.priced
    rest = "" if priced == rows else "; the `reason` column says why the rest were not"
    return f"Priced {priced:,} of {rows:,} {document.table} rows{rest}.\n"


def _scores_text(document: ScoreDocument) -> str:
    def row(score: Score) -> Row:
        shares = map(_percent, (score.median_error, score.p90_error, score.coverage))
        counts = f"{score.rows:,}", f"{score.priced:,}"
        return score.table, score.device, score.quantity, *counts, *shares

    header = "table", "device", "time", "rows", "priced", "median error", "p90 error", "under bound"
    return text_table(header, map(row, document.scores))


def _fits_text(document: FitDocument) -> str:
    def row(fitted: Fitted) -> Row:
        shares = map(_percent, (fitted.left_out_error, fitted.bound_level))
        return fitted.table, fitted.file, f"{fitted.rows:,}", fitted.series, *shares

    header = "table", "file", "rows", "series", "left-out error", "bound level"
    return text_table(header, map(row, document.fits))


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"
