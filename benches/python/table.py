"""Times the Python package beside its peers, each run in a process of its own."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CPUS = len(os.sched_getaffinity(0))
# For each case of workloads.py, distworker's sides and their rows.
ROWS = {
    "independent": {
        "arena": "empty tasks, 2,000 at a time",
        "executor": "the same on `Executor`",
    },
    "round-trip": {
        "arena": "an empty task, awaited before the next",
        "executor": "the same on `Executor`",
    },
    "objects": {
        "arena": "tasks that are each given a dict with a list in it",
        "executor": "the same on `Executor`",
    },
    "chain": {
        "arena": "a chain of updates to a small arena array",
        "plain": "the same on a plain array",
    },
    "pass": {
        "arena": "pass a 64 MiB arena array",
        "plain": "pass a 64 MiB plain array",
        "executor": "the same on `Executor`",
    },
    "update": {
        "arena": "pass a 64 MiB arena array, and get it back",
        "plain": "the same with a plain array",
    },
    "sum": {
        "arena": "sum a 64 MiB arena array",
        "plain": "sum a 64 MiB plain array",
    },
}
# For each case of data_workloads.py, distworker's side and its row.
DATA_ROWS = {
    "pipelines": ("worker", "six three-stage pipelines with results of 32 MB"),
    "arrow": ("worker", "eight pyarrow sums of 32 MB"),
    "pandas": ("worker", "eight pandas group-bys of 32 MB"),
    "executor": ("executor", "eight sums of one 64 MB array on `Executor`"),
    "svd": ("worker", "six SVDs, default settings"),
}


def output(program: Path, *arguments: object, python: str = sys.executable) -> str:
    command = [python, str(program), *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(*arguments: object, python: str = sys.executable) -> float:
    return float(output(HERE / "workloads.py", *arguments, python=python))


def figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def print_row(*cells: str | float) -> None:
    texts = (cell if isinstance(cell, str) else figure(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_data_rows(cases: list[str], rounds: int, repeats: int) -> None:
    sides = {side: cases for side in ("plain", "joblib", "dask")}
    sides["dask-broadcast"] = [it for it in cases if it not in ("pipelines", "svd")]
    for case in cases:
        sides.setdefault(DATA_ROWS[case][0], []).append(case)
    times: dict[tuple[str, str], list[float]] = {}
    for side, its_cases in [it for it in sides.items() if it[1]] * rounds:
        measured = output(HERE / "data_workloads.py", side, CPUS, repeats, *its_cases)
        for case, time in json.loads(measured).items():
            times.setdefault((side, case), []).append(time)
    medians = {key: statistics.median(values) for key, values in times.items()}
    for case in cases:
        side, row = DATA_ROWS[case]
        ours, joblib = medians[side, case], medians["joblib", case]
        dask = min(medians.get((it, case), float("inf")) for it in ("dask", "dask-broadcast"))
        print_row(row, ours, joblib, dask, medians["plain", case], min(joblib, dask) / ours)


def print_baseline_rows(python: str, rounds: int, seconds: float) -> None:
    print(f"\n| µs a task | distworker | {python} | ratio |\n|---|--:|--:|--:|")
    for case in "independent", "round-trip", "objects", "chain":
        turns = [
            [measure(case, "arena", CPUS, seconds, python=it) for it in (sys.executable, python)]
            for _ in range(rounds)
        ]
        ours, theirs = (statistics.median(times) for times in zip(*turns, strict=True))
        print_row(ROWS[case]["arena"], ours, theirs, theirs / ours)


def print_model_row(rounds: int) -> None:
    print("\n| tokens/s | distworker | plain NumPy | ratio |\n|---|--:|--:|--:|")
    program = HERE.parents[1] / "examples/gpt2/generate.py"
    runs = [output(program, "Once upon a time", "--chips", 2, "--compare") for _ in range(rounds)]
    rates = [map(float, re.findall(r"([\d.]+) tokens/s", run)) for run in runs]
    ours, theirs = (statistics.median(it) for it in zip(*rates, strict=True))
    print_row("distilgpt2 on two chips", ours, theirs, ours / theirs)


def print_task_rows(case: str, rounds: int, seconds: float) -> None:
    # distworker always has a process for each CPU. The peer may do better with fewer.
    runs = [(side, CPUS) for side in ROWS[case]]
    runs += [("standard", count) for count in sorted({1, max(CPUS - 1, 1), CPUS})]
    turns = [[measure(case, side, count, seconds) for side, count in runs] for _ in range(rounds)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    peer = min(medians[len(ROWS[case]) :])
    for row, ours in zip(ROWS[case].values(), medians, strict=False):
        print_row(row, ours, peer, peer / ours)


def main() -> None:
    everything = [*DATA_ROWS, *ROWS, "model"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=everything, default=everything)
    add("--no-model", action="store_true", help="leaves out distilgpt2, a download of 350 MB")
    add("--rounds", type=int, default=3, help="the processes of each side")
    add("--repeats", type=int, default=5, help="the timed runs on large data in each process")
    add("--seconds", type=float, default=0.4, help="of each run of small tasks")
    add("--baseline", metavar="PYTHON", help="an interpreter with another version of distworker")
    options = parser.parse_args()

    if cases := [it for it in options.only if it in DATA_ROWS]:
        print("| ms | distworker | joblib | Dask | plain loop | ratio to the best peer |")
        print("|---|--:|--:|--:|--:|--:|")
        print_data_rows(cases, options.rounds, options.repeats)
    if cases := [it for it in options.only if it in ROWS]:
        print("\n| µs a task | distworker | `ProcessPoolExecutor` | ratio |\n|---|--:|--:|--:|")
        for case in cases:
            print_task_rows(case, options.rounds, options.seconds)
    if options.baseline:
        print_baseline_rows(options.baseline, options.rounds, options.seconds)
    if "model" in options.only and not options.no_model:
        print_model_row(options.rounds)


if __name__ == "__main__":
    main()
