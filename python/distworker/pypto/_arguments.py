"""Tensors and argument lists, in PyPTO's bytes. `ctypes` only lays them out."""

import ctypes
import math
import operator
import struct
import sys
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ._values import (
    CONTINUOUS_TENSOR_MAX_DIMS,
    DataType,
    TensorArgType,
    get_element_size,
)

_MOST_TENSORS, _MOST_SCALARS = 16, 128
_BY_NAME = {dtype.name.lower(): dtype for dtype in DataType}


def _unsigned(value: int, bits: int, name: str) -> int:
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} is {number}; it must be from 0 to 2**{bits} - 1")
    return number


def checked_index(i: int, count: int, kind: str) -> int:
    if not 0 <= operator.index(i) < count:
        raise IndexError(f"{kind} index {i} is out of range: there are {count}")
    return operator.index(i)


def _check_dims(count: int) -> int:
    if count > CONTINUOUS_TENSOR_MAX_DIMS:
        most = CONTINUOUS_TENSOR_MAX_DIMS
        raise ValueError(f"the tensor has {count} dimensions; the limit is {most}")
    return count


class ContinuousTensor(ctypes.Structure):
    """Contiguous elements at an address of this process."""

    _fields_ = (
        ("_data", ctypes.c_uint64),
        ("_shapes", ctypes.c_uint32 * CONTINUOUS_TENSOR_MAX_DIMS),
        ("_ndims", ctypes.c_uint32),
        ("_dtype", ctypes.c_uint8),
    )
    # What keeps the elements alive, if that is known.
    _owner: object = None

    @classmethod
    def make(cls, data: int, shapes: Iterable[int], dtype: DataType) -> Self:
        """The tensor at the address `data`, which the caller keeps valid."""
        tensor = cls()
        tensor.data, tensor.shapes, tensor.dtype = data, tuple(shapes), dtype
        return tensor

    @property
    def data(self) -> int:
        return int(self._data)

    @data.setter
    def data(self, address: int) -> None:
        self._data = _unsigned(address, 64, "`data`")

    @property
    def shapes(self) -> tuple[int, ...]:
        return tuple(self._shapes[: self._ndims])

    @shapes.setter
    def shapes(self, sizes: tuple[int, ...]) -> None:
        count = _check_dims(len(sizes))
        self._shapes[:count] = [_unsigned(size, 32, "a dimension") for size in sizes]
        self._ndims = count

    @property
    def ndims(self) -> int:
        return self._ndims

    @ndims.setter
    def ndims(self, count: int) -> None:
        self._ndims = _check_dims(_unsigned(count, 32, "`ndims`"))

    @property
    def dtype(self) -> DataType:
        return DataType(self._dtype)

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._dtype = DataType(dtype)

    def nbytes(self) -> int:
        """The size of the elements together."""
        return math.prod(self.shapes) * get_element_size(self.dtype)

    def __repr__(self) -> str:
        fields = f"data={self.data:#x}, shapes={self.shapes}, dtype={self.dtype.name}"
        return f"ContinuousTensor({fields})"


class _TaskArgs:
    """Tensors, and then scalars."""

    _limits: ClassVar[tuple[float, float]] = (_MOST_TENSORS, _MOST_SCALARS)
    # Both take an assignment to the index of their count.
    _tensors: Any
    _scalars: Any
    _num_tensors: int
    _num_scalars: int

    def __init__(self) -> None:
        self._tensors, self._scalars = {}, {}
        self.clear()

    def add_tensor(self, t: ContinuousTensor) -> None:
        """Appends a copy of `t`."""
        if not isinstance(t, ContinuousTensor):
            raise TypeError(f"a {type(t).__name__} is no ContinuousTensor; see `make_tensor_arg`")
        if self._num_scalars:
            raise RuntimeError("a tensor cannot be added after a scalar")
        if self._num_tensors >= self._limits[0]:
            raise IndexError(f"too many tensors; the limit is {self._limits[0]}")
        self._tensors[self._num_tensors] = ContinuousTensor.from_buffer_copy(t)
        self._owners[self._num_tensors] = t._owner
        self._num_tensors += 1

    def add_scalar(self, s: int) -> None:
        """Appends 64 bits, as from `scalar_to_uint64`."""
        if self._num_scalars >= self._limits[1]:
            raise IndexError(f"too many scalars; the limit is {self._limits[1]}")
        self._scalars[self._num_scalars] = _unsigned(s, 64, "the scalar")
        self._num_scalars += 1

    def tensor(self, i: int) -> ContinuousTensor:
        """The list's own tensor: changing it changes the list."""
        index = checked_index(i, self._num_tensors, "tensor")
        tensor: ContinuousTensor = self._tensors[index]
        tensor._owner = self._owners.get(index)
        return tensor

    def scalar(self, i: int) -> int:
        return int(self._scalars[checked_index(i, self._num_scalars, "scalar")])

    def tensor_count(self) -> int:
        return self._num_tensors

    def scalar_count(self) -> int:
        return self._num_scalars

    def clear(self) -> None:
        self._num_tensors = self._num_scalars = 0
        self._owners: dict[int, object] = {}

    def __len__(self) -> int:
        return self._num_tensors + self._num_scalars

    def __repr__(self) -> str:
        tensors = [self.tensor(i) for i in range(self._num_tensors)]
        scalars = [self.scalar(i) for i in range(self._num_scalars)]
        return f"{type(self).__name__}(tensors={tensors}, scalars={scalars})"


