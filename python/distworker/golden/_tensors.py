"""A golden file's arrays, whichever library made them, and their copies for a chip."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._worker import Worker
from ..pypto.task_interface import CONTINUOUS_TENSOR_MAX_DIMS, DataType

_BY_NAME = {dtype.name.lower(): dtype for dtype in DataType}
_ALIGNMENT, _CANARY_BYTES, _CANARY = 64, 65536, 0xA5


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value)


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DataType
    array: NDArray[Any]
    """Contiguous and writable. NumPy has no bfloat16, so that is held as int16."""

    @classmethod
    def of(cls, name: str, value: Any) -> "Tensor":
        """Shares the memory of `value` if it can. A `ValueError` says why PTO cannot take it."""
        dtype = _BY_NAME.get(getattr(value.dtype, "name", str(value.dtype).removeprefix("torch.")))
        if dtype is None:
            known = ", ".join(_BY_NAME)
            raise ValueError(f"has the unsupported dtype {value.dtype}; the dtypes are {known}")
        if value.ndim > CONTINUOUS_TENSOR_MAX_DIMS:
            most = CONTINUOUS_TENSOR_MAX_DIMS
            raise ValueError(f"has {value.ndim} dimensions; the limit is {most}")
        if max(value.shape, default=0) >= 1 << 32:
            raise ValueError(f"has a dimension of {max(value.shape)}; the limit is 2**32 - 1")
        is_brain = dtype == DataType.BFLOAT16
        if is_torch(value):
            value = value.detach().cpu().to_dense().resolve_neg()
            value = (value.view(sys.modules["torch"].int16) if is_brain else value).numpy()
        elif is_brain:
            value = value.view(np.int16)
        return cls(name, dtype, np.require(value, value.dtype.newbyteorder("="), "CWE"))

    def copy(self) -> "Tensor":
        return replace(self, array=self.array.copy())

    def has_bytes_of(self, other: "Tensor") -> bool:
        bits = f"u{self.array.itemsize}"
        return np.array_equal(self.array.view(bits), other.array.view(bits))

    def view(self, as_torch: bool) -> Any:
        """Its memory, as a golden file is given it."""
        is_brain = self.dtype == DataType.BFLOAT16
        if not as_torch:
            # The file has imported what gives NumPy that type, to make this tensor.
            return self.array.view(np.dtype("bfloat16")) if is_brain else self.array
        import torch

        tensor = torch.from_numpy(self.array)
        return tensor.view(torch.bfloat16) if is_brain else tensor


class Placement:
    """Copies of tensors in a worker's arena. Those that overlap still do, and a canary follows."""

    def __init__(self, worker: Worker, tensors: Sequence[Tensor]) -> None:
        self._canaries: list[tuple[str, NDArray[np.uint8]]] = []
        placed = {}
        for group in _overlapping(tensors):
            last = max(group, key=_end)
            base = _start(group[0]) // _ALIGNMENT * _ALIGNMENT if group[1:] else _start(last)
            block = worker.array(_end(last) - base + _CANARY_BYTES, np.uint8)
            block[-_CANARY_BYTES:] = _CANARY
            self._canaries.append((last.name, block[-_CANARY_BYTES:]))
            for it in group:
                array = np.ndarray(it.array.shape, it.array.dtype, block.data, _start(it) - base)
                array[...] = it.array
                placed[it.name] = replace(it, array=array)
        self.tensors = {it.name: placed[it.name] for it in tensors}

    def overrun(self) -> str | None:
        """The name of a tensor that has been written past its end."""
        return next((name for name, canary in self._canaries if (canary != _CANARY).any()), None)


def _start(tensor: Tensor) -> int:
    return tensor.array.ctypes.data


def _end(tensor: Tensor) -> int:
    return _start(tensor) + tensor.array.nbytes


def _overlapping(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    for tensor in sorted(tensors, key=_start):
        if groups and _start(tensor) < max(map(_end, groups[-1])):
            groups[-1].append(tensor)
        else:
            groups.append([tensor])
    return groups
