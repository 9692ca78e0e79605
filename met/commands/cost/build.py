"""`met cost`: read timing tables, and hand each to the kind of table that it is."""

from collections.abc import Sequence
from pathlib import Path

from met.calibrate.kernel_tables import KernelTables
from met.calibrate.kinds import Setting, TableKind
from met.calibrate.outcomes import Prediction
from met.calibrate.serving_tables import ServingTables
from met.commands.cost.text import FitDocument, ScoreDocument
from met.cost.calibration import FOLDER
from met.cost.conformal import check_alpha
from met.errors import MetError
from met.files import write_text
from met.hardware.registry import load_registry
from met.measurements.serving_rows import is_bench_result, read_bench_results
from met.measurements.timings import Sheet, read_sheet
from met.progress import Progress
from met.tree import BUILT_IN, Tree

# The first to claim a sheet takes it.
KINDS: tuple[TableKind, ...] = (ServingTables(), KernelTables())


def setting_of(tree: Tree, alpha: float, checkpoints: Path | None, progress: Progress) -> Setting:
    check_alpha(alpha)
    if checkpoints is not None and not checkpoints.is_dir():
        raise MetError(
            "is not a folder", file=checkpoints, fix="give --checkpoints a folder of configs"
        )
    return Setting(tree, load_registry(tree), alpha, checkpoints, progress)


def predict(path: Path, out: Path | None, setting: Setting) -> Prediction:
    if out is not None and (out.resolve() == path.resolve() or out.suffix.lower() == ".parquet"):
        raise MetError("cannot take the predictions", file=out, fix="give --out a new .csv file")
    [(kind, [sheet])] = _by_kind([path])
    return kind.predict(sheet, setting)


def score(paths: Sequence[Path], setting: Setting) -> ScoreDocument:
    scores = (each for kind, sheets in _by_kind(paths) for each in kind.score(sheets, setting))
    return ScoreDocument(tuple(scores))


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


def fit(paths: Sequence[Path], folder: Path, setting: Setting) -> FitDocument:
    files = [each for kind, sheets in _by_kind(paths) for each in kind.fit(sheets, folder, setting)]
    for fitted, text in files:
        write_text(folder / fitted.file, text)
    return FitDocument(tuple(fitted for fitted, _ in files))


def _by_kind(paths: Sequence[Path]) -> list[tuple[TableKind, list[Sheet]]]:
    known = frozenset().union(*(kind.columns for kind in KINDS))
    claimed: dict[TableKind, list[Sheet]] = {}
    for path in dict.fromkeys(paths):
        sheet = read_bench_results(path) if is_bench_result(path) else read_sheet(path, known)
        claimed.setdefault(next(each for each in KINDS if each.claims(sheet)), []).append(sheet)
    return list(claimed.items())
