"""Cut one stream of an event tree into few enough pieces to draw, however long it ran."""

from collections.abc import Iterator
from math import ceil

from msgspec import Struct

from met.timeline.events import STALLS, Event, Node, Span, counted

_COLUMNS = 240
# Trips narrower than this would beat against the columns and draw false waves.
_EVEN_COLUMNS = 6
_MOST_UNROLLED_EVENTS = 50_000  # a fold with more is spread evenly too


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

    def _walk(self, node: Node, shift_ns: int) -> None:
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
        """Its busy and stalled time on this stream, and how many events it stores."""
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
