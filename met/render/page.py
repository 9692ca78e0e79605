"""The frame of every page. A page has no script, and its policy lets it load nothing."""

import os
from collections.abc import Iterable, Sequence
from importlib.resources import files

from msgspec import Struct

from met.errors import install_extra
from met.render.chart import Chart
from met.render.markup import Content, Html, tag

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Tile(Struct, frozen=True):
    """A headline figure."""

    label: str
    value: str
    detail: str = ""
    alarm: bool = False


def page(command: str, title: str, *content: Content) -> str:
    style = files(__package__).joinpath("page.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),  # Without it, a browser requests an icon.
        tag("title", title),
        tag("style", Html(f"\n{style}")),
    )
    heading = tag("header", tag("code", f"met {command}"), tag("h1", title))
    body = tag("body", tag("main", heading, *content))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def tiles(figures: Iterable[Tile]) -> Html:
    def box(tile: Tile) -> Html:
        parts = (tag("span", tile.label), tag("strong", tile.value), tag("small", tile.detail))
        return tag("div", parts, class_="alarm" if tile.alarm else None)

    return tag("div", map(box, figures), class_="tiles")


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
