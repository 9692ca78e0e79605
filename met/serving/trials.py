"""End-to-end residuals: how measured runs compare with fits that did not see them."""

import numpy as np
from numpy.typing import NDArray

from met.cost.conformal import residuals_by_group
from met.serving.calibration import Quantity, Ratios
from met.serving.fit import Floats, Mask, Runs

QUANTITIES: tuple[Quantity, ...] = ("tpot", "ttft")  # in the order of `Runs.measured_ns`


def residuals_of(
    runs: Runs, estimates_ns: Floats, used: Mask, groups: NDArray[np.int64]
) -> dict[Quantity, Ratios]:
    """One residual for each group, and none for a quantity that was never measured."""
    found = {}
    for quantity, ratios in zip(QUANTITIES, runs.measured_ns / estimates_ns, strict=True):
        known = used & np.isfinite(ratios)
        members = [ratios[known & (groups == each)].tolist() for each in np.unique(groups[known])]
        if members:
            found[quantity] = residuals_by_group(members)
    return found
