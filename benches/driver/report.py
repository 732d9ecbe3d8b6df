"""Tables, targets, and their places in docs/performance.md."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from .measure import Result

Row = list[str | float]
TARGET_HEADER = ["work", "measure", "result", "target", ""]


def figure(value: float) -> str:
    """About three significant digits, which is more than a benchmark repeats to."""
    if not math.isfinite(value):
        return "off the scale"
    if value == 0:
        return "0"
    digits = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, digits):,.{max(digits, 0)}f}"


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[str | float]],
    *,
    right: Collection[int] = (),
    padded: bool = True,
) -> str:
    """Markdown that is also aligned as plain text. Numbers and the columns `right` go to the right."""
    body = list(rows)
    is_right = [i in right or not isinstance(cell, str) for i, cell in enumerate(body[0])]
    cells = [[c if isinstance(c, str) else figure(c) for c in row] for row in [header, *body]]
    widths = [max(3, *map(len, column)) if padded else 3 for column in zip(*cells, strict=True)]
    cells.insert(
        1, ["-" * (w - 1) + (":" if r else "-") for w, r in zip(widths, is_right, strict=True)]
    )
    lines = (
        [c.rjust(w) if r else c.ljust(w) for c, w, r in zip(row, widths, is_right, strict=True)]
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
    return table(TARGET_HEADER, (each.row() for each in targets))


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
