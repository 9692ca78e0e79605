"""Fit the serving coefficients to measured runs, pooling partially over groups of platforms.

A run's coefficients are its priors, times a shift from each group that it belongs to. A level of
groups says which coefficients move together in it, and how far. A group with few runs stays near
zero, so it takes its neighbours' values. The loss is robust, since some runs were plainly not
what their labels say.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from met.calibrate.serving_samples import Sampled, predicted_ns, sample, stacked
from met.cost.conformal import residuals_by_group
from met.formats import ceil_div
from met.measurements.kernel_rows import split_rows
from met.measurements.replay import Replay
from met.measurements.serving_rows import BOUNDED_COLUMNS
from met.measurements.timings import Floats, Indices, column_of
from met.serving.calibration import Coverage, ServingFit
from met.serving.platforms import platform_of

Mask = NDArray[np.bool_]
Level = Sequence[tuple[Sequence[str], float]]  # Coefficients that move together, and how far.
NAMES = ServingFit.__struct_fields__
KERNELS = NAMES[: NAMES.index("step_us")]
HOST, FRONTEND = NAMES[len(KERNELS) : NAMES.index("client_us")], NAMES[NAMES.index("client_us") :]

# Spreads and errors are natural logarithms of ratios, chosen by hand on the calibration runs.
_NOISE = np.array([[0.08], [0.2]])  # This is the usual error of TPOT and of TTFT.
_SETUP_POWER = 0.7  # A set-up's n runs are not independent, so each weighs n to minus this power.
_NUDGE, _SETTLED, _LONGEST_MOVE = 1e-3, 0.02, 1.5


class MeasuredRuns(Struct, frozen=True):
    """Every array has the runs along its last axis, and TPOT and TTFT along the one before."""

    sampled: Sampled
    measured_ns: Floats  # This is NaN where a time was not measured.
    priors: Floats  # These are the logarithms of each coefficient.
    groups: Sequence[tuple[str, ...]]  # Every run's TPOT comes first, and then every TTFT.
    setups: Indices


class PooledFit:
    """A solution is a vector with a part for each group, in units of its level's spreads."""

    def __init__(self, runs: MeasuredRuns, levels: Mapping[str, Level]) -> None:
        self._runs, self.size = runs, 0
        self._parts: dict[str, tuple[Indices, Floats]] = {}
        for group in sorted({group for groups in runs.groups for group in groups}):
            level = levels.get(group) or levels[group.split()[0]]
            moves = np.array([np.isin(NAMES, names) * spread for names, spread in level]).T
            self._parts[group] = np.arange(self.size, self.size + len(level)), moves
            self.size += len(level)
        # Times that share all their groups are summed over once.
        self._platforms = []
        for rows in split_rows([column_of(list(map(str, runs.groups))).codes]):
            places, blocks = zip(*map(self._parts.__getitem__, runs.groups[rows[0]]), strict=True)
            self._platforms.append((rows, np.concatenate(places), np.hstack(blocks)))

    def solve(self, used: Mask, start: Floats | None = None, rounds: int = 30) -> Floats:
        """Gauss-Newton, with weights that let outliers go."""
        runs, solution = self._runs, np.zeros(self.size) if start is None else start
        counts = np.bincount(runs.setups[used], minlength=runs.setups.max() + 1)[runs.setups]
        weights = used * np.isfinite(runs.measured_ns) / np.maximum(counts, 1) ** _SETUP_POWER

        def loss(trial: Floats) -> float:
            return float(
                np.sum(weights * np.log1p(self._errors(self.logs(trial)) ** 2)) + trial @ trial
            )

        for _ in range(rounds):
            move, before = self._move(solution, weights), loss(solution)
            move /= max(np.abs(move).max() / _LONGEST_MOVE, 1)
            while np.abs(move).max() > _SETTLED and loss(solution - move) > before:
                move /= 2
            solution = solution - move
            if np.abs(move).max() <= _SETTLED:
                break
        return solution

    def logs(self, solution: Floats) -> Floats:
        shifts = np.empty((len(NAMES), len(self._runs.groups)))
        for rows, indices, moves in self._platforms:
            shifts[:, rows] = (moves @ solution[indices])[:, None]
        logs: Floats = self._runs.priors + shifts.reshape(len(NAMES), 2, -1)
        return logs

    def predicted_ns(self, solution: Floats) -> Floats:
        return predicted_ns(self._runs.sampled, np.exp(self.logs(solution)))

    def shifts(self, solution: Floats) -> dict[str, Floats]:
        """What each group adds to the logarithm of each coefficient."""
        return {group: moves @ solution[indices] for group, (indices, moves) in self._parts.items()}

    def _errors(self, logs: Floats) -> Floats:
        runs = self._runs
        ratios = np.nan_to_num(predicted_ns(runs.sampled, np.exp(logs)) / runs.measured_ns, nan=1)
        errors: Floats = np.log(ratios) / (_NOISE * np.sqrt(runs.sampled.elasticity))
        return errors

    def _move(self, solution: Floats, weights: Floats) -> Floats:
        logs = self.logs(solution)
        errors = self._errors(logs)
        nudged = [self._errors(logs + _NUDGE * unit[:, None, None]) for unit in np.eye(len(NAMES))]
        slopes = ((np.array(nudged) - errors) / _NUDGE).reshape(len(NAMES), -1)
        weighted = slopes * (weights / (1 + errors**2)).ravel()
        curvature, gradient = np.eye(self.size), solution.copy()
        for rows, indices, moves in self._platforms:
            own = weighted[:, rows]
            curvature[np.ix_(indices, indices)] += moves.T @ (own @ slopes[:, rows].T) @ moves
            gradient[indices] += moves.T @ (own @ errors.ravel()[rows])
        return np.linalg.solve(curvature, gradient).astype(float)


def measured_runs(replays: Sequence[Replay]) -> MeasuredRuns:
    """Simulate each run. Its priors are the coefficients that it is simulated with."""
    # The first token of separate pools comes at the pace of the one that prefills.
    sides = [replay.server for replay in replays], [one.prefill or one.server for one in replays]
    runs = [replay.run for replay in replays]
    return MeasuredRuns(
        stacked([sample(replay) for replay in replays]),
        1e6 * np.array([[run.times_ms[name] for run in runs] for name in BOUNDED_COLUMNS]),
        np.log([[astuple(server.timer.fit) for server in side] for side in sides]).transpose(
            2, 0, 1
        ),
        [platform_of(server.deployment).groups for side in sides for server in side],
        column_of([str(run.setup) for run in runs]).codes,
    )


def residuals_of(ratios: Floats, setups: Indices) -> tuple[int, ...]:
    """Sorted ratios of measured to estimated time: one for each set-up, as they weigh the same."""
    if not len(known := np.flatnonzero(np.isfinite(ratios))):
        return ()
    return residuals_by_group(ratios[known[rows]].tolist() for rows in split_rows([setups[known]]))


def coverage_of(replays: Sequence[Replay]) -> Coverage:
    deployments = [replay.server.deployment for replay in replays]
    layouts = [(deployment.circuit.layout, deployment.device) for deployment in deployments]
    return Coverage(
        tuple(sorted({(each.device.card, each.catalog.timings) for each in deployments})),
        # Round up to a power of two, since a nominal length may be above its mean.
        1 << (max(replay.load.prefill_tokens for replay in replays) - 1).bit_length(),
        max(layout.pp for layout, _ in layouts),
        max(ceil_div(layout.gpus, device.gpus_per_node) for layout, device in layouts),
    )
