"""Trials that leave out a whole device, kernel or format. Only the built-in fit has enough."""

import numpy as np

from met.calibrate.kernel_fit import TableFit, TimedRows, series_name
from met.calibrate.kernel_trials import Trial
from met.cost.calibration import Series
from met.hardware.registry import load_registry
from met.measurements.kernel_rows import KernelBatch, label_rows
from met.tree import Tree

REGISTRY = load_registry(Tree())
_SAMPLE_SHARE, _SAMPLE_ROWS = 10, 100  # one row in ten is priced, and at least 100 of a batch


def generation(device: str) -> int:
    return REGISTRY.class_of(REGISTRY.devices[device]).capability // 10


def device_trials(timed: TimedRows, fit: TableFit, *, whole_generation: bool) -> dict[str, Trial]:
    """For each device, a trial without that device, or without its whole generation."""
    group_of = generation if whole_generation else str
    return {
        device: Trial(
            tuple(series for series in fit.series if group_of(series.device) != group_of(device)),
            [_sample(batch) for batch in timed.batches if batch.device.id == device],
        )
        for device in sorted({series.device for series in fit.series})
    }


def kernel_trials(timed: TimedRows, fit: TableFit, pool: str) -> list[Trial]:
    """A trial without each engine's kernel, or without each weight format, on any device."""

    def group_of(series: Series) -> tuple:
        return series.key if pool == "format" else (series.engine, series.kernel, series.key)

    # A plan never borrows for, or from, a timing that shows the host.
    by_name = {
        (series.device, series.engine, series.kernel, series.key): series
        for series in fit.series
        if not series.host_bound
    }
    batches_by_group: dict[tuple, list[KernelBatch]] = {}
    for batch in timed.batches:
        if series := by_name.get(series_name(timed.table, batch)):
            batches_by_group.setdefault(group_of(series), []).append(_sample(batch))
    return [
        Trial(tuple(series for series in by_name.values() if group_of(series) != group), batches)
        for group, batches in batches_by_group.items()
    ]


def series_groups(timed: TimedRows) -> np.ndarray:
    """Each row's series, as a number."""
    return label_rows(
        timed.batches, len(timed.times_ns), lambda batch: str(series_name(timed.table, batch))
    ).codes


def _sample(batch: KernelBatch) -> KernelBatch:
    count = max(len(batch.rows) // _SAMPLE_SHARE, _SAMPLE_ROWS)
    return batch.only(np.random.RandomState(0).permutation(len(batch.rows))[:count])
