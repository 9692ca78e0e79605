"""Draw an event tree on a time axis: all of it, then a close-up of its longest loop."""

from collections import Counter
from collections.abc import Iterator
from math import ceil

from msgspec import Struct

from met.render.markup import Html, caption, join, key, percent, tag
from met.render.text import duration
from met.timeline.events import FOLD, STALLS, Event, EventNode, Span, counted
from met.timeline.stream import is_compute

# These sizes are chosen for legibility, and change no reported figure.
MOST_LANES = 12
_COLUMNS = 240
_EVEN_COLUMNS = 6  # a narrower trip would alias with the columns, so it is spread evenly
_MOST_UNROLLED_EVENTS = 50_000  # a fold with more is spread evenly too
_NAMED_SHARE = 0.04  # an event under this share of the width has only a tooltip

Interval = tuple[int, int]  # a start and an end, in ns


class Piece(Struct, frozen=True):
    """One event, or a stretch of those too short to draw."""

    start_ns: float
    end_ns: float
    busy: float  # shares of its length
    stalled: float
    event: Event | None = None


class Lane:
    """A stream within a window. Events shorter than a column are pooled into columns."""

    def __init__(self, tree: Span, stream: str, start_ns: int, end_ns: int) -> None:
        self._stream, self._start_ns, self._end_ns = stream, start_ns, end_ns
        self._column_ns = (end_ns - start_ns) / _COLUMNS
        self._totals: dict[int, tuple[int, int, int]] = {}
        self.events: list[Piece] = []
        self._busy, self._stalled = [0.0] * _COLUMNS, [0.0] * _COLUMNS
        self._walk(tree, 0)

    def pooled(self) -> Iterator[Piece]:
        """Columns that are not empty; neighbours that look the same are one piece."""
        pairs = zip(self._busy, self._stalled, strict=True)
        levels = [(round(busy, 2), round(stalled, 2)) for busy, stalled in pairs]
        first = 0
        for index, level in enumerate(levels, 1):
            if index == _COLUMNS or levels[index] != level:
                if any(level):
                    yield Piece(self._time_ns(first), self._time_ns(index), *level)
                first = index

    def _time_ns(self, column: int) -> float:
        return self._start_ns + column * self._column_ns

    def _walk(self, node: EventNode, shift_ns: int) -> None:
        if isinstance(node, Event):
            if node.stream == self._stream and node.duration_ns:
                self._add_event(node, node.start_ns + shift_ns)
            return
        if self._stream not in node.extent_ns:
            return
        start_ns, end_ns = (each + shift_ns for each in node.extent_ns[self._stream])
        if end_ns <= max(start_ns, self._start_ns) or start_ns >= self._end_ns:
            return
        period_ns = node.period_ns.get(self._stream) or end_ns - start_ns
        first = max((self._start_ns - start_ns) // period_ns - 1, 0)
        copies = range(first, min(ceil((self._end_ns - start_ns) / period_ns), node.count))
        busy_ns, stall_ns, events = self._total(node)
        too_many = len(copies) > 3 and len(copies) * events > _MOST_UNROLLED_EVENTS
        if too_many or period_ns < _EVEN_COLUMNS * self._column_ns:
            length_ns = end_ns - start_ns
            self._pool(Piece(start_ns, end_ns, busy_ns / length_ns, stall_ns / length_ns))
            return
        for copy in copies:
            for child in node.children:
                self._walk(child, shift_ns + copy * period_ns)

    def _total(self, span: Span) -> tuple[int, int, int]:
        """A span's busy and stalled time on this stream, and how many events it stores."""
        if id(span) not in self._totals:
            times_ns, events = [0, 0], 0
            for event, times in counted(span):
                events += 1
                if event.stream == self._stream:
                    times_ns[event.kind in STALLS] += times * event.duration_ns
            self._totals[id(span)] = (times_ns[0], times_ns[1], events)
        return self._totals[id(span)]

    def _add_event(self, event: Event, start_ns: int) -> None:
        end_ns = min(start_ns + event.duration_ns, self._end_ns)
        stalls = event.kind in STALLS
        piece = Piece(max(start_ns, self._start_ns), end_ns, not stalls, stalls, event)
        if piece.end_ns - piece.start_ns >= self._column_ns:
            self.events.append(piece)
        elif piece.end_ns > piece.start_ns:
            self._pool(piece)

    def _pool(self, piece: Piece) -> None:
        left = max((piece.start_ns - self._start_ns) / self._column_ns, 0)
        right = min((piece.end_ns - self._start_ns) / self._column_ns, _COLUMNS)
        for column in range(int(left), ceil(right)):
            covered = min(right, column + 1) - max(left, column)
            self._busy[column] += covered * piece.busy
            self._stalled[column] += covered * piece.stalled


def timeline(tree: Span) -> Html:
    if not tree.end_ns:
        return Html()
    whole = (0, tree.end_ns)
    streams = sorted(tree.extent_ns, key=lambda name: (not is_compute(name), len(name), name))
    left_out = len(streams[MOST_LANES:])
    return join(
        _lanes(tree, streams[:MOST_LANES], whole, _parts(tree, whole)),
        _close_up(tree, streams[:MOST_LANES]),
        key([("solid", "computing"), ("spotted", "copying or launching"), ("striped", "stalled")]),
        caption(
            "Events and trips too short to draw are pooled: the height is the share of time that "
            "they take. To zoom in, write a file for Perfetto with --trace.",
            f" {left_out} more streams are not drawn." if left_out else "",
        ),
    )


def _close_up(tree: Span, streams: list[str]) -> Html:
    loops = list(_inner_loops(tree, 1))
    totals_ns: Counter[tuple[str, int]] = Counter()
    for loop, times in loops:
        start_ns, end_ns = _computing(loop)
        totals_ns[loop.name, loop.line] += times * (end_ns - start_ns)
    if not loops:
        return Html()
    loop = max((each for each, _ in loops), key=lambda each: totals_ns[each.name, each.line])
    # The first trips fill the pipeline, and a fold holds the pattern that they settle into.
    trips = [child for child in loop.children if isinstance(child, Span)]
    trip = next((each for each in trips if each.kind == FOLD), trips[len(trips) // 2])
    start_ns, end_ns = _computing(trip)
    window = (start_ns, start_ns + (end_ns - start_ns) // trip.count)
    if window[0] == window[1]:
        return Html()
    line = f" at line {loop.line}" if loop.line else ""
    heading = tag("h3", f"Close-up of the loop{line} ({loop.name})")
    return join(heading, _lanes(tree, streams, window, Html()))


def _inner_loops(span: Span, times: int) -> Iterator[tuple[Span, int]]:
    """Each loop of several trips that holds no other, and how many times it runs."""
    spans = [child for child in span.children if isinstance(child, Span)]
    inner = [loop for child in spans for loop in _inner_loops(child, times * span.count)]
    yield from inner
    if span.kind == "loop" and sum(each.count for each in spans) > 1 and not inner:
        yield span, times


def _computing(span: Span) -> Interval:
    """A span's extent on its first compute stream. Copies and launches may run far ahead."""
    extents = [each for stream, each in span.extent_ns.items() if is_compute(stream)]
    return min(extents, default=(0, 0))


def _parts(tree: Span, window: Interval) -> Html:
    """The outermost loops, named above the lanes."""
    parts, end_ns = [], 0
    for child in tree.children:
        if isinstance(child, Span) and child.kind == "loop":
            # A later pipeline stage opens by waiting for the one before it.
            start_ns, end_ns = (max(each, end_ns) for each in _computing(child))
            if end_ns - start_ns >= _NAMED_SHARE * window[1]:
                tip = f"{child.name}: {duration(end_ns - start_ns)}"
                place = _place(start_ns, end_ns, window)
                parts.append(tag("b", tag("span", child.name), style=place, title=tip))
    return join(tag("span"), tag("div", parts, class_="lane parts")) if parts else Html()


def _lanes(tree: Span, streams: list[str], window: Interval, above: Html) -> Html:
    rows = []
    for stream in streams:
        lane, look = Lane(tree, stream, *window), "solid" if is_compute(stream) else "spotted"
        pieces = [_drawn(each, look, window) for each in (*lane.pooled(), *lane.events)]
        if pieces:
            rows.append((tag("span", stream), tag("div", pieces, class_="lane")))
    ticks = (tag("span", duration((window[1] - window[0]) * each / 4)) for each in range(5))
    return tag("div", above, rows, tag("span"), tag("div", ticks, class_="ticks"), class_="lanes")


def _drawn(piece: Piece, look: str, window: Interval) -> Html:
    place, event = _place(piece.start_ns, piece.end_ns, window), piece.event
    if event is None:
        tip = f"busy {piece.busy:.0%}, stalled {piece.stalled:.0%}"
        layers = ((look, 0.0, piece.busy), ("striped", piece.busy, piece.stalled))
        return join(
            tag("i", class_=fill, style=f"{place};{_height(low, share)}", title=tip)
            for fill, low, share in layers
            if share
        )
    name = f"wait for {event.name}" if event.cause else event.name
    wide = piece.end_ns - piece.start_ns >= _NAMED_SHARE * (window[1] - window[0])
    return tag(
        "b",
        tag("span", name if event.cause else name.rpartition(".")[2]) if wide else None,
        class_="striped" if piece.stalled else look,
        style=place,
        title=f"{name}: {duration(event.duration_ns)}",
    )


def _place(start_ns: float, end_ns: float, window: Interval) -> str:
    length_ns = window[1] - window[0]
    left, width = percent(start_ns - window[0], length_ns), percent(end_ns - start_ns, length_ns)
    return f"left:{left};width:{width}"


def _height(low: float, share: float) -> str:
    return f"bottom:{percent(low, 1)};height:{percent(min(share, 1 - low), 1)}"
