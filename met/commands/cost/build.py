"""`met cost`: read timing tables, and hand each to the kind of table that it is."""

from collections.abc import Sequence
from pathlib import Path

from met.calibrate.outcomes import Prediction
from met.calibrate.tables import Calibrator as Calibrator
from met.commands.cost.text import FitDocument, ScoreDocument
from met.cost.calibration import FOLDER
from met.errors import MetError
from met.tree import BUILT_IN


def predict(path: Path, out: Path | None, calibrator: Calibrator) -> Prediction:
    if out is not None and (out.resolve() == path.resolve() or out.suffix.lower() == ".parquet"):
        raise MetError("cannot take the predictions", file=out, fix="give --out a new .csv file")
    return calibrator.predict(path)


def score(paths: Sequence[Path], calibrator: Calibrator) -> ScoreDocument:
    return ScoreDocument(tuple(calibrator.score(paths)))


def calibration_folder(out: Path) -> Path:
    """Where a fit goes: `out`, or its calibration folder if `out` is a tree."""
    folder = out / FOLDER if (out / "DEVICES.toml").is_file() else out
    if folder.resolve() == BUILT_IN / FOLDER:
        raise MetError(
            "holds the built-in calibration",
            file=folder,
            fix="write to your own tree, which `met init` makes",
        )
    if folder.exists() and not folder.is_dir():
        raise MetError(
            "is not a folder", file=folder, fix="give --out a folder, such as kernels/calibration"
        )
    return folder


def fit(paths: Sequence[Path], folder: Path, calibrator: Calibrator) -> FitDocument:
    return FitDocument(tuple(calibrator.fit(paths, folder)))
