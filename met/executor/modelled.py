"""A device modelled on the CPU: real arithmetic, behind a queue, a memory pool and faults."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from met.circuit import ops
from met.executor import checks
from met.executor.diagnostics import Scratch, plan_readback
from met.executor.kernels import table
from met.executor.kernels.context import Multiplier, OpContext, operand
from met.executor.protocol import (
    Call,
    DeviceError,
    Diagnosis,
    FaultStage,
    Profile,
    Snapshot,
    Stack,
    Unsupported,
    Value,
)
from met.executor.quantise import Array, Tensor, dequantise, round_float
from met.formats import Execution, ceil_div

_DIAGNOSTIC_BUDGET_BYTES = 16 << 20  # assumed, and far above what any circuit needs
_FAULT_FIX = "run again without the injected fault"


class _Allocator:
    """Allocations in the order that they were made. The oldest is evicted first."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._pinned: dict[int, tuple[Value, Any]] = {}
        self._evictable: dict[int, tuple[Value, Any]] = {}  # oldest first
        self._evicted: set[int] = set()
        self._made = self._used_bytes = self._pinned_bytes = 0
        self.segments = 0

    @property
    def live(self) -> int:
        return len(self._pinned) + len(self._evictable)

    @property
    def evictions(self) -> int:
        return len(self._evicted)

    def make_room(self, site: str, *sizes_bytes: int) -> None:
        """Evict until allocations of these sizes fit together. If they never could, evict none."""
        profile, wanted_bytes = self._profile, sum(sizes_bytes)
        if wanted_bytes > profile.resident_bytes - self._pinned_bytes:
            raise DeviceError(
                site,
                f"out of memory: {wanted_bytes:,} bytes do not fit beside the "
                f"{self._pinned_bytes:,} that are pinned, in {profile.resident_bytes:,}",
                "use a device with more memory, a smaller format or fewer tokens",
            )
        if max(sizes_bytes) > profile.binding_bytes:
            raise DeviceError(
                site,
                f"{max(sizes_bytes):,} bytes exceed the largest binding, {profile.binding_bytes:,}",
                "use fewer tokens, or a profile with a larger binding",
            )
        while self._used_bytes + wanted_bytes > profile.resident_bytes:
            oldest, _ = next(iter(self._evictable.values()))
            self.release(oldest)
            self._evicted.add(oldest.allocation)

    def allocate(
        self, site: str, data: Any, shape: tuple[int, ...], nbytes: int, *, pinned: bool = False
    ) -> Value:
        self.make_room(site, nbytes)
        self._made += 1
        value = Value(self._made, site, shape, nbytes, self._profile.tile_bytes)
        (self._pinned if pinned else self._evictable)[value.allocation] = (value, data)
        self._used_bytes += nbytes
        self._pinned_bytes += nbytes if pinned else 0
        self.segments += ceil_div(nbytes, value.tile_bytes)
        return value

    def data(self, value: Value) -> Any:
        entry = self._evictable.get(value.allocation) or self._pinned.get(value.allocation)
        if entry is None:
            fate = "evicted" if value.allocation in self._evicted else "released"
            raise DeviceError(
                value.site,
                f"its result, allocation {value.allocation}, was {fate}",
                "read it sooner, or use a device with more memory",
            )
        return entry[1]

    def release(self, value: Value) -> None:
        if self._pinned.pop(value.allocation, None):
            self._pinned_bytes -= value.nbytes
        elif not self._evictable.pop(value.allocation, None):
            return
        self._used_bytes -= value.nbytes


