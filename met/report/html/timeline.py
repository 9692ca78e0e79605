"""An event tree on a time axis: all of it, then one trip of the loop that takes longest."""

from collections.abc import Iterator

from met.report.html.lanes import COLUMNS, Lane, Piece
from met.report.html.markup import Html, caption, join, key, percent, tag
from met.report.text import duration
from met.sim.events import FOLD, Span
from met.sim.stream import is_compute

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
            f"Events shorter than 1/{COLUMNS} of the width are pooled: the height is the share of "
            "time that they take. --trace writes them for Perfetto.",
            f" {left_out} more streams are not drawn." * bool(left_out),
        ),
    )


def _close_up(tree: Span, streams: list[str]) -> Html:
    loops = list(_inner_loops(tree, tree.name, 1))
    if not loops:
        return Html()
    _, name, window = max(loops, key=lambda loop: loop[0])
    heading = tag("h3", f"One trip of {name}: {duration(window[1] - window[0])}")
    return join(heading, _lanes(tree, streams, window, Html()))


def _inner_loops(span: Span, name: str, times: int) -> Iterator[tuple[int, str, Window]]:
    """Each fold that holds no other: its time over all copies, its loop, and its first copy."""
    times *= span.count
    spans = [child for child in span.children if isinstance(child, Span)]
    own_name = name if span.kind == FOLD else span.name
    inner = [loop for child in spans for loop in _inner_loops(child, own_name, times)]
    yield from inner
    computing = [stream for stream in span.extent_ns if is_compute(stream)]
    if span.kind == FOLD and computing and not inner:
        start_ns, period_ns = span.extent_ns[computing[0]][0], span.period_ns[computing[0]]
        if period_ns:
            yield times * period_ns, name, (start_ns, start_ns + period_ns)


def _parts(tree: Span, window: Window) -> Html:
    """The outermost loops, named above the lanes."""
    parts = []
    for child in tree.children:
        if isinstance(child, Span) and child.kind != FOLD:
            extents = [each for stream, each in child.extent_ns.items() if is_compute(stream)]
            start_ns, end_ns = extents[0] if extents else (0, 0)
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
