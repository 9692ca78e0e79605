"""Fit a team's serving runs, leaning on the built-in calibration."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from met.calibrate.serving_model import Floats, Runs, fit_team, left_out_ns, runs_of
from met.calibrate.serving_trials import residuals_of
from met.formats import ceil_div
from met.measurements.serving_runs import Replay
from met.serving.calibration import (
    SCHEMA,
    SHARED,
    Coverage,
    ServingCalibration,
    joined,
    team_key,
)

_MOST_FOLDS = 10


def measured_runs(replays: Sequence[Replay], engines: Sequence[str], measured_ms: Floats) -> Runs:
    setups = [each.run.setup for each in replays]
    groups = [(it.model, it.device, it.engine, it.precision) for it in setups]
    return runs_of([each.schedule for each in replays], engines, groups, 1e6 * measured_ms)


def coverage_of(replays: Sequence[Replay]) -> Coverage:
    deployments = [each.server.deployment for each in replays]
    return Coverage(
        tuple(sorted({(it.device.id, it.catalog.timings) for it in deployments})),
        # Up to the next power of two: a nominal length may be above its mean.
        1 << (max(each.run.load.input_tokens for each in replays) - 1).bit_length(),
        max(it.circuit.layout.pp for it in deployments),
        max(ceil_div(it.circuit.layout.gpus, it.device.gpus_per_node) for it in deployments),
    )


def fit_runs(
    replays: Sequence[Replay],
    measured_ms: Floats,
    ours: ServingCalibration,
    before: ServingCalibration | None,
) -> tuple[ServingCalibration, Floats]:
    """The team's file, and each run's times from a fit that did not see it."""
    pairs = [
        (it.server.deployment.catalog.timings, it.server.deployment.device.id) for it in replays
    ]
    runs = measured_runs(replays, [team_key(*pair) for pair in pairs], measured_ms)
    priors = {team_key(*pair): ours.coefficients(*pair) for pair in pairs}
    priors[SHARED] = ours.engines[SHARED]
    used = np.ones(len(replays), bool)
    # Where all runs are of one model, there is nothing larger than a run to leave out.
    folds = (runs.groups if runs.groups.any() else np.arange(len(replays))) % _MOST_FOLDS
    left_out = left_out_ns(runs, folds, used, priors, fit_team)
    fitted = fit_team(runs, used, priors)
    calibration = ServingCalibration(
        SCHEMA,
        "serving",
        "met cost fit",
        coverage_of(replays),
        {name: fitted[name] for name in sorted(set(runs.engines.tolist()))},
        {name: {"team": it} for name, it in residuals_of(runs, left_out, used).items()},
    )
    if before is None or before.engines.keys() <= calibration.engines.keys():
        return calibration, left_out
    # Earlier fits stay, so the bound must still hold for them.
    residuals = dict(calibration.residuals)
    for name, pools in before.residuals.items():
        if "team" in pools:
            newer = residuals.get(name, pools)["team"]
            residuals[name] = {"team": tuple(sorted(pools["team"] + newer))}
    merged = replace(
        calibration,
        coverage=joined(before.coverage, calibration.coverage),
        engines=before.engines | calibration.engines,
        residuals=residuals,
    )
    return merged, left_out
