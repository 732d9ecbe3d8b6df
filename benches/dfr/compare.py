"""Times libdistworker_dfr.so beside Concrete's own runtime, under the same programs."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
WORK = TARGET / "benches" / "dfr"
CPUS = len(os.sched_getaffinity(0))
SHAPES = ["chain", "fan-out", "tree"]
CIRCUITS = ["scalars", "tensors", "one-tensor", "mixed"]

Command = list[str | Path]
Setting = dict[str, str]
Turns = list[list[float]]


def output(command: Command, setting: Setting | None = None) -> str:
    environment = os.environ | {"CARGO_TARGET_DIR": str(TARGET)} | (setting or {})
    # Concrete reports a failed compilation in the working directory.
    done = subprocess.run(command, cwd=WORK, env=environment, stdout=PIPE, text=True, check=True)
    return done.stdout.strip()


def build(python: str) -> None:
    output(["cmake", "-S", ROOT, "-B", WORK / "tree", f"-DDISTWORKER_CARGO_TARGET_DIR={TARGET}"])
    output(["cmake", "--build", WORK / "tree", "--target", "distworker_core", "distworker_dfr"])
    loose = ["-fPIC", "-Wl,--unresolved-symbols=ignore-all,--export-dynamic"]
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", *loose]
    output(["c++", *flags, HERE / "graphs.cpp", "-o", WORK / "graphs"])
    output([python, "-Wignore", HERE / "circuits.py", "build", WORK])


def time_runs(command: Command, settings: list[Setting], rounds: int) -> Turns:
    return [[float(output(command, setting)) for setting in settings] for _ in range(rounds)]


def time_calls(command: Command, settings: list[Setting], rounds: int) -> Turns:
    """Takes turns call by call, since the machine's speed drifts by more than the sides differ."""

    def call(process: subprocess.Popen[bytes]) -> float:
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        process.stdin.write(b"\n")
        answer = process.stdout.readline()
        # An idle HPX would poll during the others' turns.
        process.send_signal(signal.SIGSTOP)
        if not answer:
            sys.exit(f"{process.args!r} has failed")
        return float(answer)

    with ExitStack() as stack:
        processes = []
        for setting in settings:
            process = subprocess.Popen(
                command, cwd=WORK, env=os.environ | setting, bufsize=0, stdin=PIPE, stdout=PIPE
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
            call(process)
        return [[call(process) for process in processes] for _ in range(rounds)]


def report(row: str, turns: Turns, peers: list[Setting]) -> None:
    """Prints our median, which is first in each turn, and that of the peer in its best setting."""
    our_time, *peer_times = map(statistics.median, zip(*turns))
    best = min(peer_times)
    chosen = peers[peer_times.index(best)]
    setting = ", ".join(f"`{k}={v}`" for k, v in chosen.items() if k != "LD_PRELOAD") or "default"
    ratio = best / our_time
    print(f"| {row} | {our_time:,.0f} | {best:,.0f} | {setting} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES + CIRCUITS, default=SHAPES + CIRCUITS)
    parser.add_argument("--tasks", type=int, default=10000, help="in each graph")
    parser.add_argument("--rounds", type=int, default=5, help="of each graph")
    parser.add_argument("--calls", type=int, default=31, help="of each circuit")
    parser.add_argument("--no-build", action="store_true")
    options = parser.parse_args()

    WORK.mkdir(parents=True, exist_ok=True)
    python = output([ROOT / "tests/dfr/concrete-environment"])
    if not options.no_build:
        build(python)
    ours = {"LD_PRELOAD": str(WORK / "tree/lib/libdistworker_dfr.so")}
    (peer,) = Path(python).parents[1].glob("lib/*/*/concrete_python.libs/libConcretelangRuntime*")
    counts = sorted({CPUS} | {2**k for k in range(CPUS.bit_length())})
    threads = [{"DFR_NUM_THREADS": str(count)} for count in counts]

    heading = "| distworker | HPX | HPX at its best with | ratio |\n|---|---|---|---|---|"
    shapes, circuits = ([it for it in all_ if it in options.only] for all_ in (SHAPES, CIRCUITS))
    if shapes:
        print(f"\n| ns a task {heading}")
    for shape in shapes:
        for mode, words in [("keep", "outputs kept"), ("drop", "outputs dropped")]:
            command: Command = [WORK / "graphs", shape, str(options.tasks), mode]
            peers = [setting | {"LD_PRELOAD": str(peer)} for setting in threads]
            report(f"{shape}, {words}", time_runs(command, [ours, *peers], options.rounds), peers)

    if circuits:
        print(f"\n| ms a call {heading}")
    peers = [*threads, threads[-1] | {"OMP_NUM_THREADS": "1"}]
    for name in circuits:
        command = [python, "-Wignore", HERE / "circuits.py", "run", WORK, name]
        report(name, time_calls(command, [ours, *peers], options.calls), peers)


if __name__ == "__main__":
    main()
