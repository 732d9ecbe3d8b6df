"""The sections on parallel loops and reductions."""

import statistics

from .measure import Command, Race, Runner, command
from .peers import OPENMP_WAITING
from .report import Row, Section, Target, table

PEERS = ("libgomp", "libomp", "TBB")
LOOP_MICROSECONDS = (5, 20, 50, 200, 2000)
SHORTEST_IN_CHILDREN = 50
# How often a task adds to each of the 4,096 sums.
PASSES = (4, 16, 64)


def peers(case: str, tbb_modes: tuple[str, ...]) -> dict[str, list[Command]]:
    openmp = {
        name: [Command(f"loops_{name}", (case,), waiting) for waiting in OPENMP_WAITING]
        for name in ("libgomp", "libomp")
    }
    return openmp | {"TBB": [command("loops_tbb", case, mode) for mode in tbb_modes]}


def race(entries: dict[str, list[Command]], **options: float) -> Race[str]:
    return Race({name: [each.plus(**options) for each in some] for name, some in entries.items()})


def loops(runner: Runner) -> Section:
    trial = runner.repeat(command("loops", "loop", indices=1000, workers=1, seconds=0.05), 3)
    ours = {mode: [command("loops", "loop", mode)] for mode in ("threads", "children")}
    entries = ours | peers("loop", ("auto", "static"))
    counts = [round(1e6 * us / trial["plain_ns"]) for us in LOOP_MICROSECONDS]
    races = [race(entries, indices=count, workers=runner.cores, seconds=0.05) for count in counts]
    rows: list[Row] = []
    targets = []
    for us, found in zip(LOOP_MICROSECONDS, runner.interleave_all(races, 7), strict=True):
        plain = statistics.median(result["plain_ns"] for result in found.values())
        rows.append([f"{us:,} µs", plain / 1000, *(result.ns / 1000 for result in found.values())])
        ratio = found["threads"].ns / min(found[peer].ns for peer in PEERS)
        work = f"a loop of {us:,} µs"
        targets.append(Target(f"{work} on threads", "ours ÷ best peer's time", ratio, at_most=1.1))
        if us >= SHORTEST_IN_CHILDREN:
            speedup = plain / found["children"].ns
            targets.append(Target(f"{work} in children", "plain time ÷ ours", speedup, at_least=1.5))
    return Section(table(["µs for a loop of", "plain", *ours, *PEERS], rows), targets)


def reductions(runner: Runner) -> Section:
    modes = {"reduce": "reduce", "copies by hand": "by_hand", "commute": "commute", "inout": "inout"}
    ours = {name: [command("loops", "accumulate", mode)] for name, mode in modes.items()}
    entries = ours | peers("accumulate", ("auto",))
    races = [race(entries, passes=passes, workers=runner.cores, seconds=0.1) for passes in PASSES]
    rows: list[Row] = []
    targets = []
    for passes, found in zip(PASSES, runner.interleave_all(races, 5), strict=True):
        rows.append([f"{passes} passes", *(result.ns for result in found.values())])
        ratio = found["reduce"].ns / found["copies by hand"].ns
        work = f"4,000 tasks that accumulate, {passes} passes each"
        targets.append(Target(work, "reduce ÷ copies by hand", ratio, at_most=1.1))
    return Section(table(["ns a task", *entries], rows), targets)
