"""Time a planned step, or lay it out as an event tree.

    layer = [
        Task("fetch", HOST, 900, after=("mlp",)),  # the previous trip's: it frees the buffer
        Task("attention", COMPUTE, 300, after=("all_reduce",)),
        Task("mlp", COMPUTE, 500, after=("fetch",)),
        Task("all_reduce", LINK, 80, after=("mlp",)),
    ]
    time_step([Repeat(64, layer, "layers")])

Tasks on one stream run in the order written. Across streams only `after` orders them.
"""

from collections.abc import Iterator, Sequence

from met.timeline.events import Span
from met.timeline.folding import fold_runs
from met.timeline.scheduler import schedule, total_ns
from met.timeline.stream import COMPUTE, HOST, LAUNCH, LINK, Group, Item, Repeat, Task, Work

__all__ = [
    "COMPUTE",
    "HOST",
    "LAUNCH",
    "LINK",
    "Group",
    "Item",
    "Repeat",
    "Task",
    "Work",
    "step_tree",
    "time_step",
]


def time_step(items: Sequence[Item]) -> int:
    """The step's length in ns. It checks nothing, for speed; `step_tree` does."""
    return total_ns(items)


def step_tree(items: Sequence[Item], name: str = "step") -> Span:
    """The same schedule as a folded event tree, for `analysis` and the trace."""
    names = {task.name for task in _tasks(items)}
    for task in _tasks(items):
        if missing := [each for each in task.after if each not in names]:
            raise ValueError(f"{task.name!r} waits for {missing[0]!r}, which is not in the step")
        if not isinstance(task.duration_ns, int) or task.duration_ns < 0:
            raise ValueError(f"{task.name!r} takes {task.duration_ns!r}, not a whole number of ns")
    return fold_runs(schedule([_as_loops(item) for item in items], name))


def _tasks(items: Sequence[Item]) -> Iterator[Task]:
    for item in items:
        yield from (item,) if isinstance(item, Task) else _tasks(item.body)


def _as_loops(item: Item) -> Item:
    """Give each repeat and each of its trips a container, as a kernel's loops have."""
    if isinstance(item, Task):
        return item
    body = [_as_loops(each) for each in item.body]
    if isinstance(item, Group):
        return Group(item.name, body, item.kind, item.line)
    trips = Repeat(item.count, [Group("trip", body, "trip")])
    return Group(f"{item.name}, {item.count:,} trips", [trips], "loop")
