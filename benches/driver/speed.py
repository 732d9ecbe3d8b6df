"""The sections that set distworker beside its peers and beside the machine's limits."""

import math
import statistics
from collections.abc import Mapping, Sequence

from .measure import Command, Race, Result, Runner, command
from .peers import PEERS, tuned_peers
from .plot import line_plot
from .report import Row, Section, Target, table

GRAPHS = {
    "independent": "independent",
    "fresh": "independent, new addresses",
    "chain": "chain",
    "stencil": "stencil",
    "tree": "reduction tree",
    "random": "random",
}
SPEEDUP = "best peer's time ÷ ours"
METG_EFFICIENCY = 75


def limits(runner: Runner) -> Section:
    cases = {
        "a cache line to another process and back": (command("bare", "line"), "line_ns"),
        "a 64-byte message through a bare ring": (command("bare", "ring"), "ns_per_task"),
        "an empty independent task in a plain loop": (
            command("bare", "independent"),
            "ns_per_task",
        ),
    }
    found = runner.interleave({name: [case] for name, (case, _) in cases.items()}, 7)
    times = {name: found[name].all(figure) for name, (_, figure) in cases.items()}
    rows: list[Row] = [[name, statistics.median(t), min(t), max(t)] for name, t in times.items()]
    return Section(table(["ns", "median", "least", "most"], rows))


def best_peer(found: Mapping[str, Result]) -> float:
    return min(found[peer].ns for peer in PEERS)


def empty_race(runner: Runner, graph: str, ours: Mapping[str, Command]) -> Race[str]:
    timing = {"seconds": 0.02}
    peers = tuned_peers(runner, graph, timing, {"tasks": 8192, "samples": 1})
    # One run of StarPU outlasts the sampling time, and its handles for spare samples of new
    # addresses would take a gigabyte.
    peers["StarPU"] = [peers["StarPU"][0].plus(samples=1)]
    entries = {name: [each.plus(**timing)] for name, each in ours.items()} | peers
    return Race(entries, PEERS, hopeless=2.5)


def threads(runner: Runner) -> Section:
    rows: list[Row] = []
    targets, chosen = [], []
    races = [
        empty_race(runner, graph, {"ours": command("distworker", graph, "threads")})
        for graph in GRAPHS
    ]
    for title, found in zip(GRAPHS.values(), runner.interleave_all(races, 15), strict=True):
        speedup = best_peer(found) / found["ours"].ns
        rows.append([title, *(result.ns for result in found.values()), speedup])
        targets.append(Target(f"empty tasks on threads: {title}", SPEEDUP, speedup, at_least=3))
        chosen += [found[peer] for peer in PEERS]
    return Section(table(["ns a task", "distworker", *PEERS, "ratio"], rows), targets, chosen)


def children(runner: Runner) -> Section:
    counts = {
        "1 child" if count == 1 else f"{count} children": count
        for count in (max(runner.cores - 1, 1), runner.cores)
    }
    rows: list[Row] = []
    targets, chosen = [], []
    graphs = ("independent", "chain", "stencil")
    races = []
    for graph in graphs:
        ours = {k: command("distworker", graph, "children", workers=n) for k, n in counts.items()}
        races.append(empty_race(runner, graph, ours))
    for graph, found in zip(graphs, runner.interleave_all(races, 15), strict=True):
        speedup = best_peer(found) / min(found[name].ns for name in counts)
        rows.append([graph, *(result.ns for result in found.values()), speedup])
        if graph != "stencil":
            targets.append(
                Target(f"empty tasks in children: {graph}", SPEEDUP, speedup, at_least=1)
            )
        chosen += [found[peer] for peer in PEERS]
    return Section(table(["ns a task", *counts, *PEERS, "ratio"], rows), targets, chosen)


def paired_ratio(result: Result, ours: str, bare: str) -> float:
    """The median ratio of two figures that each round measured side by side."""
    return statistics.median(figures[ours] / figures[bare] for figures in result.rounds)


def roundtrip(runner: Runner) -> Section:
    found = runner.repeat(command("distworker", "roundtrip", trips=30_000), 11)
    ratio = paired_ratio(found, "ns_per_task", "line_ns")
    return Section(
        table(
            ["submit and wait, ns", "cache line, ns", "ratio"],
            [[found.ns, found["line_ns"], ratio]],
        ),
        [Target("one task to a child and back", "ours ÷ a cache line's", ratio, at_most=3)],
    )


def startup(runner: Runner) -> Section:
    found = runner.repeat(command("distworker", "startup", workers=4), 5)
    ratio = paired_ratio(found, "startup_us", "fork_us")
    row = [found["startup_us"], found["fork_us"], ratio]
    return Section(
        table(["create, init, destroy, µs", "fork and wait, µs", "ratio"], [row]),
        [Target("start and stop 4 children", "ours ÷ fork and wait", ratio, at_most=3)],
    )


def smallest_efficient(sizes: Sequence[int], efficiencies: Sequence[float]) -> float:
    """Where the efficiency rises past the threshold for good, interpolated in log(size)."""
    below = [i for i, efficiency in enumerate(efficiencies) if efficiency < METG_EFFICIENCY]
    if not below:
        return sizes[0]
    last = below[-1]
    if last + 1 == len(sizes):
        return math.inf
    share = (METG_EFFICIENCY - efficiencies[last]) / (efficiencies[last + 1] - efficiencies[last])
    return sizes[last] * math.pow(sizes[last + 1] / sizes[last], share)


