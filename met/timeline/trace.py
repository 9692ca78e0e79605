"""An event tree in the Chrome trace format, which Perfetto opens."""

from typing import Any

import msgspec

from met.render.text import SCHEMA, plain
from met.timeline.events import Span
from met.timeline.tracks import Slice, slices


def trace_text(tree: Span) -> str:
    """One process, with a thread for each stream. Times are in microseconds."""
    threads = {stream: number for number, stream in enumerate(sorted(tree.extent_ns), 1)}
    events = [
        _metadata("process_name", 0, tree.name),
        *(_metadata("thread_name", number, stream) for stream, number in threads.items()),
        *(_complete(each, threads[each.track]) for each in slices(tree)),
    ]
    lines = b",\n".join(map(msgspec.json.encode, events)).decode()
    return f'{{"schema": {SCHEMA}, "displayTimeUnit": "ns", "traceEvents": [\n{lines}\n]}}\n'


def _metadata(kind: str, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": 1, "tid": thread, "args": {"name": plain(name)}}


def _complete(piece: Slice, thread: int) -> dict[str, Any]:
    fields = ("line", "source", "flops", "loaded_bytes", "stored_bytes")
    return {
        "ph": "X",
        "name": plain(piece.name),
        "cat": piece.kind,
        "pid": 1,
        "tid": thread,
        "ts": piece.start_ns / 1000,
        "dur": piece.duration_ns / 1000,
        "args": {field: value for field in fields if (value := getattr(piece.work, field))},
    }
