"""Read totals, utilisation, the bottleneck and stalls off an event tree."""

from collections import Counter, defaultdict

from msgspec import Struct

from met.timeline.events import STALLS, Span, counted, unrolled
from met.timeline.stream import is_compute

# Measuring overlap unrolls every event, so it has a limit. A planned step stays far below it.
MAX_OVERLAP_EVENTS = 200_000


class StreamUse(Struct, frozen=True):
    stream: str
    busy_ns: int
    idle_ns: int  # on a pipeline stage's stream, its bubbles
    stall_ns: int  # the idle time that a task spent waiting; only compute streams stall
    utilisation: float
    # For a stream that does not compute: its busy time while nothing computes, and the rest.
    exposed_ns: int | None = None
    hidden_ns: int | None = None


class UnitUse(Struct, frozen=True):
    unit: str
    busy_ns: int
    utilisation: float


class Stall(Struct, frozen=True):
    kind: str
    stream: str
    cause: str  # the stream that it waited for
    waits_for: str
    line: int | None
    source: str | None
    count: int
    total_ns: int


class Analysis(Struct, frozen=True):
    total_ns: int
    stall_ns: int  # summed over compute streams
    dma_stall_ns: int  # the part of it spent waiting for a transfer
    flops: int
    padded_flops: int
    dma_bytes: int
    loaded_bytes: int
    stored_bytes: int
    bottleneck: str | None  # the busiest stream
    streams: tuple[StreamUse, ...]
    units: tuple[UnitUse, ...]
    stalls: tuple[Stall, ...]  # longest first

    def stream(self, name: str) -> StreamUse:
        unused = StreamUse(name, 0, self.total_ns, 0, 0.0, 0, 0)
        return next((each for each in self.streams if each.stream == name), unused)


def analyze(tree: Span, *, overlap: bool = True) -> Analysis:
    """`overlap` asks for exposed and hidden times; they are None past `MAX_OVERLAP_EVENTS`."""
    total_ns = tree.end_ns
    busy: Counter[str] = Counter()
    units: defaultdict[str, float] = defaultdict(float)
    events = flops = padded = loaded = stored = 0
    for event, times in counted(tree):
        events += times
        if event.kind in STALLS:
            continue
        work = event.work
        busy[event.stream] += times * event.duration_ns
        flops += times * work.flops
        padded += times * work.padded_flops
        loaded += times * work.loaded_bytes
        stored += times * work.stored_bytes
        for unit, unit_ns in work.unit_ns:
            units[unit] += times * unit_ns
    stalls = _stalls(tree)
    exposed = _exposed_ns(tree) if overlap and events <= MAX_OVERLAP_EVENTS else {}

    def share(time_ns: float) -> float:
        return round(time_ns / total_ns, 4) if total_ns else 0.0

    streams = tuple(
        StreamUse(
            stream,
            busy[stream],
            total_ns - busy[stream],
            sum(stall.total_ns for stall in stalls if stall.stream == stream),
            share(busy[stream]),
            exposed.get(stream),
            busy[stream] - exposed[stream] if stream in exposed else None,
        )
        for stream in sorted(tree.extent_ns)
    )
    return Analysis(
        total_ns=total_ns,
        stall_ns=sum(stall.total_ns for stall in stalls),
        dma_stall_ns=sum(stall.total_ns for stall in stalls if stall.kind == "DMA_STALL"),
        flops=flops,
        padded_flops=padded,
        dma_bytes=loaded + stored,
        loaded_bytes=loaded,
        stored_bytes=stored,
        bottleneck=max(streams, key=lambda each: each.busy_ns).stream if streams else None,
        streams=streams,
        units=tuple(UnitUse(unit, round(ns), share(ns)) for unit, ns in sorted(units.items())),
        stalls=stalls,
    )


def _stalls(tree: Span) -> tuple[Stall, ...]:
    found: dict[tuple[str, str, str, str, int, str], tuple[int, int]] = {}
    for event, times in counted(tree):
        if event.kind in STALLS:
            work = event.work
            key = (event.kind, event.stream, event.cause, event.name, work.line, work.source)
            count, total_ns = found.get(key, (0, 0))
            found[key] = (count + times, total_ns + times * event.duration_ns)
    stalls = [
        Stall(kind, stream, cause, name, line or None, source or None, count, total_ns)
        for (kind, stream, cause, name, line, source), (count, total_ns) in sorted(found.items())
    ]
    return tuple(sorted(stalls, key=lambda stall: -stall.total_ns))


def _exposed_ns(tree: Span) -> dict[str, int]:
    """How long each other stream is busy while no compute stream is."""
    exposed = {stream: 0 for stream in tree.extent_ns if not is_compute(stream)}
    edges: list[tuple[int, int, str]] = []
    for event, start_ns in unrolled(tree) if exposed else ():
        if event.kind not in STALLS:
            owner = event.stream if event.stream in exposed else ""
            edges += [(start_ns, 1, owner), (start_ns + event.duration_ns, -1, owner)]
    running: Counter[str] = Counter()
    last_ns = 0
    for time_ns, change, owner in sorted(edges):
        if time_ns > last_ns and not running[""]:
            for stream in exposed:
                exposed[stream] += running[stream] * (time_ns - last_ns)
        running[owner] += change
        last_ns = time_ns
    return exposed
