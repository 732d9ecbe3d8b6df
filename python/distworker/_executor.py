"""`Executor`: the interface of `ProcessPoolExecutor` on a worker."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import suppress
from functools import cache, partial
from multiprocessing.context import BaseContext
from typing import Any, ParamSpec, TypeVar

from . import _child, _native, _pool_child
from ._copying import CopyingPacker
from ._errors import WorkerDied
from ._life import Life
from ._worker import MAX_WINDOW, Worker

P = ParamSpec("P")
T = TypeVar("T")

# As in `ProcessPoolExecutor`, a child may take any time to start and to end.
_FOREVER_MS = 2**40

_lives: weakref.WeakSet[Life] = weakref.WeakSet()
# The process whose interpreter is shutting down.
_exiting_pid: int | None = None


def _chunks(
    calls: Iterator[tuple[Any, ...]], size: int
) -> Iterator[list[tuple[Any, ...]]]:
    while chunk := list(itertools.islice(calls, size)):
        yield chunk


def _run_chunk(function: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [function(*args) for args in chunk]


def _release(held: list[Any], _future: object) -> None:
    held.clear()


def _await_children(life: Life) -> None:
    """Lets the children end, on another thread, so that this one can take Ctrl-C and kill them."""
    pids = []
    # Another thread may be closing the worker already.
    with suppress(futures.CancelledError):
        pids = [life.core.child_pid(*child) for child in life.children]
    closer = threading.Thread(target=life._close, name="dw-close", daemon=True)
    try:
        closer.start()
    except RuntimeError:
        # The interpreter is shutting down.
        return
    try:
        closer.join()
    except BaseException:
        for pid in filter(None, pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        raise


def _finish(life: Life, *, cancel: bool = False) -> None:
    """Waits for the tasks, unless it is to `cancel` them, and then for the children."""
    try:
        if life.core.is_ours() and life.core.is_started and not life.core.is_closed:
            if cancel:
                life.core.cancel(None)
            life.wait()
            _await_children(life)
    except RuntimeError:
        # Unless another thread has closed it meanwhile.
        if not life.core.is_closed:
            raise
    finally:
        life.end(cancel=True)
        life.core.take_failures()


def _finish_all() -> None:
    global _exiting_pid
    _exiting_pid = os.getpid()
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for life in list(_lives):
        _finish(life, cancel=is_interrupted and not hasattr(sys, "ps1"))


@cache
def _finish_all_at_exit() -> None:
    """Unlike `atexit`, this comes before other exit handlers, and runs in a `multiprocessing` child."""
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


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
        self._max_workers = (
            len(os.sched_getaffinity(0)) if max_workers is None else max_workers
        )
        if self._max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        is_recycled = max_tasks_per_child is not None
        self._mp_context = mp_context or multiprocessing.get_context(
            "spawn" if is_recycled else None
        )
        spawn = self._mp_context.get_start_method() != "fork"
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError("max_tasks_per_child must be an integer")
            if max_tasks_per_child <= 0:
                raise ValueError("max_tasks_per_child must be >= 1")
            if not spawn:
                raise ValueError(
                    "max_tasks_per_child needs another start method than 'fork'"
                )
        self._worker = worker = Worker(
            num_threads=1,
            num_sub_workers=self._max_workers,
            arena_bytes=1,
            window=MAX_WINDOW,
            init_timeout_ms=_FOREVER_MS,
            grace_ms=_FOREVER_MS,
            max_tasks_per_child=max_tasks_per_child,
            spawn=spawn,
            initializer=_pool_child.start,
        )
        worker._setup.heritage.is_by_name = spawn and _child.can_import_main()
        worker._setup.finalizer, worker._life.ends_slowly = _pool_child.finish, True
        worker._packer = self._packer = CopyingPacker(
            worker._core, worker._setup.heritage
        )
        self._core = worker._core
        self._first_call = initializer, *initargs
        self._refusal: Callable[[], Exception] | None = None
        self._is_started = False
        self._lock = threading.RLock()
        _lives.add(worker._life)
        _finish_all_at_exit()

    def _start(self) -> None:
        if _exiting_pid == os.getpid():
            raise RuntimeError("no child can start any more")
        worker = self._worker
        heritage = worker._setup.heritage
        if heritage.is_by_name:
            heritage.add_definitions(vars(sys.modules["__main__"]).values())
        self._cannot_open = worker.array(1, "u1")
        flag = _native.address_of(self._cannot_open)
        with _pool_child.planning(
            self._mp_context, self._max_workers, self._first_call, heritage, flag
        ) as plan:
            worker._setup.initargs = (plan,)
            worker.start()
        self._packer.uses_snapshots = not self._cannot_open[0]
        self._is_started = True

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> futures.Future[T]:
        with self._lock:
            if self._refusal is not None:
                raise self._refusal()
            held = self._packer.held
            try:
                if not self._is_started:
                    self._start()
                future = self._worker._submit_by_value(kwargs, fn, *args)
                if held:
                    future.add_done_callback(partial(_release, held.copy()))
                return future
            except Exception as error:  # noqa: BLE001 - pickling runs any code
                return self._refuse(error)
            finally:
                held.clear()

    def _refuse(self, error: Exception) -> futures.Future[Any]:
        """Raises an error that is the caller's. One that is the task's goes to its future."""
        if _exiting_pid == os.getpid():
            raise RuntimeError(
                "cannot schedule new futures after interpreter shutdown"
            ) from None
        core = self._core
        if (
            not core.is_ours()
            or core.is_closed
            or not (core.is_started or isinstance(error, WorkerDied))
        ):
            raise error
        if isinstance(error, WorkerDied):
            self._refusal = partial(WorkerDied, *error.args)
        failed: futures.Future[Any] = futures.Future()
        failed.set_exception(error)
        return failed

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
        results = super().map(
            partial(_run_chunk, fn), chunks, timeout=timeout, **options
        )
        return itertools.chain.from_iterable(results)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._refusal = partial(
                RuntimeError, "cannot schedule new futures after shutdown"
            )
        if cancel_futures:
            # The oldest are the children's already, as in `ProcessPoolExecutor`. Of the others the
            # newest go first, so that no child starts one while an older one is cancelled.
            for future in reversed(self._core.unsettled()[self._max_workers :]):
                future.cancel()
        if wait:
            _finish(self._worker._life)
        else:
            self._worker._life.abandon()

    def kill_workers(self) -> None:
        """Cancels every task, kills the children that run one, and shuts down, as in Python 3.14."""
        self.shutdown(wait=False, cancel_futures=True)
        self._worker.cancel_all()

    terminate_workers = kill_workers

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            # Ctrl-C does not reach the children, as it does those of a `ProcessPoolExecutor`.
            self._worker.cancel_all()
        self.shutdown()
