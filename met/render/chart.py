"""A chart of marks and lines, described apart from the library that draws it."""

from typing import Literal

from msgspec import Struct

Point = tuple[float, float]
Shape = Literal["circle", "square", "triangle", "cross"]
Dash = Literal["unbroken", "dashed", "dotted"]


class Axis(Struct, frozen=True):
    """An axis is linear if it starts at zero, and logarithmic otherwise."""

    title: str
    low: float
    high: float


class Look(Struct, frozen=True):
    """How a mark is drawn. Its colour never says more than its shape does."""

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
