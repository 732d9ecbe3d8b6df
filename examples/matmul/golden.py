"""c = a @ b, in square tiles."""

import ctypes
from typing import Any

import numpy as np

__outputs__ = ["c"]
ALL_CASES = {
    "Square": {"m": 256, "k": 256, "n": 256, "tile": 64},
    "Ragged": {"m": 100, "k": 70, "n": 33, "tile": 32},
}
DEFAULT_CASE = "Square"
RTOL = ATOL = 1e-4


def generate_inputs(params: dict[str, Any]) -> list[tuple[str, Any]]:
    rng, m, k, n = np.random.default_rng(0), params["m"], params["k"], params["n"]
    return [
        ("a", rng.standard_normal((m, k), np.float32)),
        ("b", rng.standard_normal((k, n), np.float32)),
        ("c", np.zeros((m, n), np.float32)),
        ("tile", ctypes.c_int64(params["tile"])),
    ]


def compute_golden(tensors: dict[str, Any], params: dict[str, Any]) -> None:
    tensors["c"][:] = tensors["a"].astype(np.float64) @ tensors["b"]
