"""Price rows with a calibration that never saw their family, device, kernel or format."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from msgspec import Struct

from met.calibrate.curve_fit import Floats, Indices
from met.calibrate.kernel_batch import BatchPricer, Prices
from met.calibrate.kernel_fit import Fit, Timed
from met.cost.calibration import Residuals, ResidualSet, Series, TableCalibration, key_of
from met.cost.conformal import DEFAULT_ALPHA, residuals_by_group
from met.cost.kernel_library import EDGE, INSIDE, KernelLibrary
from met.hardware.registry import Registry
from met.measurements.kernel_rows import Batch, split_rows

_TRIAL_SHARE, _TRIAL_ROWS = 10, 100  # where whole series are left out, one row in ten is priced
_GROUP_ROWS = 200
_EDGE_GROUPS = 9  # the fewest that give a 90% bound


class Trial(Struct, frozen=True):
    """Left-out rows, and the series that were left to price them."""

    series: tuple[Series, ...]
    batches: list[Batch]


def run_trials(
    timed: Timed, trials: Iterable[Trial], registry: Registry, residuals: Residuals | None = None
) -> Prices:
    prices = Prices.blank(len(timed.times_ns))
    for trial in trials:
        if trial.series:
            left = {str(timed.table.name): TableCalibration(trial.series, residuals or {})}
            library = KernelLibrary(left.__getitem__, registry)
            BatchPricer(library, DEFAULT_ALPHA).price(trial.batches, prices)
    return prices


def family_trials(timed: Timed, fit: Fit) -> list[Trial]:
    trials = []
    for fold, series in enumerate(fit.without_fold):
        fitted = {(each.setting, each.kernel) for each in series}
        batches = [
            batch.only(timed.folds[batch.rows] == fold)
            for batch in timed.batches
            if _name(timed, batch) in fitted and fold in timed.folds[batch.rows]
        ]
        trials.append(Trial(series, batches))
    return trials


def device_trials(timed: Timed, fit: Fit, registry: Registry, *, kin: bool) -> dict[str, Trial]:
    """For each device, a trial without it; with `kin`, without its whole generation."""

    def generation(device: str) -> Hashable:
        found = registry.class_of(registry.devices[device])
        return (found.capability or 0) // 10 if kin else device

    return {
        device: Trial(
            tuple(each for each in fit.series if generation(each.device) != generation(device)),
            [_sample(batch) for batch in timed.batches if batch.device.id == device],
        )
        for device in sorted({each.device for each in fit.series})
    }


def kernel_trials(timed: Timed, fit: Fit, pool: ResidualSet) -> list[Trial]:
    """A trial without each engine's kernel, or without each weight format, on any device."""

    def of(each: Series) -> Hashable:
        return each.key if pool == "format" else (each.engine, each.kernel, each.key)

    # A plan never borrows for, or from, a timing that shows the host.
    series = {(e.setting, e.kernel): e for e in fit.series if not e.host_bound}
    batches: dict[Hashable, list[Batch]] = {}
    for batch in timed.batches:
        if own := series.get(_name(timed, batch)):
            batches.setdefault(of(own), []).append(_sample(batch))
    return [
        Trial(tuple(each for each in series.values() if of(each) != left_out), its_batches)
        for left_out, its_batches in batches.items()
    ]


def family_groups(timed: Timed) -> Indices:
    """A group is a shape family on one class of device and one engine, in every format."""
    names: dict[Hashable, int] = {}
    kinds = np.zeros(len(timed.times_ns), np.int64)
    for batch in timed.batches:
        kinds[batch.rows] = names.setdefault((batch.device.class_id, batch.engine), len(names))
    return timed.families * len(names) + kinds


def series_groups(timed: Timed) -> Indices:
    names: dict[Hashable, int] = {}
    groups = np.zeros(len(timed.times_ns), np.int64)
    for batch in timed.batches:
        groups[batch.rows] = names.setdefault(_name(timed, batch), len(names))
    return groups


def family_residuals(timed: Timed, estimate_ns: Indices, reach: Indices) -> Residuals:
    """Of left-out families: those among the fitted shapes and, if there are enough, those past."""
    groups = family_groups(timed)
    edge = residuals_of(timed.times_ns, estimate_ns * (reach == EDGE), groups)
    if len(edge) >= _EDGE_GROUPS:
        inside = residuals_of(timed.times_ns, estimate_ns * (reach == INSIDE), groups)
        return {"family": inside, "edge": edge} if inside else {"family": edge}
    every = residuals_of(timed.times_ns, estimate_ns, groups)
    return {"family": every} if every else {}


def residuals_of(
    times_ns: Floats, estimate_ns: Indices, groups: Indices, count: int = 0
) -> tuple[int, ...]:
    """Of the rows that have an estimate."""
    rows = np.flatnonzero(estimate_ns)
    if not len(rows):
        return ()
    ratios = times_ns[rows] / estimate_ns[rows]
    return residuals_by_group([_thinned(ratios[at]) for at in split_rows([groups[rows]])], count)


def _thinned(ratios: Floats) -> Sequence[float]:
    count = min(len(ratios), _GROUP_ROWS)
    kept: list[float] = np.sort(ratios)[
        (2 * np.arange(count) + 1) * len(ratios) // (2 * count)
    ].tolist()
    return kept


def _name(timed: Timed, batch: Batch) -> tuple[tuple[str, str, tuple[str, ...]], str]:
    setting = batch.device.id, batch.engine, key_of(timed.table, batch.call)
    return setting, "".join(batch.call.labels)


def _sample(batch: Batch) -> Batch:
    count = max(len(batch.rows) // _TRIAL_SHARE, _TRIAL_ROWS)
    return batch.only(np.random.RandomState(0).permutation(len(batch.rows))[:count])
