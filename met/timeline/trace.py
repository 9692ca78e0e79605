"""An event tree in the Chrome trace format, which Perfetto opens."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from met.render.text import SCHEMA, plain
from met.timeline.events import FOLD, Event, EventNode, Span
from met.timeline.stream import COMPUTE, Work

MAX_SLICES = 100_000  # assumed to be what a viewer opens with ease


def trace_text(tree: Span) -> str:
    """One process, with a thread for each stream. Times are in microseconds.

    Past `MAX_SLICES`, each fold shows its first copies, and one slice for the rest.
    """
    copies = MAX_SLICES
    while copies > 1 and _count(tree, copies) > MAX_SLICES:
        copies //= 2
    threads = {stream: number for number, stream in enumerate(sorted(tree.extent_ns), 1)}
    events = [
        _metadata("process_name", 0, tree.name),
        *(_metadata("thread_name", number, stream) for stream, number in threads.items()),
        *(_complete(event, threads[event.stream]) for event in _slices(tree, {}, copies)),
    ]
    lines = b",\n".join(map(msgspec.json.encode, events)).decode()
    return f'{{"schema": {SCHEMA}, "displayTimeUnit": "ns", "traceEvents": [\n{lines}\n]}}\n'


def _metadata(kind: str, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": 1, "tid": thread, "args": {"name": plain(name)}}


def _complete(event: Event, thread: int) -> dict[str, Any]:
    fields = ("line", "source", "flops", "loaded_bytes", "stored_bytes")
    return {
        "ph": "X",
        "name": plain(event.name),
        "cat": event.kind,
        "pid": 1,
        "tid": thread,
        "ts": event.start_ns / 1000,
        "dur": event.duration_ns / 1000,
        "args": {field: value for field in fields if (value := getattr(event.work, field))},
    }


def _count(node: EventNode, copies: int) -> int:
    if isinstance(node, Event):
        return 1
    return 1 + min(node.count, copies) * sum(_count(child, copies) for child in node.children)


def _slices(node: EventNode, shift_ns: dict[str, int], copies: int) -> Iterator[Event]:
    """Every event at its true time, with each container as an event on the compute stream."""
    if isinstance(node, Event):
        name = f"wait for {node.name}" if node.cause else node.name
        yield replace(node, name=name, start_ns=node.start_ns + shift_ns.get(node.stream, 0))
        return
    if node.kind != FOLD and COMPUTE in node.extent_ns:
        start_ns, end_ns = node.extent_ns[COMPUTE]
        shifted_ns, work = start_ns + shift_ns.get(COMPUTE, 0), Work(line=node.line)
        yield Event(node.kind, node.name, COMPUTE, shifted_ns, end_ns - start_ns, work)
    shown = min(node.count, copies)
    for copy in range(shown):
        for child in node.children:
            yield from _slices(child, node.shift_ns(copy, shift_ns), copies)
    for stream, (start_ns, end_ns) in node.extent_ns.items() if shown < node.count else ():
        start_ns += shown * node.period_ns[stream]
        name = f"{node.count - shown:,} more like this"
        yield Event(FOLD, name, stream, start_ns + shift_ns.get(stream, 0), end_ns - start_ns)
