"""Price rows with a fit that never saw them, and turn the errors into residuals."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from met.calibrate.kernel_batch import BatchPricer, RowPrices
from met.calibrate.kernel_fit import TableFit, TimedRows, series_name
from met.cost.calibration import Residuals, Series, TableCalibration
from met.cost.conformal import DEFAULT_ALPHA, residuals_by_group
from met.cost.kernel_library import EDGE, INSIDE, KernelLibrary
from met.hardware.registry import Registry
from met.measurements.kernel_rows import KernelBatch, label_rows, split_rows
from met.measurements.timings import Floats, Indices

_GROUP_ROWS = 200  # a group's errors are thinned to this many quantiles; chosen by hand
FEWEST_GROUPS = 9  # a 90% conformal bound needs this many


class Trial(Struct, frozen=True):
    """Left-out rows, and the series that remain to price them."""

    series: tuple[Series, ...]
    batches: list[KernelBatch]


def run_trials(
    timed: TimedRows, trials: Iterable[Trial], registry: Registry, pools: Residuals | None = None
) -> RowPrices:
    prices = RowPrices.blank(len(timed.times_ns))
    for trial in trials:
        if trial.series:
            remaining = {str(timed.table.name): TableCalibration(trial.series, pools or {})}
            library = KernelLibrary(remaining.__getitem__, registry)
            BatchPricer(library, DEFAULT_ALPHA).price(trial.batches, prices)
    return prices


def family_trials(timed: TimedRows, fit: TableFit) -> Iterable[Trial]:
    for fold, remaining in enumerate(fit.without_fold):
        names = {(series.device, series.engine, series.kernel, series.key) for series in remaining}
        batches = [
            batch.only(timed.folds[batch.rows] == fold)
            for batch in timed.batches
            if series_name(timed.table, batch) in names and fold in timed.folds[batch.rows]
        ]
        yield Trial(remaining, batches)


def family_residuals(timed: TimedRows, estimate_ns: Indices, reach: Indices) -> Residuals:
    """Residuals of left-out families. Those past the fitted shapes get a pool, if they fill one."""
    # A group is one shape family on one class of device and one engine, in every format.
    platforms = label_rows(
        timed.batches, len(reach), lambda batch: f"{batch.device.class_id} {batch.engine}"
    )
    groups = timed.families * len(platforms.values) + platforms.codes
    edge = residuals_of(timed.times_ns, np.where(reach == EDGE, estimate_ns, 0), groups)
    if len(edge) >= FEWEST_GROUPS:
        inside = residuals_of(timed.times_ns, np.where(reach == INSIDE, estimate_ns, 0), groups)
        return {"family": inside, "edge": edge} if inside else {"family": edge}
    together = residuals_of(timed.times_ns, estimate_ns, groups)
    return {"family": together} if together else {}


def residuals_of(
    times_ns: Floats, estimate_ns: Indices, groups: Indices, count: int = 0
) -> tuple[int, ...]:
    """Sorted ratios of measured to estimated time, over the rows that have an estimate."""
    if not len(rows := np.flatnonzero(estimate_ns)):
        return ()
    ratios = times_ns[rows] / estimate_ns[rows]
    by_group = [_thinned(ratios[group]).tolist() for group in split_rows([groups[rows]])]
    return residuals_by_group(by_group, count)


def _thinned(ratios: Floats) -> Floats:
    count = min(len(ratios), _GROUP_ROWS)
    return np.sort(ratios)[(2 * np.arange(count) + 1) * len(ratios) // (2 * count)]
