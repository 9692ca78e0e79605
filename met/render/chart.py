"""A chart of marks and lines, described apart from the library that draws it."""

import os
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from met.errors import install_extra
from met.render.markup import Html, tag

Point = tuple[float, float]
Shape = Literal["circle", "square", "triangle", "cross"]
Dash = Literal["unbroken", "dashed", "dotted"]


class Axis(Struct, frozen=True):
    """Linear if it starts at zero, else logarithmic."""

    title: str
    low: float
    high: float


class Look(Struct, frozen=True):
    """Colour only ever repeats what the shape says."""

    shape: Shape
    colour: str  # a variable of page.css

    @property
    def classes(self) -> str:
        return f"mark {self.shape} {self.colour}"


class Mark(Struct, frozen=True):
    at: Point
    look: Look
    tip: str
    label: str = ""  # a few characters
    reach: float | None = None  # a whisker runs to this x


class Line(Struct, frozen=True):
    points: tuple[Point, ...]
    dash: Dash = "unbroken"
    colour: str = "ink"
    width: float = 1.5


class Chart(Struct, frozen=True):
    name: str  # unique in its page
    description: str  # for a screen reader
    x: Axis
    y: Axis
    lines: tuple[Line, ...]
    marks: tuple[Mark, ...]
    band: tuple[Point, ...] = ()  # the corners of a shaded area
    heading: str = ""


def figure(panels: Sequence[Chart], *below: Html, width: int = 540, height: int = 400) -> Html:
    """Charts above their legend, or a line on how to get them."""
    # A notebook names its own backend, and matplotlib fails to import where that is absent.
    backend = os.environ.pop("MPLBACKEND", None)
    try:
        from met.render.plot import svg
    except ImportError:
        before, command, after = install_extra("html").split("`")
        words = (f"This chart needs matplotlib: {before}", tag("code", command), f"{after}.")
        return tag("p", words, class_="absent")
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend

    def panel(chart: Chart) -> Html:
        heading = tag("h3", chart.heading) if chart.heading else None
        # A drawing shrunk to a phone's width cannot be read, so a phone gets its own.
        narrow = svg(chart, "narrow", 330, height * 85 // 100)
        return tag("div", heading, svg(chart, "wide", width, height), narrow)

    drawn = tag("div", map(panel, panels), class_="beside" if len(panels) > 1 else None)
    return tag("figure", drawn, tag("figcaption", below))
