"""Fit the correction to simulated GPU kernels, and find its errors on shapes left out."""

from collections.abc import Collection, Hashable, Sequence
from math import ceil, floor

import numpy as np

from met.calibrate.curve_fit import ARRAY_ARITHMETIC, STORED_STEP, CurveFitter, Design
from met.cost.conformal import residuals_by_group
from met.cost.dump_model import MOST_STEPS, TABLE, TERMS, DumpFit, DumpTerms, factor_of
from met.cost.kernel_model import positions
from met.measurements.timings import Indices

# These were chosen by hand. The rules already hold the causes, so each term's weight is drawn
# towards the others', and a little towards one, as hard as this many timings would draw it.
_ALIKE_ROWS, _PRIOR_ROWS, _HELD_ROWS = 0.5, 0.05, 1e6
_ROUNDS = 12


def fit_dumps(
    device: str,
    terms: Sequence[DumpTerms],
    times_ns: Sequence[float],
    shapes: Sequence[Hashable],
    held: Collection[str] = (),
) -> tuple[DumpFit, list[float]]:
    """The fit, and each row's time by a fit that saw no row of its shape.

    The terms in `held` keep the weight of one.
    """
    along = positions(TABLE, list(np.array([each.axes for each in terms]).T), ARRAY_ARITHMETIC)
    terms_ns, measured_ns = np.array([each.terms_ns for each in terms]), np.array(times_ns)
    design = Design(terms_ns, np.column_stack(along), np.zeros(len(terms), np.int64))
    fitter, prior = CurveFitter(TABLE), np.zeros(TABLE.coefficients)
    count = len(TERMS)
    pulls = np.diag([_HELD_ROWS if term in held else _PRIOR_ROWS for term in TERMS])
    fitter.penalty[:count, :count] += pulls + _ALIKE_ROWS * (np.eye(count) - 1 / count)

    def fitted(rows: Indices) -> tuple[int, ...]:
        pairs = (design[rows[:0]], design[rows[:0]])
        logs = fitter.fit(
            design[rows], measured_ns[rows], ordered=pairs, prior=prior, rounds=_ROUNDS
        )
        return tuple(
            np.clip(np.rint(logs / STORED_STEP), -MOST_STEPS, MOST_STEPS).astype(int).tolist()
        )

    every_row, left_out_ns = np.arange(len(terms)), terms_ns.sum(axis=1)
    groups = [np.flatnonzero([shape == each for each in shapes]) for shape in dict.fromkeys(shapes)]
    for rows in groups:
        coefficients = fitted(np.setdiff1d(every_row, rows))
        left_out_ns[rows] *= [factor_of(coefficients, terms[row]) for row in rows.tolist()]
    residuals = residuals_by_group((measured_ns / left_out_ns)[rows].tolist() for rows in groups)
    uses = [100 * each.matmul_use for each in terms]
    use_range = (floor(min(uses)) / 100, ceil(max(uses)) / 100)
    fit = DumpFit(device, len(terms), use_range, fitted(every_row), residuals)
    return fit, left_out_ns.tolist()
