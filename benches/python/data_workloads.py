"""`data_workloads.py SIDE PROCESSES REPEATS CASE...` prints the milliseconds of each case, as JSON.

A case is a list of chains. A chain is a first argument and the functions that are applied to it in
turn, each as a task. A pool is started before the timing, and each run has inputs that the pool has
not seen.
"""

import json
import logging
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

Chain: TypeAlias = tuple[Any, list[Callable[[Any], Any]]]
Runner: TypeAlias = Callable[[list[Chain]], list[Any]]

# The elements of 32 MB.
SIZE = 4_000_000


def draw(seed: int) -> Any:
    return np.random.default_rng(seed).random(SIZE)


def total(array: Any) -> float:
    return float(array.sum())


def arrow_total(array: Any) -> float:
    return float(pc.sum(array).as_py())


def group_by(frame: Any) -> float:
    return float(frame.groupby("key")["value"].sum().max())


def largest_singular_value(seed: int) -> float:
    return float(np.linalg.svd(np.random.default_rng(seed).random((400, 400)))[1][0])


def frame() -> Any:
    return pd.DataFrame({"key": np.arange(SIZE // 2) % 1000, "value": draw(0)[: SIZE // 2]})


CASES: dict[str, Callable[[], list[Chain]]] = {
    "pipelines": lambda: [(seed, [draw, np.sqrt, total]) for seed in range(6)],
    "arrow": lambda: [(pa.array(draw(0)), [arrow_total])] * 8,
    "pandas": lambda: [(frame(), [group_by])] * 8,
    "executor": lambda: [(np.ones(2 * SIZE), [total])] * 8,
    "svd": lambda: [(seed, [largest_singular_value]) for seed in range(6)],
}


def apply(value: Any, function: Callable[[Any], Any]) -> Any:
    return function(value)


def in_a_loop(chains: list[Chain]) -> list[Any]:
    return [reduce(apply, functions, first) for first, functions in chains]


def with_futures(submit: Callable[..., Any], chains: list[Chain]) -> list[Any]:
    ends = [reduce(lambda it, step: submit(step, it), steps, first) for first, steps in chains]
    return [future.result() for future in ends]


@contextmanager
def plain(processes: int) -> Iterator[Runner]:
    yield in_a_loop


@contextmanager
def worker(processes: int) -> Iterator[Runner]:
    from distworker import Worker

    with Worker(num_sub_workers=processes) as w:
        yield partial(with_futures, w.submit)


@contextmanager
def executor(processes: int) -> Iterator[Runner]:
    from distworker import Executor

    with Executor(processes) as pool:
        yield partial(with_futures, pool.submit)


@contextmanager
def joblib(processes: int) -> Iterator[Runner]:
    """It has no futures as arguments, so each stage is one call."""
    from joblib import Parallel, delayed

    def run(chains: list[Chain]) -> list[Any]:
        values = [first for first, _ in chains]
        for stage in zip(*(functions for _, functions in chains), strict=True):
            values = parallel(delayed(step)(it) for step, it in zip(stage, values, strict=True))
        return values

    with Parallel(processes) as parallel:
        yield run


@contextmanager
def dask(processes: int, *, broadcast: bool) -> Iterator[Runner]:
    """A large input is scattered once, to one worker or to all."""
    from distributed import Client

    def run(chains: list[Chain]) -> list[Any]:
        if not isinstance(large := chains[0][0], int):
            (scattered,) = client.scatter([large], broadcast=broadcast, direct=True, hash=False)
            chains = [(scattered, functions) for _, functions in chains]
        return with_futures(partial(client.submit, pure=False), chains)

    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with Client(n_workers=processes, threads_per_worker=1, **settings) as client:
        yield run


SIDES: dict[str, Callable[[int], AbstractContextManager[Runner]]] = {
    "plain": plain,
    "worker": worker,
    "executor": executor,
    "joblib": joblib,
    "dask": partial(dask, broadcast=False),
    "dask-broadcast": partial(dask, broadcast=True),
}


def measure(run: Runner, case: str, repeats: int) -> float:
    """The median of `repeats` runs, after one that warms up."""
    times: list[float] = []
    expected = in_a_loop(CASES[case]())
    for _ in range(1 + repeats):
        chains = CASES[case]()
        # The threads of BLAS spin for a while after the check's own work.
        time.sleep(0 if times else 0.2)
        start = time.perf_counter()
        results = run(chains)
        times.append((time.perf_counter() - start) * 1e3)
        np.testing.assert_allclose(results, expected)
    return statistics.median(times[1:])


def main(side: str, processes: str, repeats: str, *cases: str) -> None:
    with SIDES[side](int(processes)) as run:
        print(json.dumps({case: measure(run, case, int(repeats)) for case in cases}))


if __name__ == "__main__":
    main(*sys.argv[1:])
