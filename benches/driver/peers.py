"""The settings that each peer is tried with."""

from collections.abc import Mapping, Sequence

from .measure import Command, Runner, command

PEERS = ("libgomp", "libomp", "StarPU")
OPENMP_WAITING = (("OMP_WAIT_POLICY=active", "OMP_PROC_BIND=true"), ())
OPENMP_BATCHES = (0, 64, 256, 2048)
STARPU_SCHEDULERS = ("eager", "lws", "ws")
STARPU_WINDOWS = (256, 8192)


def tuned_peers(
    runner: Runner,
    graph: str,
    options: Mapping[str, float],
    trial: Mapping[str, float],
    *,
    keep: int = 2,
    batches: Sequence[int] = OPENMP_BATCHES,
    windows: Sequence[int] = STARPU_WINDOWS,
) -> dict[str, list[Command]]:
    """Each peer's `keep` best commands for a graph, found on the smaller run `trial`."""
    best = {}
    for program in ("libgomp", "libomp"):
        candidates = [
            Command(program, (graph,), waiting).plus(**options, workers=runner.cores, batch=batch)
            for waiting in OPENMP_WAITING
            for batch in batches
        ]
        best[program] = runner.shortlist(candidates, keep, 2, trial)
    # StarPU's submitting thread is not a worker, so it may do better with a core of its own.
    candidates = [
        command("starpu", graph, scheduler, **options, workers=workers, window=window)
        for scheduler in STARPU_SCHEDULERS
        for workers in sorted({max(runner.cores - 1, 1), runner.cores})
        for window in windows
    ]
    best["StarPU"] = runner.shortlist(candidates, keep, 1, trial)
    return best
