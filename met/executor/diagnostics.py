"""Lay out a device's diagnostic records for one compact readback. No backend is assumed."""

from collections.abc import Iterable

from msgspec import Struct

from met.errors import MetError

MAX_BASIS_POINTS = 2**32 - 1


class Shard(Struct, frozen=True):
    """One producer of records, such as an op that checks its output."""

    id: int
    candidates: int  # items checked
    emitted: int
    item_bytes: int
    record_bytes: int
    counter_bytes: int
    severity_mask: int


class Range(Struct, frozen=True):
    """Where one shard's records lie in the compact buffer."""

    shard: int
    offset_bytes: int
    records: int
    bytes: int


class ReadbackPlan(Struct, frozen=True):
    ranges: tuple[Range, ...]
    counter_bytes: int
    compact_bytes: int
    host_bytes: int
    raw_bytes: int  # what reading every candidate back would take
    avoided_bytes: int
    host_to_raw_basis_points: int
    overflow_records: int
    overflowed: bool
    needs_prefix_scan: bool
    final_readback_only: bool = True


class DuplicateShard(MetError):
    def __init__(self, shard: Shard) -> None:
        super().__init__(f"diagnostic shard {shard.id} is given twice", fix="give each its own id")


class TooManyEmitted(MetError):
    def __init__(self, shard: Shard) -> None:
        super().__init__(
            f"diagnostic shard {shard.id} emitted {shard.emitted} records "
            f"from {shard.candidates} candidates",
            fix="emit at most one record for each candidate",
        )


class MissingSeverity(MetError):
    def __init__(self, shard: Shard) -> None:
        super().__init__(
            f"diagnostic shard {shard.id} emitted {shard.emitted} records with no severity mask",
            fix="set a bit of the mask for each kind of record",
        )


class InvalidSize(MetError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is out of range", fix="give counts from 0 and sizes from 1")


class OverBudget(MetError):
    def __init__(self, host_bytes: int, budget_bytes: int) -> None:
        super().__init__(
            f"the diagnostics take {host_bytes} bytes, over the budget of {budget_bytes}",
            fix="lower the record cap, or raise the budget",
        )


class Scratch:
    """Working storage that any number of plans may share, one after another."""

    def __init__(self) -> None:
        self.shards: dict[int, Shard] = {}
        self.ranges: list[Range] = []


def plan_readback(
    shards: Iterable[Shard], record_cap: int, budget_bytes: int, scratch: Scratch | None = None
) -> ReadbackPlan:
    """Keep up to `record_cap` records of each shard. The budget covers all that the host reads."""
    if record_cap < 1:
        raise InvalidSize(f"the record cap of {record_cap}")
    scratch = scratch or Scratch()
    scratch.shards.clear()
    scratch.ranges.clear()
    for shard in shards:
        _check(shard, scratch)
        scratch.shards[shard.id] = shard
    counter_bytes = compact_bytes = raw_bytes = overflow_records = 0
    for _, shard in sorted(scratch.shards.items()):
        records = min(shard.emitted, record_cap)
        if records:
            size_bytes = records * shard.record_bytes
            scratch.ranges.append(Range(shard.id, compact_bytes, records, size_bytes))
            compact_bytes += size_bytes
        counter_bytes += shard.counter_bytes
        raw_bytes += shard.candidates * shard.item_bytes
        overflow_records += shard.emitted - records
    host_bytes = counter_bytes + compact_bytes
    if host_bytes > budget_bytes:
        raise OverBudget(host_bytes, budget_bytes)
    return ReadbackPlan(
        ranges=tuple(scratch.ranges),
        counter_bytes=counter_bytes,
        compact_bytes=compact_bytes,
        host_bytes=host_bytes,
        raw_bytes=raw_bytes,
        avoided_bytes=max(raw_bytes - host_bytes, 0),
        host_to_raw_basis_points=_basis_points(host_bytes, raw_bytes),
        overflow_records=overflow_records,
        overflowed=overflow_records > 0,
        needs_prefix_scan=len(scratch.ranges) > 1,
    )


def _check(shard: Shard, scratch: Scratch) -> None:
    sizes = (shard.item_bytes, shard.record_bytes, shard.counter_bytes)
    if min(shard.candidates, shard.emitted, shard.severity_mask) < 0 or min(sizes) < 1:
        raise InvalidSize(f"a count or size of diagnostic shard {shard.id}")
    if shard.id in scratch.shards:
        raise DuplicateShard(shard)
    if shard.emitted > shard.candidates:
        raise TooManyEmitted(shard)
    if shard.emitted and not shard.severity_mask:
        raise MissingSeverity(shard)


def _basis_points(part: int, whole: int) -> int:
    if not whole:
        return MAX_BASIS_POINTS if part else 0
    return min(part * 10_000 // whole, MAX_BASIS_POINTS)


class CudaDiagnostics:
    """The plan in CUDA's words. Every decision is `plan_readback`'s."""

    def __init__(self) -> None:
        self._scratch = Scratch()

    def plan(self, shards: Iterable[Shard], record_cap: int, budget_bytes: int) -> ReadbackPlan:
        return plan_readback(shards, record_cap, budget_bytes, self._scratch)

    @staticmethod
    def calls(plan: ReadbackPlan) -> list[str]:
        """What a CUDA backend enqueues after its last op."""
        scan = f"cub::DeviceScan::ExclusiveSum({len(plan.ranges)} ranges)"
        copy = f"cudaMemcpyAsync({plan.host_bytes} bytes, cudaMemcpyDeviceToHost)"
        return [scan, copy] if plan.needs_prefix_scan else [copy]
