"""The one scheduler: a clock for each stream, and a ready time for each name.

A long repeat is run until its trips settle into a period, and then skipped, exactly. One period
maps the clocks and ready times `x` to `F(x)` by sums and maxima alone, so `F` is convex. If two
periods in a row each add `d`, and a trial period from `x + n * d` adds `d` too, then so does every
period between. Where the trial fails, another stream takes over on the way; bisection finds where.
"""

from collections.abc import Sequence
from operator import sub

from met.errors import MetError
from met.timeline.events import Event, EventNode, Span, fold, fold_runs, span
from met.timeline.stream import (
    TENSOR,
    Item,
    Repeat,
    Task,
    TaskGroup,
    is_compute,
    is_transfer,
    stored_tasks,
)

MAX_PERIOD_TRIPS = 64
MAX_SCHEDULED_ITEMS = 3_000_000
# Finding and proving a period takes this many trips, so shorter repeats are run in full.
_SHORT_TRIPS = 4


def time_step(items: Sequence[Item]) -> int:
    """The time in ns at which the last stream falls idle. For speed, it checks nothing."""
    scheduler = _StreamScheduler()
    scheduler.run(items, None)
    return max(scheduler.clocks.values(), default=0)


def schedule(items: Sequence[Item], name: str) -> Span:
    """The event tree. It ends at `time_step(items)`."""
    nodes: list[EventNode] = []
    _StreamScheduler().run(items, nodes)
    return span("root", name, nodes)


class _StreamScheduler:
    __slots__ = ("budget", "clocks", "producers", "ready")

    def __init__(self) -> None:
        self.clocks: dict[str, int] = {}
        self.ready: dict[str, int] = {}
        self.producers: dict[str, Task] = {}
        self.budget = MAX_SCHEDULED_ITEMS

    def run(self, items: Sequence[Item], nodes: list[EventNode] | None) -> None:
        """Schedule `items`, and append their events to `nodes` if it is given."""
        self.budget -= len(items)
        if self.budget < 0:
            raise MetError(
                f"the schedule has not settled after the limit of {MAX_SCHEDULED_ITEMS:,} events",
                fix="simulate fewer trips, or fewer nested loops",
            )
        clocks, ready = self.clocks, self.ready
        for item in items:
            if type(item) is Task:
                stream = item.stream
                start = clocks.get(stream, 0)
                for name in item.after:
                    if name in ready and ready[name] > start:
                        start = ready[name]
                if nodes is not None:
                    self._record(item, start, nodes)
                clocks[stream] = end = start + item.duration_ns
                ready[item.name] = end + item.latency_ns
            elif type(item) is Repeat:
                self._repeat(item, nodes)
            elif type(item) is TaskGroup:
                children: list[EventNode] | None = None if nodes is None else []
                self.run(item.body, children)
                if nodes is not None and children:
                    nodes.append(span(item.kind, item.name, children, item.line))

    def _record(self, task: Task, start: int, nodes: list[EventNode]) -> None:
        stream, free = task.stream, self.clocks.get(task.stream, 0)
        computes = is_compute(stream)
        # A matrix unit with nothing issued to it is idle, not stalled.
        stalls = computes and stream != TENSOR
        if stalls and start > free:
            late = next(self.producers[n] for n in task.after if self.ready.get(n) == start)
            kind = "DMA_STALL" if is_transfer(late.stream) else "STALL"
            name, place = late.work.label or late.name, task.work.place()
            nodes.append(Event(kind, name, stream, free, start - free, place, late.stream))
        # An instant task is only a marker, unless it alone moves a clock or carries work.
        if task.duration_ns or (start > free and not stalls) or task.work.counts:
            kind = "COMPUTE" if computes else "DMA" if is_transfer(stream) else "LAUNCH"
            name = task.work.label or task.name
            nodes.append(Event(kind, name, stream, start, task.duration_ns, task.work))
        self.producers[task.name] = task

    def _repeat(self, repeat: Repeat, nodes: list[EventNode] | None) -> None:
        left, body = repeat.count, repeat.body
        # After each trip since the last skip: the state, its sum, and how many nodes there were.
        states: list[list[int]] = []
        sums: list[int] = []
        marks: list[int] = []
        while left > 0:
            self.run(body, nodes)
            left -= 1
            if repeat.count <= _SHORT_TRIPS:
                continue
            states.append(self._state())
            sums.append(sum(states[-1]))
            marks.append(len(nodes or ()))
            for trips in range(1, min((len(sums) - 1) // 2, MAX_PERIOD_TRIPS, left) + 1):
                middle, first = -1 - trips, -1 - 2 * trips
                if sums[-1] - sums[middle] != sums[middle] - sums[first]:
                    continue
                gain = list(map(sub, states[-1], states[middle]))
                if gain != list(map(sub, states[middle], states[first])):
                    continue
                skipped = self._skip(body, trips, states[-1], gain, left // trips)
                left -= skipped * trips
                if nodes and (sample := nodes[marks[first] : marks[middle]]):
                    period_ns = dict(zip(self.clocks, gain, strict=False))
                    nodes[marks[first] :] = [fold(sample, skipped + 2, period_ns)]
                states, sums, marks = [], [], []
                break
            if len(states) > 2 * MAX_PERIOD_TRIPS:
                del states[0], sums[0], marks[0]

    def _skip(
        self, body: Sequence[Item], trips: int, state: list[int], gain: list[int], most: int
    ) -> int:
        """Advance by as many periods as each add `gain`, up to `most`, and return that count."""
        good, bad, trial = 0, most + 1, most
        while True:
            before = [time + (trial - 1) * step for time, step in zip(state, gain, strict=True)]
            self._restore(before)
            for _ in range(trips):
                self.run(body, None)
            if list(map(sub, self._state(), before)) == gain:
                good = trial
            else:
                bad = trial
            if bad - good == 1:
                break
            trial = (good + bad) // 2
        if trial != good:
            self._restore([time + good * step for time, step in zip(state, gain, strict=True)])
        return good

    def _state(self) -> list[int]:
        return [*self.clocks.values(), *self.ready.values()]

    def _restore(self, state: list[int]) -> None:
        self.clocks.update(zip(self.clocks, state, strict=False))
        self.ready.update(zip(self.ready, state[len(self.clocks) :], strict=True))


def step_tree(items: Sequence[Item]) -> Span:
    """Check a planned step, and lay it out as a folded event tree."""
    names = {task.name for task, _ in stored_tasks(items)}
    for task, _ in stored_tasks(items):
        if missing := [each for each in task.after if each not in names]:
            raise ValueError(f"{task.name!r} waits for {missing[0]!r}, which is not in the step")
        if not isinstance(task.duration_ns, int) or task.duration_ns < 0:
            raise ValueError(f"{task.name!r} takes {task.duration_ns!r}, not a whole number of ns")
    return fold_runs(schedule([_as_loops(item) for item in items], "step"))


def _as_loops(item: Item) -> Item:
    """Give each repeat and each of its trips a container, as a kernel's loops have."""
    if isinstance(item, Task):
        return item
    body = [_as_loops(child) for child in item.body]
    if isinstance(item, TaskGroup):
        return TaskGroup(item.name, body, item.kind, item.line)
    trips = Repeat(item.count, [TaskGroup("trip", body, "trip")])
    return TaskGroup(f"{item.name}, {item.count:,} trips", [trips], "loop")
