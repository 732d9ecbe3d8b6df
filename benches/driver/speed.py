"""The sections that set distworker beside its peers and beside the machine's limits."""

import statistics
from collections.abc import Mapping

from .measure import Command, Race, Result, Runner, command
from .peers import (
    BATCHES,
    LARGE_BATCHES,
    OPENMP,
    PEERS,
    QUICK_PEERS,
    SPEEDUP,
    best_peer,
    tuned_peers,
)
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
PATTERNS = {"fft": "FFT", "fanout": "fan-out tree", "nearest": "nearest", "all_to_all": "all-to-all"}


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


def empty_race(runner: Runner, graph: str, ours: Mapping[str, Command], starpu: bool) -> Race[str]:
    timing, trial = {"seconds": 0.02}, {"tasks": 8192, "samples": 1}
    names = PEERS if starpu else QUICK_PEERS
    peers = tuned_peers(runner, graph, timing, trial, peers=names, keep=2)
    if starpu:
        # One run of StarPU outlasts the sampling time, and its handles for spare samples of new
        # addresses would take a gigabyte.
        peers["StarPU"] = [peers["StarPU"][0].plus(samples=1)]
    entries = {name: [each.plus(**timing)] for name, each in ours.items()} | peers
    return Race(entries, PEERS, hopeless=1.75)


def threads(runner: Runner) -> Section:
    graphs = GRAPHS | PATTERNS
    races = []
    for graph in graphs:
        case = command("distworker", graph, "threads")
        races.append(empty_race(runner, graph, {"C": case, "C++": case.plus(cpp=1)}, starpu=True))
    rows: list[Row] = []
    targets, chosen = [], []
    for title, found in zip(graphs.values(), runner.interleave_all(races, 7), strict=True):
        speedup = best_peer(found) / found["C"].ns
        rows.append([title, *(result.ns for result in found.values()), speedup])
        targets.append(Target(f"empty tasks on threads: {title}", SPEEDUP, speedup, at_least=2))
        chosen += [found[peer] for peer in PEERS]
    mean = statistics.geometric_mean(target.value for target in targets)
    targets.append(Target("empty tasks on threads: geometric mean", SPEEDUP, mean, at_least=3))
    return Section(table(["ns a task", "C", "C++", *PEERS, "ratio"], rows), targets, chosen)


def children(runner: Runner) -> Section:
    counts = {
        "1 child" if count == 1 else f"{count} children": count
        for count in (max(runner.cores - 1, 1), runner.cores)
    }
    graphs = {graph: graph for graph in ("independent", "chain", "stencil")} | PATTERNS
    races = []
    for graph in graphs:
        case = command("distworker", graph, "children")
        ours = {name: case.plus(workers=count) for name, count in counts.items()}
        ours[f"{[*counts][-1]}, C++"] = case.plus(cpp=1)
        races.append(empty_race(runner, graph, ours, starpu=False))
    rows: list[Row] = []
    targets, chosen = [], []
    for title, found in zip(graphs.values(), runner.interleave_all(races, 5), strict=True):
        speedup = best_peer(found, OPENMP) / min(found[name].ns for name in counts)
        rows.append([title, *(result.ns for result in found.values()), speedup])
        if title in ("independent", "chain"):
            measure = "best OpenMP's time ÷ ours"
            targets.append(Target(f"empty tasks in children: {title}", measure, speedup, 1))
        chosen += [found[peer] for peer in QUICK_PEERS]
    return Section(table(["ns a task", *ours, *QUICK_PEERS, "ratio"], rows), targets, chosen)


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


def replay(runner: Runner) -> Section:
    # Each of these counts with the better of one thread and all.
    rivals = {
        "distworker": ("distworker", "replay"),
        "Taskflow": ("taskflow", "static"),
        "oneTBB": ("tbb", "prebuilt"),
    }
    columns = {
        f"{name}{suffix}": (program, mode, workers)
        for name, (program, mode) in rivals.items()
        for suffix, workers in (("", runner.cores), (", 1 thread", 1))
    } | {"oneTBB lightweight": ("tbb", "lightweight", runner.cores)}
    graphs = [graph for graph in GRAPHS if graph != "fresh"]
    size = {"tasks": 4096, "repeat": 8, "seconds": 0.015}
    races = []
    for graph in graphs:
        entries = {
            name: [command(program, graph, mode, workers=workers, **size)]
            for name, (program, mode, workers) in columns.items()
        }
        races.append(Race(entries))
    rows: list[Row] = []
    targets = []
    for graph, found in zip(graphs, runner.interleave_all(races, 7), strict=True):
        ours, *theirs = (min(found[name].ns, found[f"{name}, 1 thread"].ns) for name in rivals)
        title, speedup = GRAPHS[graph], min(theirs) / ours
        rows.append([title, *(result.ns for result in found.values()), speedup])
        targets.append(Target(f"replay: {title}", SPEEDUP, speedup, at_least=1.5))
    return Section(table(["ns a task", *columns, "ratio"], rows), targets)


def cholesky_peers(runner: Runner, n: int, tile: int) -> dict[str, list[Command]]:
    trial = {"n": min(32 * tile, 1536), "samples": 1}
    batches = BATCHES if tile <= 32 else LARGE_BATCHES
    return tuned_peers(runner, "cholesky", {"n": n, "tile": tile}, trial, batches=batches)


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
        for name, mode in ours.items():
            speedup = best_peer(found) / found[name].ns
            targets.append(Target(f"Cholesky on {mode}: tile {tile}", SPEEDUP, speedup, 0.98))
        chosen += [found[peer] for peer in PEERS]
    title = f"Cholesky, n = {n}, on {runner.cores} cores"
    note = f"n = {n}; the largest residual is {worst:.1e}."
    return Section(
        table(["GFLOP/s at tile", *curves], rows) + f"\n\n{note}",
        targets,
        chosen,
        line_plot(title, ("side of a tile", "GFLOP/s"), tiles, curves),
    )
