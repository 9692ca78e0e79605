"""An event tree and its analysis, as text and as JSON: for a kernel or for a planned step."""

from collections.abc import Iterator

from msgspec import UNSET, Struct, UnsetType

from met.render.text import duration, plain, text_table
from met.timeline.analysis import Analysis
from met.timeline.events import FOLD, Event, EventNode, Span

SHOWN_STALLS = 8


class TreeNode(Struct, frozen=True):
    """An event or a span of them. A field that would be zero or empty is left out."""

    kind: str
    name: str
    start_ns: int
    duration_ns: int
    stream: str | UnsetType = UNSET
    cause: str | UnsetType = UNSET
    line: int | UnsetType = UNSET
    source: str | UnsetType = UNSET
    flops: int | UnsetType = UNSET
    loaded_bytes: int | UnsetType = UNSET
    stored_bytes: int | UnsetType = UNSET
    count: int | UnsetType = UNSET  # of a fold's copies
    period_ns: dict[str, int] | UnsetType = UNSET
    children: "tuple[TreeNode, ...] | UnsetType" = UNSET


def streams_text(analysis: Analysis) -> str:
    overlap = any(use.exposed_ns is not None for use in analysis.streams)
    header = ["Stream", "Busy", "Idle", "Used", *(["Exposed", "Hidden"] if overlap else [])]
    rows = (
        [
            use.stream,
            *map(duration, (use.busy_ns, use.idle_ns)),
            f"{use.utilisation:.0%}",
            *map(duration, (use.exposed_ns, use.hidden_ns) if overlap else ()),
        ]
        for use in analysis.streams
    )
    return text_table(header, rows)


def units_text(analysis: Analysis) -> str:
    rows = ([u.unit, duration(u.busy_ns), f"{u.utilisation:.0%}"] for u in analysis.units)
    return text_table(["Unit", "Busy", "Used"], rows)


def stalls_text(analysis: Analysis) -> str:
    rows = (
        [
            stall.kind,
            stall.waits_for,
            stall.line or "-",
            stall.source or "-",
            f"{stall.count:,}",
            duration(stall.total_ns),
        ]
        for stall in analysis.stalls[:SHOWN_STALLS]
    )
    more = len(analysis.stalls) - SHOWN_STALLS
    table = text_table(["Stall", "Waits for", "Line", "Source", "Times", "Total"], rows)
    return table + (f"and {more} shorter ones\n" if more > 0 else "")


def tree_text(tree: Span) -> str:
    """One line for each node. A fold shows its first copy, and how many there are."""
    return text_table(["Start", "Length", "Stream", "Event"], _rows(tree, 0))


def _rows(node: EventNode, depth: int) -> Iterator[list[str]]:
    indent = "  " * depth
    if isinstance(node, Event):
        label = f"{node.kind} on {node.name}" if node.cause else node.name
        label += _at(node.work.line, node.work.source)
        yield [duration(node.start_ns), duration(node.duration_ns), node.stream, indent + label]
        return
    label = f"{node.count:,} x" if node.kind == FOLD else node.name + _at(node.line, "")
    yield [
        duration(node.start_ns),
        duration(node.end_ns - node.start_ns),
        "",
        indent + plain(label),
    ]
    for child in node.children:
        yield from _rows(child, depth + 1)


def _at(line: int, source: str) -> str:
    return f" ({source or f'line {line}'})" if line else ""


def tree_node(node: EventNode) -> TreeNode:
    head = (node.kind, node.name, node.start_ns)
    if isinstance(node, Event):
        return TreeNode(
            *head,
            node.duration_ns,
            stream=node.stream or UNSET,
            cause=node.cause or UNSET,
            line=node.work.line or UNSET,
            source=node.work.source or UNSET,
            flops=node.work.flops or UNSET,
            loaded_bytes=node.work.loaded_bytes or UNSET,
            stored_bytes=node.work.stored_bytes or UNSET,
        )
    return TreeNode(
        *head,
        node.end_ns - node.start_ns,
        line=node.line or UNSET,
        count=node.count if node.kind == FOLD else UNSET,
        period_ns=node.period_ns or UNSET,
        children=tuple(map(tree_node, node.children)) or UNSET,
    )
