"""Predict, score and fit tables of kernel timings."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from met.calibrate.curve_fit import Floats, Indices
from met.calibrate.kernel_batch import BASES, BatchPricer, Prices
from met.calibrate.kernel_fit import Timed, fit_table, timed_rows
from met.calibrate.kernel_trials import family_residuals, family_trials, run_trials
from met.calibrate.kinds import Setting
from met.calibrate.outcomes import Fitted, Prediction, Score, score_of
from met.cost.calibration import (
    SCHEMA,
    Calibration,
    calibration_text,
    file_name,
    read_calibration,
    replaced,
)
from met.cost.conformal import conformal_bound
from met.cost.fixed import Overflow
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_pricer import KernelPricer
from met.cost.kernel_tables import TABLES
from met.measurements.kernel_rows import (
    KERNEL_COLUMNS,
    TIME_COLUMN,
    Batch,
    Refusal,
    batches_of,
    continued_rows,
    table_of,
)
from met.measurements.timings import Column, Sheet
from met.progress import Progress
from met.tree import Tree

_OVERFLOW = "it would take more than 39 hours, the longest time that can be priced"
_SHORTEST_US, _LONGEST_US = 0.01, 1e10


class KernelTables:
    columns = KERNEL_COLUMNS

    def claims(self, sheet: Sheet) -> bool:
        return True  # asked last, so that a stray sheet hears which columns it lacks

    def predict(self, sheet: Sheet, setting: Setting) -> Prediction:
        _, refusals, prices = _priced(sheet, setting)
        priced = prices.estimate_ns > 0
        reasons, codes = ["", _OVERFLOW], (~priced).astype(np.int64)
        for each in refusals:
            codes[each.rows] = len(reasons)
            reasons.append(f"{each.column}: {each.cause}. Fix: {each.fix}")
        levels, level_codes = np.unique(prices.level, return_inverse=True)
        added: dict[str, Column | Floats] = {
            "estimate_us": np.where(priced, prices.estimate_ns / 1000, np.nan),
            "upper_us": np.where(priced, prices.upper_ns / 1000, np.nan),
            "basis": Column(list(BASES), prices.basis),
            "bound_level": Column([f"{each:g}" if each else "" for each in levels], level_codes),
            "reason": Column(reasons, codes),
        }
        return Prediction(table_of(sheet).name, sheet, added, int(priced.sum()))

    def score(self, sheets: list[Sheet], setting: Setting) -> list[Score]:
        scores = []
        for sheet in sheets:
            name, times_ns = table_of(sheet).name, _times_ns(sheet)
            batches, _, prices = _priced(sheet, setting)
            devices = sorted({batch.device.id for batch in batches})
            parts = {"all": np.arange(len(sheet))} | {
                device: np.concatenate([each.rows for each in batches if each.device.id == device])
                for device in (devices if len(devices) > 1 else ())
            }
            columns = np.array([times_ns, prices.estimate_ns, prices.upper_ns])
            scores += [
                score_of((name, device, TIME_COLUMN), *columns[:, rows])
                for device, rows in parts.items()
            ]
        return scores

    def fit(self, sheets: list[Sheet], folder: Path, setting: Setting) -> list[tuple[Fitted, str]]:
        parts: dict[str, list[tuple[Batch, Floats]]] = {}
        for sheet in sheets:
            table, times_ns = table_of(sheet), _times_ns(sheet)
            batches, refusals = batches_of(sheet, table, setting.registry)
            if len(rows := continued_rows(sheet, table)):
                cause = "only whole prompts and single new tokens can be fitted"
                refusals.append(Refusal(rows, "kv_tokens", cause, "remove the rows with a prefix"))
            if refusals:
                first = min(refusals, key=lambda each: each.rows[0])
                raise sheet.error(int(first.rows[0]), first.column, first.cause, first.fix)
            parts.setdefault(table.name, []).extend((each, times_ns[each.rows]) for each in batches)
        return [
            _fit(
                timed_rows(TABLES[name], parts[name]),
                folder,
                setting,
                _part(setting, at, len(parts)),
            )
            for at, name in enumerate(sorted(parts))
        ]


def _part(setting: Setting, index: int, parts: int) -> Progress:
    return lambda done, total: setting.progress(index * total + done, parts * total)


def _times_ns(sheet: Sheet) -> Floats:
    times_us = sheet.times(TIME_COLUMN)
    for row in np.flatnonzero((times_us < _SHORTEST_US) | (times_us > _LONGEST_US))[:1].tolist():
        cause = f"no kernel takes {times_us[row]:g} microseconds"
        raise sheet.error(row, TIME_COLUMN, cause, "give every time in microseconds")
    return times_us * 1000


def _priced(sheet: Sheet, setting: Setting) -> tuple[list[Batch], list[Refusal], Prices]:
    table = table_of(sheet)
    batches, refusals = batches_of(sheet, table, setting.registry)
    pricer = BatchPricer(KernelLibrary.of_tree(setting.tree, setting.registry), setting.alpha)
    prices, done = Prices.blank(len(sheet)), 0
    for batch in batches:
        pricer.price([batch], prices)
        done += len(batch.rows)
        setting.progress(done, len(sheet))
    if len(rows := continued_rows(sheet, table)):
        kv_tokens = np.zeros(len(sheet), np.int64)
        kv_tokens[rows] = sheet.numbers("kv_tokens")[rows]
        for batch in batches:
            _price_continued(batch, kv_tokens, prices, setting, pricer.library)
    return batches, refusals, prices


def _price_continued(
    batch: Batch, kv_tokens: Indices, prices: Prices, setting: Setting, library: KernelLibrary
) -> None:
    """Price the rows that have `kv_tokens` one at a time, as a plan would."""
    pricer = KernelPricer(library, batch.device, batch.engine, setting.alpha)
    for index in np.flatnonzero(kv_tokens[batch.rows]).tolist():
        row = batch.rows[index]
        call = replace(batch.row(index), kv_tokens=int(kv_tokens[row]), graph=False)
        try:
            price = pricer.price(call)
        except Overflow:
            prices.estimate_ns[row] = prices.level[row] = prices.basis[row] = 0
            continue
        prices.estimate_ns[row], prices.upper_ns[row] = price.estimate_ns, price.upper_ns
        prices.level[row], prices.basis[row] = price.level, BASES.index(price.basis)


def _fit(timed: Timed, folder: Path, setting: Setting, progress: Progress) -> tuple[Fitted, str]:
    name, registry = timed.table.name, setting.registry
    path = folder / file_name(name)
    before = read_calibration(path, name) if path.is_file() else None
    # Lean on the built-in curves alone: the team's own may have seen the left-out rows.
    fit = fit_table(timed, KernelLibrary.of_tree(Tree(), registry), progress)
    left_out = run_trials(timed, family_trials(timed, fit), registry)
    residuals = family_residuals(timed, left_out.estimate_ns, left_out.reach)
    series = replaced(before.series, fit.series) if before else fit.series

    def bound_of(values: tuple[int, ...]) -> tuple[int, float]:
        bound = conformal_bound(values, setting.alpha)
        return bound.residual, bound.level

    if before and len(series) > len(fit.series):
        # Earlier series stay, so the bound must still hold for them.
        for pool, values in before.residuals.items():
            residuals[pool] = max(values, residuals.get(pool, values), key=bound_of)
    estimate_ns = left_out.estimate_ns.astype(float)
    error = score_of((name, "all", TIME_COLUMN), timed.times_ns, estimate_ns, estimate_ns)
    level = bound_of(residuals["family"])[1] if residuals else None
    calibration = Calibration(SCHEMA, name, "met cost fit", residuals, series)
    fitted = Fitted(name, path.name, error.rows, len(fit.series), error.median_error, level)
    return fitted, calibration_text(calibration)
