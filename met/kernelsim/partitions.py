"""Warp specialisation: several programs in one block, merged by the barriers between them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from met.errors import MetError
from met.timeline.stream import COMPUTE, Item, Repeat, Task, TaskGroup, Work

MAX_MERGED_TASKS = 500_000


class Signal(TaskGroup, frozen=True):
    """One step on the barrier `name`, with the task in `body` that makes it, if there is one.

    `init` sets how many arrivals end a phase, `arrive` adds some, and `wait` holds until the
    phase of parity `amount` is over. `enter` moves to that partition, and `join` ends them all.
    """

    amount: int = 0


def merged(block: TaskGroup) -> tuple[TaskGroup, bool]:
    """The block's tasks in an order that can be scheduled, and whether every wait was met."""
    programs = _programs(block)
    needed: Counter[str] = Counter()
    arrived: Counter[str] = Counter()
    tasks: list[Task] = []
    met = True

    def blocked(step: Task | Signal) -> bool:
        if isinstance(step, Task) or step.kind != "wait":
            return False
        return arrived[step.name] // max(needed[step.name], 1) % 2 == step.amount % 2

    while waiting := {number: steps for number, steps in programs.items() if steps}:
        free = [number for number, steps in waiting.items() if not blocked(steps[0])]
        met = met and bool(free)
        # Each program runs from one wait to the next in its turn, which keeps them abreast.
        for number in free or list(waiting)[:1]:
            steps, stream = waiting[number], f"{COMPUTE} {number}" if number else COMPUTE
            while steps:
                step = steps.popleft()
                for task in _tasks(step):
                    tasks.append(replace(task, stream=stream) if task.stream == COMPUTE else task)
                if isinstance(step, Signal) and step.kind == "init":
                    needed[step.name], arrived[step.name] = step.amount, 0
                elif isinstance(step, Signal) and step.kind == "arrive":
                    arrived[step.name] += step.amount
                if steps and isinstance(steps[0], Signal) and steps[0].kind == "wait":
                    break
    return replace(block, body=tuple(tasks)), met


def _tasks(step: Task | Signal) -> list[Task]:
    """A task that signals a barrier takes its name, so that a wait can follow it."""
    if isinstance(step, Task):
        return [step]
    made = [task for task in step.body if isinstance(task, Task)]
    if step.kind == "wait":
        return [replace(task, after=(step.name,)) for task in made]
    return [replace(task, name=step.name) for task in made]


def _programs(block: TaskGroup) -> dict[int, deque[Task | Signal]]:
    """Each partition's steps. Number 0 is the default warps, which start and join the others."""
    programs: defaultdict[int, deque[Task | Signal]] = defaultdict(deque)
    marker = (Task("", COMPUTE, 0, work=Work("another partition")),)
    current = 0
    running: list[int] = []

    def hand_over(name: str, source: int, target: int) -> None:
        programs[source].append(Signal(name, marker, "arrive", amount=1))
        programs[target].append(Signal(name, marker, "wait"))

    for position, step in enumerate(_unrolled(block.body)):
        if position > MAX_MERGED_TASKS:
            cause = f"has specialised warps, and more than {MAX_MERGED_TASKS:,} steps in one block"
            raise MetError(cause, fix="give it fewer trips with --arg")
        if isinstance(step, Task) or step.kind not in ("enter", "join"):
            programs[current].append(step)
        elif step.kind == "join":
            while running:
                number = running.pop()
                hand_over(f"end of partition {number} at {position}", number, 0)
        elif current := step.amount:
            hand_over(f"start of partition {current} at {position}", 0, current)
            running.append(current)
    return programs


def _unrolled(items: Sequence[Item]) -> Iterator[Task | Signal]:
    for item in items:
        if isinstance(item, Task | Signal):
            yield item
        else:
            for _ in range(item.count if isinstance(item, Repeat) else 1):
                steps = _unrolled(item.body)
                if (first := next(steps, None)) is None:
                    break
                yield first
                yield from steps
