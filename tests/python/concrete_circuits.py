"""concrete_circuits.py CIRCUIT: compiles it, runs it encrypted on distworker, and exits with 7.

test_concrete.py runs this in Concrete's environment.
"""

import ctypes
import os
import sys
import threading
from pathlib import Path

import distworker.concrete
import numpy as np

if "LD_PRELOAD" not in os.environ:
    distworker.concrete.install()

from concrete import fhe

TABLES = [fhe.LookupTable([(x * k + 1) % 4 for x in range(4)]) for k in range(1, 4)]


def branches(x, y):
    return sum(TABLES[k][TABLES[k - 1][x]] for k in range(3)) + TABLES[0][y]


def two_results(x, y):
    return TABLES[1][TABLES[0][x]], np.sum(TABLES[2][y])


def many_inputs(x, y):
    return fhe.array([TABLES[k % 3][x[k]] for k in range(60)]) + y


FUNCTION, SHAPE, RUNS = {
    "scalar": (branches, (), 100),
    "tensor": (two_results, (2, 2), 100),
    "wide": (many_inputs, (60,), 1),
}[sys.argv[1]]


class Heap(ctypes.Structure):
    """struct mallinfo2."""

    _fields_ = [("words", ctypes.c_size_t * 10)]


def heap_in_use():
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = Heap
    *_, mapped, _, _, in_use, _, _ = libc.mallinfo2().words
    return mapped + in_use


def thread_names():
    return [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]


def sample():
    return tuple(random.integers(0, 4, SHAPE) if SHAPE else int(random.integers(4)) for _ in "xy")


def check_a_call():
    clear = sample()
    result = circuit.decrypt(circuit.run(circuit.encrypt(*clear)))
    np.testing.assert_equal(result, FUNCTION(*clear))


random = np.random.default_rng(1)
samples = [sample() for _ in range(50)]
samples += [tuple(np.full(SHAPE, n) if SHAPE else n for n in (i // 4, i % 4)) for i in range(16)]
compiler = fhe.Compiler(FUNCTION, {"x": "encrypted", "y": "encrypted"})
circuit = compiler.compile(samples, dataflow_parallelize=True, global_p_error=1e-9)
circuit.keygen()
assert not any(name.startswith("dw-") for name in thread_names())

check_a_call()
assert "dw-thread-0\n" in thread_names(), thread_names()
assert not any("worker-thread" in name or "hpx" in name for name in thread_names()), thread_names()

if RUNS > 1:
    arguments = circuit.encrypt(*sample())
    heaps = []
    for _ in range(10 + RUNS):
        circuit.run(arguments)
        heaps.append(heap_in_use())
    # One leaked ciphertext is several kilobytes.
    growth = (heaps[-1] - heaps[9]) / RUNS
    print(f"the heap grew by {growth} bytes a run")
    assert growth < 2000

    failures = []
    threading.excepthook = failures.append
    callers = [threading.Thread(target=check_a_call) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert not failures, failures

    if (child := os.fork()) == 0:
        check_a_call()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

sys.exit(7)
