"""Predict, score and fit tables of serving runs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from met.calibrate.kinds import Setting
from met.calibrate.outcomes import Fitted, Prediction, Score, score_of
from met.calibrate.serving_fit import fit_runs
from met.calibrate.serving_model import Floats
from met.cost.conformal import conformal_bound
from met.errors import MetError
from met.measurements.serving_rows import NEEDED, SERVING_COLUMNS, TIME_COLUMNS, run_of, word
from met.measurements.serving_runs import Replay, Replayer, Run
from met.measurements.timings import Column, Sheet, column_of
from met.serving.calibration import FILE, calibration_text, load_calibration, read_calibration
from met.tree import Tree
from met.workspace import Workspace

TABLE = "serving"
_OWN_COLUMNS = {"input_tokens", "output_tokens", "concurrency", *TIME_COLUMNS}
_ADDED = {
    "estimate_tpot_ms": "tpot_ms",
    "upper_tpot_ms": "tpot_upper_ms",
    "estimate_ttft_ms": "ttft_ms",
    "upper_ttft_ms": "ttft_upper_ms",
}
_SHORTEST_MS, _LONGEST_MS = 0.05, 1e8
_Row = tuple[Sheet, int]
_Outcome = Replay | MetError


class ServingTables:
    columns = SERVING_COLUMNS

    def claims(self, sheet: Sheet) -> bool:
        return "latency_us" not in sheet.columns and bool(_OWN_COLUMNS & sheet.columns.keys())

    def predict(self, sheet: Sheet, setting: Setting) -> Prediction:
        sheet.require(NEEDED)
        found = _replayed([(sheet, row) for row in range(len(sheet))], setting)
        estimates = [each.estimate if isinstance(each, Replay) else None for each in found]
        added: dict[str, Column | Floats] = {
            **{column: _figures(found, name) for column, name in _ADDED.items()},
            "basis": column_of([each.basis if each else "" for each in estimates]),
            "bound_level": column_of([f"{it.bound_level:g}" if it else "" for it in estimates]),
            "reason": column_of([_reason(it) if isinstance(it, MetError) else "" for it in found]),
        }
        return Prediction(TABLE, sheet, added, len(found) - estimates.count(None))

    def score(self, sheets: list[Sheet], setting: Setting) -> list[Score]:
        rows, measured_ms = _measured(sheets)
        found = _replayed(rows, setting)
        if all(isinstance(each, MetError) for each in found):
            _all_priced(rows, found)
        devices = np.array(
            [it.server.deployment.device.id if isinstance(it, Replay) else "" for it in found]
        )
        names = sorted(set(devices.tolist()) - {""})
        scores = []
        for column, times_ms in zip(TIME_COLUMNS, measured_ms, strict=True):
            figures = [_figures(found, _ADDED[f"{it}_{column}"]) for it in ("estimate", "upper")]
            for device in ("all", *(names if len(names) > 1 else ())):
                kept = np.isfinite(times_ms) & ((devices == device) | (device == "all"))
                if kept.any():
                    columns = np.array([times_ms, *figures])[:, kept]
                    scores.append(score_of((TABLE, device, column), *columns))
        return scores

    def fit(self, sheets: list[Sheet], folder: Path, setting: Setting) -> list[tuple[Fitted, str]]:
        rows, measured_ms = _measured(sheets)
        replays = _all_priced(rows, _replayed(rows, setting))
        before = read_calibration(folder / FILE) if (folder / FILE).is_file() else None
        # Lean on the built-in coefficients alone: the team's own may have seen the left-out runs.
        calibration, left_out_ns = fit_runs(replays, measured_ms, load_calibration(Tree()), before)
        errors = np.abs(left_out_ns / 1e6 / measured_ms - 1)[0]
        error = level = None
        if np.isfinite(errors).any():
            error = round(float(np.nanmedian(errors)), 4)
            residuals = calibration.residuals["tpot"]["team"]
            level = conformal_bound(residuals, setting.alpha).level
        fitted = Fitted(TABLE, FILE, len(rows), len(calibration.engines), error, level)
        return [(fitted, calibration_text(calibration))]


def _measured(sheets: list[Sheet]) -> tuple[list[_Row], Floats]:
    """The unflagged runs and their times, NaN where a table has no such column."""
    rows, parts = [], []
    for sheet in sheets:
        sheet.require((*NEEDED, "ttft_ms" if "ttft_ms" in sheet.columns else "tpot_ms"))
        kept = [row for row in range(len(sheet)) if not word(sheet, row, "flag")]
        rows += [(sheet, row) for row in kept]
        parts.append(np.array([_times_ms(sheet, name) for name in TIME_COLUMNS])[:, kept])
    if not rows:
        fix = "leave `flag` empty on the runs to use"
        raise MetError("every run is flagged", file=sheets[0].path, field="flag", fix=fix)
    return rows, np.concatenate(parts, axis=1)


def _times_ms(sheet: Sheet, name: str) -> Floats:
    if name not in sheet.columns:
        return np.full(len(sheet), np.nan)
    times_ms = sheet.times(name)
    for row in np.flatnonzero((times_ms < _SHORTEST_MS) | (times_ms > _LONGEST_MS))[:1].tolist():
        cause = f"no token takes {times_ms[row]:g} milliseconds"
        raise sheet.error(row, name, cause, "give every time in milliseconds")
    return times_ms


def _replayed(rows: Sequence[_Row], setting: Setting) -> list[_Outcome]:
    replayer = Replayer(Workspace(setting.tree), setting.checkpoints)
    known: dict[Run, Replay] = {}
    found: list[_Outcome] = []
    for sheet, row in rows:
        try:
            if (run := run_of(sheet, row, setting.alpha)) not in known:
                known[run] = replayer.replay(run)
            found.append(known[run])
        except MetError as error:
            found.append(error.with_traceback(None))
        setting.progress(len(found), len(rows))
    return found


def _all_priced(rows: Sequence[_Row], found: Sequence[_Outcome]) -> list[Replay]:
    for (sheet, row), each in zip(rows, found, strict=True):
        if isinstance(each, MetError):
            raise sheet.error(row, each.field or "its setup", each.cause, each.fix)
    return [each for each in found if isinstance(each, Replay)]


def _figures(found: Sequence[_Outcome], name: str) -> Floats:
    return np.array(
        [getattr(it.estimate, name) if isinstance(it, Replay) else np.nan for it in found]
    )


def _reason(error: MetError) -> str:
    return f"{error.field + ': ' if error.field else ''}{error.cause}. Fix: {error.fix}"
