"""Fit a table's series, and fit them again without some shape families to learn the errors."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from met.calibrate.curve_fit import STORED_STEP, CurveFitter, design_of
from met.cost.borrowing import SeriesQuery
from met.cost.calibration import Series, key_of
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_tables import KernelTable
from met.measurements.kernel_rows import KernelBatch, split_rows
from met.measurements.timings import Floats, Indices
from met.progress import Progress

SeriesName = tuple[str, str, str, tuple[str, ...]]  # device, engine, kernel and key

# These were chosen by hand, not fitted.
_FOLDS = 5
_MANY_FAMILIES = 100  # with this many shape families, leaving out one fold is enough
_FOLD_ROWS, _FINAL_ROWS = 2000, 4000  # more rows of a series no longer move its curves
_FEW_ROWS, _FEW_FAMILIES = 500, 8  # a series with fewer starts from the known calibration
_ORDERED_PAIRS = 3000  # pairs of shapes on which a series' time must not fall with size
_HOST_BOUND_NS = 30_000  # no GEMM of a few microseconds' work takes this long on the GPU


class TimedRows(Struct, frozen=True, kw_only=True):
    """Every usable row of one kind of table. A batch's `rows` index the arrays."""

    table: KernelTable
    batches: list[KernelBatch]
    times_ns: Floats
    families: Indices  # each row's shape family
    folds: Indices  # each row's fold, the same for a family on every device
    rounds: int  # how many of the folds are left out in turn


class TableFit(Struct, frozen=True):
    series: tuple[Series, ...]
    without_fold: tuple[tuple[Series, ...], ...]  # the same series, fitted without each fold


def timed_rows(table: KernelTable, parts: Iterable[tuple[KernelBatch, Floats]]) -> TimedRows:
    """Join batches, each with its times, from any number of files."""
    batches, times, start = [], [], 0
    for batch, times_ns in parts:
        batches.append(replace(batch, rows=np.arange(start, start + len(times_ns))))
        times.append(times_ns)
        start += len(times_ns)
    shapes, families = _distinct(batches, table.family)
    if len(shapes) == 1:  # one family cannot be left out, so its sizes take turns instead
        shapes, families = _distinct(batches, table.sizes)
    together = families
    if table.kin and len((kin := _distinct(batches, table.kin))[0]) >= _FOLDS:
        shapes, together = kin
    if (
        len(table.kin or table.family) == 1
    ):  # along one axis, neighbours must fall in different folds
        order = sorted(range(len(shapes)), key=shapes.__getitem__)
    else:
        order = sorted(
            range(len(shapes)), key=lambda index: zlib.crc32(str(shapes[index]).encode())
        )
    return TimedRows(
        table=table,
        batches=batches,
        times_ns=np.concatenate(times),
        families=families,
        folds=(np.argsort(order) % _FOLDS)[together],
        rounds=1 if len(shapes) >= _MANY_FAMILIES else min(_FOLDS, len(shapes)),
    )


def _distinct(
    batches: Sequence[KernelBatch], names: Sequence[str]
) -> tuple[list[list[int]], Indices]:
    sizes = np.concatenate([batch.sizes(names) for batch in batches]).astype(np.int64)
    groups = split_rows([np.unique(column, return_inverse=True)[1] for column in sizes.T])
    index = np.empty(len(sizes), np.int64)
    for family, rows in enumerate(groups):
        index[rows] = family
    return [sizes[rows[0]].tolist() for rows in groups], index


def series_name(table: KernelTable, batch: KernelBatch) -> SeriesName:
    return batch.device.id, batch.engine, "".join(batch.call.labels), key_of(table, batch.call)


def fit_table(timed: TimedRows, known: KernelLibrary | None, progress: Progress) -> TableFit:
    """Fit every series. One with few rows starts from the curves of the `known` library."""
    grouped = defaultdict(list)
    for batch in timed.batches:
        grouped[series_name(timed.table, batch)].append(batch)
    fitter, fits = CurveFitter(timed.table), []
    for name in sorted(grouped):
        fits.append(_fit_series(timed, grouped[name], fitter, known))
        progress(len(fits), len(grouped))
    without_fold = tuple(
        tuple(by_fold[fold] for _, by_fold in fits if fold in by_fold)
        for fold in range(timed.rounds)
    )
    return TableFit(tuple(final for final, _ in fits), without_fold)


