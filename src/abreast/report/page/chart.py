"""Lines and dots on two axes, as SVG. The style sheet has the colours, so they follow the theme."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from abreast.report.page.axis import Axis
from abreast.report.page.markup import Content, Markup, tag

Point = tuple[float, float]

COLOURS = 8
WIDTH, HEIGHT = 360, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, WIDTH - 18, 8, HEIGHT - 38
_MOST_MARKED = 30  # points of a line that each get a dot, which tells its value


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    colour: str
    style: Literal["line", "dashed", "dots"] = "line"


def colour(number: int) -> str:
    return f"c{number % COLOURS}"


def key(name: Content, kind: str) -> Markup:
    return tag("span", tag("i", kind=f"swatch {kind}"), name, kind="key")


def legend(keys: Iterable[Markup]) -> Markup:
    return tag("div", keys, kind="legend")


def chart(title: str, x: Axis, y: Axis, series: Sequence[Series], marks: Iterable[float] = ()) -> Markup:
    """`marks` are places on `x` that get an upright line."""
    uprights = (_line(x, y, (at, y.low), (at, y.high), "mark") for at in marks)
    drawn = (tag("g", _drawn(each, x, y), kind=f"{each.colour} {each.style}") for each in series)
    picture = tag(
        "svg", _frame(x, y), uprights, drawn, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title
    )
    keys = [key(each.name, f"{each.colour} {each.style}") for each in series if each.name]
    return tag("figure", tag("figcaption", title), picture, legend(keys) if keys else None, kind="chart")


def _frame(x: Axis, y: Axis) -> Iterator[Markup]:
    for tick in y.ticks:
        yield _line(x, y, (x.low, tick), (x.high, tick), "grid")
        yield tag("text", y.text(tick), x=_LEFT - 6, y=_pixel(x, y, (x.low, tick))[1] + 4, text_anchor="end")
    for tick in x.ticks:
        yield tag(
            "text", x.text(tick), x=_pixel(x, y, (tick, y.low))[0], y=_BOTTOM + 16, text_anchor="middle"
        )
    yield tag("text", x.title, x=(_LEFT + _RIGHT) / 2, y=HEIGHT - 5, text_anchor="middle")
    yield tag("text", y.title, x=-(_TOP + _BOTTOM) / 2, y=11, transform="rotate(-90)", text_anchor="middle")


def _drawn(series: Series, x: Axis, y: Axis) -> Iterator[Markup]:
    points = [point for point in series.points if math.isfinite(sum(point))]
    pixels = [_pixel(x, y, point) for point in points]
    places = [f"{across:.1f} {down:.1f}" for across, down in pixels]
    if series.style == "dots":  # a line of no length with round ends, at a tenth of a circle's bytes
        yield tag("path", d="".join(f"M{place}h0" for place in places))
    elif places:
        yield tag("path", d="M" + "L".join(places))
    if series.style == "line" and len(points) <= _MOST_MARKED:
        for (along, value), (across, down) in zip(points, pixels, strict=True):
            tip = tag("title", f"{y.text(float(f'{value:.4g}'))} at {x.text(along)}")
            yield tag("circle", tip, cx=across, cy=down, r=2.8)


def _line(x: Axis, y: Axis, start: Point, end: Point, kind: str) -> Markup:
    (x1, y1), (x2, y2) = _pixel(x, y, start), _pixel(x, y, end)
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, kind=kind)


def _pixel(x: Axis, y: Axis, point: Point) -> Point:
    return _LEFT + x.share(point[0]) * (_RIGHT - _LEFT), _BOTTOM - y.share(point[1]) * (_BOTTOM - _TOP)
