"""Draw a `Chart` with matplotlib, as SVG that takes its colours and font from the page."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from math import ceil, dist, floor, log10
from xml.etree import ElementTree

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import IdentityTransform

from met.render.chart import Axis, Chart, Mark, Point
from met.render.labels import FONT_PX, MARK_PX, Box, place_labels
from met.render.markup import Html
from met.render.text import plain

# matplotlib takes only literal colours, so each variable of page.css has a stand-in.
_VARIABLES = ("ink", "muted", "rule", "card", "band", "blue", "orange", "green", "red")
_COLOURS = {name: f"#0000{index:02x}" for index, name in enumerate(_VARIABLES, 1)}
_MARKERS = {"circle": "o", "square": "s", "triangle": "^", "cross": "X"}
_DASHES = {"unbroken": "-", "dashed": "--", "dotted": ":"}
_LEFT, _BOTTOM, _RIGHT, _TOP = 62, 44, 14, 8  # Margins in pixels, so no font moves the plot.
_DPI = 72  # At this resolution, a point is a pixel.
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def svg(chart: Chart, variant: str, width: int, height: int) -> Html:
    name = f"{chart.name}-{variant}"
    inner_width, inner_height = width - _LEFT - _RIGHT, height - _BOTTOM - _TOP
    drawn = StringIO()
    with _settings(name):
        canvas = Figure((width / _DPI, height / _DPI), _DPI)
        axes = canvas.add_axes(
            (_LEFT / width, _BOTTOM / height, inner_width / width, inner_height / height)
        )
        _draw_axes(axes, chart)
        if chart.band:
            axes.fill(*zip(*chart.band, strict=True), color=_COLOURS["band"], zorder=0)
        for line in chart.lines:
            colour, dash = _COLOURS[line.colour], _DASHES[line.dash]
            axes.plot(*zip(*line.points, strict=True), dash, color=colour, linewidth=line.width)
        for index, mark in reversed(list(enumerate(chart.marks))):  # The first lies on top.
            _draw_mark(axes, mark, f"mark-{index}")
        centre = (_LEFT + inner_width / 2, _BOTTOM + inner_height / 2)
        _draw_labels(axes, chart, Box(centre, inner_width, inner_height))
        canvas.savefig(drawn, format="svg", transparent=True, metadata=_NO_METADATA)
    return _inline(drawn.getvalue(), chart, variant, width)


@contextmanager
def _settings(salt: str) -> Iterator[None]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # A user's matplotlibrc must not change the output.
        matplotlib.rc("svg", hashsalt=salt, fonttype="none")
        matplotlib.rc("text", parse_math=False, color=_COLOURS["ink"])
        matplotlib.rc("font", size=FONT_PX)
        matplotlib.rc("axes", edgecolor=_COLOURS["muted"], labelcolor=_COLOURS["muted"])
        yield


def _draw_axes(axes: Axes, chart: Chart) -> None:
    axes.set(xscale="log" if chart.x.low else "linear", yscale="log" if chart.y.low else "linear")
    axes.minorticks_off()
    for drawn, axis in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        ticks = _ticks(axis)
        drawn.set_ticks(ticks, [_tick_label(tick) for tick in ticks])
        drawn.set_label_text(axis.title)
    axes.set(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high))
    axes.xaxis.set_label_coords(0.5, -28 / axes.bbox.height)
    axes.yaxis.set_label_coords(-46 / axes.bbox.width, 0.5)
    axes.tick_params(length=0, pad=6, labelcolor=_COLOURS["muted"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color=_COLOURS["rule"])
    axes.set_axisbelow(True)


def _ticks(axis: Axis) -> list[float]:
    """The finest round figures of which at most eight fall on the axis."""
    if not axis.low:
        evens = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, axis.high)
        return [float(each) for each in evens if each <= axis.high]
    powers = range(floor(log10(axis.low)), ceil(log10(axis.high)) + 1)
    for digits in ((1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1, 3), (1,)):
        rounds = (float(f"{digit}e{power}") for power in powers for digit in digits)
        ticks = [each for each in rounds if axis.low <= each <= axis.high]
        if len(ticks) <= 8:
            break
    return ticks[:: max(ceil(len(ticks) / 8), 1)]


def _tick_label(value: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{value / scale:g}{suffix}"
    return f"{value:g}" if not 0 < value < 0.001 else f"{value:.0e}".replace("e-0", "e-")


def _draw_mark(axes: Axes, mark: Mark, name: str) -> None:
    (x, y), colour, card = mark.at, _COLOURS[mark.look.colour], _COLOURS["card"]
    if mark.reach is not None:
        axes.plot([x, mark.reach], [y, y], "|-", color=colour, linewidth=1.5, markevery=[1])
    axes.plot(
        *mark.at,
        marker=_MARKERS[mark.look.shape],
        markersize=MARK_PX - 1.5 if mark.look.shape == "square" else MARK_PX,
        markerfacecolor=colour,
        markeredgecolor=card,
        markeredgewidth=0.6,
        zorder=3,
        gid=name,
    )


def _draw_labels(axes: Axes, chart: Chart, frame: Box) -> None:
    def pixels(point: Point) -> Point:
        x, y = axes.transData.transform(point)
        return round(float(x), 1), round(float(y), 1)

    lines = [line.points for line in chart.lines]
    lines += [(mark.at, (mark.reach, mark.at[1])) for mark in chart.marks if mark.reach]
    marks = [(pixels(mark.at), mark.label) for mark in chart.marks]
    for label in place_labels(marks, [list(map(pixels, line)) for line in lines], frame):
        (x, y), edge = label.box.centre, label.box.nearest(label.mark)
        axes.text(x, y - 0.36 * FONT_PX, label.text, ha="center", transform=IdentityTransform())
        if dist(label.mark, edge) > MARK_PX:
            xs, ys = zip(label.mark, edge, strict=True)
            axes.plot(xs, ys, color=_COLOURS["muted"], linewidth=0.7, transform=IdentityTransform())


def _inline(text: str, chart: Chart, variant: str, width: int) -> Html:
    """Adapt a standalone SVG to a page that holds several."""
    root = ElementTree.fromstring(text)
    del root[0]  # This is its style sheet, which would apply to the whole page.
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        element.tail = None
        element.text = element.text if element.tag == "text" else None
        element.attrib = {
            name.rpartition("}")[2]: _tidy(value) for name, value in element.attrib.items()
        }
        # Groups are numbered anew in each drawing, and an id must be unique in the page.
        if element.tag == "g" and (name := element.attrib.pop("id", "")).startswith("mark-"):
            tip = ElementTree.Element("title")
            tip.text = plain(chart.marks[int(name.removeprefix("mark-"))].tip)
            element.insert(0, tip)
    root.attrib = {
        "class": variant,
        "viewBox": root.attrib["viewBox"],
        "style": f"max-width:{width * 1.15:.0f}px",
        "role": "img",
        "aria-label": plain(chart.description),
    }
    return Html(ElementTree.tostring(root, "unicode") + "\n")


def _tidy(value: str) -> str:
    value = re.sub(r"font(-\w+)?: [^;]*;? ?", "", value)
    # Two decimals are finer than a screen, and hide how a platform rounds a logarithm.
    value = re.sub(r"\d+\.\d{3,}", lambda found: f"{round(float(found[0]), 2):g}", value)
    for name, stand_in in _COLOURS.items():
        value = value.replace(f": {stand_in}", f": var(--{name})")
    return " ".join(value.split())
