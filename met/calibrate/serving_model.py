"""Fit the serving coefficients to measured runs, and leave runs out to get honest residuals.

Every coefficient is fitted as a logarithm: one value that all engines share, drawn toward its
prior, and each engine's departure from it, drawn toward zero. The loss is robust, since some
runs were plainly not what their labels say.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from met.cost.conformal import residuals_by_group
from met.measurements.replay import Replay
from met.measurements.timings import Floats, Indices, column_of
from met.serving.calibration import SHARED, Quantity, Ratios, ServingFit
from met.serving.closed_form import SteadyState, latency
from met.serving.step_cost import StepCost

Mask = NDArray[np.bool_]
EngineFits = dict[str, ServingFit]

QUANTITIES: tuple[Quantity, ...] = ("tpot", "ttft")  # in the order of `measured_ns`
# These are natural logarithms of ratios, chosen by hand on the calibration runs.
_NOISE = np.array([[0.08], [0.15]])  # the usual error of TPOT and of TTFT
_SHARED_SPREAD, _ENGINE_SPREAD = 0.35, 0.3  # how far a coefficient may stray from its prior
_NUDGE, _SETTLED = 1e-4, 1e-3  # the step of a numerical slope, and the move that ends the fit
_ROUNDS = 25


class StackedRuns(Struct, frozen=True):
    """Measured runs, with each number of their steady states in one array."""

    state: SteadyState
    engines: NDArray[np.str_]
    groups: Indices  # runs of one model, device, engine and precision err together
    measured_ns: Floats  # TPOT, then TTFT; NaN where it was not measured


def stack_runs(replays: Sequence[Replay], engines: Sequence[str]) -> StackedRuns:
    """`engines` names the coefficients that each run is fitted with."""
    runs = [replay.run for replay in replays]
    groups = column_of([str(run.group) for run in runs])
    measured_ns = 1e6 * np.array([[run.tpot_ms for run in runs], [run.ttft_ms for run in runs]])
    state = _stacked([replay.state for replay in replays])
    return StackedRuns(state, np.array(engines), groups.codes, measured_ns)


def weights_of(runs: StackedRuns, used: Mask) -> Floats:
    """A group's runs are not independent, so together they count as the root of their number."""
    counts = np.bincount(runs.groups[used], minlength=runs.groups.max() + 1)
    weights: Floats = used / np.sqrt(np.maximum(counts[runs.groups], 1))
    return weights


def fit_engines(runs: StackedRuns, used: Mask, priors: EngineFits) -> EngineFits:
    """Coefficients for each engine among the `used` runs, and what they share."""
    names = sorted(set(runs.engines[used].tolist()))
    every = [SHARED, *names]
    start = np.log([astuple(priors.get(name) or priors[SHARED]) for name in every])
    member = np.array([np.ones(len(used)), *(runs.engines == name for name in names)])
    size = start.shape[1]
    of_runs = start[np.argmax(member * np.arange(len(every))[:, None], axis=0)].T
    pull = np.repeat([_SHARED_SPREAD**-2] + [_ENGINE_SPREAD**-2] * len(names), size)
    weights = weights_of(runs, used) * np.isfinite(runs.measured_ns)
    measured = np.log(np.nan_to_num(runs.measured_ns, nan=1.0))

    def errors(logs: Floats) -> Any:
        return (np.log(_predict(runs.state, np.exp(logs))) - measured) / _NOISE

    def loss(shifts: Floats) -> float:
        error = errors(of_runs + shifts.reshape(-1, size).T @ member)
        return float(np.sum(weights * np.log1p(error**2)) + pull @ shifts**2)

    shifts = np.zeros(start.size)
    for _ in range(_ROUNDS):
        logs = of_runs + shifts.reshape(-1, size).T @ member
        error = errors(logs)
        slopes = np.array([errors(logs + _NUDGE * unit[:, None]) - error for unit in np.eye(size)])
        curvature, gradient = np.diag(pull), pull * shifts
        for index in range(1, len(every)):
            own = member[index] > 0
            jacobian = slopes[:, :, own].reshape(size, -1) / _NUDGE
            weighted = jacobian * (weights / (1 + error**2))[:, own].ravel()
            # An engine's runs move with the shared values and with its own alike.
            both = np.isin(np.arange(len(every)), (0, index))
            curvature += np.kron(np.outer(both, both), weighted @ jacobian.T)
            gradient += np.kron(both, weighted @ error[:, own].ravel())
        move = np.linalg.solve(curvature, gradient)
        before = loss(shifts)
        while np.abs(move).max() > _SETTLED and loss(shifts - move) > before:
            move /= 2
        shifts -= move
        if np.abs(move).max() <= _SETTLED:
            break
    by_engine = shifts.reshape(-1, size)
    fitted = np.exp(start + by_engine + by_engine[0] * (np.arange(len(every)) > 0)[:, None])
    # Three digits, so that a refit's last bits do not reach the file.
    return {
        name: ServingFit(*(float(f"{value:.3g}") for value in values))
        for name, values in zip(every, fitted.tolist(), strict=True)
    }


