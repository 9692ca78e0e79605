"""Read files of measurements, and hand each to the code for its kind of table."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from met.calibrate.kernel_tables import KernelTables
from met.calibrate.outcomes import Fitted, Notes, Prediction, Score
from met.calibrate.serving_tables import ServingTables
from met.cost.conformal import check_alpha
from met.files import write_text
from met.measurements import kernel_rows, serving_rows
from met.measurements.benchmarks import read_bench_results
from met.measurements.timings import Sheet, read_sheet
from met.progress import Progress
from met.workspace import Workspace


class Calibrator(Struct, frozen=True):
    workspace: Workspace
    alpha: float
    progress: Progress
    notes: Notes

    def __post_init__(self) -> None:
        check_alpha(self.alpha)

    def predict(self, path: Path) -> Prediction:
        [(kind, [sheet])] = self._by_kind([path])
        return kind.predict(sheet)

    def score(self, paths: Sequence[Path]) -> list[Score]:
        return [score for kind, sheets in self._by_kind(paths) for score in kind.score(sheets)]

    def fit(self, paths: Sequence[Path], folder: Path) -> list[Fitted]:
        """Nothing is written until every table has been fitted."""
        files = [file for kind, sheets in self._by_kind(paths) for file in kind.fit(sheets, folder)]
        for fitted, text in files:
            write_text(folder / fitted.file, text)
        return [fitted for fitted, _ in files]

    def _by_kind(
        self, paths: Sequence[Path]
    ) -> Iterator[tuple[KernelTables | ServingTables, list[Sheet]]]:
        known = kernel_rows.KERNEL_COLUMNS | serving_rows.SERVING_COLUMNS
        sheets: dict[bool, list[Sheet]] = {}
        for path in dict.fromkeys(paths):
            is_json = path.suffix.lower() in (".json", ".jsonl")
            sheet = read_bench_results(path) if is_json else read_sheet(path, known)
            sheets.setdefault(_holds_runs(sheet), []).append(sheet)
        for holds_runs, group in sheets.items():
            kind = ServingTables if holds_runs else KernelTables
            yield kind(self.workspace, self.alpha, self.progress, self.notes), group


def _holds_runs(sheet: Sheet) -> bool:
    """Any other sheet is read as kernel timings, whose reader says which columns it lacks."""
    of_runs = sheet.columns.keys() & {*serving_rows.LOAD_COLUMNS, *serving_rows.TIME_COLUMNS}
    return bool(of_runs) and kernel_rows.TIME_COLUMN not in sheet.columns
