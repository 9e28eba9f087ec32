"""HTML and SVG from parts. Whatever is not markup already is escaped, so a name can only ever be text."""

import html
from collections.abc import Iterable, Sequence

from abreast.report.text import printable


class Markup(str):
    """Only this module makes any."""


Content = str | Iterable["Content"] | None

_VOID = ("meta", "img")


def tag(name: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """An attribute's underscores are hyphens, and `kind` is its `class`."""
    opening = "".join(
        f' {"class" if key == "kind" else key.replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{opening}>" + f"{_joined(content)}</{name}>" * (name not in _VOID))


def stylesheet(css: str) -> Markup:
    return tag("style", Markup(css))


def table(titles: Sequence[Content], rows: Iterable[Sequence[Content]], kind: str | None = None) -> Markup:
    """A row's first cell names it."""
    head = tag("thead", tag("tr", (tag("th", title) for title in titles))) if titles else None
    body = (tag("tr", tag("th", first), (tag("td", cell) for cell in rest)) for first, *rest in rows)
    return tag("div", tag("table", head, tag("tbody", body), kind=kind), kind="scroll")


def with_code(text: str) -> Content:
    """Messages put commands between backticks."""
    return [tag("code", part) if n % 2 else part for n, part in enumerate(text.split("`"))]


def aside(*content: Content) -> Markup:
    return tag("p", *content, kind="aside")


def left_out(why: str) -> Markup:
    return tag("p", tag("b", "Left out."), " ", (line + " " for line in why.splitlines()), kind="left-out")


def _value(value: str | float) -> str:
    return _escaped(value) if isinstance(value, str) else f"{round(value, 1):g}"


def _escaped(text: str) -> str:
    return html.escape(text if text.isprintable() else printable(text))


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _escaped(content)
    return "".join(map(_joined, content or ()))
