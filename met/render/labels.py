"""Place a chart's labels clear of its marks, its lines and each other. Units are pixels."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import cos, dist, radians, sin

from msgspec import Struct

from met.render.chart import Point

FONT_PX = 12
MARK_PX = 9
_DIGIT_PX = 7.7  # The assumed width in the widest usual font. A comma takes half.
_SHARED_PX, _SHARED_MOST = 10, 7  # Marks this close share one label, up to this many.


class Box(Struct, frozen=True):
    centre: Point
    width: float
    height: float

    def overlaps(self, other: "Box") -> bool:
        across, up = (2 * abs(a - b) for a, b in zip(self.centre, other.centre, strict=True))
        return across < self.width + other.width and up < self.height + other.height

    def holds(self, other: "Box") -> bool:
        across, up = (2 * abs(a - b) for a, b in zip(self.centre, other.centre, strict=True))
        return across <= self.width - other.width and up <= self.height - other.height

    def nearest(self, point: Point) -> Point:
        (x, y), across, up = self.centre, self.width / 2, self.height / 2
        return min(max(point[0], x - across), x + across), min(max(point[1], y - up), y + up)


class Label(Struct, frozen=True):
    text: str
    mark: Point
    box: Box


def place_labels(
    marks: Sequence[tuple[Point, str]], lines: Sequence[Sequence[Point]], frame: Box
) -> list[Label]:
    """Put each label at the nearest free position. If none is free, only the tooltip shows it."""
    solids = [Box(at, MARK_PX + 2, MARK_PX + 2) for at, _ in marks]
    strokes = [dot for line in lines for dot in _dots(line)]
    placed = []
    for at, texts in _gathered(marks):
        text = ",".join(texts)
        width = _DIGIT_PX * (len(text) - text.count(",") / 2) + 3
        positions = filter(frame.holds, _positions(at, width, FONT_PX + 3))
        if box := _best(at, positions, solids, strokes):
            placed.append(Label(text, at, box))
            solids.append(box)
            strokes += _dots((at, box.nearest(at)))
    return placed


def _best(at: Point, positions: Iterator[Box], solids: list[Box], strokes: list[Box]) -> Box | None:
    """The first free position, preferring one whose leader crosses no label or other mark."""
    near = [each for each in solids + strokes if dist(each.centre, at) < 200]
    others = [each for each in solids if dist(each.centre, at) >= _SHARED_PX]
    first = None
    for box in positions:
        if not any(map(box.overlaps, near)):
            first = first or box
            leader = (dot for dot in _dots((at, box.nearest(at))) if dist(dot.centre, at) > 4)
            if not any(dot.overlaps(each) for dot in leader for each in others):
                return box
    return first


def _gathered(marks: Sequence[tuple[Point, str]]) -> list[tuple[Point, list[str]]]:
    groups: list[tuple[Point, list[str]]] = []
    for at, text in (mark for mark in marks if mark[1]):
        for other, texts in groups:
            if dist(at, other) < _SHARED_PX and len(texts) < _SHARED_MOST:
                texts.append(text)
                break
        else:
            groups.append((at, [text]))
    return groups


def _positions(at: Point, width: float, height: float) -> Iterator[Box]:
    for gap in (7, 18, 28, 42, 60, 80):
        for degrees in (0, -45, -90, 180, 90, 45, 135, -135, -22, -68, 22, 112, 158):
            across, up = cos(radians(degrees)), sin(radians(degrees))
            x, y = at[0] + across * (gap + width / 2), at[1] + up * (gap + height / 2)
            yield Box((round(x, 1), round(y, 1)), width, height)


def _dots(line: Sequence[Point]) -> Iterator[Box]:
    for start, end in pairwise(line):
        steps = min(int(dist(start, end) / 6), 200) + 1
        for step in range(steps + 1):
            x, y = (a + (b - a) * step / steps for a, b in zip(start, end, strict=True))
            yield Box((x, y), 2, 2)
