"""One measurement: `workloads.py CASE SIDE PROCESSES SECONDS` prints the microseconds of one task.

Each case returns a function that runs a batch of tasks, checks their results, and counts them.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from distworker import Executor, In, InOut, Worker
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
Batch: TypeAlias = Callable[[], int]

TASKS = 2000
LARGE = (64 << 20) // 8
POOLS: dict[str, Callable[[int], Any]] = {
    "arena": lambda count: Worker(num_sub_workers=count),
    "plain": lambda count: Worker(num_sub_workers=count),
    "executor": Executor,
    "standard": ProcessPoolExecutor,
}


def echo(number: int) -> int:
    return number


def steps_of(settings: dict[str, Any]) -> Any:
    return settings["steps"]


def ends(array: Array) -> float:
    return float(array[0] + array[-1])


def total(array: Array) -> float:
    return float(array.sum())


def bump(array: Array) -> None:
    array[0] += 1


def bumped(array: Array) -> Array:
    bump(array)
    return array


def ones(pool: Any, side: str, size: int) -> Array:
    array: Array = pool.array(size) if side == "arena" else np.empty(size)
    array[:] = 1
    return array


def independent(pool: Any, side: str) -> Batch:
    def batch() -> int:
        futures = [pool.submit(echo, number) for number in range(TASKS)]
        assert [future.result() for future in futures] == list(range(TASKS))
        return TASKS

    return batch


def with_objects(pool: Any, side: str) -> Batch:
    def batch() -> int:
        numbers = range(TASKS // 10)
        futures = [pool.submit(steps_of, {"steps": it, "sizes": [8, 4]}) for it in numbers]
        assert [future.result() for future in futures] == list(numbers)
        return len(numbers)

    return batch


def round_trip(pool: Any, side: str) -> Batch:
    def batch() -> int:
        for number in range(TASKS // 10):
            assert pool.submit(echo, number).result() == number
        return TASKS // 10

    return batch


def chain(pool: Any, side: str, size: int, length: int) -> Batch:
    array = ones(pool, side, size)

    def batch() -> int:
        nonlocal array
        expected = array[0] + length
        if isinstance(pool, Worker):
            for _ in range(length):
                pool.submit(bump, InOut(array))
            pool.drain()
        else:
            for _ in range(length):
                array = pool.submit(bumped, array).result()
        assert array[0] == expected
        return length

    return batch


def read(pool: Any, side: str, function: Callable[[Array], float]) -> Batch:
    array = ones(pool, side, LARGE)
    argument, expected = In(array) if isinstance(pool, Worker) else array, function(array)

    def batch() -> int:
        assert pool.submit(function, argument).result() == expected
        return 1

    return batch


CASES: dict[str, Callable[[Any, str], Batch]] = {
    "independent": independent,
    "round-trip": round_trip,
    "objects": with_objects,
    "chain": partial(chain, size=8, length=TASKS // 2),
    "pass": partial(read, function=ends),
    "sum": partial(read, function=total),
    "update": partial(chain, size=LARGE, length=1),
}


def main(case: str, side: str, processes: str, seconds: str) -> None:
    with POOLS[side](int(processes)) as pool:
        batch = CASES[case](pool, side)
        for _ in range(int(processes)):
            batch()
        start, tasks = time.perf_counter(), 0
        while tasks == 0 or time.perf_counter() - start < float(seconds):
            tasks += batch()
        print((time.perf_counter() - start) / tasks * 1e6)


if __name__ == "__main__":
    main(*sys.argv[1:])
