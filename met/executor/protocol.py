"""What an executor is: a device that holds values and runs ops on them, found by name."""

from collections.abc import Callable
from typing import Literal, Protocol

from msgspec import Struct

from met.circuit import ops
from met.errors import MetError, suggest
from met.executor.checks import Anomaly
from met.executor.diagnostics import ReadbackPlan
from met.executor.quantise import Array, Tensor
from met.formats import Execution
from met.hardware.device import Device

ENTRY_POINTS = "met.executors"
FaultStage = Literal["submission", "execution", "readback"]
Stack = tuple[Tensor, ...]  # one weight of every expert


class Fault(Struct, frozen=True):
    stage: FaultStage
    after: int = 0  # submissions, or for a readback fault readbacks, that succeed first


class Profile(Struct, frozen=True):
    queue_depth: int
    queue_bytes: int
    deadline_ticks: int  # a submission takes a tick, and waits one for each that is queued
    resident_bytes: int
    tile_bytes: int
    binding_bytes: int  # the largest single value
    fault: Fault | None = None


def device_profile(device: Device, fault: Fault | None = None) -> Profile:
    """Memory is the device's own. The queue's depth and deadline are assumed round figures."""
    memory_bytes = device.memory_bytes
    return Profile(
        queue_depth=1024,
        queue_bytes=memory_bytes,
        deadline_ticks=1024,
        resident_bytes=memory_bytes,
        tile_bytes=2 << 20,  # a GPU's large page
        binding_bytes=memory_bytes,
        fault=fault,
    )


class Segment(Struct, frozen=True):
    offset_bytes: int
    bytes: int


class Value(Struct, frozen=True):
    """A handle to one allocation on the device."""

    allocation: int
    site: str  # what made it
    shape: tuple[int, ...]
    nbytes: int
    tile_bytes: int

    @property
    def segments(self) -> tuple[Segment, ...]:
        offsets = range(0, self.nbytes, self.tile_bytes)
        return tuple(Segment(at, min(self.tile_bytes, self.nbytes - at)) for at in offsets)


class LastRow(ops.View, frozen=True):
    """The newest token's row: all that the head needs to pick the next one."""


class Call(Struct, frozen=True):
    """One op on one sequence's rows. An input is a resident value, or an array from the host."""

    site: str
    op: ops.Op
    inputs: tuple[Value | Array, ...]
    widths: tuple[int, ...] = ()  # of its float32 outputs; else one output like the first input
    weights: tuple[Value, ...] = ()
    cache: Value | None = None
    position: int = 0  # of the first row
    execution: Execution = "native"
    format: str = "fp32"  # of its outputs: they are checked against it, and quantised to it
    rounds: bool = False  # whether a 16-bit `format` is applied too
    input_scale: float = 0.0  # the checkpoint's own scale for a `Quantise`

    @property
    def queued_bytes(self) -> int:
        """The bytes of its inputs and its outputs together."""
        first = self.inputs[0]
        output_bytes = 4 * first.shape[0] * sum(self.widths) or first.nbytes
        return sum(each.nbytes for each in self.inputs) + output_bytes


class Unsupported(Struct, frozen=True):
    reason: str


class Snapshot(Struct, frozen=True):
    accepted: int = 0
    queued: int = 0
    queued_bytes: int = 0
    readbacks: int = 0
    diagnostic_readbacks: int = 0  # among `readbacks`
    segments: int = 0  # of every allocation so far
    evictions: int = 0
    live_allocations: int = 0
    failed_reads: int = 0
    flushes: int = 0
    flops: int = 0


class Diagnosis(Struct, frozen=True):
    findings: tuple[Anomaly, ...]
    plan: ReadbackPlan


class DeviceError(MetError):
    """The device refused a request, or failed, at a site."""

    def __init__(self, site: str, cause: str, fix: str) -> None:
        super().__init__(cause, field=site, fix=fix)


class Executor(Protocol):
    profile: Profile

    def unsupported(self, op: ops.Op) -> Unsupported | None:
        """Why it cannot run this op, if it cannot."""

    def upload(
        self, site: str, data: Tensor | Stack, nbytes: int, execution: Execution = "native"
    ) -> Value:
        """Pin a weight, which takes `nbytes` on the device."""

    def reserve(self, site: str, op: ops.Op, tokens: int) -> Value:
        """Pin an empty cache for one sequence of up to `tokens`."""

    def submit(self, call: Call) -> tuple[Value, ...] | Unsupported:
        """Queue an op. Its results stay on the device."""

    def flush(self) -> int:
        """Empty the queue, and say how many submissions it held."""

    def read(self, value: Value) -> Array: ...

    def release(self, value: Value) -> None: ...

    def snapshot(self) -> Snapshot: ...

    def diagnose(self) -> Diagnosis:
        """Read back what every op's checks have found so far, in one transfer."""


def find_executor(name: str) -> Callable[[Profile], Executor]:
    from importlib.metadata import entry_points

    known = entry_points(group=ENTRY_POINTS)
    if name not in known.names:
        fix = suggest(name, sorted(known.names)) if known else "install met with pip"
        raise MetError(f"there is no executor {name!r}", fix=fix)
    make: Callable[[Profile], Executor] = known[name].load()
    return make
