"""The event tree: what ran when, with repeats stored once."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from met.timeline.stream import Work

Kind = Literal["COMPUTE", "DMA", "LAUNCH", "STALL", "DMA_STALL"]
STALLS = ("STALL", "DMA_STALL")
FOLD = "fold"


class Event(Struct, frozen=True):
    kind: Kind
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
    children: tuple["Node", ...]
    # The first start and last end on each stream, over all copies.
    extent_ns: dict[str, tuple[int, int]]
    line: int = 0
    count: int = 1
    # From one copy to the next. Streams differ: launches can run ever further ahead of compute.
    period_ns: dict[str, int] = {}

    @property
    def start_ns(self) -> int:
        return min((start for start, _ in self.extent_ns.values()), default=0)

    @property
    def end_ns(self) -> int:
        return max((end for _, end in self.extent_ns.values()), default=0)


Node: TypeAlias = Event | Span


def extent_ns(nodes: Sequence[Node]) -> dict[str, tuple[int, int]]:
    extent: dict[str, tuple[int, int]] = {}
    for node in nodes:
        if isinstance(node, Span):
            parts = node.extent_ns
        else:
            parts = {node.stream: (node.start_ns, node.start_ns + node.duration_ns)}
        for stream, (start, end) in parts.items():
            extent[stream] = (extent[stream][0] if stream in extent else start, end)
    return extent


def span(kind: str, name: str, children: Sequence[Node], line: int = 0) -> Span:
    return Span(kind, name, tuple(children), extent_ns(children), line)


def fold(children: Sequence[Node], count: int, period_ns: dict[str, int]) -> Span:
    extent = {
        stream: (start, end + (count - 1) * period_ns[stream])
        for stream, (start, end) in extent_ns(children).items()
    }
    periods = {stream: period_ns[stream] for stream in extent}
    return Span(FOLD, "", tuple(children), extent, 0, count, periods)


def counted(node: Node, times: int = 1) -> Iterator[tuple[Event, int]]:
    """Each stored event, and how many times it ran."""
    if isinstance(node, Event):
        yield node, times
    else:
        for child in node.children:
            yield from counted(child, times * node.count)


def unrolled(node: Node, shift_ns: dict[str, int] | None = None) -> Iterator[tuple[Event, int]]:
    """Every run of every event, with its start. Lazy, as a fold may hold billions."""
    shift_ns = shift_ns or {}
    if isinstance(node, Event):
        yield node, node.start_ns + shift_ns.get(node.stream, 0)
        return
    for copy in range(node.count):
        shifted = shift_ns | {
            stream: shift_ns.get(stream, 0) + copy * period
            for stream, period in node.period_ns.items()
        }
        for child in node.children:
            yield from unrolled(child, shifted)
