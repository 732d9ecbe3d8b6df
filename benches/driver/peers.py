"""The settings that each peer is tried with."""

from collections.abc import Collection, Mapping, Sequence

from .measure import Command, Result, Runner, command

OPENMP = ("libgomp", "libomp")
# StarPU is far behind these on small tasks, so only the sections that say so run it.
QUICK_PEERS = (*OPENMP, "Taskflow", "oneTBB")
PEERS = (*QUICK_PEERS, "StarPU")
OPENMP_WAITING = (("OMP_WAIT_POLICY=active", "OMP_PROC_BIND=true"), ())
# The tasks between two waits of the submitter; 0 for no wait before the end.
BATCHES = (0, 64, 256, 2048)
LARGE_BATCHES = (0, 2048)
SPEEDUP = "best peer's time ÷ ours"


def best_peer(found: Mapping[str, Result], peers: Collection[str] = PEERS) -> float:
    return min(result.ns for name, result in found.items() if name in peers)


def openmp(case: str, **options: float) -> dict[str, list[Command]]:
    """A case on both runtimes, with each way of waiting."""
    return {
        name: [Command(name, (case,), waiting).plus(**options) for waiting in OPENMP_WAITING]
        for name in OPENMP
    }


def tuned_peers(
    runner: Runner,
    graph: str,
    options: Mapping[str, float],
    trial: Mapping[str, float],
    *,
    peers: Sequence[str] = PEERS,
    keep: int = 1,
    batches: Sequence[int] = BATCHES,
) -> dict[str, list[Command]]:
    """Each peer's `keep` best commands for a graph, found on the smaller run `trial`."""
    cores = runner.cores
    # A submitting thread that is not a worker may do better with a core of its own.
    fewer = max(cores - 1, 1)

    def candidates(peer: str) -> list[Command]:
        if peer in OPENMP:
            active, default = openmp(graph, **options, workers=cores)[peer]
            tried = [active.plus(batch=batch) for batch in batches]
            best = runner.shortlist(tried, 1, 2, trial)[0]
            return [*tried, default.plus(batch=batches[tried.index(best)])]
        if peer == "oneTBB":
            return [command("tbb", graph, **options, workers=cores, batch=it) for it in batches]
        if peer == "Taskflow":
            settings = [("inside", cores, batch) for batch in batches]
            settings += [("outside", n, it) for n in sorted({fewer, cores}) for it in LARGE_BATCHES]
            return [
                command("taskflow", graph, mode, **options, workers=workers, batch=batch)
                for mode, workers, batch in settings
            ]
        settings = [("eager", fewer, 256), ("lws", cores, 256), ("ws", cores, 8192)]
        return [
            command("starpu", graph, scheduler, **options, workers=workers, window=window)
            for scheduler, workers, window in settings
        ]

    return {
        peer: runner.shortlist(candidates(peer), *((1, 1) if peer == "StarPU" else (keep, 2)), trial)
        for peer in peers
    }
