"""circuits.py build|run DIRECTORY [NAME]: compiles circuits with their keys, or times one of them.

It runs in Concrete's environment. Whichever runtime is preloaded serves the circuit; if none is,
Concrete's own does. For each line of input, a run makes one call and prints its milliseconds.
"""

import pickle
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from concrete import fhe

TABLES = [fhe.LookupTable([k % 4, k // 4, 3, 0]) for k in range(16)]


def many_ways(x: Any) -> Any:
    """Sixteen independent table look-ups."""
    return tuple(table[x] for table in TABLES)


def one_way(x: Any) -> Any:
    """One task, so that only its loop can run in parallel."""
    return TABLES[1][x]


def both_ways(x: Any) -> Any:
    """Tasks without a loop beside one that has one."""
    return *(TABLES[k][x[k]] for k in range(8)), TABLES[8][x]


CIRCUITS = {
    "scalars": (many_ways, ()),
    "tensors": (many_ways, (2,)),
    "one-tensor": (one_way, (16,)),
    "mixed": (both_ways, (8,)),
}


def build(directory: Path) -> None:
    for name, (function, shape) in CIRCUITS.items():
        samples = [np.full(shape, value) if shape else value for value in range(4)]
        compiler = fhe.Compiler(function, {"x": "encrypted"})
        circuit = compiler.compile(samples, dataflow_parallelize=True)
        circuit.keygen()
        circuit.server.save(directory / f"{name}.server.zip")
        circuit.client.save(directory / f"{name}.client.zip")
        parts = circuit.keys.serialize(), samples[1], function(samples[1])
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(parts))


def run(directory: Path, name: str) -> None:
    server = fhe.Server.load(directory / f"{name}.server.zip")
    client = fhe.Client.load(directory / f"{name}.client.zip")
    keys, sample, expected = pickle.loads((directory / f"{name}.pickle").read_bytes())
    client.keys = fhe.Keys.deserialize(keys)
    argument, evaluation_keys = client.encrypt(sample), client.evaluation_keys
    for _ in sys.stdin:
        began = time.perf_counter()
        result = server.run(argument, evaluation_keys=evaluation_keys)
        seconds = time.perf_counter() - began
        if not np.array_equal(np.hstack(client.decrypt(result)), np.hstack(expected)):
            sys.exit("wrong result")
        print(seconds * 1000, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "build":
        build(Path(sys.argv[2]))
    else:
        run(Path(sys.argv[2]), sys.argv[3])
