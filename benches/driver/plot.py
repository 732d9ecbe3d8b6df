"""A line plot over a logarithmic x axis, as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

WIDTH, HEIGHT = 780, 420
LEFT, RIGHT, TOP, BOTTOM = 64, 590, 44, 364
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {
    "distworker, threads": "#0072b2",
    "distworker, chips": "#56b4e9",
    "distworker, children": "#56b4e9",
    "libgomp": "#d55e00",
    "libomp": "#e69f00",
    "Taskflow": "#cc79a7",
    "oneTBB": "#000000",
    "StarPU": "#009e73",
}
GREY = "#777"


def text(x: float, y: float, words: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {extra}>{escape(words)}</text>'


def line(points: Sequence[tuple[float, float]], colour: str, extra: str = "") -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" {extra}/>'


def tick_step(largest: float) -> float:
    power = 10.0 ** math.floor(math.log10(largest / 6))
    return next(power * step for step in (1, 2, 5, 10) if largest / (power * step) <= 6)


def line_plot(
    title: str,
    labels: tuple[str, str],
    xs: Sequence[float],
    series: Mapping[str, Sequence[float]],
    threshold: float | None = None,
) -> str:
    """Each of `series` has a value for each of `xs`. A dashed line marks `threshold`."""
    largest = max(threshold or 0, *(max(values) for values in series.values()))
    step = tick_step(largest)
    ticks = math.ceil(largest / step)

    def across(x: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(x / xs[0]) / math.log(xs[-1] / xs[0])

    def up(y: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * y / (ticks * step)

    middle = (TOP + BOTTOM) / 2
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        text(LEFT, 24, title, "start", 'font-size="15" font-weight="bold"'),
        text((LEFT + RIGHT) / 2, BOTTOM + 42, labels[0]),
        text(20, middle, labels[1], extra=f'transform="rotate(-90 20 {middle})"'),
    ]
    for y in (tick * step for tick in range(ticks + 1)):
        parts.append(line([(LEFT, up(y)), (RIGHT, up(y))], "#ddd" if y else GREY))
        parts.append(text(LEFT - 8, up(y) + 4, f"{y:g}", "end"))
    for x in xs:
        parts.append(line([(across(x), BOTTOM), (across(x), BOTTOM + 5)], GREY))
        parts.append(text(across(x), BOTTOM + 20, f"{x:,g}"))
    if threshold is not None:
        y = up(threshold)
        parts.append(line([(LEFT, y), (RIGHT, y)], GREY, 'stroke-dasharray="5 4"'))
        parts.append(text(LEFT - 8, y + 4, f"{threshold:g}", "end", 'font-weight="bold"'))
    # The first series is drawn last, on top.
    for place, (name, values) in reversed(list(enumerate(series.items()))):
        colour, y = COLOURS.get(name, GREY), TOP + 10 + 22 * place
        points = [(across(x), up(value)) for x, value in zip(xs, values, strict=True)]
        parts.append(line(points, colour, 'stroke-width="2"'))
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points]
        parts.append(line([(RIGHT + 20, y), (RIGHT + 44, y)], colour, 'stroke-width="3"'))
        parts.append(text(RIGHT + 52, y + 4, name, "start"))
    return "\n".join([*parts, "</svg>\n"])
