"""The smallest efficient task of each pattern, and the work that no tuning has seen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .measure import Command, Race, Result, Runner, command
from .peers import OPENMP, PEERS, QUICK_PEERS, SPEEDUP, best_peer, tuned_peers
from .plot import line_plot
from .report import Row, Section, Target, table
from .speed import PATTERNS, paired_ratio

METG_EFFICIENCY = 75
SIZES = [125 << i for i in range(9)]
# The work of a run for each core.
WORK_NS = 4_000_000
UNTUNED = {"spread": "spread", "wavefront": "wavefront"}


def ours(graph: str, **options: float) -> dict[str, list[Command]]:
    """A graph on threads and in children, through the C call and through the C++ wrapper."""
    return {
        f"{mode}{door}": [command("distworker", graph, mode, **options, cpp=cpp)]
        for mode in ("threads", "children")
        for cpp, door in enumerate(("", ", C++"))
    }


def efficiency(result: Result, cores: int) -> float:
    return 100 * paired_ratio(result, "work_ns", "ns_per_task") / cores


def smallest_efficient(sizes: Sequence[int], efficiencies: Sequence[float]) -> float:
    """Where the efficiency rises past the threshold for good, interpolated in log(size)."""
    below = [i for i, each in enumerate(efficiencies) if each < METG_EFFICIENCY]
    if not below:
        return sizes[0]
    last = below[-1]
    if last + 1 == len(sizes):
        return math.inf
    share = (METG_EFFICIENCY - efficiencies[last]) / (efficiencies[last + 1] - efficiencies[last])
    return sizes[last] * math.pow(sizes[last + 1] / sizes[last], share)


def sized(size: int, cores: int) -> dict[str, float]:
    """The options of one sample of tasks with `size` nanoseconds of work."""
    tasks = min(4096, max(WORK_NS // size, 256)) * cores
    return {"work": size, "tasks": tasks, "seconds": 0}


def race(runner: Runner, graph: str, size: int, peers: Sequence[str]) -> Race[str]:
    # The sizes share two trials.
    trial = sized(1000 if size < 2000 else 4000, runner.cores)
    entries = ours(graph) | tuned_peers(runner, graph, {}, trial, peers=peers)
    options = sized(size, runner.cores)
    commands = {name: [each.plus(**options) for each in some] for name, some in entries.items()}
    return Race(commands, PEERS, hopeless=2)


@dataclass
class Sweep:
    """One graph at every size."""

    results: list[dict[str, Result]]
    cores: int

    def curves(self) -> dict[str, list[float]]:
        return {
            name: [efficiency(found[name], self.cores) for found in self.results]
            for name in self.results[0]
        }

    def smallest(self) -> dict[str, float]:
        return {name: smallest_efficient(SIZES, curve) for name, curve in self.curves().items()}

    def targets(self, title: str) -> list[Target]:
        smallest = self.smallest()

        def ratio(peers: Sequence[str], mode: str) -> float:
            # A peer that never gets there counts as the largest size, which is in its favour.
            return min(SIZES[-1], *(smallest.get(peer, math.inf) for peer in peers)) / smallest[mode]

        return [
            Target(f"METG on threads: {title}", "best peer's ÷ ours", ratio(PEERS, "threads"), 2),
            Target(
                f"METG in children: {title}", "best OpenMP's ÷ ours", ratio(OPENMP, "children"), 1
            ),
        ]

    def chosen(self) -> list[Result]:
        found = self.results[SIZES.index(2000)]
        return [result for name, result in found.items() if name in PEERS]


def sweep(runner: Runner, graph: str, peers: Sequence[str], rounds: int) -> Sweep:
    races = [race(runner, graph, size, peers) for size in SIZES]
    return Sweep(runner.interleave_all(races, rounds), runner.cores)


def metg(runner: Runner) -> Section:
    found = sweep(runner, "stencil", PEERS, 9)
    curves = found.curves()
    rows: list[Row] = [
        [f"{size:,} ns", *(curve[i] for curve in curves.values())] for i, size in enumerate(SIZES)
    ]
    rows.append(["**METG, ns**", *found.smallest().values()])
    title = f"Stencil on {runner.cores} cores: efficiency by task size"
    plotted = {f"distworker, {mode}": curves[mode] for mode in ("threads", "children")}
    plotted |= {peer: curves[peer] for peer in PEERS}
    return Section(
        table(["efficiency in % at", *curves], rows),
        found.targets("stencil"),
        found.chosen(),
        line_plot(title, ("work in a task, ns", "efficiency, %"), SIZES, plotted, METG_EFFICIENCY),
    )


def metg_of(runner: Runner, graphs: Mapping[str, str]) -> Section:
    found = {title: sweep(runner, graph, QUICK_PEERS, 5) for graph, title in graphs.items()}
    rows: list[Row] = [[title, *each.smallest().values()] for title, each in found.items()]
    return Section(
        table(["METG, ns", *ours(""), *QUICK_PEERS], rows),
        [target for title, each in found.items() for target in each.targets(title)],
        [result for each in found.values() for result in each.chosen()],
    )


def patterns(runner: Runner) -> Section:
    return metg_of(runner, PATTERNS)


def untuned(runner: Runner) -> Section:
    section = metg_of(runner, UNTUNED)
    tiles = (8, 16, 32)
    races = []
    for tile in tiles:
        options = {"blocks": 48, "tile": tile}
        trial = {"blocks": 32, "samples": 1}
        peers = tuned_peers(runner, "sparse_lu", options, trial, peers=QUICK_PEERS)
        races.append(Race(ours("sparse_lu", **options) | peers, PEERS, hopeless=2))
    rows: list[Row] = []
    for tile, found in zip(tiles, runner.interleave_all(races, 5), strict=True):
        rows.append([str(tile), *(result["total_ms"] for result in found.values())])
        title = f"sparse LU on threads: tile {tile}"
        section.targets.append(Target(title, SPEEDUP, best_peer(found) / found["threads"].ns, 0.98))
        title, ratio = title.replace("on threads", "in children"), best_peer(found, OPENMP)
        section.targets.append(
            Target(title, "best OpenMP's time ÷ ours", ratio / found["children"].ns, 0.98)
        )
        section.chosen += [found[peer] for peer in QUICK_PEERS]
    section.text += "\n\n" + table(["sparse LU, ms at tile", *ours(""), *QUICK_PEERS], rows)
    return section
