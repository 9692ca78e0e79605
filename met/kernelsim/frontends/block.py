"""Price straight-line code: as long as its busiest unit, then a stall for its longest latency.

A TPU issues to all its units at once, and a GPU's warps keep theirs busy side by side. The order
within a dump's block is not the order of issue, since the compiler has yet to schedule it.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import ceil

from met.kernelsim.program import Run
from met.timeline.stream import COMPUTE, Group, Task, Work

_MATRIX_UNITS = ("mxu", "tensor")


class StraightLine:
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
        for each in results if latency_ns else ():
            known[each] = latency_ns

    def forget(self, register: int) -> None:
        self._latency_ns.pop(register, None)

    def priced(self) -> Run | None:
        if self.place is None or not any(self.busy_ns.values()):
            return None
        busiest = max(self.busy_ns, key=self.busy_ns.__getitem__)
        line, source = self.place.line, self.place.source
        units = tuple((unit, ns) for unit, ns in self.busy_ns.items() if ns)
        work = Work(f"{busiest} ops", line, source, self.flops, self.padded_flops, unit_ns=units)
        latency_ns = round(max(self._latency_ns.values(), default=0))
        tasks = [Task("block", COMPUTE, ceil(self.busy_ns[busiest]), (), latency_ns, work)]
        if latency_ns:
            tasks.append(Task("drain", COMPUTE, 0, ("block",), work=self.place))
        if any(self.busy_ns.get(unit) for unit in _MATRIX_UNITS):
            return Run((Group("matmul", tuple(tasks), "matmul", line),))
        return Run(tuple(tasks))
