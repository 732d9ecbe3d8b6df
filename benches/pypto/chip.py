"""The cost of a PTO callable on platform cpu: its first run, which loads it, and later ones."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import distworker
import numpy as np
from distworker.pypto import task_interface as ti
from distworker.pypto.worker import Task, Worker

SOURCES = Path(__file__).parents[2] / "tests/pto/fixtures"
HEADERS = Path(distworker.__file__).parent / "include/distworker/pto"
RUNS = 5000


def compiled(compiler: str, source: str, flag: str) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        output = f"{directory}/code.so"
        command = [compiler, "-O2", "-shared", "-fPIC", flag, str(SOURCES / source), "-o", output]
        subprocess.run(command, check=True)
        return Path(output).read_bytes()


def measure(level: int, chain: ti.ChipCallable, kernels: int) -> list[float]:
    """Microseconds for each run of a chain of kernels, each of which adds 1 to a plain array."""
    total, args = np.zeros(1, np.float32), ti.ChipStorageTaskArgs()
    args.add_tensor(ti.make_tensor_arg(np.ones(1, np.float32)))
    args.add_tensor(ti.make_tensor_arg(total))
    args.add_scalar(kernels)
    payload = ti.WorkerPayload(callable=chain.buffer_ptr(), args=args.__ptr__())
    task = Task(lambda worker, _: worker.submit(ti.WorkerType.CHIP, payload))
    times = []
    with Worker(level, device_ids=[0]) as worker:
        worker.init()
        for _ in range(RUNS):
            start = time.perf_counter()
            worker.run(task if level == 3 else payload)
            times.append(1e6 * (time.perf_counter() - start))
    assert total[0] == RUNS * kernels
    return times


def main() -> None:
    add = ti.CoreCallable.build([], compiled("cc", "kernels.c", "-DKERNEL=add"))
    code = compiled("c++", "orchestrations.cpp", f"-I{HEADERS}")
    chain = ti.ChipCallable.build([], "chain", code, [(0, add)])
    for level in 2, 3:
        for kernels in 1, 100:
            first, *later = measure(level, chain, kernels)
            medians = f"{first:.0f} µs the first run, {statistics.median(later):.1f} µs a later one"
            print(f"level {level}, {kernels:3} kernels: {medians}", flush=True)


if __name__ == "__main__":
    main()
