"""out = softmax(q @ k.T * scale) @ v for each head. Several heads of q may share one of k and v."""

import ctypes
from typing import Any

import numpy as np

__outputs__ = ["out"]
_BASE = {"heads": 4, "kv_heads": 4, "queries": 48, "keys": 48, "width": 32, "causal": False}
ALL_CASES = {
    "Plain": _BASE,
    "Causal": _BASE | {"causal": True},
    "Grouped": _BASE | {"heads": 8, "kv_heads": 2, "queries": 21, "keys": 77, "causal": True},
    "Decode": _BASE | {"queries": 1, "keys": 1000, "width": 64},
}
DEFAULT_CASE = "Plain"
RTOL = ATOL = 1e-4


def generate_inputs(params: dict[str, Any]) -> list[tuple[str, Any]]:
    rng, width = np.random.default_rng(0), params["width"]
    q = rng.standard_normal((params["heads"], params["queries"], width), np.float32)
    k, v = rng.standard_normal((2, params["kv_heads"], params["keys"], width), np.float32)
    return [
        ("q", q),
        ("k", k),
        ("v", v),
        ("out", np.zeros_like(q)),
        ("scale", ctypes.c_float(width**-0.5)),
        ("causal", ctypes.c_int64(params["causal"])),
    ]


def compute_golden(tensors: dict[str, Any], params: dict[str, Any]) -> None:
    queries, keys, group = params["queries"], params["keys"], params["heads"] // params["kv_heads"]
    k, v = (tensors[name].astype(np.float64).repeat(group, axis=0) for name in "kv")
    scores = tensors["q"] @ k.swapaxes(1, 2) * params["width"] ** -0.5
    if params["causal"]:
        # The last query sees every key.
        scores[:, ~np.tri(queries, keys, keys - queries, dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    tensors["out"][:] = weights / weights.sum(axis=2, keepdims=True) @ v
