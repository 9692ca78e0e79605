"""Fit each engine's serving coefficients on the unflagged runs of ../shared."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from met.calibrate.serving_fit import coverage_of, measured_runs
from met.calibrate.serving_model import Runs, codes_of, fit_engines, left_out_ns
from met.calibrate.serving_trials import QUANTITIES, residuals_of
from met.cost.conformal import DEFAULT_ALPHA
from met.measurements.serving_rows import SERVING_COLUMNS, TIME_COLUMNS, run_of, word
from met.measurements.serving_runs import Replay, Replayer
from met.measurements.timings import Sheet, read_sheet
from met.serving.calibration import (
    FILE,
    SCHEMA,
    SHARED,
    ServingCalibration,
    ServingFit,
    calibration_text,
)
from met.tree import Tree
from met.workspace import Workspace
from tools.bench import harness

SOURCE = (
    "Fitted on the serving runs of aiconfigurator-core 0.12.0, copyright NVIDIA Corporation & "
    "Affiliates, Apache License 2.0, most of them first published by SemiAnalysis InferenceX"
)
PRIORS = {SHARED: ServingFit()}


@dataclass(frozen=True)
class Study:
    sheet: Sheet
    replays: list[Replay]
    runs: Runs
    folds: dict[str, np.ndarray]  # each way of leaving runs out

    @property
    def everything(self) -> np.ndarray:
        return np.ones(len(self.replays), bool)


@cache
def study() -> Study:
    """Every unflagged run must be priced; one that is refused stops the fit."""
    sheet = read_sheet(harness.SHARED / "measurements" / "serving.csv", SERVING_COLUMNS)
    rows = [row for row in range(len(sheet)) if not word(sheet, row, "flag")]
    replayer = Replayer(Workspace(Tree()), harness.SHARED / "checkpoints")
    replays = [replayer.replay(run_of(sheet, row, DEFAULT_ALPHA)) for row in rows]
    measured_ms = np.array([sheet.times(name)[rows] for name in TIME_COLUMNS])
    setups = [each.run.setup for each in replays]
    runs = measured_runs(replays, [each.engine for each in setups], measured_ms)
    folds = {name: codes_of([getattr(it, name) for it in setups]) for name in ("model", "device")}
    return Study(sheet, replays, runs, {"group": runs.groups, **folds})


@cache
def left_out(kind: str) -> np.ndarray:
    """Each run's TPOT and TTFT, from a fit that saw no run of its group, model or device."""
    return left_out_ns(study().runs, study().folds[kind], study().everything, PRIORS)


def refit() -> dict[str, str]:
    it = study()
    pools = {
        pool: residuals_of(it.runs, left_out(pool), it.everything) for pool in ("device", "model")
    }
    calibration = ServingCalibration(
        SCHEMA,
        "serving",
        SOURCE,
        coverage_of(it.replays),
        fit_engines(it.runs, it.everything, PRIORS),
        {name: {pool: found[name] for pool, found in pools.items()} for name in QUANTITIES},
    )
    return {FILE: calibration_text(calibration)}
