"""The device's side of diagnostics: count odd values, and pack the counts for one readback."""

from functools import cache
from typing import Literal, get_args

import ml_dtypes
import numpy as np
from msgspec import Struct

from met.executor.diagnostics import ReadbackPlan, Shard
from met.executor.quantise import ELEMENTS, FLOATS, Array, Quantised, to_float32
from met.formats import parse_format

AnomalyKind = Literal["nan", "infinity", "saturation", "underflow"]
# Worst first. A kind's index is its bit in a severity mask.
KINDS: tuple[AnomalyKind, ...] = get_args(AnomalyKind)
COUNTER = np.dtype([("candidates", "<u8"), ("emitted", "<u4"), ("severity_mask", "<u4")])
RECORD = np.dtype([("count", "<u8"), ("first_token", "<u4"), ("kind", "<u4")])


class Anomaly(Struct, frozen=True):
    site: str
    kind: AnomalyKind
    count: int
    checked: int  # values that the site checked
    first_token: int  # the position at which it was first seen


class SiteChecks:
    """One site's counters over a whole run. It emits a record for each kind that it sees."""

    def __init__(self) -> None:
        self.candidates = 0
        self.records: dict[AnomalyKind, tuple[int, int]] = {}  # the count, and the first position

    def check(self, values: Array, format: str, positions: Array) -> None:
        """Check float32 values against the range of the type that a GPU would store them in."""
        self.candidates += values.size
        rounds_to_zero, overflows = _limits(format)
        sizes = np.abs(values)
        if not sizes.max() < overflows:  # also true of a NaN
            self._check_finite(values, positions)
            self._count("saturation", (sizes >= overflows) & np.isfinite(sizes), positions)
        if not sizes.min() > rounds_to_zero:
            self._count("underflow", (sizes <= rounds_to_zero) & (sizes > 0), positions)

    def check_rounding(
        self, values: Array, rounded: Quantised, units: Array, positions: Array
    ) -> None:
        """Count the values that a quantiser clipped, or flushed to zero."""
        self.candidates += values.size
        self._check_finite(values, positions)
        limit = ELEMENTS[parse_format(rounded.format).element].saturates_above
        sound = np.isfinite(values) & np.isfinite(rounded.scales).all(axis=1, keepdims=True)
        self._count("saturation", sound & (np.abs(units) > limit), positions)
        flushed = (to_float32(rounded.codes) == 0) & (values != 0)
        self._count("underflow", sound & flushed, positions)

    def shard(self, id: int) -> Shard:
        mask = sum(1 << KINDS.index(kind) for kind in self.records)
        sizes = (FLOATS["fp32"].itemsize, RECORD.itemsize, COUNTER.itemsize)
        return Shard(id, self.candidates, len(self.records), *sizes, mask)

    def _check_finite(self, values: Array, positions: Array) -> None:
        self._count("nan", np.isnan(values), positions)
        self._count("infinity", np.isinf(values), positions)

    def _count(self, kind: AnomalyKind, found: Array, positions: Array) -> None:
        if count := int(np.count_nonzero(found)):
            here = int(positions[found.any(axis=1)].min())
            before, first = self.records.get(kind, (0, here))
            self.records[kind] = (before + count, min(first, here))


@cache
def _limits(format: str) -> tuple[np.float32, np.float32]:
    """The magnitudes up to which rounding gives zero, and from which it gives infinity."""
    info = ml_dtypes.finfo(FLOATS[format])  # type: ignore[no-untyped-call]
    half_step = 2.0 ** (info.maxexp - info.nmant - 2)
    with np.errstate(all="ignore"):
        smallest, largest = float(info.smallest_subnormal), float(info.max)
        return np.float32(smallest / 2), np.float32(largest + half_step)


def pack(probes: list[SiteChecks], plan: ReadbackPlan) -> Array:
    """The bytes that the host reads: every shard's counters, then the planned ranges."""
    shards = [probe.shard(id) for id, probe in enumerate(probes)]
    counters = [(each.candidates, each.emitted, each.severity_mask) for each in shards]
    records = []
    for span in plan.ranges:
        seen = probes[span.shard].records
        worst_first = [(*seen[kind], bit) for bit, kind in enumerate(KINDS) if kind in seen]
        records += worst_first[: span.records]
    data = np.array(counters, COUNTER).tobytes() + np.array(records, RECORD).tobytes()
    return np.frombuffer(data, np.uint8)


def unpack(data: Array, plan: ReadbackPlan, sites: list[str]) -> tuple[Anomaly, ...]:
    """The worst kind first, and within a kind in the order that the sites ran."""
    counters = data[: plan.counter_bytes].view(COUNTER)
    findings = []
    for span in plan.ranges:
        start = plan.counter_bytes + span.offset_bytes
        checked = int(counters[span.shard]["candidates"])
        for count, first_token, bit in data[start : start + span.bytes].view(RECORD).tolist():
            findings.append(Anomaly(sites[span.shard], KINDS[bit], count, checked, first_token))
    return tuple(sorted(findings, key=lambda finding: KINDS.index(finding.kind)))
