"""Fit one series' coefficients: robust, penalised Gauss-Newton on the logarithm of time."""

from collections.abc import Sequence
from math import log

import numpy as np
from msgspec import Struct

from met.cost import kernel_model
from met.cost.fixed import OCTAVE, exp2_table
from met.cost.kernel_tables import KernelTable
from met.cost.physics import rates_of
from met.measurements.kernel_rows import KernelBatch
from met.measurements.timings import Floats, Indices

ARRAY_ARITHMETIC = kernel_model.Arithmetic(
    np.frexp,
    lambda values, limit: np.minimum(np.maximum(values, 0), limit).astype(np.int64),
    lambda values: values.astype(np.int64),
    np.array,
    np.array(exp2_table(kernel_model.CURVE_OCTAVES)),
    np.any,
)
STORED_STEP = log(2) / kernel_model.STORED_OCTAVE  # as a natural logarithm
# These were chosen by hand, not fitted. Errors and steps are natural logarithms of a ratio.
_NOISE = 0.05  # past this error, a row counts by its size and not by its square
_DROP_WEIGHT = 3.0  # how much more a fall in time with size weighs than an error
_FULL_DROP = 0.02  # a smaller fall weighs less, in proportion
_LONGEST_STEP = 1.5  # the most that one round moves a coefficient
_RIDGE = 0.05  # the pull towards the prior, and the damping, against 1 for a row's error
_PENALTY_SCALE = 0.3  # a factor on the table's `smoothing`


class Design(Struct, frozen=True):
    """The fit's inputs for some rows: their physical terms, and where they lie on each axis."""

    terms_ns: Floats  # rows x terms
    positions: Indices  # rows x axes
    lanes: Indices

    def __getitem__(self, rows: Indices) -> "Design":
        return Design(self.terms_ns[rows], self.positions[rows], self.lanes[rows])


def design_of(table: KernelTable, batches: Sequence[KernelBatch]) -> Design:
    parts = []
    for batch in batches:
        terms, axes = table.work(batch.call, rates_of(batch.device))
        terms_ns = np.column_stack(np.broadcast_arrays(*terms))
        along = kernel_model.positions(table, axes, ARRAY_ARITHMETIC)
        positions = np.column_stack(np.broadcast_arrays(*along))
        lanes = np.full(len(positions), kernel_model.lane_of(batch.call))
        parts.append((terms_ns, positions, lanes))
    return Design(*map(np.concatenate, zip(*parts, strict=True)))


class _Interpolation:
    """The knots that each row lies between, and so its time and slopes at any coefficients."""

    def __init__(self, table: KernelTable, design: Design) -> None:
        curves, self.size = table.curves, table.coefficients
        spacing = np.array([int(curve.octaves * OCTAVE) for curve in curves])
        along = design.positions[:, [curve.axis for curve in curves]] / spacing
        lane_knots = np.array([curve.knots * (curve.lanes > 1) for curve in curves])
        knots = along.astype(np.int64)
        self.past = along - knots
        self.knots = knots + [curve.start for curve in curves] + design.lanes[:, None] * lane_knots
        self.terms_ns = design.terms_ns
        terms = range(len(table.terms))
        self.scales = np.array(
            [[curve.term in (None, term) for term in terms] for curve in curves], float
        )

    def terms(self, logs: Floats) -> Floats:
        curves = logs[self.knots] + np.diff(logs)[self.knots] * self.past
        scaled: Floats = np.exp(curves @ self.scales + logs[: self.terms_ns.shape[1]])
        return scaled * self.terms_ns

    def slopes(self, terms: Floats, weights: Floats, rows: Indices) -> Floats:
        """Each chosen row's derivatives of log time, times its weight."""
        shares = terms[rows] * (weights / terms[rows].sum(axis=1))[:, None]
        of_curves = shares @ self.scales.T
        slopes = np.zeros((len(rows), self.size))
        slopes[:, : shares.shape[1]] = shares
        cells = self.knots[rows] + np.arange(len(rows))[:, None] * self.size
        right = of_curves * self.past[rows]
        slopes.reshape(-1)[cells] = of_curves - right
        slopes.reshape(-1)[cells + 1] = right
        return slopes


class CurveFitter:
    def __init__(self, table: KernelTable) -> None:
        self.table = table
        self.penalty = _penalty(table)
        self.limits = np.full(table.coefficients, kernel_model.CURVE_OCTAVES * log(2))
        self.limits[: len(table.terms)] = kernel_model.WEIGHT_OCTAVES * log(2)

    def fit(
        self,
        design: Design,
        times_ns: Floats,
        *,
        ordered: tuple[Design, Design],
        prior: Floats,
        rounds: int,
        start: Floats | None = None,
    ) -> Floats:
        """Logarithms of the coefficients, drawn towards `prior` where the rows say little.

        `ordered` holds pairs of shapes, of which the second must not be the faster. The rounds
        are fixed in number, so that no rounding error can choose another path.
        """
        rows, all_rows = _Interpolation(self.table, design), np.arange(len(times_ns))
        smaller, larger = [_Interpolation(self.table, shapes) for shapes in ordered]
        logs, log_times = (prior if start is None else start).copy(), np.log(times_ns)
        if start is None:
            level = np.median(log_times - np.log(rows.terms(logs).sum(axis=1)))
            logs[: len(self.table.terms)] += level
        for done in range(rounds):
            terms = rows.terms(logs)
            errors = log_times - np.log(terms.sum(axis=1))
            weights = (1 + (errors / _NOISE) ** 2) ** -0.25
            slopes = rows.slopes(terms, weights, all_rows)
            curvature = slopes.T @ slopes + self.penalty
            pull = slopes.T @ (errors * weights) - self.penalty @ (logs - prior)
            if done or start is not None:
                slopes, drops = _drops(smaller, larger, logs)
                curvature += slopes.T @ slopes
                pull += slopes.T @ drops
            curvature[np.diag_indices_from(curvature)] += _RIDGE * self.table.smoothing
            step = np.linalg.solve(curvature, pull)
            step /= max(1.0, np.abs(step).max() / _LONGEST_STEP)
            logs = np.clip(logs + step, -self.limits, self.limits)
        return logs


def _drops(smaller: _Interpolation, larger: _Interpolation, logs: Floats) -> tuple[Floats, Floats]:
    """The slopes and sizes of the falls in time from the smaller shapes to the larger."""
    before, after = smaller.terms(logs), larger.terms(logs)
    drops = np.log(before.sum(axis=1) / after.sum(axis=1))
    rows = np.flatnonzero(drops > 0)
    weights = _DROP_WEIGHT * np.minimum(drops[rows] / _FULL_DROP, 1.0)
    slopes = larger.slopes(after, weights, rows) - smaller.slopes(before, weights, rows)
    return slopes, drops[rows] * weights


def _penalty(table: KernelTable) -> Floats:
    """The cost of leaving the prior: most for a slope, and none for overall speed."""
    terms = len(table.terms)
    penalty = np.zeros((table.coefficients, table.coefficients))
    penalty[:terms, :terms] = _RIDGE * (np.eye(terms) - 1 / terms)
    for curve in table.curves:
        slopes = np.diff(np.eye(curve.knots), axis=0)
        block = table.axes[curve.axis].stiffness * slopes.T @ slopes / curve.octaves
        block += _RIDGE * curve.octaves * np.eye(curve.knots)
        span = slice(curve.start, curve.start + curve.knots * curve.lanes)
        penalty[span, span] = np.kron(np.eye(curve.lanes), block)
    return penalty * (_PENALTY_SCALE * table.smoothing)
