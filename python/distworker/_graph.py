"""Captured tasks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._arrays import Array
from ._future import Future
from ._native import In, Mark

# The values of `DistConditionalType`.
_IF, _WHILE, _SWITCH = range(3)


def _array_in(value: Array | Mark, what: str) -> Array:
    array = value.target if isinstance(value, Mark) else value
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{what} must be a NumPy array, not {type(array).__name__}")
    if array.dtype.hasobject:
        raise TypeError(f"{what} cannot hold Python objects")
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ValueError(f"{what} must be contiguous")
    return array


def _layout(array: Array) -> str:
    order = "" if array.flags.c_contiguous else " in Fortran order"
    return f"{array.dtype} of shape {array.shape}{order}"


class Graph:
    """Tasks that `Worker.capture` has recorded. It keeps their arrays and their worker alive."""

    def __init__(self, worker: _native.Submitter, arguments: Sequence[Array | Mark] = ()) -> None:
        self._worker = worker
        self._captured: _native.CapturedGraph | None = None
        self._arguments = [_array_in(it, f"argument {at}") for at, it in enumerate(arguments)]
        self._is_input = [
            isinstance(given, In) or not array.flags.writeable
            for given, array in zip(arguments, self._arguments, strict=True)
        ]
        # The arrays that stand for temporaries while the capture is open, and otherwise None.
        self._temporaries: list[Array] | None = None

    @contextmanager
    def _capture(self, is_reentrant: bool) -> Iterator["Graph"]:
        core = self._worker._core
        core.capture_begin(self._marked(self._arguments) if is_reentrant else None)
        self._temporaries = []
        try:
            yield self
        except BaseException:
            # The block may have left a branch open, which is not the error to report.
            with suppress(ValueError):
                core.capture_end()
            raise
        else:
            self._captured = core.capture_end()
        finally:
            self._temporaries = None

    def _marked(self, arrays: Sequence[Array]) -> list[Array | Mark]:
        pairs = zip(arrays, self._is_input, strict=True)
        return [In(array) if is_input else array for array, is_input in pairs]

    def _open_temporaries(self) -> list[Array]:
        if self._temporaries is None:
            raise RuntimeError("the graph is not being captured")
        return self._temporaries

    def temporary(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> Array:
        """In the capture: an array that stands for memory of which each launch has its own.

        It and its views are good only as arguments of captured tasks, and as conditions. A task has
        to write it, marked `Out`, before another reads it.
        """
        temporaries, array = self._open_temporaries(), np.empty(shape, dtype)
        self._worker._core.capture_temporary(_array_in(array, "a temporary"))
        temporaries.append(array)
        return array

    def if_(self, condition: Array) -> AbstractContextManager[None]:
        """In the capture: the block's tasks run if `condition`, one `int32`, is then not 0."""
        return self._conditional(_IF, condition)

    def else_(self) -> None:
        """In the block of `if_`: the tasks from here on run if the condition is 0."""
        self.next_case()

    def switch(self, index: Array) -> AbstractContextManager[None]:
        """In the capture: the block begins with case 0, and the case `index`, one `int32`, runs."""
        return self._conditional(_SWITCH, index)

    def next_case(self) -> None:
        """In the block of `switch`: begins the next case."""
        self._open_temporaries()
        self._worker._core.end_body(False)

    def while_(self, condition: Array) -> AbstractContextManager[None]:
        """In the capture: the block's tasks run again while `condition`, one `int32`, is not 0."""
        return self._conditional(_WHILE, condition)

    @contextmanager
    def _conditional(self, kind: int, condition: Array) -> Iterator[None]:
        self._open_temporaries()
        array = _array_in(condition, "a condition")
        if array.dtype != np.int32 or array.size != 1:
            raise TypeError(f"a condition must be one int32, not {_layout(array)}")
        self._worker._core.conditional_begin(kind, In(array))
        # After an exception it stays open, so the capture cannot end as a graph with half a body.
        yield
        self._worker._core.end_body(True)

    def launch(
        self,
        *arrays: Array | Mark,
        after: Future[Any] | Iterable[Future[Any]] | None = None,
        priority: int | None = None,
        timeout_ms: int | None = None,
    ) -> Future[None]:
        """Runs the tasks again, on the arrays as they are by then, with no dependency analysis.

        `arrays` take the place of those that `capture` was given, with the same shapes and dtypes.
        The launch is ordered like one task that uses all their bytes. Its future has the first
        exception; the tasks' return values are dropped.
        """
        options = {"after": after, "priority": priority, "timeout_ms": timeout_ms}
        return self._launch_in(self._worker, arrays, options)

    def _launch_in(
        self, submitter: _native.Submitter, given: Sequence[Array | Mark], options: dict[str, Any]
    ) -> Future[None]:
        if self._captured is None:
            raise RuntimeError("the capture has not ended, or has failed")
        if given and len(given) != len(self._arguments):
            raise TypeError(f"the graph takes {len(self._arguments)} arrays, not {len(given)}")
        arrays = [_array_in(it, f"argument {at}") for at, it in enumerate(given)] or self._arguments
        for at, (new, old) in enumerate(zip(arrays, self._arguments, strict=True)):
            is_alike = new.dtype == old.dtype and new.shape == old.shape
            if not is_alike or new.flags.c_contiguous != old.flags.c_contiguous:
                raise ValueError(f"argument {at} is {_layout(new)}, but was {_layout(old)}")
        bound = self._marked(arrays)
        for at, value in enumerate(given):
            if isinstance(value, In):  # The engine refuses it if the graph writes it.
                bound[at] = value
        return submitter._launch(self._captured, bound, options)
