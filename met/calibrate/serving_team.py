"""Fit a team's own serving runs. They settle their own model, and only nudge the others."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from met.calibrate.serving_model import (
    FRONTEND,
    HOST,
    KERNELS,
    Mask,
    MeasuredRuns,
    PooledFit,
    coverage_of,
    measured_runs,
    residuals_of,
)
from met.calibrate.serving_samples import predicted_ns
from met.measurements.replay import Replay
from met.measurements.timings import Floats, Indices, column_of
from met.serving.calibration import SCHEMA, Quantity, ServingCalibration, ServingFit, joined
from met.serving.platforms import platform_of

# These were chosen by hand.
_MOST_FOLDS = 10  # Each fold costs one more fit.
_KNOWN_MODELS = 3  # Our own runs weigh as much as this many of a team's models on a device.
_FAR_PACE = 1.4  # Runs that are this many times slower or faster than we expect get a warning.
_QUANTITIES: tuple[Quantity, ...] = ("tpot", "ttft")
_FAMILIES = [(KERNELS, 0.1), (HOST, 0.3), (FRONTEND, 0.5)]
_LEVELS = {"model": _FAMILIES + [([name], 0.15) for name in KERNELS]}


class TeamFit:
    """`replays` use the built-in coefficients, as the team's own may have seen these runs."""

    def __init__(self, replays: Sequence[Replay]) -> None:
        self._replays, self._runs = replays, measured_runs(replays)
        owners = [platform_of(replay.server.deployment).owners[:2] for replay in replays]
        self._models, self._devices = (column_of(keys) for keys in zip(*owners, strict=True))
        self._everything = np.ones(len(replays), bool)

    def warnings(self) -> Iterator[str]:
        paces = self._paces(self._everything)
        for name, pace in zip(self._models.values, np.exp(paces).tolist(), strict=True):
            if not 1 / _FAR_PACE < pace < _FAR_PACE:
                yield (
                    f"The runs of {name} took {pace:.2g} times as long as met expects. Other "
                    "models take only a part of that; `met diagnose` looks for the cause."
                )

    def calibration(self, before: ServingCalibration | None) -> tuple[ServingCalibration, Floats]:
        """With it come the ratios of measured to estimated TPOT, on runs that a fit did not see."""
        runs, models = self._runs, self._models.codes
        unseen_ns, own_ns = self._left_out_ns(models), self._left_out_ns(np.arange(len(models)))
        residuals: dict[Quantity, dict[str, tuple[int, ...]]] = {
            quantity: {
                pool: ratios
                for pool, left_out_ns in (("team", unseen_ns), ("own", own_ns))
                if (ratios := residuals_of((runs.measured_ns / left_out_ns)[row], runs.setups))
            }
            for row, quantity in enumerate(_QUANTITIES)
        }
        engines = {
            name: ServingFit(*(float(f"{value:.3g}") for value in np.exp(logs)))
            for name, logs in self._fit(self._everything).items()
        }
        coverage = coverage_of(self._replays)
        if before and not before.engines.keys() <= engines.keys():
            # Earlier fits stay, so the bound must still hold for them.
            coverage, engines = joined(before.coverage, coverage), before.engines | engines
            for quantity, pools in before.residuals.items():
                for pool, ratios in pools.items():
                    newer = residuals.setdefault(quantity, {}).get(pool, ())
                    residuals[quantity][pool] = tuple(sorted(ratios + newer))
        fitted = ServingCalibration(SCHEMA, "serving", "met cost fit", coverage, engines, residuals)
        return fitted, (runs.measured_ns / own_ns)[0] if len(models) > 1 else np.zeros(0)

    def _paces(self, used: Mask) -> Floats:
        """For each model, the logarithm of how much slower its runs were than our estimates."""
        runs = self._runs
        errors = np.log(runs.measured_ns / predicted_ns(runs.sampled, np.exp(runs.priors)))
        tpot, ttft = errors / runs.sampled.elasticity
        errors = np.where(np.isfinite(tpot), tpot, ttft)
        owns = (used & (self._models.codes == code) for code in range(len(self._models.values)))
        return np.array([np.median(errors[own]) if own.any() else 0.0 for own in owns])

    def _fit(self, used: Mask) -> dict[str, Floats]:
        """The logarithms of the coefficients, for each model and each device that has a run."""
        runs, models, devices = self._runs, self._models.codes, self._devices.codes
        groups = [(f"model {code}",) for code in models.tolist()] * 2
        paced: MeasuredRuns = replace(
            runs, priors=runs.priors + self._paces(used)[models], groups=groups
        )
        pooled = PooledFit(paced, _LEVELS)
        logs, fitted = pooled.logs(pooled.solve(used))[:, 0], {}
        for device in np.unique(devices[used]):
            moves = []
            for model in np.unique(models[used & (devices == device)]):
                own = used & (models == model)
                fitted[self._models.values[model]] = logs[:, own].mean(axis=1)
                moves.append((logs - runs.priors[:, 0])[:, own].mean(axis=1))
            ours = runs.priors[:, 0, used & (devices == device)].mean(axis=1)
            shared = np.sum(moves, axis=0) / (len(moves) + _KNOWN_MODELS)
            fitted[self._devices.values[device]] = ours + shared
        return fitted

    def _left_out_ns(self, groups: Indices) -> Floats:
        runs, folds = self._runs, groups % _MOST_FOLDS
        logs = runs.priors.copy()
        for fold in np.unique(folds):
            fitted = self._fit(folds != fold)
            for run in np.flatnonzero(folds == fold).tolist():
                for name in (self._devices.cell(run), self._models.cell(run)):
                    if name in fitted:
                        logs[:, :, run] = fitted[name][:, None]
        return predicted_ns(runs.sampled, np.exp(logs))
