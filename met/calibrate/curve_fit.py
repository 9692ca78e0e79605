"""Fit one series' coefficients: robust, penalised Gauss-Newton on the logarithm of time."""

from collections.abc import Sequence
from functools import cache
from math import log

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from met.cost.fixed import OCTAVE, exp2_table
from met.cost.kernel_call import KernelCall
from met.cost.kernel_model import (
    CURVE_OCTAVES,
    STORED_OCTAVE,
    WEIGHT_OCTAVES,
    Arithmetic,
    lane_of,
    positions,
)
from met.cost.kernel_tables import KernelTable
from met.cost.physics import Rates

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

_STEP = log(2) / STORED_OCTAVE  # one stored step, as a natural logarithm
_ORDER = 3.0  # how much more a fall in time with size weighs than an error
_NOISE = 0.05  # past this error a row counts by its size, not its square


@cache
def array_arithmetic() -> Arithmetic:
    return Arithmetic(
        np.frexp,
        lambda values, limit: np.minimum(np.maximum(values, 0), limit).astype(np.int64),
        lambda values: values.astype(np.int64),
        np.array,
        np.array(exp2_table(CURVE_OCTAVES)),
    )


class Design(Struct, frozen=True):
    """Rows as the fit sees them."""

    terms_ns: Floats  # rows x terms
    positions: Indices  # rows x axes
    lanes: Indices

    def __getitem__(self, rows: Indices | NDArray[np.bool_]) -> "Design":
        return Design(self.terms_ns[rows], self.positions[rows], self.lanes[rows])


def design_of(table: KernelTable, call: KernelCall, rates: Rates, arithmetic: Arithmetic) -> Design:
    terms, axes = table.work(call, rates)
    along = np.column_stack(np.broadcast_arrays(*positions(table, axes, arithmetic)))
    lanes = np.full(len(along), lane_of(call))
    return Design(np.column_stack(np.broadcast_arrays(*terms)), along, lanes)


def joined(designs: Sequence[Design]) -> Design:
    return Design(
        np.concatenate([each.terms_ns for each in designs]),
        np.concatenate([each.positions for each in designs]),
        np.concatenate([each.lanes for each in designs]),
    )


class _Rows:
    """The knots that each row lies between, and so its time and slopes at any coefficients."""

    def __init__(self, table: KernelTable, design: Design) -> None:
        curves, self.size = table.curves, table.coefficients
        spacing = np.array([int(each.octaves * OCTAVE) for each in curves])
        along = design.positions[:, [each.axis for each in curves]] / spacing
        lane_knots = np.array([each.knots * (each.lanes > 1) for each in curves])
        knots = along.astype(np.int64)
        self.past = along - knots
        self.knots = knots + [each.start for each in curves] + design.lanes[:, None] * lane_knots
        self.terms_ns = design.terms_ns
        terms = range(len(table.terms))
        self.scales = np.array([[each.term in (None, t) for t in terms] for each in curves], float)

    def terms(self, logs: Floats) -> Floats:
        curves = logs[self.knots] + np.diff(logs)[self.knots] * self.past
        scaled: Floats = np.exp(curves @ self.scales + logs[: self.terms_ns.shape[1]])
        return scaled * self.terms_ns

    def slopes(self, terms: Floats, weights: Floats, rows: Indices) -> Floats:
        """Each chosen row's derivatives of log time, by its weight."""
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
        self.limits = np.full(table.coefficients, CURVE_OCTAVES * log(2))
        self.limits[: len(table.terms)] = WEIGHT_OCTAVES * log(2)

    def fit(
        self,
        design: Design,
        times_ns: Floats,
        prior: Floats,
        rounds: int,
        start: Floats | None = None,
        ordered: tuple[Design, Design] | None = None,
    ) -> Floats:
        """Logarithms of the coefficients, drawn towards `prior` where the rows say little.

        `ordered` holds pairs of shapes, of which the second must not be the faster. The rounds
        are fixed in number, so that no rounding error can choose another path.
        """
        rows, everyone = _Rows(self.table, design), np.arange(len(times_ns))
        pairs = [_Rows(self.table, each) for each in ordered or ()]
        logs, wanted = (prior if start is None else start).copy(), np.log(times_ns)
        if start is None:
            level = np.median(wanted - np.log(rows.terms(logs).sum(axis=1)))
            logs[: len(self.table.terms)] += level
        for done in range(rounds):
            terms = rows.terms(logs)
            errors = wanted - np.log(terms.sum(axis=1))
            weights = (1 + (errors / _NOISE) ** 2) ** -0.25
            slopes = rows.slopes(terms, weights, everyone)
            curvature = slopes.T @ slopes + self.penalty
            pull = slopes.T @ (errors * weights) - self.penalty @ (logs - prior)
            if pairs and (done or start is not None):
                slopes, drops = _drops(pairs[0], pairs[1], logs)
                curvature += slopes.T @ slopes
                pull += slopes.T @ drops
            curvature[np.diag_indices_from(curvature)] += 0.05 * self.table.smoothing
            step = np.linalg.solve(curvature, pull)
            step /= max(1.0, np.abs(step).max() / 1.5)
            logs = np.clip(logs + step, -self.limits, self.limits)
        return logs


def _drops(smaller: _Rows, larger: _Rows, logs: Floats) -> tuple[Floats, Floats]:
    """The slopes and sizes of the falls in time from the smaller shapes to the larger."""
    before, after = smaller.terms(logs), larger.terms(logs)
    drops = np.log(before.sum(axis=1) / after.sum(axis=1))
    rows = np.flatnonzero(drops > 0)
    weights = _ORDER * np.minimum(drops[rows] / 0.02, 1.0)
    slopes = larger.slopes(after, weights, rows) - smaller.slopes(before, weights, rows)
    return slopes, drops[rows] * weights


def _penalty(table: KernelTable) -> Floats:
    """The cost of leaving the prior: most for a slope, and none for overall speed."""
    terms = len(table.terms)
    penalty = np.zeros((table.coefficients, table.coefficients))
    penalty[:terms, :terms] = 0.05 * (np.eye(terms) - 1 / terms)
    for curve in table.curves:
        slopes = np.diff(np.eye(curve.knots), axis=0)
        block = table.axes[curve.axis].stiffness * slopes.T @ slopes / curve.octaves
        block += 0.05 * curve.octaves * np.eye(curve.knots)
        span = slice(curve.start, curve.start + curve.knots * curve.lanes)
        penalty[span, span] = np.kron(np.eye(curve.lanes), block)
    return penalty * (0.3 * table.smoothing)


def to_stored(logs: Floats) -> tuple[int, ...]:
    return tuple(np.rint(logs / _STEP).astype(int).tolist())


def from_stored(coefficients: Sequence[int]) -> Floats:
    logs: Floats = np.array(coefficients, float) * _STEP
    return logs
