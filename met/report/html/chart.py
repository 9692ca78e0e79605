"""A chart of marks and lines, described apart from the library that draws it."""

from typing import Literal

from msgspec import Struct

from met.report.html.markup import Html, tag

Point = tuple[float, float]
Shape = Literal["circle", "square", "triangle", "diamond", "wedge", "plus", "cross"]
Dash = Literal["unbroken", "dashed", "dotted"]


class Axis(Struct, frozen=True):
    """Logarithmic: every figure drawn here spans decades."""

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
    hollow: bool = False
    reach: float | None = None  # a whisker runs to this x


class Line(Struct, frozen=True):
    points: tuple[Point, ...]
    dash: Dash = "unbroken"
    colour: str = "ink"


class Chart(Struct, frozen=True):
    name: str  # unique in its page
    description: str  # for a screen reader
    x: Axis
    y: Axis
    lines: tuple[Line, ...]
    marks: tuple[Mark, ...]


def figure(chart: Chart, *below: Html, width: int = 560) -> Html:
    """The chart with its legend, or a line on how to get it."""
    try:
        from met.report.html.plot import svg
    except ImportError:
        command = tag("code", 'pip install ".[html]"')
        words = ("This chart needs matplotlib. Run ", command, " in a clone of met.")
        return tag("p", words, class_="absent")
    # A drawing shrunk to a phone's width cannot be read, so a phone gets its own.
    drawings = (svg(chart, "wide", width, 400), svg(chart, "narrow", 330, 340))
    return tag("figure", drawings, tag("figcaption", below))
