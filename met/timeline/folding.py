"""Fold runs of like events into one node each. No time and no total changes."""

from collections.abc import Sequence

from msgspec.structs import replace

from met.timeline.events import Event, Node, Span, fold

# Nodes in one unit of a run, and the fewest units that fold: ten events, or five pairs.
_RUNS = ((1, 10), (2, 5))


def fold_runs(tree: Span) -> Span:
    nodes = [fold_runs(child) if isinstance(child, Span) else child for child in tree.children]
    folded: list[Node] = []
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


def _run(nodes: list[Node], at: int, width: int) -> tuple[int, dict[str, int]]:
    """How many evenly spaced copies of `width` nodes start at `at`, and their spacing."""
    period_ns: dict[str, int] = {}
    count = 1
    while _alike(nodes[at : at + width], nodes[at + width : at + 2 * width], period_ns):
        count, at = count + 1, at + width
    return count, period_ns


def _alike(firsts: Sequence[Node], seconds: Sequence[Node], period_ns: dict[str, int]) -> bool:
    """Whether the two differ only by one shift on each stream, which is noted in `period_ns`."""
    if len(firsts) != len(seconds):
        return False
    for first, second in zip(firsts, seconds, strict=True):
        if isinstance(first, Event) and isinstance(second, Event):
            shift = second.start_ns - first.start_ns
            if replace(first, start_ns=second.start_ns) != second:
                return False
            if period_ns.setdefault(first.stream, shift) != shift:
                return False
        elif isinstance(first, Span) and isinstance(second, Span):
            if _shape(first) != _shape(second):
                return False
            if not _alike(first.children, second.children, period_ns):
                return False
        else:
            return False
    return True


def _shape(node: Span) -> tuple[object, ...]:
    return node.kind, node.name, node.line, node.count, node.period_ns
