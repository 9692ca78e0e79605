"""Build a `KernelIr`: bind names to registers, charge work to blocks, and emit instructions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil, fsum

from msgspec import Struct

from met.errors import MetError
from met.findings import Finding
from met.hardware.device import Device
from met.kernelsim.frontends.mlir import MlirFunction, MlirModule, MlirOp, MlirType
from met.kernelsim.frontends.overrides import Overrides, gives_scalars
from met.kernelsim.program import KernelOp, Loop, Priced, Scalar, Select
from met.kernelsim.scalars import Contents
from met.timeline.stream import COMPUTE, Task, TaskGroup, Work

_MATRIX_UNITS = ("mxu", "tensor")


class KernelJob(Struct, frozen=True):
    """A parsed dump, with what it is to be simulated for."""

    module: MlirModule
    functions: dict[str, MlirFunction]  # the kernel comes first
    args: dict[str, int]  # from --arg
    device: Device


class StraightLine:
    """Code with no branch. It takes as long as its busiest unit, plus its longest latency.

    A TPU issues to all its units at once. A GPU's warps overlap theirs only in part. The order
    within a dump's block is not the order of issue, as the compiler has yet to schedule it.
    """

    def __init__(self) -> None:
        self.busy_ns: defaultdict[str, float] = defaultdict(float)
        self.flops = self.padded_flops = 0
        self.place: Work | None = None  # its first matmul, else its first op
        self._latency_ns: dict[int, float] = {}  # by register: along its longest chain

    def chain(self, operands: Iterable[int], results: Iterable[int], latency_ns: float) -> None:
        """Note that `results` come `latency_ns` after the last of `operands`."""
        known = self._latency_ns
        if known:
            latency_ns += max([0.0, *(known[each] for each in operands if each in known)])
        if latency_ns:
            known.update(dict.fromkeys(results, latency_ns))

    def forget(self, register: int) -> None:
        self._latency_ns.pop(register, None)

    def priced(self, exposed_share: float) -> Priced | None:
        """`exposed_share` is how much of the other units' time the busiest does not hide."""
        if self.place is None or not any(self.busy_ns.values()):
            return None
        busiest = max(self.busy_ns, key=self.busy_ns.__getitem__)
        line, source = self.place.line, self.place.source
        units = tuple((unit, ns) for unit, ns in self.busy_ns.items() if ns)
        work = Work(f"{busiest} ops", line, source, self.flops, self.padded_flops, unit_ns=units)
        latency_ns = round(max(self._latency_ns.values(), default=0))
        others_ns = fsum(ns for unit, ns in units if unit != busiest)
        time_ns = ceil(self.busy_ns[busiest] + exposed_share * others_ns)
        tasks = [Task("block", COMPUTE, time_ns, (), latency_ns, work)]
        if latency_ns:
            tasks.append(Task("drain", COMPUTE, 0, ("block",), work=self.place))
        if any(self.busy_ns.get(unit) for unit in _MATRIX_UNITS):
            return Priced((TaskGroup("matmul", tuple(tasks), "matmul", line),))
        return Priced(tuple(tasks))


class ProgramBuilder:
    exposed_share = 0.0

    def __init__(self, job: KernelJob) -> None:
        self.module, self.functions, self.device = job.module, job.functions, job.device
        self.kernel = next(iter(job.functions.values()))
        self.overrides = Overrides(self.kernel, job.args)
        self.registers: list[Contents] = []
        self.scope: dict[str, int] = {}
        self.out: list[KernelOp] = []
        self.block = StraightLine()
        self.unknown_ops: Counter[str] = Counter()
        self.findings: list[Finding] = []
        self.peak_tflops = 0.0  # the fastest rate that any of its matmuls runs at
        self.zero, self.one = self.register(0), self.register(1)

    def register(self, value: Contents) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def read(self, op: MlirOp, names: Sequence[str] | None = None) -> list[int]:
        try:
            return [self.scope[name] for name in (op.operands if names is None else names)]
        except KeyError as error:
            raise MetError(
                f"{error.args[0]} is used and never defined",
                line=op.line,
                fix="dump or copy the file again: lines are missing",
            ) from None

    def define(self, op: MlirOp, registers: Sequence[int] | None = None) -> list[int]:
        """Bind an op's results: to `registers`, or as values known only at run time."""
        if registers is None and len(op.results) == 1 and not gives_scalars(op):
            # This is the fast path: nearly every op gives one vector, which no --arg can name.
            self.scope[op.results[0]] = register = self.register(op.results[0])
            return [register]
        if registers is None:
            named = gives_scalars(op)
            registers = [
                self.register(self.overrides.spelling(op, name) if named else name)
                for name in op.results
            ]
        for name, register in zip(op.results, registers, strict=True):
            given = self.overrides.results.get((op.line, name))
            self.scope[name] = register if given is None else self.register(given)
        return list(registers)

    def bind(self, op: MlirOp, register: int) -> None:
        self.define(op, [register])

    def scalar(self, operation: str, left: int, right: int) -> int:
        self.out.append(Scalar(result := self.register(0), operation, left, right))
        return result

    def choose(self, condition: int, chosen: int, otherwise: int) -> int:
        self.out.append(Select(result := self.register(0), condition, chosen, otherwise))
        return result

    def place(self, op: MlirOp, label: str = "") -> Work:
        return Work(label, op.line, self.module.source(op))

    def charge(self, op: MlirOp, unit: str, time_ns: float) -> None:
        self.block.place = self.block.place or self.place(op)
        self.block.busy_ns[unit] += time_ns

    def matmul_tflops(self, peak: str, operand: MlirType) -> float:
        """The device's peak rate. Operands of 32 bits run at half of it, on a TPU and as TF32."""
        tflops = self.device.roofline.tflops(peak) / (2 if operand.bits > 16 else 1)
        self.peak_tflops = max(self.peak_tflops, tflops)
        return tflops

    def charge_flops(self, op: MlirOp, flops: int, padded_flops: int) -> None:
        if not self.block.padded_flops:
            self.block.place = self.place(op)
        self.block.flops += flops
        self.block.padded_flops += padded_flops

    def emit(self, *instructions: KernelOp) -> None:
        """End the straight-line block, and add instructions after it."""
        if run := self.block.priced(self.exposed_share):
            self.out.append(run)
        self.block = StraightLine()
        self.out += instructions

    @contextmanager
    def nested(self) -> Iterator[list[KernelOp]]:
        """Collect what is emitted meanwhile, as the body of a loop or branch."""
        self.emit()
        outer, self.out = self.out, []
        yield self.out
        self.emit()
        self.out = outer

    def counting(
        self, name: str, index: int, bound: int, body: list[KernelOp], trip: str = "step"
    ) -> Loop:
        """A loop that takes `index` from 0 up to `bound`."""
        more, following = self.register(0), self.register(0)
        head = [Scalar(more, "lt", index, bound)]
        body = [*body, Scalar(following, "add", index, self.one)]
        return Loop(name, ((index, self.zero),), head, more, body, ((index, following),), 0, trip)
