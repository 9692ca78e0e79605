"""The event tree: what ran when, with repeats stored once."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from met.timeline.stream import Work

STALLS = ("STALL", "DMA_STALL")
FOLD = "fold"
# A run is folded from ten single nodes or five pairs. Both counts are chosen for readability.
_RUNS = ((1, 10), (2, 5))


class Event(Struct, frozen=True):
    kind: str  # COMPUTE, DMA, LAUNCH or one of `STALLS`
    name: str  # for a stall, what it waited for
    stream: str
    start_ns: int
    duration_ns: int
    work: Work = Work()
    cause: str = ""  # for a stall, the stream that it waited for


class Span(Struct, frozen=True):
    """A container. A fold stands for `count` copies of its children."""

    kind: str
    name: str
    children: tuple["EventNode", ...]
    # The first start and last end on each stream, over all copies.
    extent_ns: dict[str, tuple[int, int]]
    line: int = 0
    count: int = 1
    # The time from one copy to the next. It differs by stream, as launches can outrun compute.
    period_ns: dict[str, int] = {}

    @property
    def start_ns(self) -> int:
        return min((start for start, _ in self.extent_ns.values()), default=0)

    @property
    def end_ns(self) -> int:
        return max((end for _, end in self.extent_ns.values()), default=0)

    def shift_ns(self, copy: int, outer_ns: dict[str, int]) -> dict[str, int]:
        """How much later one copy runs on each stream, within folds that add `outer_ns`."""
        periods = self.period_ns.items()
        return outer_ns | {name: outer_ns.get(name, 0) + copy * period for name, period in periods}


EventNode: TypeAlias = Event | Span


def extent_ns(nodes: Sequence[EventNode]) -> dict[str, tuple[int, int]]:
    extent: dict[str, tuple[int, int]] = {}
    for node in nodes:
        if isinstance(node, Span):
            parts = node.extent_ns
        else:
            parts = {node.stream: (node.start_ns, node.start_ns + node.duration_ns)}
        for stream, (start, end) in parts.items():
            extent[stream] = (extent[stream][0] if stream in extent else start, end)
    return extent


def span(kind: str, name: str, children: Sequence[EventNode], line: int = 0) -> Span:
    return Span(kind, name, tuple(children), extent_ns(children), line)


def fold(children: Sequence[EventNode], count: int, period_ns: dict[str, int]) -> Span:
    extent = {
        stream: (start, end + (count - 1) * period_ns[stream])
        for stream, (start, end) in extent_ns(children).items()
    }
    periods = {stream: period_ns[stream] for stream in extent}
    return Span(FOLD, "", tuple(children), extent, 0, count, periods)


def counted(node: EventNode, times: int = 1) -> Iterator[tuple[Event, int]]:
    """Each stored event, and how many times it ran."""
    if isinstance(node, Event):
        yield node, times
    else:
        for child in node.children:
            yield from counted(child, times * node.count)


def unrolled(
    node: EventNode, shift_ns: dict[str, int] | None = None
) -> Iterator[tuple[Event, int]]:
    """Every run of every event, with its start. Lazy, as a fold may hold billions."""
    shift_ns = shift_ns or {}
    if isinstance(node, Event):
        yield node, node.start_ns + shift_ns.get(node.stream, 0)
        return
    for copy in range(node.count):
        shifted = node.shift_ns(copy, shift_ns)
        for child in node.children:
            yield from unrolled(child, shifted)


def fold_runs(tree: Span) -> Span:
    """Fold each run of like events into one node. No time and no total changes."""
    nodes = [fold_runs(child) if isinstance(child, Span) else child for child in tree.children]
    folded: list[EventNode] = []
    at = 0
    while at < len(nodes):
        for width, fewest in _RUNS:
            count, period_ns = _run(nodes, at, width)
            if count >= fewest:
                folded.append(fold(nodes[at : at + width], count, period_ns))
                at += width * count
                break
        else:
            folded.append(nodes[at])
            at += 1
    return replace(tree, children=tuple(folded))


def _run(nodes: list[EventNode], at: int, width: int) -> tuple[int, dict[str, int]]:
    """How many evenly spaced copies of `width` nodes start at `at`, and their spacing."""
    period_ns: dict[str, int] = {}
    count = 1
    while _alike(nodes[at : at + width], nodes[at + width : at + 2 * width], period_ns):
        count, at = count + 1, at + width
    return count, period_ns


def _alike(
    firsts: Sequence[EventNode], seconds: Sequence[EventNode], period_ns: dict[str, int]
) -> bool:
    """Whether the two differ only by one shift on each stream, which is noted in `period_ns`."""
    if len(firsts) != len(seconds):
        return False
    for first, second in zip(firsts, seconds, strict=True):
        if isinstance(first, Event) and isinstance(second, Event):
            shift = second.start_ns - first.start_ns
            same = replace(first, start_ns=second.start_ns) == second
            alike = same and period_ns.setdefault(first.stream, shift) == shift
        elif isinstance(first, Span) and isinstance(second, Span):
            same = _shape(first) == _shape(second)
            alike = same and _alike(first.children, second.children, period_ns)
        else:
            return False
        if not alike:
            return False
    return True


def _shape(node: Span) -> tuple[object, ...]:
    return node.kind, node.name, node.line, node.count, node.period_ns
