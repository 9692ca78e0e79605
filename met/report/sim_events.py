"""An event tree and its analysis, as text and as JSON: for a kernel or for a planned step."""

from collections.abc import Iterator
from typing import Any

from met.report.text import duration, plain, text_table
from met.sim.analysis import Analysis
from met.sim.events import FOLD, Event, Node, Span

SHOWN_STALLS = 8


def streams_text(analysis: Analysis) -> str:
    overlap = any(each.exposed_ns is not None for each in analysis.streams)
    header = ["Stream", "Busy", "Idle", "Used", *(["Exposed", "Hidden"] if overlap else [])]
    rows = (
        [
            each.stream,
            *map(duration, (each.busy_ns, each.idle_ns)),
            f"{each.utilisation:.0%}",
            *map(duration, (each.exposed_ns, each.hidden_ns) if overlap else ()),
        ]
        for each in analysis.streams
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
    """One line a node. A fold shows its first copy, and how many there are."""
    return text_table(["Start", "Length", "Stream", "Event"], _rows(tree, 0))


def _rows(node: Node, depth: int) -> Iterator[list[str]]:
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


def tree_document(node: Node) -> dict[str, Any]:
    """Fields that would be zero or empty are left out."""
    if isinstance(node, Event):
        work = node.work
        length_ns = node.duration_ns
        optional: dict[str, Any] = {
            "stream": node.stream,
            "cause": node.cause,
            "line": work.line,
            "source": work.source,
            "flops": work.flops,
            "loaded_bytes": work.loaded_bytes,
            "stored_bytes": work.stored_bytes,
        }
    else:
        length_ns = node.end_ns - node.start_ns
        optional = {
            "line": node.line,
            "count": node.count if node.kind == FOLD else 0,
            "period_ns": node.period_ns,
            "children": [tree_document(child) for child in node.children],
        }
    always = {"kind": node.kind, "name": node.name, "start_ns": node.start_ns}
    return always | {"duration_ns": length_ns} | {k: v for k, v in optional.items() if v}
