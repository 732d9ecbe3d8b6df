"""Times the Python package beside ProcessPoolExecutor, each run in a process of its own."""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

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


def measure(*arguments: object) -> float:
    command = [sys.executable, str(Path(__file__).with_name("workloads.py")), *map(str, arguments)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.4, help="of each run")
    options = parser.parse_args()

    print("| µs a task | distworker | `ProcessPoolExecutor` | ratio |\n|---|---|---|---|")
    for case in options.only:
        # distworker always has a process for each CPU. The peer may do better with fewer.
        runs = [(side, CPUS) for side in ROWS[case]]
        runs += [("standard", count) for count in sorted({1, max(CPUS - 1, 1), CPUS})]
        turns = [
            [measure(case, side, count, options.seconds) for side, count in runs]
            for _ in range(options.rounds)
        ]
        medians = [statistics.median(times) for times in zip(*turns, strict=True)]
        peer = min(medians[len(ROWS[case]) :])
        for row, ours in zip(ROWS[case].values(), medians, strict=False):
            print(
                f"| {row} | {figure(ours)} | {figure(peer)} | {figure(peer / ours)} |", flush=True
            )


if __name__ == "__main__":
    main()
