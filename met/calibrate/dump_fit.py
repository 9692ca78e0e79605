"""Fit the correction to simulated GPU kernels, and find its errors on shapes that it did not see."""

from collections.abc import Hashable, Sequence
from math import ceil

import numpy as np

from met.calibrate.curve_fit import ARRAY_ARITHMETIC, STORED_STEP, CurveFitter, Design
from met.cost.conformal import residuals_by_group
from met.cost.dump_model import MOST_STEPS, TABLE, TERMS, DumpFit, DumpTerms, factor_of
from met.cost.kernel_model import positions
from met.measurements.timings import Indices

# These were chosen by hand. The rules already hold the causes, so each term is drawn towards its
# prior as hard as this many timings would draw it.
_PRIOR_ROWS = 0.5
_ROUNDS = 12


def fit_dumps(
    device: str,
    terms: Sequence[DumpTerms],
    times_ns: Sequence[float],
    shapes: Sequence[Hashable],
    prior: Sequence[int] = (0,) * TABLE.coefficients,
) -> tuple[DumpFit, list[float]]:
    """The fit, and each row's time by a fit that saw no row of its shape."""
    along = positions(TABLE, np.array([each.axes for each in terms]).T, ARRAY_ARITHMETIC)
    terms_ns, measured_ns = np.array([each.terms_ns for each in terms]), np.array(times_ns)
    design = Design(terms_ns, np.column_stack(along), np.zeros(len(terms), np.int64))
    fitter, start = CurveFitter(TABLE), np.array(prior) * STORED_STEP
    fitter.penalty[np.diag_indices(len(TERMS))] += _PRIOR_ROWS

    def fitted(rows: Indices) -> tuple[int, ...]:
        pairs = (design[rows[:0]], design[rows[:0]])
        logs = fitter.fit(
            design[rows], measured_ns[rows], ordered=pairs, prior=start, rounds=_ROUNDS, start=start
        )
        return tuple(np.clip(np.rint(logs / STORED_STEP), -MOST_STEPS, MOST_STEPS).astype(int).tolist())

    every_row, left_out_ns = np.arange(len(terms)), terms_ns.sum(axis=1)
    groups = [np.flatnonzero([shape == each for each in shapes]) for shape in dict.fromkeys(shapes)]
    for rows in groups:
        coefficients = fitted(np.setdiff1d(every_row, rows))
        left_out_ns[rows] *= [factor_of(coefficients, terms[row]) for row in rows]
    residuals = residuals_by_group((measured_ns / left_out_ns)[rows].tolist() for rows in groups)
    most_compute = ceil(100 * max(each.compute_share for each in terms)) / 100
    fit = DumpFit(device, len(terms), most_compute, fitted(every_row), residuals)
    return fit, left_out_ns.tolist()
