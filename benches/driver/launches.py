"""The cost of a request: a launch on new buffers, against submitting the same operators."""

from .measure import Runner, command
from .report import Row, Section, Target, table


def launches(runner: Runner) -> Section:
    rows: list[Row] = []
    targets = []
    for mode in ("threads", "children"):
        case = command("distworker", "launches", mode, operators=10)
        found = runner.interleave({it: [case.plus(captured=it)] for it in (0, 1)}, 9)
        for title, figure in (("in the caller", "ns_per_task"), ("to the end", "ns_to_end")):
            submitted, launched = found[0][figure], found[1][figure]
            rows.append([f"{mode}, {title}", submitted, launched, launched / submitted])
        title, ratio = f"launching ten operators: {mode}", found[1].ns / found[0].ns
        targets.append(Target(title, "cost ÷ submitting them", ratio, at_most=0.5))
    return Section(table(["ns a request", "submitted", "launched", "ratio"], rows), targets)
