"""An event tree on a time axis: all of it, then a close-up of the loop that takes longest."""

from collections import Counter
from collections.abc import Iterator

from met.render.markup import Html, caption, join, key, percent, tag
from met.render.text import duration
from met.timeline.events import FOLD, Span
from met.timeline.lanes import Lane, Piece
from met.timeline.stream import is_compute

MOST_LANES = 12
_NAMED_SHARE = 0.04  # of the width: narrower events have only a tooltip

Window = tuple[int, int]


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
            f" {left_out} more streams are not drawn." * bool(left_out),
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
    line = f" at line {loop.line}" * bool(loop.line)
    heading = tag("h3", f"Close-up of the loop{line} ({loop.name})")
    return join(heading, _lanes(tree, streams, window, Html()))


def _inner_loops(span: Span, times: int) -> Iterator[tuple[Span, int]]:
    """Each loop of several trips that holds no other, and how many times it runs."""
    spans = [child for child in span.children if isinstance(child, Span)]
    inner = [loop for child in spans for loop in _inner_loops(child, times * span.count)]
    yield from inner
    if span.kind == "loop" and sum(each.count for each in spans) > 1 and not inner:
        yield span, times


def _computing(span: Span) -> Window:
    """Its extent on the stream that leads it; copies and launches may run far ahead."""
    extents = [each for stream, each in span.extent_ns.items() if is_compute(stream)]
    return min(extents, default=(0, 0))


def _parts(tree: Span, window: Window) -> Html:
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


def _lanes(tree: Span, streams: list[str], window: Window, above: Html) -> Html:
    rows = []
    for stream in streams:
        lane, look = Lane(tree, stream, *window), "solid" if is_compute(stream) else "spotted"
        pieces = [_drawn(each, look, window) for each in (*lane.pooled(), *lane.events)]
        if pieces:
            rows.append((tag("span", stream), tag("div", pieces, class_="lane")))
    ticks = (tag("span", duration((window[1] - window[0]) * each / 4)) for each in range(5))
    return tag("div", above, rows, tag("span"), tag("div", ticks, class_="ticks"), class_="lanes")


def _drawn(piece: Piece, look: str, window: Window) -> Html:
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


def _place(start_ns: float, end_ns: float, window: Window) -> str:
    length_ns = window[1] - window[0]
    left, width = percent(start_ns - window[0], length_ns), percent(end_ns - start_ns, length_ns)
    return f"left:{left};width:{width}"


def _height(low: float, share: float) -> str:
    return f"bottom:{percent(low, 1)};height:{percent(min(share, 1 - low), 1)}"