class ModelledExecutor:
    """A call is computed as it is accepted, so the queue only counts work, and holds none."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self._heap = _Allocator(profile)
        self._multiplier = Multiplier()
        self._counts: Counter[str] = Counter()
        self._probes: defaultdict[str, checks.SiteChecks] = defaultdict(checks.SiteChecks)
        self._scratch = Scratch()
        self._read: dict[int, Array | DeviceError] = {}

    def unsupported(self, op: ops.Op) -> Unsupported | None:
        reason = table.refusal(op)
        return Unsupported(reason) if reason else None

    def upload(
        self, site: str, data: Tensor | Stack, nbytes: int, execution: Execution = "native"
    ) -> Value:
        if isinstance(data, tuple):
            stack = tuple(operand(each, execution) for each in data)
            shape = (len(stack), *stack[0].shape)
            return self._heap.allocate(site, stack, shape, nbytes, pinned=True)
        return self._heap.allocate(site, operand(data, execution), data.shape, nbytes, pinned=True)

    def reserve(self, site: str, op: ops.Op, tokens: int) -> Value:
        cache = np.zeros(table.cache_shape(op, tokens), np.float32)
        nbytes = sum(each.token_bytes * tokens + each.state_bytes for each in op.caches())
        return self._heap.allocate(site, cache, cache.shape, nbytes, pinned=True)

    def submit(self, call: Call) -> tuple[Value, ...] | Unsupported:
        if refusal := self.unsupported(call.op):
            return refusal
        self._admit(call)
        if self._faults("execution", self._counts["accepted"]):
            self._empty_queue()
            raise DeviceError(call.site, "device lost during execution", _FAULT_FIX)
        results = self._execute(call)
        self._heap.make_room(call.site, *(each.nbytes for each in results))
        self._counts.update(accepted=1, queued=1, queued_bytes=call.queued_bytes)
        return tuple(self._heap.allocate(call.site, y, y.shape, y.nbytes) for y in results)

    def flush(self) -> int:
        self._counts["flushes"] += 1
        return self._empty_queue()

    def read(self, value: Value) -> Array:
        if value.allocation not in self._read:
            try:
                self._read[value.allocation] = self._transfer(value.site, self._heap.data(value))
            except DeviceError as error:
                self._counts["failed_reads"] += 1
                self._read[value.allocation] = error
        outcome = self._read[value.allocation]
        if isinstance(outcome, DeviceError):
            raise outcome
        return outcome

    def release(self, value: Value) -> None:
        self._heap.release(value)
        self._read.pop(value.allocation, None)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            **self._counts,
            segments=self._heap.segments,
            evictions=self._heap.evictions,
            live_allocations=self._heap.live,
            flops=self._multiplier.flops,
        )

    def diagnose(self) -> Diagnosis:
        probes = list(self._probes.values())
        shards = (probe.shard(id) for id, probe in enumerate(probes))
        plan = plan_readback(shards, len(checks.KINDS), _DIAGNOSTIC_BUDGET_BYTES, self._scratch)
        self._counts["diagnostic_readbacks"] += 1
        data = self._transfer("diagnostics", checks.pack(probes, plan))
        return Diagnosis(checks.unpack(data, plan, list(self._probes)), plan)

    def _admit(self, call: Call) -> None:
        profile, queued = self.profile, self._counts["queued"]
        if self._faults("submission", self._counts["accepted"]):
            raise DeviceError(call.site, "out of memory before submission", _FAULT_FIX)
        total_bytes = self._counts["queued_bytes"] + call.queued_bytes
        if queued >= profile.queue_depth:
            cause = f"the queue is full, at depth {profile.queue_depth}"
        elif total_bytes > profile.queue_bytes:
            cause = f"{total_bytes:,} bytes exceed the queue's byte budget, {profile.queue_bytes:,}"
        elif queued >= profile.deadline_ticks:
            cause = f"the submission would miss its deadline of {profile.deadline_ticks} ticks"
        else:
            return
        raise DeviceError(call.site, cause, "flush the queue first, or raise the profile's limit")

    def _execute(self, call: Call) -> tuple[Tensor, ...]:
        data = self._heap.data
        context = OpContext(
            call=call,
            inputs=tuple(data(each) if isinstance(each, Value) else each for each in call.inputs),
            weights=tuple(map(data, call.weights)),
            cache=data(call.cache) if call.cache else np.empty(0),
            multiplier=self._multiplier,
            probe=self._probes[call.site],
        )
        with np.errstate(all="ignore"):  # the probes report what NumPy would warn of
            results = table.KERNELS[type(call.op)](call.op, context)
        if isinstance(call.op, ops.View | ops.Quantise):
            return results
        return tuple(self._store(dequantise(each), context) for each in results)

    def _store(self, values: Array, context: OpContext) -> Array:
        call = context.call
        if values.dtype.kind != "f":
            return values
        positions = context.positions
        if not self._multiplier.fast:
            context.probe.check(values.reshape(len(positions), -1), call.format, positions)
        return round_float(values, call.format) if call.rounds else values

    def _transfer(self, site: str, data: Tensor) -> Array:
        self._counts["readbacks"] += 1
        if self._faults("readback", self._counts["readbacks"] - 1):
            raise DeviceError(site, "readback failed", _FAULT_FIX)
        # No op changes a result, so the host can share its memory.
        view = dequantise(data).view()
        view.flags.writeable = False
        return view

    def _faults(self, stage: FaultStage, done: int) -> bool:
        fault = self.profile.fault
        return fault is not None and fault.stage == stage and done >= fault.after

    def _empty_queue(self) -> int:
        del self._counts["queued_bytes"]
        return self._counts.pop("queued", 0)


class FastExecutor(ModelledExecutor):
    """This rounds to the same codes, does each product in one BLAS call, and skips the checks."""

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._multiplier = Multiplier(fast=True)
