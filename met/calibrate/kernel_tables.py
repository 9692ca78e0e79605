"""Predict, score and fit tables of kernel timings."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from met.calibrate.kernel_batch import ROW_BASES, BatchPricer, RowPrices
from met.calibrate.kernel_fit import TimedRows, fit_table, timed_rows
from met.calibrate.kernel_trials import family_residuals, family_trials, run_trials
from met.calibrate.outcomes import Fitted, Notes, Prediction, Score, score_of, scores_by_device
from met.cost import calibration
from met.cost.conformal import conformal_bound
from met.cost.fixed import Overflow
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_pricer import KernelPricer
from met.cost.kernel_tables import TABLES
from met.engines.load import list_engines
from met.measurements import kernel_rows
from met.measurements.kernel_rows import TIME_COLUMN, KernelBatch, RefusedRows, table_of
from met.measurements.timings import Column, Floats, Indices, Sheet
from met.progress import Progress
from met.tree import Tree
from met.workspace import Workspace

_OVERFLOW = "it would take more than 39 hours, the longest time that can be priced"


class KernelTables:
    def __init__(
        self, workspace: Workspace, alpha: float, progress: Progress, notes: Notes
    ) -> None:
        self._alpha, self._progress, self._notes = alpha, progress, notes
        self._engines = {name.partition("@")[0] for name in list_engines(workspace.tree)}
        self._registry, self._library = workspace.registry, workspace.library

    def predict(self, sheet: Sheet) -> Prediction:
        _, refusals, prices = self._price(sheet)
        priced = prices.estimate_ns > 0
        reasons, codes = ["", _OVERFLOW], np.where(priced, 0, 1)
        for refusal in refusals:
            codes[refusal.rows] = len(reasons)
            reasons.append(f"{refusal.column}: {refusal.cause}. Fix: {refusal.fix}")
        levels, level_codes = np.unique(prices.level, return_inverse=True)
        added: dict[str, Column | Floats] = {
            "estimate_us": np.where(priced, prices.estimate_ns / 1000, np.nan),
            "upper_us": np.where(priced, prices.upper_ns / 1000, np.nan),
            "basis": Column(list(ROW_BASES), prices.basis),
            "bound_level": Column([f"{level:g}" if level else "" for level in levels], level_codes),
            "reason": Column(reasons, codes),
        }
        return Prediction(table_of(sheet).name, sheet, added, int(priced.sum()))

    def score(self, sheets: list[Sheet]) -> Iterator[Score]:
        for sheet in sheets:
            name, measured_ns = table_of(sheet).name, kernel_rows.kernel_times_ns(sheet)
            batches, refusals, prices = self._price(sheet)
            self._notes.skipped(
                [sheet.error(int(one.rows[0]), one.column, one.cause, one.fix) for one in refusals]
            )
            devices = kernel_rows.label_rows(batches, len(sheet), lambda batch: batch.device.id)
            times_ns = np.array([measured_ns, prices.estimate_ns, prices.upper_ns])
            yield from scores_by_device(times_ns, name, TIME_COLUMN, devices)

    def fit(self, sheets: list[Sheet], folder: Path) -> Iterator[tuple[Fitted, str]]:
        """Each file to write in `folder`, with its text."""
        parts: dict[str, list[tuple[KernelBatch, Floats]]] = {}
        for sheet in sheets:
            batches = kernel_rows.timed_batches(sheet, self._registry, self._engines)
            parts.setdefault(table_of(sheet).name, []).extend(batches)
        for index, name in enumerate(sorted(parts)):
            yield self._fit_table(timed_rows(TABLES[name], parts[name]), folder, index, len(parts))

    def _price(self, sheet: Sheet) -> tuple[list[KernelBatch], list[RefusedRows], RowPrices]:
        table = table_of(sheet)
        batches, refusals = kernel_rows.batches_of(sheet, table, self._registry, self._engines)
        pricer = BatchPricer(self._library, self._alpha)
        prices, done = RowPrices.blank(len(sheet)), 0
        for batch in batches:
            pricer.price([batch], prices)
            done += len(batch.rows)
            self._progress(done, len(sheet))
        if len(rows := kernel_rows.continued_rows(sheet, table)):
            kv_tokens = np.zeros(len(sheet), np.int64)
            kv_tokens[rows] = sheet.numbers("kv_tokens")[rows]
            for batch in batches:
                self._price_continued(batch, kv_tokens, prices)
        return batches, refusals, prices

    def _price_continued(self, batch: KernelBatch, kv_tokens: Indices, prices: RowPrices) -> None:
        """Price the rows that follow a cached prefix one at a time, as a plan would."""
        pricer = KernelPricer(self._library, batch.device, batch.engine, self._alpha)
        for index in np.flatnonzero(kv_tokens[batch.rows]).tolist():
            row = batch.rows[index]
            call = replace(batch.row(index), kv_tokens=int(kv_tokens[row]), graph=False)
            try:
                price = pricer.price(call)
            except Overflow:
                prices.estimate_ns[row] = prices.level[row] = prices.basis[row] = 0
                continue
            prices.estimate_ns[row], prices.upper_ns[row] = price.estimate_ns, price.upper_ns
            prices.level[row], prices.basis[row] = price.level, ROW_BASES.index(price.basis)

    def _fit_table(
        self, timed: TimedRows, folder: Path, tables_done: int, tables: int
    ) -> tuple[Fitted, str]:
        def progress(done: int, total: int) -> None:
            self._progress(tables_done * total + done, tables * total)

        def bound_of(ratios: tuple[int, ...]) -> tuple[int, float]:
            bound = conformal_bound(ratios, self._alpha)
            return bound.residual, bound.level

        name = timed.table.name
        path = folder / calibration.file_name(name)
        before = calibration.read_calibration(path, name) if path.is_file() else None
        # Start from the built-in curves alone: the team's own may have seen the left-out rows.
        fit = fit_table(timed, KernelLibrary.of_tree(Tree(), self._registry), progress)
        left_out = run_trials(timed, family_trials(timed, fit), self._registry)
        residuals = family_residuals(timed, left_out.estimate_ns, left_out.reach)
        series = calibration.replaced(before.series, fit.series) if before else fit.series
        if before and len(series) > len(fit.series):
            # Earlier series stay, so the bound must still hold for them.
            for pool, ratios in before.residuals.items():
                residuals[pool] = max(ratios, residuals.get(pool, ratios), key=bound_of)
        score = score_of(np.array([timed.times_ns, left_out.estimate_ns, left_out.upper_ns]))
        fitted = Fitted(
            table=name,
            file=path.name,
            rows=score.rows,
            series=len(fit.series),
            left_out_error=score.median_error,
            bound_level=bound_of(residuals["family"])[1] if residuals else None,
        )
        stored = calibration.Calibration(
            calibration.SCHEMA, name, "met cost fit", residuals, series
        )
        return fitted, calibration.calibration_text(stored)
