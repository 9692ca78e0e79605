"""Price a table's rows as they were timed, a batch at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec import Struct

from met.calibrate.curve_fit import ARRAY_ARITHMETIC
from met.cost.borrowing import FittedCurves, SeriesQuery
from met.cost.fixed import LONGEST_NS, multiply_ns
from met.cost.kernel_call import BASES
from met.cost.kernel_library import EXTRAPOLATED, FittedRange, KernelLibrary
from met.cost.kernel_model import KernelModel, lane_of
from met.cost.kernel_tables import COMMUNICATION, TABLES
from met.cost.physics import NETWORK_NS, rates_of
from met.measurements.kernel_rows import KernelBatch
from met.measurements.timings import Floats, Indices

ROW_BASES = ("", *BASES)  # a row with no price has the blank one
_CHUNK_ROWS = 8192  # chosen by hand, so that the circuit's arrays stay in the CPU's cache


class RowPrices(Struct, frozen=True):
    """Each array has one entry for each row of a table. A row with no price has zeros."""

    estimate_ns: Indices
    upper_ns: Indices
    level: Floats
    basis: Indices  # an index into ROW_BASES
    reach: Indices

    @classmethod
    def blank(cls, rows: int) -> "RowPrices":
        estimate_ns, upper_ns, basis, reach = np.zeros((4, rows), np.int64)
        return cls(estimate_ns, upper_ns, np.zeros(rows), basis, reach)


class BatchPricer:
    def __init__(self, library: KernelLibrary, alpha: float) -> None:
        self.library, self.alpha = library, alpha

    def price(self, batches: Iterable[KernelBatch], prices: RowPrices) -> None:
        """Fill in the batches' rows of `prices`. A row whose time overflows is left blank."""
        for batch in batches:
            table = TABLES[batch.call.table]
            query = SeriesQuery(batch.device, batch.engine, batch.call, planned=False)
            sources = self.library.sources(table, query)
            # With no kernel named, a row takes the one that was timed at shapes like its own.
            distances = [FittedRange(table, source).distance(batch.call) for source in sources]
            nearest = np.argmin(distances, axis=0)
            for index, source in enumerate(sources):
                if len(rows := np.flatnonzero(nearest == index)):
                    model = KernelModel(table, source.coefficients, ARRAY_ARITHMETIC)
                    for start in range(0, len(rows), _CHUNK_ROWS):
                        chunk = batch.only(rows[start : start + _CHUNK_ROWS])
                        self._price_chunk(chunk, source, model, prices)

    def _price_chunk(
        self, batch: KernelBatch, source: FittedCurves, model: KernelModel, prices: RowPrices
    ) -> None:
        table, call = model.table, batch.call
        rates = rates_of(batch.device)
        terms, axes = table.work(call, rates)
        base_ns, factor = model.base_and_factor(terms, axes, lane_of(call))
        estimate_ns = _scaled(base_ns, factor)
        if "device" in source.pools and table.streamed is not None:
            # Curves from another device ignore this one's L2. Data of over twice its size
            # (an assumed factor) must stream from DRAM, which sets a floor on the time.
            streamed_ns = np.minimum(terms[table.streamed], LONGEST_NS)
            cold = streamed_ns * rates.dram_bytes > 2 * rates.l2_bytes
            estimate_ns = np.maximum(estimate_ns, np.where(cold, streamed_ns, 0).astype(np.int64))
        reach = FittedRange(table, source).reach(call)
        if table.name in COMMUNICATION and call.gpus > batch.device.gpus_per_node:
            estimate_ns += NETWORK_NS
            reach[:] = EXTRAPOLATED
        margins = [
            self.library.margin(table.name, source, distance, self.alpha)
            for distance in range(EXTRAPOLATED + 1)
        ]
        upper_ns = _scaled(estimate_ns, np.array([margin.residual for margin in margins])[reach])
        priced = upper_ns <= LONGEST_NS
        rows, reach = batch.rows[priced], reach[priced]
        prices.estimate_ns[rows], prices.upper_ns[rows] = estimate_ns[priced], upper_ns[priced]
        prices.level[rows] = np.array([margin.level for margin in margins])[reach]
        prices.reach[rows] = reach
        basis = ROW_BASES.index("measured" if source.measured else "borrowed")
        prices.basis[rows] = np.where(reach == EXTRAPOLATED, ROW_BASES.index("extrapolated"), basis)


def _scaled(time_ns: Any, factor: Any) -> Indices:
    """Multiply by a 16.16 factor. A product past the longest time saturates and never wraps."""
    scaled_ns = multiply_ns(np.minimum(time_ns, LONGEST_NS).astype(np.int64), factor)
    return np.where(np.maximum(time_ns, scaled_ns) > LONGEST_NS, LONGEST_NS + 1, scaled_ns)
