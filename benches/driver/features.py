"""The sections on what a task can have or do: children, options, a group and new buffers."""

from .measure import Command, Race, Runner, command
from .peers import OPENMP, QUICK_PEERS, SPEEDUP, best_peer, openmp
from .promises import MODES
from .report import Row, Section, Target, table

SEARCHES = {"fib": "fib", "queens": "n-queens"}
DOORS = {"C": "c", "C++": "cpp", "C++ futures": "futures"}
# "A few buffers", each of 1 MiB.
FEW_BUFFERS_MIB = 8


def searching_peers(search: str, **options: float) -> dict[str, list[Command]]:
    return openmp(search, **options) | {
        "Taskflow": [command("taskflow", search, **options)],
        "oneTBB": [command("tbb", search, **options)],
    }


def recursion(runner: Runner) -> Section:
    races = []
    for search in SEARCHES:
        ours = {name: [command("distworker", search, mode)] for name, mode in DOORS.items()}
        races.append(Race(ours | searching_peers(search), QUICK_PEERS, hopeless=2))
    rows: list[Row] = []
    targets, chosen = [], []
    for title, found in zip(SEARCHES.values(), runner.interleave_all(races, 9), strict=True):
        rows.append([title, *(result.ns for result in found.values())])
        for door in ("C", "C++"):
            speedup = best_peer(found) / found[door].ns
            targets.append(Target(f"{title} in {door}", SPEEDUP, speedup, at_least=1))
        ratio = found["C++ futures"].ns / found["C++"].ns
        targets.append(Target(f"{title} with futures", "cost ÷ plain C++", ratio, at_most=1.3))
        chosen += [found[peer] for peer in OPENMP]
    return Section(table(["ns a task", *DOORS, *QUICK_PEERS], rows), targets, chosen)


def options(runner: Runner) -> Section:
    kinds = {
        "plain": {},
        "a priority": {"priority": 1},
        "one of four priorities": {"priority": 1, "varied": 1},
        "a timeout": {"timeout": 60_000},
        "another job's unreported failure": {"poisoned": 1},
    }
    rows: list[Row] = []
    targets = []
    for mode in MODES:
        ratios: dict[str, list[float]] = {kind: [] for kind in kinds if kinds[kind]}
        for graph in ("independent", "stencil"):
            case = command("distworker", graph, mode, seconds=0.02)
            found = runner.interleave({kind: [case.plus(**its)] for kind, its in kinds.items()}, 7)
            rows.append([f"{mode}, {graph}", *(result.ns for result in found.values())])
            for kind, some in ratios.items():
                some.append(found[kind].ns / found["plain"].ns)
        targets += [
            Target(f"a task with {kind}: {mode}", "cost ÷ a plain one's", max(some), at_most=1.5)
            for kind, some in ratios.items()
        ]
    return Section(table(["ns a task", *kinds], rows), targets)


def group_entries(members: int) -> dict[str, list[Command]]:
    ours = {mode: [command("distworker", "group", mode, workers=members)] for mode in MODES}
    return ours | openmp("group", workers=members)


def groups(runner: Runner) -> Section:
    found = runner.interleave(group_entries(runner.cores), 11)
    title, region = f"an empty group of {runner.cores}", best_peer(found)
    return Section(
        table(["ns", *found], [[title, *(result.ns for result in found.values())]]),
        [
            Target(f"{title}: {mode}", "ours ÷ an OpenMP region", found[mode].ns / region, at_most=3)
            for mode in MODES
        ],
        [found[peer] for peer in OPENMP],
    )


def scopes(runner: Runner) -> Section:
    sizes = {"64 B": 64, "4 KiB": 4 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
    rows: list[Row] = []
    targets = []
    for mode in MODES:
        case = command("distworker", "scope", mode, tasks=4000)
        found = runner.interleave({name: [case.plus(bytes=it)] for name, it in sizes.items()}, 5)
        ratios = [result.ns / result["plain_ns"] for result in found.values()]
        for (name, result), ratio in zip(found.items(), ratios, strict=True):
            rows.append([f"{mode}, {name}", result["plain_ns"], result.ns, ratio])
        title = f"a new buffer in a scope: {mode}"
        targets.append(Target(title, "cost ÷ a plain task's", max(ratios), at_most=5))
    return Section(table(["ns a task", "plain", "with a new buffer", "ratio"], rows), targets)


def temporaries(runner: Runner) -> Section:
    ways = {
        "swapped by hand": {"swapped": 1},
        "new buffers": {},
        "captured": {"captured": 1},
        "new buffers, none freed early": {"kept": 1},
    }
    found = {}
    for mode in MODES:
        case = command("distworker", "temporaries", mode, samples=5)
        found[mode] = runner.interleave({way: [case.plus(**its)] for way, its in ways.items()}, 5)
    growth = {way: max(found["threads"][way].all("growth_mib")) for way in ways}
    rows: list[Row] = [
        [way, *(found[mode][way]["chain_ms"] for mode in MODES), growth[way]] for way in ways
    ]
    targets = []
    for way in ("new buffers", "captured"):
        title = f"200 temporaries of 1 MiB, {way}"
        for mode in MODES:
            ratio = found[mode][way].ns / found[mode]["swapped by hand"].ns
            targets.append(Target(f"{title}: {mode}", "time ÷ swapping by hand", ratio, at_most=1.3))
        targets.append(Target(title, "memory, MiB", growth[way], at_most=FEW_BUFFERS_MIB))
    header = ["a chain", *(f"{mode}, ms" for mode in MODES), "memory, MiB"]
    return Section(table(header, rows), targets)
