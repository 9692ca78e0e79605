"""End-to-end residuals: how measured runs compare with fits that did not see them."""

import numpy as np

from met.calibrate.serving_model import Floats, Mask, Runs, weights_of
from met.cost.conformal import residuals_by_group
from met.serving.calibration import Quantity, Ratios

QUANTITIES: tuple[Quantity, ...] = ("tpot", "ttft")  # in the order of `Runs.measured_ns`


def residuals_of(runs: Runs, estimates_ns: Floats, used: Mask) -> dict[Quantity, Ratios]:
    """As many residuals as there are groups, and none for a quantity that was never measured."""
    found = {}
    for quantity, ratios in zip(QUANTITIES, runs.measured_ns / estimates_ns, strict=True):
        known = used & np.isfinite(ratios)
        if groups := len(np.unique(runs.groups[known])):
            shares, weights = (np.arange(groups) + 0.5) / groups, weights_of(runs, known)[known]
            cuts = np.quantile(ratios[known], shares, weights=weights, method="inverted_cdf")
            found[quantity] = residuals_by_group([each] for each in cuts.tolist())
    return found
