"""The sections on arguments with several dimensions."""

from .measure import Runner, command
from .promises import MODES
from .report import Row, Section, Target, table

# Dimensions and extents. The first is the tile that the others are held against.
PLAIN = ((2, 64), (3, 8), (3, 64), (4, 16), (8, 4))
WITH_HALO = ((2, 64), (3, 8), (3, 64))


def boxes(runner: Runner) -> Section:
    tasks = 100_000 if runner.quick else 400_000
    rows: list[Row] = []
    targets = []
    for halo, cubes in enumerate((PLAIN, WITH_HALO)):
        kind = "with its halo" if halo else "alone"
        ratios = []
        for mode in MODES:
            case = command("boxes", "blocks", mode, halo=halo, tasks=tasks)
            cases = {cube: [case.plus(dims=cube[0], extent=cube[1])] for cube in cubes}
            found = runner.interleave(cases, 3)
            for (dims, extent), result in found.items():
                ratios.append(result.ns / found[cubes[0]].ns)
                name = f"{mode}: {dims} dimensions of {extent}, {kind}"
                rows.append([name, result.ns, ratios[-1]])
        targets.append(Target(f"a box {kind}", "cost ÷ a tile's", max(ratios), at_most=3))
    return Section(table(["a block", "ns a task", "÷ a tile's"], rows), targets)


def strides(runner: Runner) -> Section:
    sizes = (1000, 100_000)
    cases = {size: [command("boxes", "strides", "threads", rows=size)] for size in sizes}
    found = runner.interleave(cases, 3)
    rows: list[Row] = [
        [f"{size:,}", result.ns / 1000, result["peak_rss_mib"]] for size, result in found.items()
    ]
    few, many = found.values()
    title = "tiles of 100 strides"
    targets = [
        Target(title, "cost at 100,000 ÷ at 1,000", many.ns / few.ns, at_most=2),
        Target(f"{title} and 100,000 rows", "peak RSS, MiB", many["peak_rss_mib"], at_most=64),
    ]
    return Section(table(["rows", "µs a task", "peak RSS, MiB"], rows), targets)
