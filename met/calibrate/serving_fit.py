"""Fit a team's serving runs, leaning on the built-in calibration."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from met.calibrate.serving_model import fit_team, left_out_ns, residuals_of, stack_runs
from met.formats import ceil_div
from met.measurements.serving_runs import Replay
from met.serving.calibration import SCHEMA, SHARED, Coverage, ServingCalibration, joined, team_key

_MOST_FOLDS = 10


def coverage_of(replays: Sequence[Replay]) -> Coverage:
    deployments = [replay.server.deployment for replay in replays]
    layouts = [(one.circuit.layout, one.device) for one in deployments]
    return Coverage(
        tuple(sorted({(one.device.id, one.catalog.timings) for one in deployments})),
        # Round up to a power of two, since a nominal length may be above its mean.
        1 << (max(replay.run.load.input_tokens for replay in replays) - 1).bit_length(),
        max(layout.pp for layout, _ in layouts),
        max(ceil_div(layout.gpus, device.gpus_per_node) for layout, device in layouts),
    )


def fit_runs(
    replays: Sequence[Replay], built_in: ServingCalibration, before: ServingCalibration | None
) -> tuple[ServingCalibration, float | None]:
    """The team's calibration, and the median error of TPOT on runs that a fit did not see."""
    deployments = [replay.server.deployment for replay in replays]
    pairs = [(deployment.catalog.timings, deployment.device.id) for deployment in deployments]
    runs = stack_runs(replays, [team_key(*pair) for pair in pairs])
    priors = {team_key(*pair): built_in.coefficients(*pair) for pair in pairs}
    priors[SHARED] = built_in.engines[SHARED]
    used = np.ones(len(replays), bool)
    # Where all runs are of one model, there is nothing larger than a run to leave out.
    folds = (runs.groups if runs.groups.any() else np.arange(len(replays))) % _MOST_FOLDS
    left_out = left_out_ns(runs, folds, used, priors, fit_team)
    errors = np.abs(left_out / runs.measured_ns - 1)[0]
    error = round(float(np.nanmedian(errors)), 4) if np.isfinite(errors).any() else None
    fitted = fit_team(runs, used, priors)
    calibration = ServingCalibration(
        SCHEMA,
        "serving",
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
        coverage=joined(before.coverage, calibration.coverage),
        engines=before.engines | calibration.engines,
        residuals=residuals,
    )
    return merged, error
