"""Predict, score and fit tables of serving runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

import numpy as np

from met.calibrate.outcomes import Fitted, Notes, Prediction, Score, scores_by_device
from met.calibrate.serving_team import TeamFit
from met.cost.conformal import conformal_bound
from met.errors import MetError
from met.measurements.replay import Replay, Replayed, Replayer
from met.measurements.serving_rows import (
    BOUNDED_COLUMNS,
    NEEDED_COLUMNS,
    TIME_COLUMNS,
    measurement_of,
)
from met.measurements.timings import Column, Floats, Sheet, column_of
from met.progress import Progress
from met.serving import calibration as stored
from met.serving.calibration import FILE, ServingCalibration
from met.tree import Tree
from met.workspace import Workspace

TABLE: Final = "serving"
_Row = tuple[Sheet, int]
_Outcome = Replayed | MetError


class ServingTables:
    def __init__(
        self, workspace: Workspace, alpha: float, progress: Progress, notes: Notes
    ) -> None:
        self._replayer = Replayer(workspace)
        self._alpha, self._progress, self._notes = alpha, progress, notes

    def predict(self, sheet: Sheet) -> Prediction:
        _require_load(sheet)
        outcomes = self._replay([(sheet, row) for row in range(len(sheet))])
        added: dict[str, Column | Floats] = {}
        for name in TIME_COLUMNS:
            added[f"estimate_{name}"], upper_ms = _estimates_ms(outcomes, name)
            if "e2e" not in name:
                added[f"upper_{name}"] = upper_ms
        words = zip(*map(_words, outcomes), strict=True)
        added |= zip(("basis", "bound_level", "reason"), map(column_of, words), strict=True)
        priced = sum(isinstance(outcome, Replayed) for outcome in outcomes)
        return Prediction(TABLE, sheet, added, priced)

    def score(self, sheets: list[Sheet]) -> Iterator[Score]:
        rows = measured_rows(sheets, self._notes)
        outcomes = self._replay(rows)
        self._priced(rows, outcomes)
        devices = column_of(
            [
                "" if isinstance(outcome, MetError) else outcome.replay.server.deployment.device.id
                for outcome in outcomes
            ]
        )
        for name in TIME_COLUMNS:
            measured_ms = [sheet.number(sheet.text(row, name)) for sheet, row in rows]
            times_ms = np.array([measured_ms, *_estimates_ms(outcomes, name)])
            yield from scores_by_device(times_ms, TABLE, name, devices)

    def fit(self, sheets: list[Sheet], folder: Path) -> Iterator[tuple[Fitted, str]]:
        """The file to write in `folder`, with its text."""
        rows = measured_rows(sheets, self._notes, BOUNDED_COLUMNS)
        before = stored.read_calibration(folder / FILE) if (folder / FILE).is_file() else None
        replays = self._priced(rows, self._replay(rows, stored.load_calibration(Tree())))
        team = TeamFit(replays)
        self._notes.texts += team.warnings()
        calibration, ratios = team.calibration(before)
        error = level = None
        if np.isfinite(ratios).any():
            error = round(float(np.nanmedian(np.abs(1 / ratios - 1))), 4)
            level = conformal_bound(calibration.residuals["tpot"]["own"], self._alpha).level
        fitted = Fitted(
            table=TABLE,
            file=FILE,
            rows=len(replays),
            series=len(calibration.coverage.setups),
            left_out_error=error,
            bound_level=level,
        )
        yield fitted, stored.calibration_text(calibration)

    def _replay(
        self, rows: Sequence[_Row], calibration: ServingCalibration | None = None
    ) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        for sheet, row in rows:
            try:
                run = measurement_of(sheet, row, self._alpha)
                outcomes.append(self._replayer.replay(run, calibration).estimate())
            except MetError as error:
                outcomes.append(error.with_traceback(None))
            self._progress(len(outcomes), len(rows))
        return outcomes

    def _priced(self, rows: Sequence[_Row], outcomes: Sequence[_Outcome]) -> list[Replay]:
        """The rest are named. It is an error if there is nothing else."""
        errors = [
            sheet.error(row, outcome.field or "its settings", outcome.cause, outcome.fix)
            for (sheet, row), outcome in zip(rows, outcomes, strict=True)
            if isinstance(outcome, MetError)
        ]
        if len(errors) == len(rows):
            raise errors[0]
        self._notes.skipped(errors)
        return [outcome.replay for outcome in outcomes if isinstance(outcome, Replayed)]


def measured_rows(
    sheets: list[Sheet], notes: Notes, wanted: Sequence[str] = TIME_COLUMNS
) -> list[_Row]:
    """The rows that have a time and no flag. Every time in the sheets must be a plausible one."""
    rows = []
    for sheet in sheets:
        _require_load(sheet)
        names = [name for name in wanted if name in sheet.columns] or ["tpot_ms"]
        times = [sheet.times(name, "milliseconds", 0.05, 1e8, blanks=True) for name in names]
        unflagged = np.array([not sheet.text(row, "flag") for row in range(len(sheet))])
        for name, blank in zip(names, np.isnan(times) & unflagged, strict=True):
            if name in BOUNDED_COLUMNS and blank.any():
                notes.texts.append(
                    f"{sheet.path}: {name} is blank in {blank.sum():,} of {len(sheet):,} rows, "
                    f"from row {blank.argmax() + 1}. The other times are used."
                )
        usable = unflagged & np.isfinite(times).any(axis=0)
        rows += [(sheet, row) for row in np.flatnonzero(usable).tolist()]
    if not rows:
        fix = "give times, and leave `flag` empty, on the runs to use"
        raise MetError("every run is flagged or has no time", file=sheets[0].path, fix=fix)
    return rows


def _require_load(sheet: Sheet) -> None:
    paced = sheet.columns.keys() & {"request_rate", "replay_file"}
    sheet.require(NEEDED_COLUMNS if paced else (*NEEDED_COLUMNS, "concurrency"))


def _estimates_ms(outcomes: Sequence[_Outcome], name: str) -> Floats:
    """The estimates of one of `TIME_COLUMNS`, and their bounds. Where there is none, it is NaN."""
    pairs = [
        (outcome.times_ms[name], outcome.uppers_ms.get(name, np.nan))
        if isinstance(outcome, Replayed)
        else (np.nan, np.nan)
        for outcome in outcomes
    ]
    return np.array(pairs).T


def _words(outcome: _Outcome) -> tuple[str, str, str]:
    """A row's basis, its bound's level, and the reason that it has no estimate."""
    if isinstance(outcome, Replayed):
        return outcome.basis, f"{outcome.bound_level:g}", ""
    place = f"{outcome.field}: " if outcome.field else ""
    return "", "", f"{place}{outcome.cause}. Fix: {outcome.fix}"