def _fit_series(
    timed: TimedRows, batches: list[KernelBatch], fitter: CurveFitter, known: KernelLibrary | None
) -> tuple[Series, dict[int, Series]]:
    """One series from all its rows, and without each fold that does not hold them all."""
    table, first = timed.table, batches[0]
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream as it is
    # The rows are shuffled, so that the first few thousand are a fair sample.
    order = random.permutation(sum(len(batch.rows) for batch in batches))
    rows = np.concatenate([batch.rows for batch in batches])[order]
    sizes = np.concatenate([batch.sizes(table.sizes) for batch in batches])[order].astype(np.int64)
    design = design_of(table, batches)[order]
    times_ns, folds, families = timed.times_ns[rows], timed.folds[rows], timed.families[rows]
    count = _ORDERED_PAIRS // len(batches) + 1
    pairs = [_ordered_pair(table, batch, count, random) for batch in batches]
    smaller, larger = (design_of(table, side) for side in zip(*pairs, strict=True))
    has_tiny_calls = (design.terms_ns.sum(axis=1) < _HOST_BOUND_NS / 6).any()
    host_bound = bool(table.name == "gemm" and has_tiny_calls and times_ns.min() > _HOST_BOUND_NS)
    prior = np.zeros(table.coefficients)
    if known is not None and (len(rows) < _FEW_ROWS or len(np.unique(families)) < _FEW_FAMILIES):
        query = SeriesQuery(first.device, first.engine, first.call, planned=not host_bound)
        prior = np.array(known.sources(table, query)[0].coefficients, float) * STORED_STEP
    fit = partial(fitter.fit, ordered=(smaller, larger), prior=prior)

    def series(kept: Indices, logs: Floats) -> Series:
        family_sizes = sizes[kept][:, [table.sizes.index(name) for name in table.family]]
        return Series(
            *series_name(table, first),
            rows=len(kept),
            families=len(np.unique(families[kept])) if np.ptp(family_sizes, axis=0).any() else 1,
            low=tuple(sizes[kept].min(axis=0).tolist()),
            high=tuple(sizes[kept].max(axis=0).tolist()),
            coefficients=tuple(np.rint(logs / STORED_STEP).astype(int).tolist()),
            host_bound=host_bound,
        )

    by_fold, logs = {}, None
    for fold in range(timed.rounds):
        if 0 < len(kept := np.flatnonzero(folds != fold)) < len(rows):
            logs = fit(design[kept[:_FOLD_ROWS]], times_ns[kept[:_FOLD_ROWS]], rounds=6)
            by_fold[fold] = series(kept, logs)
    sample = np.arange(min(len(rows), _FINAL_ROWS))
    logs = fit(design[sample], times_ns[sample], rounds=10 if logs is None else 5, start=logs)
    final = series(np.arange(len(rows)), logs)
    return final, by_fold | {fold: final for fold in range(timed.rounds) if fold not in folds}


def _ordered_pair(
    table: KernelTable, batch: KernelBatch, count: int, random: np.random.RandomState
) -> tuple[KernelBatch, KernelBatch]:
    """Shapes on and off the grid, and the same with more rows or context. No time is used."""
    smaller = batch.only(random.randint(len(batch.rows), size=count))
    growing = [name for name in table.growing if getattr(batch.call, name).max() > 1]
    grown = random.randint(max(len(growing), 1), size=count)
    before, after = {}, {}
    for index, name in enumerate(growing):
        spread = 2.0 ** (random.randint(-8, 9, size=count) / 4)
        before[name] = np.floor(getattr(smaller.call, name) * spread) + (spread < 1)
        growth = 1 + random.randint(1, 9, size=count) / 8 * (grown == index)
        after[name] = np.ceil(before[name] * growth)
    if table.name == "mla" and batch.call.phase == "prefill":
        for sizes in (before, after):
            sizes["kv_tokens"] = sizes.get("query_tokens", smaller.call.query_tokens)
    return (
        replace(smaller, call=replace(smaller.call, **before)),
        replace(smaller, call=replace(smaller.call, **after)),
    )
