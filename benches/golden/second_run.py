"""Times a repeated run of one example: `distworker run` beside the `run_example.py` of your simpler.

Run it with the interpreter that has distworker. PTO_ISA_ROOT must be set, or `run_example.py` would
fetch PTO-ISA. Each command must pass, and the first run of each is not counted.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path


def seconds(command: list[str | Path]) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode or "TEST PASSED" not in done.stderr:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="of a simpler that is built for a2a3sim")
    parser.add_argument("python", help="the interpreter that has simpler and torch")
    parser.add_argument("example", type=Path, help="a directory with kernels/ and golden.py")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not os.environ.get("PTO_ISA_ROOT"):
        parser.error("PTO_ISA_ROOT is not set")

    files = ["-k", options.example / "kernels", "-g", options.example / "golden.py", "-p"]
    # The same work as the peer, which looks for no races.
    settings = ["--pto-root", options.root, "--skip-race-check"]
    ours = [sys.executable, "-m", "distworker", "run", *settings, *files]
    theirs = [options.python, options.root / "examples/scripts/run_example.py", *files]
    commands = {
        "`run_example.py -p a2a3sim`": [*theirs, "a2a3sim"],
        "`distworker run -p a2a3sim`": [*ours, "a2a3sim"],
        "`distworker run -p cpu`": [*ours, "cpu"],
    }
    turns = [list(map(seconds, commands.values())) for _ in range(options.rounds + 1)]
    medians = [statistics.median(times) for times in zip(*turns[1:], strict=True)]
    print("| a second run | seconds | ratio |\n|---|---|---|")
    for name, median in zip(commands, medians, strict=True):
        print(f"| {name} | {median:.2f} | {medians[0] / median:.1f} |")


if __name__ == "__main__":
    main()
