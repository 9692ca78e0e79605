"""Resolve a program into the tasks that it issues, with each loop's period written once.

Trips are run until the latest stretch looks like the one before it. That is only a hint. The next
stretch is then run with drifting scalars (see `scalars`), which proves how many more will issue
the same tasks, so a branch taken on one trip in a billion is still taken on exactly that trip.
"""

from collections import Counter
from itertools import zip_longest

from msgspec import Struct

from met.errors import MetError
from met.kernelsim.machine import MAX_PERIODIC_DEPTH, Machine
from met.kernelsim.program import KernelIr, Loop, prune
from met.kernelsim.scalars import Contents, Guards, add, drifting, later, now
from met.timeline.stream import Item, Repeat, TaskGroup

MAX_PERIOD_STRETCHES = 64
MAX_TRIPS = 1 << 63


class Resolved(Struct, frozen=True):
    items: list[Item]
    notes: tuple[str, ...]
    unawaited: int  # copies still in flight at the end


def resolve(program: KernelIr) -> Resolved:
    pruned = prune(program)
    machine = Machine(pruned, _run_loop)
    items: list[Item] = []
    machine.run(pruned.body, items)
    return Resolved(items, tuple(machine.notes), machine.channels.in_flight)


def _run_loop(machine: Machine, loop: Loop) -> tuple[int, list[Item]]:
    run = _LoopRun(machine, loop)
    items: list[Item] = []
    run.advance(MAX_TRIPS, items)
    if not run.ended:
        raise MetError("this loop never ends", line=loop.line, fix="check its step and each --arg")
    return run.trips, items


class _Stretch(Struct, frozen=True):
    """The state after a stretch: one trip, or one skip."""

    signature: int  # a hash of what the stretch did, and of the state's shape
    trips: int
    values: list[Contents]


class _LoopRun:
    def __init__(self, machine: Machine, loop: Loop) -> None:
        self.machine, self.loop = machine, loop
        self.trips = 0
        self.ended = False

    def advance(self, trips: int, items: list[Item]) -> list[_Stretch]:
        """Run that many trips, or to the loop's end, and return the latest marks."""
        stop = self.trips + trips
        marks: list[_Stretch] = []
        failures: Counter[int] = Counter()
        self._mark(marks, self.trips, self.machine.executed)
        while self.trips < stop and not self.ended:
            del marks[: -2 * MAX_PERIOD_STRETCHES]
            began, executed = self.trips, self.machine.executed
            # Most loops repeat from their second trip on, and a wrong guess costs little.
            stretches = 1 if len(marks) == 2 else _likely_period(marks, failures)
            past = marks[-1 - stretches] if stretches else None
            if past is None or 2 * (began - past.trips) > stop - began:
                self._trip(items)
            elif (unskipped := self._probe(past, stop, items)) is not None:
                failures[stretches] += 1
                marks += unskipped[1:]
                continue
            self._mark(marks, began, executed)
        return marks

    def _trip(self, items: list[Item]) -> None:
        machine, loop = self.machine, self.loop
        inside: list[Item] = []
        machine.run(loop.head, inside)
        if not machine.holds(loop.condition, "this loop's trip count", loop.line):
            items += inside
            self.ended = True
            return
        machine.run(loop.body, inside)
        machine.move(loop.carry)
        items.append(TaskGroup(loop.trip, tuple(inside), loop.trip))
        self.trips += 1

    def _probe(self, past: _Stretch, stop: int, items: list[Item]) -> list[_Stretch] | None:
        """Run one period with drifting scalars, and skip as many more as provably repeat it.

        If none do, its trips were ordinary ones after all, and their marks are returned.
        """
        machine, period = self.machine, self.trips - past.trips
        level = machine.probes = machine.probes + 1
        outer, machine.guards = machine.guards, Guards()
        shape = self._shape()
        start: list[Contents] = []
        expected: list[Contents] = []
        for value, before in zip_longest(self._values(), past.values, fillvalue=""):
            if isinstance(value, str) or isinstance(before, str):
                start.append(value)
                expected.append(value)
            else:
                slope = now(value) - now(before)
                start.append(drifted := drifting(value, level, slope))
                expected.append(add(drifted, slope))
        self._restore(start)

        body: list[Item] = []
        marks = self.advance(period, body)
        skipped = 0
        if not self.ended and self._values() == expected and self._shape() == shape:
            skipped, horizon = (stop - self.trips) // period, machine.guards.horizon(level)
            skipped = skipped if horizon is None else min(skipped, horizon)

        self._restore(
            [v if isinstance(v, str) else later(v, level, skipped) for v in self._values()]
        )
        if self.ended:
            self._settle_results(level)
        outer.absorb(machine.guards, level, skipped)
        machine.guards, machine.probes = outer, level - 1
        self.trips += skipped * period
        if not skipped:
            items += body
            return marks
        # The stretches that hinted at the period are copies of it too.
        while items[-len(body) :] == body:
            del items[-len(body) :]
            skipped += 1
        items.append(Repeat(skipped + 1, tuple(body)))
        return None

    def _settle_results(self, level: int) -> None:
        """A while loop's results are made in its head, so they too may still be drifting."""
        registers = self.machine.registers
        for register in self.loop.results:
            if not isinstance(value := registers[register], str):
                registers[register] = later(value, level, 0)

    def _mark(self, marks: list[_Stretch], began: int, executed: int) -> None:
        cells = sum(map(len, self.machine.memory.values()))
        if self.machine.channels.in_flight + cells > MAX_PERIODIC_DEPTH:
            marks.clear()
            return
        signature = hash((self.trips - began, self.machine.executed - executed, self._shape()))
        marks.append(_Stretch(signature, self.trips, self._values()))

    def _shape(self) -> tuple[object, ...]:
        addresses = (tuple(cells) for cells in self.machine.memory.values())
        return (self.machine.channels.snapshot(), *addresses)

    def _values(self) -> list[Contents]:
        """Every scalar that outlives a trip."""
        carried = [self.machine.registers[to] for to, _ in self.loop.carry]
        return carried + [v for cells in self.machine.memory.values() for v in cells.values()]

    def _restore(self, values: list[Contents]) -> None:
        remaining = iter(values)
        for to, _ in self.loop.carry:
            self.machine.registers[to] = next(remaining)
        for cells in self.machine.memory.values():
            cells.update(zip(cells, remaining, strict=False))


def _likely_period(marks: list[_Stretch], failures: Counter[int]) -> int:
    """How many of the latest stretches look like those before them; 0 if none do.

    The candidate that has failed least goes first, and then the longest, so that neither a false
    short period nor a true one can hide a long one around it.
    """
    seen = [mark.signature for mark in marks]
    candidates = (
        count
        for count in range(1, len(seen) // 2 + 1)
        if seen[-1] == seen[-1 - count] and seen[-count:] == seen[-2 * count : -count]
    )
    return min(candidates, key=lambda count: (failures[count], -count), default=0)