def metg_race(runner: Runner, size: int) -> Race[str]:
    options = {"work": size, "tasks": min(8192, 20_000_000 // size), "seconds": 0.01}
    # Sizes share two trials, and only those near the peers' METG try a second setting.
    trial = {"work": 1000 if size < 2000 else 8000, "tasks": 4096, "seconds": 0}
    peers = tuned_peers(runner, "stencil", {}, trial, keep=2 if 1000 <= size <= 16000 else 1)
    entries = {"distworker": [command("distworker", "stencil", "threads")]} | peers
    sized = {name: [each.plus(**options) for each in some] for name, some in entries.items()}
    return Race(sized, PEERS, hopeless=2.5)


def metg(runner: Runner) -> Section:
    sizes = [125 << i for i in range(10)]
    curves: dict[str, list[float]] = {name: [] for name in ("distworker", *PEERS)}
    chosen = []
    races = [metg_race(runner, size) for size in sizes]
    for size, found in zip(sizes, runner.interleave_all(races, 11), strict=True):
        for name, result in found.items():
            curves[name].append(100 * paired_ratio(result, "work_ns", "ns_per_task") / runner.cores)
        if size in (2000, 16000):
            chosen += [found[peer] for peer in PEERS]
    smallest = {name: smallest_efficient(sizes, curve) for name, curve in curves.items()}
    # A peer that never gets there counts as the largest size, which is in its favour.
    ratio = min(sizes[-1], *(smallest[peer] for peer in PEERS)) / smallest["distworker"]
    rows: list[Row] = [
        [f"{size:,} ns", *(curve[i] for curve in curves.values())] for i, size in enumerate(sizes)
    ]
    rows.append(["**METG, ns**", *smallest.values()])
    title = f"Stencil on {runner.cores} cores: efficiency by task size"
    return Section(
        table(["efficiency in % at", *curves], rows),
        [Target("METG of the stencil", "best peer's ÷ ours", ratio, at_least=3)],
        chosen,
        line_plot(title, ("work in a task, ns", "efficiency, %"), sizes, curves, METG_EFFICIENCY),
    )


def replay(runner: Runner) -> Section:
    columns = {
        "distworker": ("distworker", "replay", runner.cores),
        "distworker, 1 thread": ("distworker", "replay", 1),
        "TBB": ("tbb", "prebuilt", runner.cores),
        "TBB, 1 thread": ("tbb", "prebuilt", 1),
        "TBB built each run": ("tbb", "rebuilt", runner.cores),
        "TBB lightweight": ("tbb", "lightweight", runner.cores),
    }
    graphs = [graph for graph in GRAPHS if graph != "fresh"]
    races = []
    for graph in graphs:
        entries = {
            name: [command(program, graph, mode, workers=workers, tasks=4096, seconds=0.02)]
            for name, (program, mode, workers) in columns.items()
        }
        races.append(Race(entries))
    rows: list[Row] = []
    targets = []
    for graph, found in zip(graphs, runner.interleave_all(races, 15), strict=True):
        ours, theirs = (min(found[n].ns, found[f"{n}, 1 thread"].ns) for n in ("distworker", "TBB"))
        title, speedup = GRAPHS[graph], theirs / ours
        rows.append([title, *(result.ns for result in found.values()), speedup])
        targets.append(Target(f"replay: {title}", "TBB's time ÷ ours", speedup, at_least=1.5))
    return Section(table(["ns a task", *columns, "ratio"], rows), targets)


def cholesky_peers(runner: Runner, n: int, tile: int) -> dict[str, list[Command]]:
    options = {"n": n, "tile": tile}
    if tile > 32:
        trial = {"n": 2048, "samples": 1}
        return tuned_peers(
            runner, "cholesky", options, trial, keep=1, batches=(0, 2048), windows=(8192,)
        )
    trial = {"n": 32 * tile, "samples": 1}
    return tuned_peers(runner, "cholesky", options, trial, keep=1)


def cholesky(runner: Runner) -> Section:
    n = 2048 if runner.quick else 4096
    tiles = [16, 32, 64, 128, 256, 512]
    ours = {f"distworker, {mode}": mode for mode in ("threads", "chips")}
    curves: dict[str, list[float]] = {name: [] for name in (*ours, *PEERS)}
    rows: list[Row] = []
    targets, chosen = [], []
    worst = 0.0
    races = []
    for tile in tiles:
        entries = {
            name: [command("distworker", "cholesky", mode, n=n, tile=tile)]
            for name, mode in ours.items()
        }
        races.append(Race(entries | cholesky_peers(runner, n, tile), PEERS, hopeless=1.5))
    # Small tiles take long; large ones are quick, and differ by little.
    results = runner.interleave_all(races[:3], 3) + runner.interleave_all(races[3:], 5)
    for tile, found in zip(tiles, results, strict=True):
        for name, result in found.items():
            curves[name].append(result["gflops"])
            worst = max(worst, *result.all("residual"))
        rows.append([str(tile), *(curve[-1] for curve in curves.values())])
        bound = 1 if tile <= 32 else 0.97
        for name, mode in ours.items():
            speedup = best_peer(found) / found[name].ns
            targets.append(Target(f"Cholesky on {mode}: tile {tile}", SPEEDUP, speedup, bound))
        chosen += [found[peer] for peer in PEERS]
    title = f"Cholesky, n = {n}, on {runner.cores} cores"
    note = f"n = {n}; the largest residual is {worst:.1e}."
    return Section(
        table(["GFLOP/s at tile", *curves], rows) + f"\n\n{note}",
        targets,
        chosen,
        line_plot(title, ("side of a tile", "GFLOP/s"), tiles, curves),
    )
