"""Build a `Program`: bind names to registers, charge work to blocks, emit instructions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from met.errors import MetError
from met.kernelsim.frontends.block import StraightLine
from met.kernelsim.frontends.functions import Function
from met.kernelsim.frontends.mlir import Module, Op
from met.kernelsim.frontends.overrides import Overrides, gives_scalars
from met.kernelsim.program import Instruction, Loop, Scalar, Select
from met.kernelsim.scalars import Value
from met.timeline.stream import Work


class Builder:
    def __init__(self, module: Module, functions: dict[str, Function], args: dict[str, int]):
        self.module, self.functions = module, functions
        self.kernel = next(iter(functions.values()))
        self.overrides = Overrides(self.kernel, args)
        self.registers: list[Value] = []
        self.scope: dict[str, int] = {}
        self.out: list[Instruction] = []
        self.block = StraightLine()
        self.unknown_ops: Counter[str] = Counter()
        self.notes: dict[str, None] = {}
        self.peak_tflops = 0.0  # the fastest rate that any of its matmuls runs at
        self.zero, self.one = self.register(0), self.register(1)

    def register(self, value: Value) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def read(self, op: Op, names: Sequence[str] | None = None) -> list[int]:
        try:
            return [self.scope[name] for name in (op.operands if names is None else names)]
        except KeyError as error:
            raise MetError(
                f"{error.args[0]} is used and never defined",
                line=op.line,
                fix="dump or copy the file again: lines are missing",
            ) from None

    def define(self, op: Op, registers: Sequence[int] | None = None) -> list[int]:
        """Bind an op's results: to `registers`, or as values known only at run time."""
        if registers is None and len(op.results) == 1 and not gives_scalars(op):
            # Nearly every op of a large dump: one vector, which no --arg can name.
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

    def bind(self, op: Op, register: int) -> None:
        self.define(op, [register])

    def scalar(self, operation: str, left: int, right: int) -> int:
        self.out.append(Scalar(result := self.register(0), operation, left, right))
        return result

    def choose(self, condition: int, chosen: int, otherwise: int) -> int:
        self.out.append(Select(result := self.register(0), condition, chosen, otherwise))
        return result

    def place(self, op: Op, label: str = "") -> Work:
        return Work(label, op.line, self.module.source(op))

    def charge(self, op: Op, unit: str, time_ns: float) -> None:
        self.block.place = self.block.place or self.place(op)
        self.block.busy_ns[unit] += time_ns

    def charge_flops(self, op: Op, flops: int, padded_flops: int) -> None:
        if not self.block.padded_flops:
            self.block.place = self.place(op)
        self.block.flops += flops
        self.block.padded_flops += padded_flops

    def emit(self, *instructions: Instruction) -> None:
        """End the straight-line block, and add instructions after it."""
        if run := self.block.priced():
            self.out.append(run)
        self.block = StraightLine()
        self.out += instructions

    @contextmanager
    def nested(self) -> Iterator[list[Instruction]]:
        """Collect what is emitted meanwhile, as the body of a loop or branch."""
        self.emit()
        outer, self.out = self.out, []
        yield self.out
        self.emit()
        self.out = outer

    def counting(
        self, name: str, index: int, bound: int, body: list[Instruction], trip: str = "step"
    ) -> Loop:
        """A loop that takes `index` from 0 up to `bound`."""
        more, following = self.register(0), self.register(0)
        head = [Scalar(more, "lt", index, bound)]
        body = [*body, Scalar(following, "add", index, self.one)]
        return Loop(name, ((index, self.zero),), head, more, body, ((index, following),), 0, trip)
