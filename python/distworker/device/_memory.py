"""Device memory, and host data on its way there and back."""

import math
import operator
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ._paths import AnyPath
from ._resource import Resource

if TYPE_CHECKING:
    from ._device import Device


def _is_torch(dtype: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(dtype, torch.dtype)


def element_type(dtype: Any) -> Any:
    """A torch dtype as it is, and anything else as NumPy's."""
    if _is_torch(dtype):
        return dtype
    element = np.dtype(dtype)
    if element.hasobject:
        raise TypeError(f"the dtype {element} holds pointers, and cannot be on a device")
    return element


def _is_packed(dtype: Any) -> bool:
    """Whether the host gives an element a byte, and the device half of one."""
    return isinstance(dtype, np.dtype) and dtype.name.partition("_")[0].endswith(("int4", "float4"))


def size_of(shape: tuple[int, ...], dtype: Any) -> int:
    count = math.prod(shape)
    return (count + 1) // 2 if _is_packed(dtype) else count * int(dtype.itemsize)


def flatten(data: Any) -> tuple[NDArray[np.uint8], tuple[int, ...], Any]:
    """The bytes of `data` as the device has them, in row-major order; its shape; and its dtype."""
    if _is_torch(getattr(data, "dtype", None)):
        dense = data.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # A dimension of 1 may have any stride, which `view` does not accept.
        flat = dense.as_strided([dense.numel()], [1]).view(sys.modules["torch"].uint8)
        return flat.numpy(), tuple(data.shape), data.dtype
    if not isinstance(data, np.ndarray | np.generic):
        try:
            data = memoryview(data)
        except TypeError:
            kinds = "an array, a tensor or a buffer"
            raise TypeError(f"device data must be {kinds}, not {type(data).__name__}") from None
    array = np.asarray(data)
    dtype = element_type(array.dtype).newbyteorder("=")
    flat = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
    if _is_packed(dtype):
        pairs = np.append(flat, np.zeros(flat.size % 2, np.uint8)) & 0xF
        flat = pairs[0::2] | pairs[1::2] << 4
    return flat, array.shape, dtype


class Buffer(Resource):
    """Device memory. It lives until `close`, the end of its `with`, or its device's reset or close."""

    def __init__(
        self, device: "Device", address: int, shape: tuple[int, ...], dtype: Any, name: str
    ) -> None:
        super().__init__(device)
        self.shape, self.dtype, self.name = shape, dtype, name
        self.nbytes = size_of(shape, dtype)
        self._address = address
        device._buffers[address] = self

    @property
    def address(self) -> int:
        if not self._is_live:
            raise ValueError(f"{self!r} has been freed")
        return self._address

    def __repr__(self) -> str:
        return f"Buffer(name={self.name!r}, shape={self.shape}, dtype={self.dtype})"

    def write(self, data: Any, offset: int = 0) -> None:
        """Copies an array, a tensor, bytes or another `Buffer` to the byte `offset`."""
        source = data if isinstance(data, Buffer) else flatten(data)[0]
        if not 0 <= offset <= self.nbytes - source.nbytes:
            raise ValueError(f"{source.nbytes} bytes at offset {offset} do not fit {self!r}")
        to = self.address + operator.index(offset)
        if isinstance(source, Buffer):
            self.device._handle.copy(to, source.address, source.nbytes)
        else:
            self.device._handle.write(to, source)

    def _fetch(self) -> NDArray[np.uint8]:
        flat = np.empty(self.nbytes, np.uint8)
        self.device._handle.read(flat, self.address)
        return flat

    def read(self) -> bytes:
        """Downloads its bytes. Like every copy, it waits for no stream."""
        return self._fetch().tobytes()

    def numpy(self) -> NDArray[Any]:
        """Downloads it as an array."""
        if _is_torch(self.dtype):
            return np.asarray(self.torch().numpy())
        flat = self._fetch()
        if _is_packed(self.dtype):
            flat = np.stack([flat & 0xF, flat >> 4], axis=1).reshape(-1)[: math.prod(self.shape)]
        return flat.view(self.dtype).reshape(self.shape)

    def torch(self) -> Any:
        """Downloads it as a tensor on the CPU."""
        import torch

        if not _is_torch(self.dtype):
            return torch.from_numpy(self.numpy())
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.device._handle.read(flatten(tensor)[0], self.address)
        return tensor

    def save(self, path: AnyPath) -> None:
        """Downloads its bytes to a file."""
        self.device._handle.download_file(path, self.address, self.nbytes)

    def close(self) -> None:
        """Frees it at once: synchronise the streams that use it first."""
        if self._is_live:
            del self.device._buffers[self._address]
            self._end(self.device._handle.free, self._address)
