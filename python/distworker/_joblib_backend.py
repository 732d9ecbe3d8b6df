"""joblib's backend interface on an `Executor`."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent import futures
from typing import Any

import joblib
import threadpoolctl
from joblib._parallel_backends import (
    AutoBatchingMixin,
    FallbackToBackend,
    SequentialBackend,
)
from joblib.parallel import ParallelBackendBase

from ._copying import CopyingPacker
from ._executor import Executor
from ._pickling import Heritage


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
        worker._packer = executor._packer = CopyingPacker(worker._core, Heritage())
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
