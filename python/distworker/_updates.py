"""`Commute`, `Reduce` and `Sliced`. `updates.rs` gives a task their values."""

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import builtin_dtypes
from ._collective import _DTYPES, _OPS, Op, _name_of
from ._native import In, InOut, Out, Token

# The values of `DistAccess`, and the low byte of `DIST_ACCESS_REDUCE`.
_ACCESS: dict[type, int] = {In: 0, Out: 1, InOut: 2}
_COMMUTE, _REDUCING = 3, 4


def _plain_array(value: Any, taker: str) -> NDArray[Any]:
    if type(value) is not np.ndarray:
        raise TypeError(f"{taker} takes a NumPy array, not {type(value).__name__}")
    if not any(value.dtype is it for it in builtin_dtypes):
        raise TypeError(f"{taker} takes an array of plain numbers, not of {value.dtype}")
    return value


class _Use(_native.Use):
    __slots__ = ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.target!r})"

    def __reduce__(self) -> Any:
        raise TypeError(f"{type(self).__name__} must be a whole argument of a task")


class Commute(_Use):
    """An array that the task reads and writes, or a token.

    Tasks that commute on the same bytes run one at a time, in any order.
    """

    __slots__ = ()

    def __new__(cls, target: NDArray[Any] | Token, /) -> Self:
        if not isinstance(target, Token):
            _plain_array(target, "Commute")
        return super().__new__(cls, target, _COMMUTE)


class Reduction:
    """An associative and commutative operation for `Reduce`, such as `np.bitwise_or`.

    `op(a, b)` combines two flat arrays element by element, on a thread of this process. `identity`
    is a NumPy number of their dtype. It stays registered until the process ends, so make it once.
    """

    def __init__(self, op: Callable[[Any, Any], Any], identity: np.generic) -> None:
        if not callable(op) or not isinstance(identity, np.generic):
            raise TypeError("Reduction takes a function and a NumPy number, such as np.int32(0)")
        dtype = self._dtype = _plain_array(np.asarray(identity), "Reduction").dtype

        def combine(one: bytes, other: bytes) -> bytes:
            both = op(np.frombuffer(one, dtype), np.frombuffer(other, dtype))
            return np.asarray(both, dtype).tobytes()

        self._access = _native.register_reduction(identity.tobytes(), combine)

    def __reduce__(self) -> Any:
        raise TypeError("a Reduction cannot be pickled: only the process that has made it needs it")


class Reduce(_Use):
    """An array that the task only accumulates into with `op`, as in `x += part` for "sum".

    Such tasks run at once, some of them on private copies that begin as the identity of `op`.
    """

    __slots__ = ()

    def __new__(cls, target: NDArray[Any], op: Op | Reduction = "sum", /) -> Self:
        dtype = _plain_array(target, "Reduce").dtype
        if isinstance(op, Reduction):
            if op._dtype != dtype:
                raise TypeError(f"the Reduction is for {op._dtype}, but the array has {dtype}")
            return super().__new__(cls, target, op._access)
        if op not in _OPS:
            raise ValueError(f"`op` is {op!r}; it must be a Reduction, or one of {', '.join(_OPS)}")
        if _name_of(dtype) not in _DTYPES:
            raise TypeError(f"{op!r} is not built in for {dtype}: make a Reduction")
        access = _REDUCING | _OPS.index(op) << 8 | _DTYPES.index(_name_of(dtype)) << 12
        return super().__new__(cls, target, access)


class Sliced(_Use):
    """An array, marked or not, of which each chunk of a `parallel_for` is given its own part.

    That is `count` items along `axis` for each index. What is left over is a halo, which each part
    has at its end; an array that is written can have none.
    """

    __slots__ = ()

    def __new__(cls, target: Any, /, axis: int = 0, count: int = 1) -> Self:
        access = None
        if type(target) in _ACCESS:
            target, access = target.target, _ACCESS[type(target)]
        elif isinstance(target, (Commute, Reduce)):
            target, access = target.target, target._access
        ndim = _plain_array(target, "Sliced").ndim
        if not -ndim <= operator.index(axis) < ndim:
            raise ValueError(f"`axis` is {axis}, but the array has {ndim} dimensions")
        if operator.index(count) < 1:
            raise ValueError(f"`count` is {count}; it must be at least 1")
        return super().__new__(cls, target, access, (axis % ndim, count))


# Stands for the indices of a chunk among the arguments of a loop.
CHUNK = _native.Use(None, None)
