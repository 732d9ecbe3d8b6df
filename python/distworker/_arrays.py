"""What counts as an array, and how its element type reaches a child.

A *layout* is the element type as bytes: a pickled NumPy dtype, or the name of a torch one.
"""

import pickle
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from . import _native

_TORCH = b"torch."
# NumPy's numbers, which go as their bytes and the letter of their dtype.
scalar_types = {np.dtype(letter).type: ord(letter) for letter in "?bhilqBHILQefdFD"}


@lru_cache(maxsize=1024)
def layout_of(dtype: np.dtype[Any]) -> bytes | None:
    """None if the elements point to other memory."""
    if dtype.hasobject:
        return None
    return pickle.dumps(dtype.str if dtype.isbuiltin == 1 else dtype)


@lru_cache(maxsize=1024)
def element_of(layout: bytes) -> tuple[np.dtype[Any], Callable[[Any], Any] | None]:
    """The dtype of the array that a child builds, and what turns it into the task's argument."""
    if not layout.startswith(_TORCH):
        return np.dtype(pickle.loads(layout)), None
    import torch

    dtype = getattr(torch, layout.removeprefix(_TORCH).decode())
    carrier = torch.empty(0, dtype=_carrier(torch, dtype)).numpy().dtype
    return carrier, lambda array: torch.from_numpy(array).view(dtype)


def _carrier(torch: Any, dtype: Any) -> Any:
    """A type of the same size that NumPy has too, as it lacks bfloat16 and others."""
    sizes = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
    return sizes[dtype.itemsize]


def _adapt_tensor(torch: Any, tensor: Any, is_marked: bool) -> tuple[Any, bytes] | None:
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested
    is_dense = tensor.device.type == "cpu" and tensor.layout == torch.strided and not is_lazy
    if is_marked and not is_dense:
        raise TypeError("only a dense tensor on the CPU can be marked In, Out or InOut")
    # A view would lose its gradient, and the methods of its class.
    if not is_marked and (not is_dense or tensor.requires_grad or type(tensor) is not torch.Tensor):
        return None
    return tensor.detach().view(_carrier(torch, tensor.dtype)).numpy(), str(tensor.dtype).encode()


def adapt(value: Any, is_marked: bool) -> tuple[Any, bytes] | None:
    """A NumPy array over the memory of `value`, and its layout. None if it goes by value."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _adapt_tensor(torch, value, is_marked)
    if not is_marked:
        return None
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        raise TypeError("a masked array cannot be marked; mark its `data` and its `mask`")
    try:
        array = np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))
    except TypeError:
        kinds = "an array, a tensor, a buffer or a Token"
        raise TypeError(f"In, Out and InOut take {kinds}, not {type(value).__name__}") from None
    layout = layout_of(array.dtype)
    if layout is None:
        raise TypeError(f"an array of dtype {array.dtype} holds pointers, and cannot be marked")
    return array, layout


def is_shared(value: object, core: _native.Core) -> bool:
    """Whether `value`, found inside an argument, stands for memory and is not to be copied."""
    if type(value) is _native.PerRank:
        raise TypeError("PerRank must be a whole argument, and not a part of one")
    if type(value) is not np.ndarray:
        return isinstance(value, _native.Mark | _native.Token)
    base: object = value
    # `as_strided` puts an object of its own between two arrays.
    while base is not None and not isinstance(base, _native.Memory):
        base = getattr(base, "base", None)
    return base is not None and base.owner is core


def unwrap(value: Any, shared: list[object], core: _native.Core) -> Any:
    """`value` without the marks in its lists, (named) tuples and dicts. They go into `shared`."""
    seen: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        kind = type(item)
        is_named = issubclass(kind, tuple) and hasattr(kind, "_make")
        if kind not in (list, tuple, dict) and not is_named:
            if is_shared(item, core):
                shared.append(item)
            return item.target if isinstance(item, _native.Mark) else item
        if id(item) not in seen:
            seen[id(item)] = item
            old = list(item.values() if kind is dict else item)
            new = [visit(part) for part in old]
            if any(a is not b for a, b in zip(old, new, strict=True)):
                make = item._make if is_named else kind
                seen[id(item)] = make(zip(item, new, strict=True) if kind is dict else new)
        return seen[id(item)]

    return visit(value)
