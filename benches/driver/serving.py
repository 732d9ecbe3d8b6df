"""The section on the ResNet-18 server of c_examples/serve."""

import os
import re
import statistics
import subprocess

from .build import ROOT
from .measure import BenchError, Runner
from .report import Row, Section, Target, table

SERVERS = ("distworker, 2 chip processes", "oneTBB, 2 threads")
# Each label that the example prints, and its column.
FIGURES = {
    "requests per second": "requests a second",
    "median latency": "median, ms",
    "99th-percentile latency": "99th percentile, ms",
    "peak memory": "peak memory, MiB",
}


def run_both(runner: Runner) -> str:
    """What the example prints: its own figures, and then its peer's."""
    done = subprocess.run(
        [ROOT / "c_examples/serve/run", "--requests", "100" if runner.quick else "400"],
        # That directory has the library that is being measured.
        env=os.environ | {"LD_LIBRARY_PATH": str(runner.programs)},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise BenchError(f"c_examples/serve/run failed:\n{done.stderr}")
    if runner.verbose:
        print(done.stdout, flush=True)
    return done.stdout


def serve(runner: Runner) -> Section:
    text = "".join(run_both(runner) for _ in range(1 if runner.quick else 5))

    def median(label: str, server: int) -> float:
        found = re.findall(rf"^{label}: ([\d.]+)", text, re.MULTILINE)
        return statistics.median(map(float, found[server :: len(SERVERS)]))

    rows: list[Row] = [
        [name, *(median(label, server) for label in FIGURES)] for server, name in enumerate(SERVERS)
    ]
    ratio = median("requests per second", 0) / median("requests per second", 1)
    target = Target("serving ResNet-18", "requests a second ÷ oneTBB's", ratio, at_least=0.95)
    return Section(table(["server", *FIGURES.values()], rows), [target])
