"""Fit how much each trait of a run widens its error, and the residuals that are left.

A run's scale is the product of its traits' spreads, fitted to the 90th percentile of the
logarithm of measured over estimated time. Its residual is that logarithm over its scale.
"""

import numpy as np

from met.calibrate.serving_model import residuals_of
from met.cost.kernel_call import BASES
from met.cost.kernel_model import STORED_OCTAVE

# These were chosen by hand on the calibration runs.
_LEVEL, _SWEEPS = 0.9, 4
_SPREADS = np.arange(-1.5, 1.5, 1 / 16)  # In doublings.
_PULL = 0.1  # This draws the spread of a trait with few set-ups toward none.
_LEAST_BASIS_SPREAD = 1 / 4  # Each weaker basis is wider by at least this many doublings.
# A group whose left-out estimates were too slow could as well have been too fast.
_MIRRORED_WEIGHT = 0.25


def fit_margins(
    ratios: np.ndarray, traits: list[tuple[str, ...]], setups: np.ndarray
) -> tuple[dict[str, int], tuple[int, ...]]:
    """Each trait's spread, in 256ths of a doubling, and the residuals. NaN ratios are left out."""
    known = np.flatnonzero(np.isfinite(ratios))
    errors, own_setups = np.log(ratios[known]), setups[known]
    weights = 1 / np.bincount(own_setups)[own_setups]
    members = {
        name: np.array([name in traits[run] for run in known])
        for name in sorted({name for run in known for name in traits[run]})
    }
    spreads, scales = dict.fromkeys(members, 0.0), np.full(len(known), 0.4)

    def loss(rows: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        total = 0
        for sign, weight in ((1, 1), (-1, _MIRRORED_WEIGHT)):
            over = sign * errors[rows] - bounds
            total += weight * np.maximum(_LEVEL * over, (_LEVEL - 1) * over) @ weights[rows]
        return total

    for _ in range(_SWEEPS):
        everyone = np.ones(len(known), bool)
        scales *= 2 ** _SPREADS[np.argmin(loss(everyone, scales * 2 ** _SPREADS[:, None]))]
        for name, rows in members.items():
            choices = _SPREADS[_SPREADS >= _LEAST_BASIS_SPREAD] if name in BASES else _SPREADS
            trials = scales[rows] * 2 ** (choices[:, None] - spreads[name])
            best = np.argmin(loss(rows, trials) + _PULL * choices**2)
            spreads[name], scales[rows] = choices[best], trials[best]
    widths = 2 ** sum(spreads[name] * rows for name, rows in members.items())
    stored = {name: round(spread * STORED_OCTAVE) for name, spread in spreads.items()}
    return stored, residuals_of(np.exp(errors / widths), own_setups)