class ChipStorageTaskArgs(_TaskArgs, ctypes.Structure):
    """The arguments of a PTO callable: up to 16 tensors, and then up to 128 scalars."""

    _fields_ = (
        ("_tensors", ContinuousTensor * _MOST_TENSORS),
        ("_scalars", ctypes.c_uint64 * _MOST_SCALARS),
        ("_num_tensors", ctypes.c_int32),
        ("_num_scalars", ctypes.c_int32),
        # PyPTO's callers have 1712 bytes copied from here to a mailbox, not 1672.
        ("_slack", ctypes.c_uint8 * 40),
    )

    def __init__(self) -> None:
        self.clear()

    def __ptr__(self) -> int:
        """The address of the struct, for a payload's `args`."""
        return ctypes.addressof(self)


class DynamicTaskArgs(_TaskArgs):
    """Any number of tensors, and then of scalars."""

    _limits = (math.inf, math.inf)


class TaggedTaskArgs(_TaskArgs):
    """Up to 16 tensors, each with a tag, and then up to 128 scalars."""

    def __init__(self) -> None:
        super().__init__()
        self._tags: dict[int, TensorArgType] = {}

    def add_tensor(self, t: ContinuousTensor, tag: TensorArgType = TensorArgType.INPUT) -> None:
        """Appends a copy of `t`."""
        tag = TensorArgType(tag)
        super().add_tensor(t)
        self._tags[self._num_tensors - 1] = tag

    def tag(self, i: int) -> TensorArgType:
        return self._tags[checked_index(i, self._num_tensors, "tag")]

    def set_tag(self, i: int, tag: TensorArgType) -> None:
        self._tags[checked_index(i, self._num_tensors, "tag")] = TensorArgType(tag)


def torch_dtype_to_datatype(dt: Any) -> DataType:
    """The `DataType` of a `torch.dtype`; `KeyError` if there is none."""
    library, _, name = str(dt).partition(".")
    if library != "torch" or name not in _BY_NAME or name == "uint64":
        raise KeyError(dt)
    return _BY_NAME[name]


def make_tensor_arg(tensor: Any) -> ContinuousTensor:
    """Describes a contiguous torch tensor on the CPU, or a NumPy array, and keeps it alive."""
    torch = sys.modules.get("torch")
    try:
        if isinstance(tensor, np.ndarray):
            dtype = _BY_NAME[tensor.dtype.name if tensor.dtype.isnative else ""]
            address, is_usable = tensor.ctypes.data, tensor.flags.c_contiguous
            is_usable &= tensor.flags.writeable
        elif torch and isinstance(tensor, torch.Tensor):
            dtype = torch_dtype_to_datatype(tensor.dtype)
            address, is_usable = tensor.data_ptr(), tensor.is_cpu and tensor.is_contiguous()
        else:
            raise TypeError(f"a {type(tensor).__name__} is no torch tensor or NumPy array")
    except KeyError:
        known = ", ".join(_BY_NAME)
        raise ValueError(f"the dtype {tensor.dtype} is unsupported; PTO has {known}") from None
    if not is_usable:
        raise ValueError("a tensor must be contiguous, writable and on the CPU; pass a copy")
    described = ContinuousTensor.make(address, tensor.shape, dtype)
    described._owner = tensor
    return described


def scalar_to_uint64(value: Any) -> int:
    """The bits of a scalar: a float's as binary32, a `c_double`'s as binary64."""
    if isinstance(value, ctypes.c_float | ctypes.c_double):
        return int.from_bytes(bytes(value), "little")
    if isinstance(value, float | np.floating):
        return int.from_bytes(struct.pack("<f", value), "little")
    return int(value.value if isinstance(value, ctypes._SimpleCData) else value) % (1 << 64)
