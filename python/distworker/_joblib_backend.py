"""joblib's backend interface on an `Executor`."""

import mmap
import multiprocessing
import os
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

import joblib
import numpy as np
import threadpoolctl
from joblib._parallel_backends import (
    AutoBatchingMixin,
    FallbackToBackend,
    SequentialBackend,
)
from joblib.parallel import ParallelBackendBase

from . import _arrays
from ._copying import CallPickler, CopyingPacker
from ._executor import Executor
from ._pickling import Heritage


def _memmap_behind(array: Any) -> Any:
    """The `memmap` that it is a view of. None if there is none, or if that is a private copy."""
    while array is not None:
        base = array.obj if type(array) is memoryview else getattr(array, "base", None)
        if isinstance(array, np.memmap) and isinstance(base, mmap.mmap):
            return None if array.mode == "c" else array
        array = base
    return None


def _map_again(
    path: str, mode: Any, start: int, nbytes: int, layout: tuple[Any, ...], is_memmap: bool
) -> Any:
    shape, dtype, offset, strides = layout
    memory = np.memmap(path, np.uint8, mode, start, nbytes)
    array: Any = np.ndarray(shape, dtype, memory, offset, strides)
    if is_memmap:
        array = array.view(np.memmap)
        array.__array_finalize__(memory)
    return array


class _MemmapPickler(CallPickler):
    """A view of a `memmap` goes as its place in the file, so that a task's writes reach the host."""

    def reducer_override(self, value: Any) -> Any:
        whole = _memmap_behind(value) if isinstance(value, np.ndarray) and value.nbytes else None
        if whole is None:
            return super().reducer_override(value)
        if isinstance(value, np.ma.MaskedArray):
            # Its attributes hold the mapping itself, which has no pickle.
            kind: Any = type(value)
            make = partial(kind, fill_value=value.fill_value, hard_mask=value.hardmask)
            return make, (np.asarray(value), np.ma.getmask(value))
        if type(value) not in (np.ndarray, np.memmap):
            return _arrays.reduce_wrapper(value) or NotImplemented
        if whole.filename is None or not os.path.exists(whole.filename):
            if not value.flags.writeable:
                return NotImplemented
            raise ValueError(
                "a child cannot write a memmap whose file has no name or has been deleted. Keep "
                "the file until the loop has ended, or pass a copy from np.array"
            )
        low, high = _arrays.bounds_of(value)
        start = whole.offset + low - _arrays.address_of(whole)
        layout = value.shape, value.dtype, _arrays.address_of(value) - low, value.strides
        mode, is_memmap = "r+" if value.flags.writeable else "r", type(value) is np.memmap
        return _map_again, (whole.filename, mode, start, high - low, layout, is_memmap)


def _start_child(
    threads: int | None, initializer: Callable[..., object] | None, initargs: Any
) -> None:
    if threads is not None:
        os.environ.update(
            dict.fromkeys(ParallelBackendBase.MAX_NUM_THREADS_VARS, str(threads))
        )
        threadpoolctl.threadpool_limits(threads)
    if initializer is not None:
        initializer(*initargs)


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Each `Parallel` has forks of the process as it is then, which need not import anything."""

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True
    # One `parallel_config` gives the same backend to every `Parallel`, and generators may overlap.
    _users = 0

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError(
                "n_jobs is 0; it must be positive, or count back from all CPUs at -1"
            )
        if n_jobs is None:
            return 1
        return n_jobs if n_jobs > 0 else max(int(joblib.cpu_count()) + 1 + n_jobs, 1)

    def configure(
        self, n_jobs: int | None = 1, parallel: Any = None, **settings: Any
    ) -> int:
        count = self.effective_n_jobs(n_jobs)
        if count == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self.parallel = parallel
        if self._users == 0:
            settings = {**self.backend_kwargs, **settings}
            first_call = settings.get("initializer"), settings.get("initargs", ())
            self._count, self._initargs = (
                count,
                (self.inner_max_num_threads, *first_call),
            )
            self._executor = self._new_executor()
        self._users += 1
        return self._count

    def _new_executor(self) -> Executor:
        executor = Executor(
            self._count,
            multiprocessing.get_context("fork"),
            _start_child,
            self._initargs,
        )
        # As under joblib's own backend, the main module's functions go with their present globals.
        worker = executor._worker
        worker._packer = executor._packer = CopyingPacker(
            worker._core, Heritage(), _MemmapPickler
        )
        return executor

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None
    ) -> futures.Future[Any]:
        future = self._executor.submit(func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: futures.Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._executor.kill_workers()
        if ensure_ready or self._users > 1:
            self._executor = self._new_executor()

    def terminate(self) -> None:
        self._users = max(self._users - 1, 0)
        if self._users == 0:
            self._executor.shutdown()
            self.reset_batch_stats()
