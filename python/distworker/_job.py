"""`Job`, and what it has in common with `Worker`."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self, TypeVar, cast

from . import _native
from ._errors import from_status
from ._functions import NativeFunction, Packer
from ._future import Event, Future
from ._graph import Graph
from ._updates import CHUNK

T = TypeVar("T")


def _run_chunk(
    function: Callable[..., T], chunk: list[tuple[Any, ...]], /, **keywords: Any
) -> list[T]:
    return [function(*args, **keywords) for args in chunk]


def _give_up(futures: Iterable[Future[Any]]) -> None:
    """A plain `map` would not have made these calls, so nobody is to hear of their failures."""
    for future in futures:
        if future.done():
            future._report()
        else:
            future.cancel()
            future.add_done_callback(lambda ended: cast(Future[Any], ended)._report())


def _results(futures: list[Future[T]], timeout: float | None) -> Iterator[T]:
    deadline = None if timeout is None else time.monotonic() + timeout

    def results() -> Iterator[T]:
        futures.reverse()
        try:
            while futures:
                futures[-1].exception(deadline and deadline - time.monotonic())
                yield futures.pop().result()
        except BaseException:
            _give_up(futures)
            raise

    return results()


class Submitter(_native.Submitter):
    """What takes tasks."""

    _packer: Packer

    def map(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **kwargs: Any,
    ) -> Iterator[T]:
        """Submits `fn` now for each set of items of `iterables`, and yields the results in order.

        `kwargs` go to each `submit`. With a `chunksize` above 1, a task makes that many calls.
        """
        if chunksize < 1:
            raise ValueError(f"`chunksize` is {chunksize}; it must be at least 1")
        if not iterables:
            raise TypeError("map needs at least one iterable")
        own = ["timeout"] * (timeout is not None) + ["chunksize"] * (chunksize != 1)
        self._packer.check_options(
            fn, own + [it for it in kwargs if it in _native.OPTIONS], len(iterables)
        )
        calls: Iterator[tuple[Any, ...]] = zip(*iterables, strict=False)
        if chunksize == 1:
            return _results([self.submit(fn, *args, **kwargs) for args in calls], timeout)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        futures = [self.submit(partial(_run_chunk, fn), chunk, **kwargs) for chunk in chunks]
        return (result for results in _results(futures, timeout) for result in results)

    def parallel_for(
        self,
        indices: range,
        fn: Callable[..., object] | NativeFunction,
        /,
        *args: Any,
        grain: int = 1,
        **kwargs: Any,
    ) -> Future[None]:
        """One task that calls `fn(chunk, *args, **kwargs)` for ranges that together are `indices`.

        The calls run at once. An array that they write must be `Sliced`, `Reduce` or `Commute`.
        Each chunk but the last has a multiple of `grain` indices. The options are those of `submit`.
        """
        if not isinstance(indices, range) or indices.step != 1:
            raise TypeError(f"`indices` is {indices!r}; it must be a range with a step of 1")
        if grain < 1:
            raise ValueError(f"`grain` is {grain}; it must be at least 1")
        bounds = indices.start, max(indices.start, indices.stop), grain
        return self._submit_loop(bounds, kwargs, fn, CHUNK, *args)

    def event(
        self,
        *arrays: Any,
        after: Future[Any] | Iterable[Future[Any]] | None = None,
        timeout_ms: int | None = None,
    ) -> Event[Any]:
        """A node of the graph for work that happens elsewhere, with the arrays that it uses.

        It ends when its `set_result` or `set_exception` has been called.
        """
        return self._submit_event(Event, arrays, {"after": after, "timeout_ms": timeout_ms})


class Job(Submitter):
    """Tasks, launches and events with one outcome, such as one request. `Worker.job` makes one.

    Arrays order them against all other tasks as usual. Their failures are reported by `wait`, and
    not by the worker's `drain` or `close`.
    """

    def __init__(self, worker: Submitter) -> None:
        self._worker, self._packer = worker, worker._packer
        self._handle = _native.JobHandle(worker._core)
        self._connect(worker._core, self._handle)

    def launch(
        self,
        graph: Graph,
        *arrays: Any,
        after: Future[Any] | Iterable[Future[Any]] | None = None,
        priority: int | None = None,
        timeout_ms: int | None = None,
    ) -> Future[None]:
        """`graph.launch`, as a part of this job."""
        options = {"after": after, "priority": priority, "timeout_ms": timeout_ms}
        return graph._launch_in(self, arrays, options)

    def wait(self, timeout: float | None = None) -> None:
        """Waits for what has been submitted, and raises the first failure in submit order.

        After `cancel` it raises `CancelledError`. The job can then be used again. After `timeout`
        seconds it raises `TimeoutError`, and forgets nothing.
        """
        waited = self._handle.wait(timeout)
        if waited is None:
            raise TimeoutError(f"the job's tasks were still unfinished after {timeout} s")
        status, message, (first, _) = waited
        self._handle.take_cancel()
        if first is not None:
            first.result()
        if status:
            raise from_status(status, message)

    def cancel(self) -> None:
        """Cancels its tasks, and those that join it before the next `wait`. It does not wait."""
        self._handle.cancel()

    def close(self, *, cancel: bool = False) -> None:
        """Waits for the tasks, or cancels them and waits for that.

        Unless it cancels, it raises the first failure that no future or `wait` has reported, or
        `CancelledError` if a task needed the output of one that has failed outside the job.
        """
        if self._core.is_closed:
            return
        if cancel:
            self.cancel()
        try:
            waited = self._handle.wait(None)
        except BaseException:
            self.cancel()
            raise
        assert waited is not None
        (status, message, (first, unreported)), was_cancelled = waited, self._handle.take_cancel()
        if unreported is not None and not cancel:
            unreported.result()
        if status and first is None and not was_cancelled:
            raise from_status(status, message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None)

    def __reduce__(self) -> Any:
        raise TypeError("a Job cannot be pickled: only the process that has made it can use it")
