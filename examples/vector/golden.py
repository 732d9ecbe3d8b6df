"""total = (a + b) * a + a * b, element by element."""

from typing import Any

import numpy as np

__outputs__ = ["total"]
ALL_CASES = {"Small": {"size": 100}, "Large": {"size": 1 << 20}}
DEFAULT_CASE = "Small"
RTOL = ATOL = 1e-5


def generate_inputs(params: dict[str, Any]) -> list[tuple[str, Any]]:
    """The orchestration's arguments, in order."""
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, params["size"])).astype(np.float32)
    return [("a", a), ("b", b), ("total", np.zeros_like(a))]


def compute_golden(tensors: dict[str, Any], params: dict[str, Any]) -> None:
    """Writes what the outputs should hold."""
    a, b = tensors["a"], tensors["b"]
    tensors["total"][:] = (a + b) * a + a * b
