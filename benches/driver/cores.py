"""The sections on many submitters, many workers and many cores."""

from collections.abc import Callable

from .features import SEARCHES, group_entries, searching_peers
from .measure import Command, Race, Result, Runner, command
from .metg import efficiency, sized
from .peers import QUICK_PEERS, tuned_peers
from .promises import MODES
from .report import Row, Section, Target, table

MANY_WORKERS = 64
SUBMITTING = "speed ÷ one thread's"


def submitters(runner: Runner) -> Section:
    rows: list[Row] = []
    targets = []
    for mode in MODES:
        for held, title in ((1, "the submits alone"), (0, "to the end of the wait")):
            case = command("distworker", "submitters", mode, held=held, samples=9)
            found = runner.interleave({n: [case.plus(clients=n)] for n in (1, 2)}, 7)
            speedup = found[1].ns / found[2].ns
            rows.append([f"{mode}, {title}", found[1].ns, found[2].ns, speedup])
            if held:
                targets.append(Target(f"two submitting threads: {mode}", SUBMITTING, speedup, 1.6))
    return Section(table(["ns a task", "1 thread", "2 threads", "ratio"], rows), targets)


def workers(runner: Runner) -> Section:
    counts = (2, MANY_WORKERS)
    rows: list[Row] = []
    targets = []
    for mode in MODES:
        graphs = ("independent", "chain", "stencil")
        cases = {graph: command("distworker", graph, mode, seconds=0.02) for graph in graphs}
        if mode == "children":
            cases["one task and back"] = command("distworker", "roundtrip", trips=10_000)
        ratios = []
        for name, case in cases.items():
            few, many = runner.interleave({n: [case.plus(workers=n)] for n in counts}, 5).values()
            ratios.append(many.ns / few.ns)
            rows.append([f"{mode}, {name}", few.ns, many.ns, ratios[-1]])
        title = f"{MANY_WORKERS} {mode}, mostly idle"
        targets.append(Target(title, "a task's cost ÷ that with 2", max(ratios), at_most=1.5))
    return Section(table(["ns a task with workers:", *map(str, counts), "ratio"], rows), targets)


def stencil_entries(runner: Runner, options: dict[str, float]) -> dict[str, list[Command]]:
    options = options | {"width": 8 * runner.cores}
    ours = {mode: [command("distworker", "stencil", mode, **options)] for mode in MODES}
    trial = {"tasks": options["tasks"] // 4}
    return ours | tuned_peers(runner, "stencil", options, trial, peers=QUICK_PEERS)


def scaling_races(runner: Runner) -> dict[str, Race[str]]:
    """By the heading of their table."""
    cores = runner.cores
    entries = {"empty stencil, ns a task": stencil_entries(runner, {"tasks": 32768, "seconds": 0})}
    for size in (2000, 16_000):
        title = f"stencil of {size // 1000} µs, efficiency in %"
        entries[title] = stencil_entries(runner, sized(size, cores))
    for search, title in SEARCHES.items():
        ours = {"threads": [command("distworker", search, samples=2)]}
        entries[f"{title}, ns a task"] = ours | searching_peers(search, samples=2)
    entries["a group of all, ns"] = {
        name: [each.plus(groups=100) for each in some]
        for name, some in group_entries(cores).items()
    }
    entries["a submitter on each, ns a task"] = {
        mode: [command("distworker", "submitters", mode, clients=cores, tasks=8192, samples=3)]
        for mode in MODES
    }
    return {title: Race(some, QUICK_PEERS, hopeless=2) for title, some in entries.items()}


def scaling(runner: Runner) -> Section:
    most = len(runner.all_cpus)
    counts = sorted({most, *(1 << i for i in range(most.bit_length()))})
    found: dict[str, dict[int, dict[str, Result]]] = {}
    for count in counts:
        with runner.on_cores(count):
            races = scaling_races(runner)
            results = runner.interleave_all(list(races.values()), 3)
        for title, some in zip(races, results, strict=True):
            found.setdefault(title, {})[count] = some
    tables = []
    for title, by_count in found.items():
        figure: Callable[[Result, int], float] = (
            efficiency if "efficiency" in title else lambda result, _: result.ns
        )
        rows: list[Row] = [
            [f"on {count}", *(figure(result, count) for result in some.values())]
            for count, some in by_count.items()
        ]
        tables.append(table([title, *by_count[most]], rows))
    submitting, targets = found["a submitter on each, ns a task"], []
    for mode in MODES if most > 1 else ():
        speedup = submitting[1][mode].ns / submitting[2][mode].ns
        title = f"two submitting threads, on 2 of {most} CPUs: {mode}"
        targets.append(Target(title, SUBMITTING, speedup, at_least=1.6))
    return Section("\n\n".join(tables), targets)
