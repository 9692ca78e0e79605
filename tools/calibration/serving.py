"""Fit each engine's serving coefficients on the unflagged runs of ../shared."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from met.calibrate.serving_model import (
    QUANTITIES,
    StackedRuns,
    fit_engines,
    left_out_ns,
    residuals_of,
    stack_runs,
)
from met.calibrate.serving_tables import coverage_of, measured_rows
from met.cost.conformal import DEFAULT_ALPHA
from met.measurements.replay import Replay, Replayer
from met.measurements.serving_rows import SERVING_COLUMNS, measurement_of
from met.measurements.timings import column_of, read_sheet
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
    replays: list[Replay]
    runs: StackedRuns
    folds: dict[str, np.ndarray]  # each way of leaving runs out

    @property
    def everything(self) -> np.ndarray:
        return np.ones(len(self.replays), bool)


@cache
def study() -> Study:
    """Every unflagged run must be priced; one that is refused stops the fit."""
    sheet = read_sheet(harness.SHARED / "measurements" / "serving.csv", SERVING_COLUMNS)
    replayer = Replayer(Workspace(Tree()), harness.SHARED / "checkpoints")
    measured = [measurement_of(*row, DEFAULT_ALPHA) for row in measured_rows([sheet])]
    replays = [replayer.replay(run) for run in measured]
    runs = stack_runs(replays, [run.settings.engine for run in measured])
    folds = {
        "group": runs.groups,
        "model": column_of([run.labels.model for run in measured]).codes,
        "device": column_of([run.labels.device for run in measured]).codes,
    }
    return Study(replays, runs, folds)


@cache
def left_out(kind: str) -> np.ndarray:
    """Each run's TPOT and TTFT, from a fit that saw no run of its group, model or device."""
    return left_out_ns(study().runs, study().folds[kind], study().everything, PRIORS)


def refit() -> dict[str, str]:
    measured = study()
    pools = {
        pool: residuals_of(measured.runs, left_out(pool), measured.everything)
        for pool in ("device", "model")
    }
    calibration = ServingCalibration(
        SCHEMA,
        "serving",
        SOURCE,
        coverage_of(measured.replays),
        fit_engines(measured.runs, measured.everything, PRIORS),
        {name: {pool: found[name] for pool, found in pools.items()} for name in QUANTITIES},
    )
    return {FILE: calibration_text(calibration)}
