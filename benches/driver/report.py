"""Tables, targets, and their places in docs/performance.md."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .measure import BenchError, Result

Row = list[str | float]


def figure(value: float) -> str:
    """About three significant digits, which is more than a benchmark repeats to."""
    if not math.isfinite(value):
        return "off the scale"
    if value == 0:
        return "0"
    digits = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, digits):,.{max(digits, 0)}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    """Markdown that is also aligned as plain text. Columns of numbers go to the right."""
    body = list(rows)
    right = [not isinstance(cell, str) for cell in body[0]]
    cells = [[c if isinstance(c, str) else figure(c) for c in row] for row in [header, *body]]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(
        1, ["-" * (w - 1) + (":" if r else "-") for w, r in zip(widths, right, strict=True)]
    )
    lines = (
        [c.rjust(w) if r else c.ljust(w) for c, w, r in zip(row, widths, right, strict=True)]
        for row in cells
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@dataclass(frozen=True)
class Target:
    work: str
    measure: str
    value: float
    at_least: float = -math.inf
    at_most: float = math.inf

    def row(self) -> Row:
        bound = f"≥ {self.at_least:g}" if self.at_least > -math.inf else f"≤ {self.at_most:g}"
        met = self.at_least <= self.value <= self.at_most
        return [self.work, self.measure, self.value, bound, "met" if met else "**missed**"]


def target_table(targets: Iterable[Target]) -> str:
    return table(["work", "measure", "result", "target", ""], (each.row() for each in targets))


@dataclass
class Section:
    """What one part of the benchmark found."""

    text: str
    targets: list[Target] = field(default_factory=list)
    # The results whose settings were chosen by trial.
    chosen: list[Result] = field(default_factory=list)
    # The SVG of docs/performance/SECTION.svg.
    plot: str | None = None

    def markdown(self, name: str) -> str:
        parts = [self.text]
        if self.plot:
            parts.append(f"![A plot of the table above](performance/{name}.svg)")
        if self.chosen:
            lines = "\n".join(
                f"{each.command}  # rounds: {len(each.rounds)}" for each in self.chosen
            )
            parts.append(
                f"<details><summary>Best settings</summary>\n\n```\n{lines}\n```\n\n</details>"
            )
        return "\n\n".join(parts)


def replace_between_markers(page: str, name: str, text: str) -> str:
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    pattern = re.compile(f"{begin}.*?{end}", re.DOTALL)
    page, count = pattern.subn(lambda _: f"{begin}\n\n{text}\n\n{end}", page)
    if count != 1:
        raise BenchError(f"the page needs {begin} and {end}, once")
    return page
