"""Predict, score and fit tables of serving runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from met.calibrate.outcomes import Fitted, Prediction, Score, scores_by_device
from met.calibrate.serving_fit import fit_runs
from met.cost.conformal import conformal_bound
from met.errors import MetError
from met.measurements.serving_rows import NEEDED_COLUMNS, TIME_COLUMNS, measurement_of
from met.measurements.serving_runs import Replay, Replayer
from met.measurements.timings import Column, Floats, Sheet, column_of
from met.progress import Progress
from met.serving.calibration import FILE, calibration_text, load_calibration, read_calibration
from met.tree import Tree
from met.workspace import Workspace

TABLE = "serving"
_Row = tuple[Sheet, int]
_Outcome = Replay | MetError


class ServingTables:
    def __init__(
        self, tree: Tree, alpha: float, progress: Progress, checkpoints: Path | None
    ) -> None:
        self._replayer = Replayer(Workspace(tree), checkpoints)
        self._alpha, self._progress = alpha, progress

    def predict(self, sheet: Sheet) -> Prediction:
        sheet.require(NEEDED_COLUMNS)
        outcomes = self._replay([(sheet, row) for row in range(len(sheet))])
        added: dict[str, Column | Floats] = {}
        for name in TIME_COLUMNS:
            added[f"estimate_{name}"], added[f"upper_{name}"] = _estimates_ms(outcomes, name)
        words = zip(*map(_words, outcomes), strict=True)
        added |= zip(("basis", "bound_level", "reason"), map(column_of, words), strict=True)
        priced = sum(isinstance(outcome, Replay) for outcome in outcomes)
        return Prediction(TABLE, sheet, added, priced)

    def score(self, sheets: list[Sheet]) -> Iterator[Score]:
        rows = measured_rows(sheets)
        outcomes = self._replay(rows)
        if all(isinstance(outcome, MetError) for outcome in outcomes):
            _require_priced(rows, outcomes)
        devices = column_of(
            [one.server.deployment.device.id if isinstance(one, Replay) else "" for one in outcomes]
        )
        for name in TIME_COLUMNS:
            measured_ms = [sheet.number(sheet.text(row, name)) for sheet, row in rows]
            times_ms = np.array([measured_ms, *_estimates_ms(outcomes, name)])
            yield from scores_by_device(times_ms, TABLE, name, devices)

    def fit(self, sheets: list[Sheet], folder: Path) -> Iterator[tuple[Fitted, str]]:
        """The file to write in `folder`, with its text."""
        rows = measured_rows(sheets)
        replays = _require_priced(rows, self._replay(rows))
        before = read_calibration(folder / FILE) if (folder / FILE).is_file() else None
        # Start from the built-in coefficients: the team's own may have seen the left-out runs.
        calibration, error = fit_runs(replays, load_calibration(Tree()), before)
        level = None
        if error is not None:
            level = conformal_bound(calibration.residuals["tpot"]["team"], self._alpha).level
        fitted = Fitted(
            table=TABLE,
            file=FILE,
            rows=len(rows),
            series=len(calibration.engines),
            left_out_error=error,
            bound_level=level,
        )
        yield fitted, calibration_text(calibration)

    def _replay(self, rows: Sequence[_Row]) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        for sheet, row in rows:
            try:
                outcomes.append(self._replayer.replay(measurement_of(sheet, row, self._alpha)))
            except MetError as error:
                outcomes.append(error.with_traceback(None))
            self._progress(len(outcomes), len(rows))
        return outcomes


def measured_rows(sheets: list[Sheet]) -> list[_Row]:
    """The rows that are not flagged. Every time in the sheets must be a plausible one."""
    rows = []
    for sheet in sheets:
        sheet.require((*NEEDED_COLUMNS, "ttft_ms" if "ttft_ms" in sheet.columns else "tpot_ms"))
        for name in TIME_COLUMNS:
            if name in sheet.columns:
                sheet.times(name, "milliseconds", shortest=0.05, longest=1e8)
        rows += [(sheet, row) for row in range(len(sheet)) if not sheet.text(row, "flag")]
    if not rows:
        fix = "leave `flag` empty on the runs to use"
        raise MetError("every run is flagged", file=sheets[0].path, field="flag", fix=fix)
    return rows


def _require_priced(rows: Sequence[_Row], outcomes: Sequence[_Outcome]) -> list[Replay]:
    for (sheet, row), outcome in zip(rows, outcomes, strict=True):
        if isinstance(outcome, MetError):
            raise sheet.error(row, outcome.field or "its setup", outcome.cause, outcome.fix)
    return [outcome for outcome in outcomes if isinstance(outcome, Replay)]


def _estimates_ms(outcomes: Sequence[_Outcome], name: str) -> list[Floats]:
    """The estimates of one of `TIME_COLUMNS`, and their bounds. A refused row has NaN."""
    estimates = [outcome.estimate if isinstance(outcome, Replay) else None for outcome in outcomes]
    return [
        np.array([getattr(estimate, field) if estimate else np.nan for estimate in estimates])
        for field in (name, name.replace("_ms", "_upper_ms"))
    ]


def _words(outcome: _Outcome) -> tuple[str, str, str]:
    """A row's basis, its bound's level, and the reason that it has no estimate."""
    if isinstance(outcome, Replay):
        return outcome.estimate.basis, f"{outcome.estimate.bound_level:g}", ""
    place = f"{outcome.field}: " if outcome.field else ""
    return "", "", f"{place}{outcome.cause}. Fix: {outcome.fix}"
