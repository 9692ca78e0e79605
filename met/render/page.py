"""The frame of every page. A page has no script, and its policy lets it load nothing."""

from collections.abc import Iterable
from importlib.resources import files

from msgspec import Struct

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
        tag("link", rel="icon", href="data:,"),  # else a browser asks the server for one
        tag("title", title),
        tag("style", Html(f"\n{style}")),
    )
    heading = tag("header", tag("code", f"met {command}"), tag("h1", title))
    body = tag("body", tag("main", heading, *content))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def tiles(figures: Iterable[Tile]) -> Html:
    def tile(each: Tile) -> Html:
        parts = (tag("span", each.label), tag("strong", each.value), tag("small", each.detail))
        return tag("div", parts, class_="alarm" if each.alarm else None)

    return tag("div", map(tile, figures), class_="tiles")
