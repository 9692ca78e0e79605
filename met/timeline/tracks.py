"""Lay an event tree out as slices on tracks, few enough for a viewer to open."""

from collections.abc import Iterator

from msgspec import Struct

from met.timeline.events import FOLD, Event, Node, Span
from met.timeline.stream import COMPUTE, Work

MAX_SLICES = 100_000


class Slice(Struct, frozen=True):
    track: str  # a stream
    name: str
    kind: str
    start_ns: int
    duration_ns: int
    work: Work = Work()


def slices(tree: Span, most: int = MAX_SLICES) -> list[Slice]:
    """Every event, inside its containers on the compute track.

    If they are more than `most`, each fold shows its first copies, and one slice for the rest.
    """
    copies = most
    while copies > 1 and _count(tree, copies) > most:
        copies //= 2
    return list(_laid_out(tree, {}, copies))


def _count(node: Node, copies: int) -> int:
    if isinstance(node, Event):
        return 1
    return 1 + min(node.count, copies) * sum(_count(child, copies) for child in node.children)


def _laid_out(node: Node, shift_ns: dict[str, int], copies: int) -> Iterator[Slice]:
    if isinstance(node, Event):
        start_ns = node.start_ns + shift_ns.get(node.stream, 0)
        name = f"wait for {node.name}" if node.cause else node.name
        yield Slice(node.stream, name, node.kind, start_ns, node.duration_ns, node.work)
        return
    if node.kind != FOLD and COMPUTE in node.extent_ns:
        start_ns, end_ns = node.extent_ns[COMPUTE]
        shifted_ns = start_ns + shift_ns.get(COMPUTE, 0)
        yield Slice(
            COMPUTE, node.name, node.kind, shifted_ns, end_ns - start_ns, Work(line=node.line)
        )
    shown = min(node.count, copies)
    for copy in range(shown):
        moved = {s: shift_ns.get(s, 0) + copy * period for s, period in node.period_ns.items()}
        for child in node.children:
            yield from _laid_out(child, shift_ns | moved, copies)
    for stream, (start_ns, end_ns) in node.extent_ns.items() if shown < node.count else ():
        start_ns += shown * node.period_ns[stream]
        name = f"{node.count - shown:,} more like this"
        yield Slice(stream, name, FOLD, start_ns + shift_ns.get(stream, 0), end_ns - start_ns)
