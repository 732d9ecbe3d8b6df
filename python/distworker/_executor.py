"""`Executor`: the interface of `ProcessPoolExecutor` on a worker."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, ParamSpec, TypeVar

from . import _child
from ._errors import TaskFailed, WorkerDied
from ._worker import MAX_WINDOW, Worker

P = ParamSpec("P")
T = TypeVar("T")


def _chunks(calls: Iterator[tuple[Any, ...]], size: int) -> Iterator[list[tuple[Any, ...]]]:
    while chunk := list(itertools.islice(calls, size)):
        yield chunk


def _run_chunk(function: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [function(*args) for args in chunk]


class Executor(futures.Executor):
    """A drop-in for `ProcessPoolExecutor`. A child that dies fails only the task that it ran.

    Arguments and results are copies, as there. Lambdas and closures work too.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        self._max_workers = len(os.sched_getaffinity(0)) if max_workers is None else max_workers
        if self._max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if max_tasks_per_child == 0:
            raise ValueError("max_tasks_per_child must be >= 1")
        spawn = mp_context is not None and mp_context.get_start_method() != "fork"
        self._worker = Worker(
            num_threads=1,
            num_sub_workers=self._max_workers,
            arena_bytes=1,
            window=MAX_WINDOW,
            # As in `ProcessPoolExecutor`, an initializer may take any time.
            init_timeout_ms=2**40,
            max_tasks_per_child=max_tasks_per_child,
            spawn=spawn,
            initializer=initializer,
            initargs=initargs,
        )
        self._worker._setup.heritage.is_by_name = spawn and _child.can_import_main()
        self._worker._life.holds_up_exit = True
        self._worker._packer.copies_only = True
        self._refusal: Callable[[], Exception] | None = None
        self._lock = threading.RLock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        with self._lock:
            if self._refusal is not None:
                raise self._refusal()
            try:
                try:
                    return self._worker._submit_by_value(kwargs, fn, *args)
                except TaskFailed:
                    # The engine holds as many failures as it will.
                    self._worker._core.drain(None)
                    return self._worker._submit_by_value(kwargs, fn, *args)
            except Exception as error:
                if _child.is_importing_main or not self._is_usable():
                    raise
                if isinstance(error, WorkerDied):
                    self._refusal = partial(WorkerDied, *error.args)
                failed: futures.Future[T] = futures.Future()
                failed.set_exception(error)
                return failed

    def _is_usable(self) -> bool:
        return self._worker._core.is_ours() and not self._worker._core.is_closed

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout, **options)
        chunks = _chunks(zip(*iterables, strict=False), chunksize)
        results = super().map(partial(_run_chunk, fn), chunks, timeout=timeout, **options)
        return itertools.chain.from_iterable(results)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._refusal = partial(RuntimeError, "cannot schedule new futures after shutdown")
        if cancel_futures:
            # The newest first, so that no child starts one while an older one is cancelled.
            for future in reversed(self._worker._core.unsettled()):
                future.cancel()
        if wait:
            self._worker._life.end(wait=True)
        else:
            self._worker._life.abandon()

    def kill_workers(self) -> None:
        """Kills the children, cancels their tasks and shuts down, as in Python 3.14."""
        self.shutdown(wait=False, cancel_futures=True)
        self._worker.cancel_all()

    terminate_workers = kill_workers

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            # Ctrl-C does not reach the children, as it does those of a `ProcessPoolExecutor`.
            self._worker.cancel_all()
        self.shutdown()
