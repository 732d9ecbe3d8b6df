"""The cost of a task through PyPTO's `Worker`. It uses PyPTO's names alone, so it runs on either:

    python -m distworker.pypto benches/pypto/tasks.py
    PYTHONPATH=ROOT/python python benches/pypto/tasks.py
"""

import mmap
import statistics
import time
from collections.abc import Callable
from typing import Any

from task_interface import WorkerPayload, WorkerType
from worker import Task, Worker

ROUNDS = 7
SECONDS_A_ROUND = 0.2


def submit(worker: Any, inputs: list[int], outputs: list[int]) -> Any:
    payload = WorkerPayload()
    payload.worker_type = WorkerType.SUB
    payload.callable_id = 0
    return worker.submit(WorkerType.SUB, payload, inputs=inputs, outputs=outputs)


def chained(worker: Any, tasks: int) -> None:
    def orchestrate(worker: Any, _: None) -> None:
        inputs: list[int] = []
        for _task in range(tasks):
            inputs = [submit(worker, inputs, [64]).outputs[0].ptr]

    worker.run(Task(orchestrate))


def independent(worker: Any, tasks: int) -> None:
    def orchestrate(worker: Any, _: None) -> None:
        for _task in range(tasks):
            submit(worker, [], [])

    worker.run(Task(orchestrate))


def one_a_run(worker: Any, tasks: int) -> None:
    task = Task(lambda worker, _: submit(worker, [], []))
    for _ in range(tasks):
        worker.run(task)


def measure(case: Callable[[Any, int], None]) -> list[float]:
    """Microseconds a task, in each round. The tasks count themselves."""
    calls = memoryview(mmap.mmap(-1, 8)).cast("q")

    def count() -> None:
        calls[0] += 1

    with Worker(level=3, num_sub_workers=1) as worker:
        worker.register(count)
        worker.init()
        times, tasks = [], 100
        for _ in range(2 + ROUNDS):
            calls[0], start = 0, time.perf_counter()
            case(worker, tasks)
            times.append((time.perf_counter() - start) / tasks)
            assert calls[0] == tasks
            tasks = max(100, int(SECONDS_A_ROUND / times[-1]))
    return [1e6 * seconds for seconds in times[2:]]


if __name__ == "__main__":
    for each in chained, independent, one_a_run:
        rounds = measure(each)
        spread = f"{min(rounds):.1f} to {max(rounds):.1f}"
        print(f"{each.__name__:12} {statistics.median(rounds):7.1f} µs a task ({spread})", flush=True)
