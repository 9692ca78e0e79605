"""Fit a table's series, and fit them again without some shape families to learn the errors."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from met.calibrate.curve_fit import (
    CurveFitter,
    Design,
    Floats,
    Indices,
    array_arithmetic,
    design_of,
    from_stored,
    joined,
    to_stored,
)
from met.cost.borrowing import SeriesQuery
from met.cost.calibration import Series, key_of
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_tables import KernelTable
from met.cost.physics import rates_of
from met.measurements.kernel_rows import Batch, split_rows
from met.progress import Progress

_FOLDS = 5
_MANY_FAMILIES = 100  # with this many, one fold leaves out enough of them
_FITTED_ROWS, _FINAL_ROWS = 2000, 4000  # of a series: more rows no longer move its curves
_FEW_ROWS, _FEW_FAMILIES = 500, 8  # a series with fewer leans on the known calibration
_PROBES = 3000
_HOST_BOUND_NS = 30_000  # no GEMM of a few microseconds' work takes this long on the GPU


class Timed(Struct, frozen=True):
    """Every usable row of one kind of table. A batch's `rows` index the arrays."""

    table: KernelTable
    batches: list[Batch]
    times_ns: Floats
    families: Indices  # each row's shape family
    folds: Indices  # each row's fold, the same for a family on every device
    rounds: int  # how many of the folds are left out in turn


class Fit(Struct, frozen=True):
    series: tuple[Series, ...]
    without_fold: tuple[tuple[Series, ...], ...]


def timed_rows(table: KernelTable, parts: Iterable[tuple[Batch, Floats]]) -> Timed:
    """Join batches, each with its times, from any number of files."""
    batches, times, start = [], [], 0
    for batch, times_ns in parts:
        batches.append(replace(batch, rows=np.arange(start, start + len(times_ns))))
        times.append(times_ns)
        start += len(times_ns)
    shapes, families = _distinct(batches, table.family)
    if len(shapes) == 1:  # one family cannot be left out, so its sizes take turns instead
        shapes, families = _distinct(batches, table.sizes)
    if len(table.family) == 1:  # along one axis, neighbours must fall in different folds
        order = sorted(range(len(shapes)), key=shapes.__getitem__)
    else:
        order = sorted(range(len(shapes)), key=lambda at: zlib.crc32(str(shapes[at]).encode()))
    folds = (np.argsort(order) % _FOLDS)[families]
    rounds = 1 if len(shapes) >= _MANY_FAMILIES else min(_FOLDS, len(shapes))
    return Timed(table, batches, np.concatenate(times), families, folds, rounds)


def _distinct(batches: Sequence[Batch], names: Sequence[str]) -> tuple[list[list[int]], Indices]:
    sizes = np.concatenate([batch.sizes(names) for batch in batches]).astype(np.int64)
    groups = split_rows([np.unique(column, return_inverse=True)[1] for column in sizes.T])
    index = np.empty(len(sizes), np.int64)
    for at, rows in enumerate(groups):
        index[rows] = at
    return [sizes[rows[0]].tolist() for rows in groups], index


def series_batches(timed: Timed) -> dict[tuple[str, str, str, tuple[str, ...]], list[Batch]]:
    grouped = defaultdict(list)
    for batch in timed.batches:
        label = "".join(batch.call.labels)
        grouped[batch.device.id, batch.engine, label, key_of(timed.table, batch.call)].append(batch)
    return dict(sorted(grouped.items()))


def fit_table(timed: Timed, known: KernelLibrary | None, progress: Progress) -> Fit:
    """`known` lends its curves to series with few rows."""
    fitter, grouped = CurveFitter(timed.table), series_batches(timed)
    final: list[Series] = []
    without: list[list[Series]] = [[] for _ in range(timed.rounds)]
    for done, (name, batches) in enumerate(grouped.items(), start=1):
        rows = _SeriesRows(timed, name, batches)
        prior = np.zeros(timed.table.coefficients)
        few = len(rows.times_ns) < _FEW_ROWS or len(np.unique(rows.families)) < _FEW_FAMILIES
        if known is not None and few:
            first = batches[0]
            want = SeriesQuery(first.device, first.engine, first.call, planned=not rows.host_bound)
            prior = from_stored(known.sources(timed.table, want)[0].coefficients)
        start = None
        for fold, fitted in enumerate(without):
            kept = np.flatnonzero(rows.folds != fold)
            if 0 < len(kept) < len(rows.folds):
                start = rows.fit(fitter, kept[:_FITTED_ROWS], prior, rounds=6)
                fitted.append(rows.series(kept, start))
        every = np.arange(len(rows.folds))
        logs = rows.fit(fitter, every[:_FINAL_ROWS], prior, 10 if start is None else 5, start)
        final.append(rows.series(every, logs))
        for fold, fitted in enumerate(without):
            if fold not in rows.folds:
                fitted.append(final[-1])
        progress(done, len(grouped))
    return Fit(tuple(final), tuple(map(tuple, without)))


class _SeriesRows:
    """One series' rows in a fixed shuffle, so that the first few thousand are a fair sample."""

    def __init__(
        self, timed: Timed, name: tuple[str, str, str, tuple[str, ...]], batches: list[Batch]
    ) -> None:
        table, arithmetic, rates = timed.table, array_arithmetic(), rates_of(batches[0].device)
        random = np.random.RandomState(0)  # NumPy keeps this generator's stream as it is
        rows = np.concatenate([batch.rows for batch in batches])
        order = random.permutation(len(rows))
        self.name, rows = name, rows[order]
        self.times_ns, self.folds = timed.times_ns[rows], timed.folds[rows]
        self.sizes = np.concatenate([batch.sizes(table.sizes) for batch in batches])[order]
        self.families = timed.families[rows]
        self.family_columns = [table.sizes.index(each) for each in table.family]

        def design(parts: Iterable[Batch]) -> Design:
            return joined([design_of(table, each.call, rates, arithmetic) for each in parts])

        self.design = design(batches)[order]
        pairs = [
            _ordered_pair(table, each, _PROBES // len(batches) + 1, random) for each in batches
        ]
        self.ordered = design(pair[0] for pair in pairs), design(pair[1] for pair in pairs)
        small = self.design.terms_ns.sum(axis=1) < _HOST_BOUND_NS / 6
        self.host_bound = bool(
            table.name == "gemm" and small.any() and self.times_ns.min() > _HOST_BOUND_NS
        )

    def fit(
        self,
        fitter: CurveFitter,
        chosen: Indices,
        prior: Floats,
        rounds: int,
        start: Floats | None = None,
    ) -> Floats:
        design, times_ns = self.design[chosen], self.times_ns[chosen]
        return fitter.fit(design, times_ns, prior, rounds, start, self.ordered)

    def series(self, chosen: Indices, logs: Floats) -> Series:
        sizes = self.sizes[chosen].astype(np.int64)
        one_family = not np.ptp(sizes[:, self.family_columns], axis=0).any()
        return Series(
            *self.name,
            rows=len(chosen),
            families=1 if one_family else len(np.unique(self.families[chosen])),
            low=tuple(sizes.min(axis=0).tolist()),
            high=tuple(sizes.max(axis=0).tolist()),
            coefficients=to_stored(logs),
            host_bound=self.host_bound,
        )


def _ordered_pair(
    table: KernelTable, batch: Batch, count: int, random: np.random.RandomState
) -> tuple[Batch, Batch]:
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
