"""Build HTML in which any plain string stays text."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TypeAlias

from met.render.text import Row, plain

_VOID = ("link", "meta")
_BLOCKS = ("div", "dl", "head", "header", "main", "p", "section", "table", "tr", "ul")


class Html(str):
    """Markup that is safe as it stands."""

    __slots__ = ()


Content: TypeAlias = str | Iterable["Content"] | None


def join(*content: Content) -> Html:
    return Html("".join(map(_rendered, content)))


def _rendered(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else escape(plain(content))
    return join(*content or ())


def tag(element: str, /, *content: Content, **attributes: object) -> Html:
    """`class_` is spelled `class`, and `aria_label` `aria-label`. None leaves one out."""
    spelled = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{escape(plain(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    rest = "" if element in _VOID else f"{join(*content)}</{element}>"
    end = "\n" if element in _BLOCKS else ""
    return Html(f"<{element}{spelled}>{rest}{end}")


def percent(part: float, whole: float) -> str:
    """A CSS length, kept inside its box whatever a saved plan says."""
    share = min(max(part / whole, 0), 1) if whole > 0 else 0
    return f"{round(100 * share, 2):g}%"


def section(heading: str, *content: Content) -> Html:
    """A section under its heading, or nothing if it has no content."""
    body = join(*content)
    return tag("section", tag("h2", heading), body) if body else Html()


def caption(*content: Content) -> Html:
    return tag("p", *content, class_="caption")


def bullets(lines: Iterable[Content]) -> Html:
    items = [tag("li", line) for line in lines]
    return tag("ul", items) if items else Html()


def facts(pairs: Iterable[tuple[str, Content]]) -> Html:
    return tag("dl", ((tag("dt", label), tag("dd", text)) for label, text in pairs))


def scrolling(content: Html) -> Html:
    """Wide content scrolls in its own box, which the keyboard can reach."""
    return tag("div", content, class_="scroll", tabindex=0)


def table(
    header: Sequence[str], rows: Iterable[Row], numeric: Sequence[str] = (), look: str | None = None
) -> Html:
    """The columns named in `numeric` are aligned right."""
    classes = ["n" if name in numeric else None for name in header]

    def line(element: str, cells: Row) -> Html:
        texts = (cell if isinstance(cell, str) else str(cell) for cell in cells)
        pairs = zip(texts, classes, strict=True)
        return tag("tr", (tag(element, text, class_=class_) for text, class_ in pairs))

    body = [line("td", row) for row in rows]
    if not body:
        return Html()
    return scrolling(
        tag("table", tag("thead", line("th", header)), tag("tbody", body), class_=look)
    )


def swatch(look: str) -> Html:
    """A sample of a fill, mark or line; `look` is its classes in page.css."""
    return tag("i", class_=look)


def key(entries: Iterable[tuple[str, Content]]) -> Html:
    """A legend: each look, and what it means."""
    return tag("ul", (tag("li", swatch(look), text) for look, text in entries), class_="key")


def meter(part: float, whole: float, look: str = "solid") -> Html:
    """A bar in a table's cell."""
    return tag("span", tag("b", class_=look, style=f"width:{percent(part, whole)}"), class_="meter")
