"""Collectives among the members of a group task."""

import operator
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from . import _native
from ._arrays import as_array
from ._context import rank_and_size

A = TypeVar("A")
Op: TypeAlias = Literal["sum", "product", "max", "min"]

# In the order of `DistReduceOp`, `DistDataType` and `DistPattern`.
_OPS = ("sum", "product", "max", "min")
_DTYPES = (
    *("float32", "float16", "int32", "int16", "int8", "uint8", "bfloat16"),
    *("int64", "uint64", "uint16", "uint32", "float64"),
)
_ALL_REDUCE, _REDUCE, _REDUCE_SCATTER, _BROADCAST = range(4)
_GATHER, _SCATTER, _ALL_TO_ALL, _BARRIER = range(4, 8)


class _Buffer(NamedTuple):
    dtype: int
    size: int
    address: int


# NumPy takes longer to name a dtype than the engine takes for a small collective.
@lru_cache(maxsize=256)
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _buffer(value: Any, name: str, *, is_written: bool) -> _Buffer:
    torch = sys.modules.get("torch")
    if not isinstance(value, np.ndarray) and not (torch and isinstance(value, torch.Tensor)):
        raise TypeError(f"`{name}` must be an array or a tensor, not {type(value).__name__}")
    dtype = _name_of(value.dtype)
    if dtype not in _DTYPES:
        raise TypeError(f"`{name}` has dtype {dtype}; a collective takes {', '.join(_DTYPES)}")
    array = value if type(value) is np.ndarray else as_array(value, is_marked=True)
    if array is None or not array.flags.c_contiguous:
        raise ValueError(f"`{name}` is not contiguous")
    if is_written and not array.flags.writeable:
        raise ValueError(f"`{name}` is read-only")
    return _Buffer(_DTYPES.index(dtype), array.size, _native.address_of(array))


@dataclass(frozen=True, slots=True)
class Communicator:
    """The calling task's group. Every member makes the same calls in the same order.

    The methods take contiguous NumPy arrays and torch tensors, and return the one that they wrote.
    Members that disagree all get `ValueError`. `TaskTimeout` names one that is late, and
    `WorkerDied` one that has left.
    """

    rank: int
    size: int
    timeout_ms: int = 0

    def _check_place(self) -> None:
        if rank_and_size() != (self.rank, self.size):
            raise RuntimeError("this communicator is another task's; call communicator() again")

    def _rank(self, value: int, name: str) -> int:
        if not 0 <= operator.index(value) < self.size:
            raise ValueError(f"`{name}` is {value}, but there are {self.size} ranks")
        return value

    def _run(self, pattern: int, array: Any, out: A, op: Op = "sum", root: int = 0) -> A:
        self._check_place()
        try:
            shape, send, recv = self._describe(pattern, array, out, op, root)
        except (TypeError, ValueError) as error:
            self._refuse(error, is_transfer=False)
            raise
        _native.run_collective(shape, send, recv, self.timeout_ms)
        return out

    def _refuse(self, error: Exception, *, is_transfer: bool) -> None:
        """Tells the other members, which would wait for this one. Its own error is the one to raise."""
        with suppress(Exception):
            _native.fail_collective(is_transfer, str(error), self.timeout_ms)

    def _describe(
        self, pattern: int, array: Any, out: Any, op: Op, root: int
    ) -> tuple[tuple[int, int, int, int, int], int, int]:
        if op not in _OPS:
            raise ValueError(f"`op` is {op!r}; it must be one of {', '.join(_OPS)}")
        recv = _buffer(out, "out", is_written=True)
        scatters = self.size if pattern in (_REDUCE_SCATTER, _SCATTER, _ALL_TO_ALL) else 1
        gathers = self.size if pattern in (_GATHER, _ALL_TO_ALL) else 1
        count = recv.size // gathers
        if array is None and pattern == _SCATTER and root != self.rank:
            send = _Buffer(recv.dtype, count * scatters, 0)
        else:
            send = recv if array is out else _buffer(array, "array", is_written=False)
        if send.dtype != recv.dtype:
            raise TypeError(f"`array` is {_DTYPES[send.dtype]}, but `out` is {_DTYPES[recv.dtype]}")
        if (send.size, recv.size) != (count * scatters, count * gathers):
            raise ValueError(
                f"`array` has {send.size} elements and `out` has {recv.size}; "
                f"they must be {scatters} and {gathers} parts of one size"
            )
        shape = pattern, recv.dtype, _OPS.index(op), self._rank(root, "root"), count
        return shape, send.address, recv.address

    def all_reduce(self, array: A, op: Op = "sum", *, out: A | None = None) -> A:
        """Reduces the members' arrays into every `out`, which by default is `array`."""
        return self._run(_ALL_REDUCE, array, array if out is None else out, op)

    def reduce(self, array: A, op: Op = "sum", *, root: int = 0, out: A | None = None) -> A:
        """Like `all_reduce`, but only the root's `out` is written."""
        return self._run(_REDUCE, array, array if out is None else out, op, root)

    def reduce_scatter(self, array: A, op: Op = "sum", *, out: A) -> A:
        """Reduces this member's part of every `array`, which has a part for each, into `out`."""
        return self._run(_REDUCE_SCATTER, array, out, op)

    def broadcast(self, array: A, *, root: int = 0) -> A:
        """Overwrites `array` with the root's."""
        return self._run(_BROADCAST, array, array, root=root)

    def all_gather(self, array: A, *, out: A) -> A:
        """Writes every member's `array` to its part of `out`."""
        return self._run(_GATHER, array, out)

    def scatter(self, array: A | None, *, root: int = 0, out: A) -> A:
        """Writes this member's part of the root's `array` to `out`. The others may pass None."""
        return self._run(_SCATTER, array, out, root=root)

    def all_to_all(self, array: A, *, out: A | None = None) -> A:
        """Writes this member's part of every `array` to that member's part of `out`."""
        return self._run(_ALL_TO_ALL, array, array if out is None else out)

    def barrier(self) -> None:
        """Waits until every member has come."""
        self._check_place()
        _native.run_collective((_BARRIER, 0, 0, 0, 0), 0, 0, self.timeout_ms)

    def _transfer(self, array: Any, peer: int, *, is_send: bool) -> None:
        self._check_place()
        try:
            peer, buffer = self._rank(peer, "peer"), _buffer(array, "array", is_written=not is_send)
        except (TypeError, ValueError) as error:
            self._refuse(error, is_transfer=True)
            raise
        _native.run_transfer(is_send, peer, buffer, self.timeout_ms)

    def send(self, array: Any, peer: int) -> None:
        """Waits until `peer` has received `array`."""
        self._transfer(array, peer, is_send=True)

    def recv(self, array: A, peer: int) -> A:
        """Overwrites `array` with the next one that `peer` sends."""
        self._transfer(array, peer, is_send=False)
        return array


def communicator(*, timeout_ms: int | None = None) -> Communicator:
    """The communicator of the calling task's group. `timeout_ms` limits each of its waits."""
    if not 0 <= operator.index(timeout_ms or 0) < 2**64:
        raise ValueError(f"`timeout_ms` is {timeout_ms}, which is no time")
    return Communicator(*rank_and_size(), timeout_ms or 0)
