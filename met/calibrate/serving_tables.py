"""Predict, score and fit tables of serving runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

import numpy as np
from msgspec.structs import replace

from met.calibrate.outcomes import Fitted, Prediction, Score, scores_by_device
from met.calibrate.serving_model import fit_team, left_out_ns, residuals_of, stack_runs
from met.cost.conformal import conformal_bound
from met.errors import MetError
from met.formats import ceil_div
from met.measurements.replay import Replay, Replayer
from met.measurements.serving_rows import NEEDED_COLUMNS, TIME_COLUMNS, measurement_of
from met.measurements.timings import Column, Floats, Sheet, column_of
from met.progress import Progress
from met.serving import calibration as stored
from met.serving.calibration import FILE, ServingCalibration
from met.tree import Tree
from met.workspace import Workspace

TABLE: Final = "serving"
_MOST_FOLDS = 10  # chosen by hand; each fold costs one more fit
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
        servers = [outcome.server if isinstance(outcome, Replay) else None for outcome in outcomes]
        devices = column_of([server.deployment.device.id if server else "" for server in servers])
        for name in TIME_COLUMNS:
            measured_ms = [sheet.number(sheet.text(row, name)) for sheet, row in rows]
            times_ms = np.array([measured_ms, *_estimates_ms(outcomes, name)])
            yield from scores_by_device(times_ms, TABLE, name, devices)

    def fit(self, sheets: list[Sheet], folder: Path) -> Iterator[tuple[Fitted, str]]:
        """The file to write in `folder`, with its text."""
        rows = measured_rows(sheets)
        replays = _require_priced(rows, self._replay(rows))
        before = stored.read_calibration(folder / FILE) if (folder / FILE).is_file() else None
        # Start from the built-in coefficients: the team's own may have seen the left-out runs.
        calibration, error = _fit_runs(replays, stored.load_calibration(Tree()), before)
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
        yield fitted, stored.calibration_text(calibration)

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


def coverage_of(replays: Sequence[Replay]) -> stored.Coverage:
    deployments = [replay.server.deployment for replay in replays]
    layouts = [(deployment.circuit.layout, deployment.device) for deployment in deployments]
    return stored.Coverage(
        tuple(sorted({(each.device.id, each.catalog.timings) for each in deployments})),
        # Round up to a power of two, since a nominal length may be above its mean.
        1 << (max(replay.run.load.input_tokens for replay in replays) - 1).bit_length(),
        max(layout.pp for layout, _ in layouts),
        max(ceil_div(layout.gpus, device.gpus_per_node) for layout, device in layouts),
    )


def _fit_runs(
    replays: Sequence[Replay], built_in: ServingCalibration, before: ServingCalibration | None
) -> tuple[ServingCalibration, float | None]:
    """The team's calibration, and the median error of TPOT on runs that a fit did not see."""
    deployments = [replay.server.deployment for replay in replays]
    pairs = [(deployment.catalog.timings, deployment.device.id) for deployment in deployments]
    runs = stack_runs(replays, [stored.team_key(*pair) for pair in pairs])
    priors = {stored.team_key(*pair): built_in.coefficients(*pair) for pair in pairs}
    priors[stored.SHARED] = built_in.engines[stored.SHARED]
    used = np.ones(len(replays), bool)
    # Where all runs are of one model, there is nothing larger than a run to leave out.
    folds = (runs.groups if runs.groups.any() else np.arange(len(replays))) % _MOST_FOLDS
    left_out = left_out_ns(runs, folds, used, priors, fit_team)
    errors = np.abs(left_out / runs.measured_ns - 1)[0]
    error = round(float(np.nanmedian(errors)), 4) if np.isfinite(errors).any() else None
    fitted = fit_team(runs, used, priors)
    calibration = ServingCalibration(
        stored.SCHEMA,
        TABLE,
        "met cost fit",
        coverage_of(replays),
        {name: fitted[name] for name in sorted(set(runs.engines.tolist()))},
        {name: {"team": ratios} for name, ratios in residuals_of(runs, left_out, used).items()},
    )
    if before is None or before.engines.keys() <= calibration.engines.keys():
        return calibration, error
    # Earlier fits stay, so the bound must still hold for them.
    residuals = dict(calibration.residuals)
    for name, pools in before.residuals.items():
        if "team" in pools:
            newer = residuals.get(name, pools)["team"]
            residuals[name] = {"team": tuple(sorted(pools["team"] + newer))}
    merged = replace(
        calibration,
        coverage=stored.joined(before.coverage, calibration.coverage),
        engines=before.engines | calibration.engines,
        residuals=residuals,
    )
    return merged, error


def _require_priced(rows: Sequence[_Row], outcomes: Sequence[_Outcome]) -> list[Replay]:
    for (sheet, row), outcome in zip(rows, outcomes, strict=True):
        if isinstance(outcome, MetError):
            raise sheet.error(row, outcome.field or "its settings", outcome.cause, outcome.fix)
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