def fit_team(runs: StackedRuns, used: Mask, priors: EngineFits) -> EngineFits:
    """A team's servers may be far from ours, so each prior first moves to its runs' pace."""
    paces = 2.0 ** (np.arange(-32, 49) / 8)
    paced = dict(priors)
    for name in sorted(set(runs.engines[used].tolist())):
        own, values = used & (runs.engines == name), np.array(astuple(priors[name]))
        known = own & np.isfinite(runs.measured_ns)
        errors = [
            np.log(_predict(runs.state, values * pace) / runs.measured_ns) / _NOISE
            for pace in paces
        ]
        best = np.argmin([np.abs(error[known]).sum() for error in errors])
        paced[name] = ServingFit(*(values * paces[best]).tolist())
    fitted = fit_engines(runs, used, paced)
    return priors | {name: fitted[name] for name in fitted if name != SHARED}


def predicted_ns(runs: StackedRuns, engines: EngineFits) -> Floats:
    names, codes = np.unique(runs.engines, return_inverse=True)
    values = np.array([astuple(engines.get(name) or engines[SHARED]) for name in names.tolist()])
    return _predict(runs.state, values[codes].T)


def left_out_ns(
    runs: StackedRuns,
    folds: Indices,
    used: Mask,
    priors: EngineFits,
    fit: Callable[[StackedRuns, Mask, EngineFits], EngineFits] = fit_engines,
) -> Floats:
    """Each used run's times, from a fit that saw none of its fold. NaN if there is one fold."""
    estimates = np.full(runs.measured_ns.shape, np.nan)
    for fold in np.unique(folds[used]):
        if (kept := used & (folds != fold)).any():
            fitted = predicted_ns(runs, fit(runs, kept, priors))
            estimates[:, used & ~kept] = fitted[:, used & ~kept]
    return estimates


def residuals_of(runs: StackedRuns, estimates_ns: Floats, used: Mask) -> dict[Quantity, Ratios]:
    """As many residuals as there are groups, and none for a quantity that was never measured."""
    residuals = {}
    for quantity, ratios in zip(QUANTITIES, runs.measured_ns / estimates_ns, strict=True):
        known = used & np.isfinite(ratios)
        if groups := len(np.unique(runs.groups[known])):
            shares, weights = (np.arange(groups) + 0.5) / groups, weights_of(runs, known)[known]
            cuts = np.quantile(ratios[known], shares, weights=weights, method="inverted_cdf")
            residuals[quantity] = residuals_by_group([cut] for cut in cuts.tolist())
    return residuals


def _predict(state: SteadyState, values: Floats) -> Floats:
    times = latency(state, ServingFit(*values), rounded=np.asarray)
    return np.array([times.tpot_ns, times.ttft_ns])


def _stacked(records: Sequence[Any]) -> Any:
    if isinstance(records[0], StepCost):
        return StepCost(*np.array(records, float).T)
    if isinstance(records[0], Struct):
        columns = map(_stacked, zip(*map(astuple, records), strict=True))
        return type(records[0])(**dict(zip(records[0].__struct_fields__, columns, strict=True)))
    return np.array(records, float)
