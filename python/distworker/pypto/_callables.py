"""Compiled kernels and orchestrations, in PyPTO's bytes. The engine builds them."""

import ctypes
import struct
from collections.abc import Iterable
from typing import Self

from .. import _native
from ._arguments import checked_index
from ._values import ArgDirection

# The offsets of the fields.
_SIG_COUNT, _BINARY_SIZE, _CORE_BINARY = 64, 68, 128
_NAME, _NAME_LENGTH, _FUNC_IDS, _OFFSETS, _CHILD_COUNT, _STORAGE = 72, 136, 140, 268, 396, 400
_MOST_CHILDREN = 32


def _codes(signature: Iterable[ArgDirection]) -> list[int]:
    return list(map(ArgDirection, signature))


class _Callable:
    def __init__(self, blob: bytearray) -> None:
        self._blob = blob

    def _field(self, offset: int) -> int:
        return int(struct.unpack_from("<i", self._blob, offset)[0])

    def sig(self, i: int) -> ArgDirection:
        """Entry `i` of the signature."""
        return ArgDirection(self._field(4 * checked_index(i, self.sig_count, "signature")))

    @property
    def sig_count(self) -> int:
        return self._field(_SIG_COUNT)

    @property
    def binary_size(self) -> int:
        return self._field(_BINARY_SIZE)

    def buffer_ptr(self) -> int:
        """The address of the bytes, valid while this object lives."""
        return ctypes.addressof(ctypes.c_char.from_buffer(self._blob))

    def buffer_size(self) -> int:
        return len(self._blob)

    def __bytes__(self) -> bytes:
        return bytes(self._blob)


class CoreCallable(_Callable):
    """A kernel. `build` makes one."""

    @classmethod
    def build(cls, signature: Iterable[ArgDirection], binary: bytes) -> Self:
        """`binary` is a shared object that exports `kernel_entry`, or on hardware a `.text`."""
        return cls(_native.build_core_callable(_codes(signature), binary))

    def __repr__(self) -> str:
        return f"CoreCallable(sig_count={self.sig_count}, binary_size={self.binary_size})"


class ChipCallable(_Callable):
    """An orchestration and its kernels. `build` makes one."""

    @classmethod
    def build(
        cls,
        signature: Iterable[ArgDirection],
        func_name: str,
        binary: bytes,
        children: Iterable[tuple[int, CoreCallable]],
    ) -> Self:
        """`binary` is a shared object that exports `func_name`. A child is `(func_id, kernel)`."""
        kernels = []
        for func_id, kernel in children:
            if not isinstance(kernel, CoreCallable):
                raise TypeError(f"func_id {func_id} is a {type(kernel).__name__}, no CoreCallable")
            kernels.append((func_id, bytes(kernel)))
        codes = _codes(signature)
        return cls(_native.build_chip_callable(codes, func_name, binary, tuple(kernels)))

    @classmethod
    def _at(cls, address: int) -> Self:
        """A copy of the one at `address`."""
        head = cls(bytearray(ctypes.string_at(address, _STORAGE)))
        ends = [head.binary_size]
        for offset in map(head.child_offset, range(min(head.child_count, _MOST_CHILDREN))):
            child = ctypes.string_at(address + _STORAGE + offset, _CORE_BINARY)
            ends.append(offset + _CORE_BINARY + CoreCallable(bytearray(child)).binary_size)
        return cls(bytearray(ctypes.string_at(address, _STORAGE + max(ends))))

    @property
    def func_name(self) -> str:
        return self._blob[_NAME : _NAME + self._field(_NAME_LENGTH)].decode(errors="replace")

    @property
    def child_count(self) -> int:
        return self._field(_CHILD_COUNT)

    def child_func_id(self, i: int) -> int:
        return self._field(_FUNC_IDS + 4 * checked_index(i, self.child_count, "child"))

    def child_offset(self, i: int) -> int:
        """Where child `i` begins, counted from the start of the orchestration's binary."""
        return self._field(_OFFSETS + 4 * checked_index(i, self.child_count, "child"))

    def child(self, i: int) -> CoreCallable:
        """A copy of child `i`."""
        start = _STORAGE + self.child_offset(i)
        size = _CORE_BINARY + self._field(start + _BINARY_SIZE)
        return CoreCallable(self._blob[start : start + size])

    def __repr__(self) -> str:
        sizes = f"sig_count={self.sig_count}, binary_size={self.binary_size}"
        return (
            f'ChipCallable(func_name="{self.func_name}", {sizes}, child_count={self.child_count})'
        )
