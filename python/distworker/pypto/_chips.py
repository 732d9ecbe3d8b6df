"""PTO callables on the chips of a `distworker.Worker`, and PyPTO's `ChipWorker` on top of that."""

import os
from collections.abc import Iterable
from typing import Any, TypeAlias

from .. import _native
from .._future import Future
from .._worker import Worker, current_worker
from ._arguments import ChipStorageTaskArgs
from ._callables import ChipCallable
from ._forwarding import Forwarded
from ._root import find_root
from ._values import CallConfig, WorkerPayload

_Path: TypeAlias = str | os.PathLike[str]


def probe(platform: str, runtime: str | None = None, pto_root: _Path | None = None) -> None:
    """Raises what `init` would if the platform's runtime is missing or too new.

    It loads that runtime into this process, but binds no device.
    """
    root = pto_root or find_root()
    _native.probe_platform({"platform": platform, "runtime": runtime, "pto_root": root})


def submit(
    worker: Worker,
    callable: ChipCallable,
    args: ChipStorageTaskArgs | None = None,
    config: CallConfig | None = None,
    *,
    worker_index: int | None = None,
    after: Future[Any] | Iterable[Future[Any]] | None = None,
    priority: int | None = None,
    timeout_ms: int | None = None,
    host_index: int | None = None,
) -> Future[None]:
    """Runs a PTO callable on a chip of `worker`, after the earlier tasks that use its tensors.

    The callable and the list are copied now. The options are those of `Worker.submit`.
    """
    if not isinstance(callable, ChipCallable):
        raise TypeError(f"a chip runs a ChipCallable, not a {type(callable).__name__}")
    if not isinstance(args, ChipStorageTaskArgs | None):
        raise TypeError(f"`args` must be a ChipStorageTaskArgs, not a {type(args).__name__}")
    config = config or CallConfig()
    payload = WorkerPayload(
        callable=callable.buffer_ptr(),
        args=0 if args is None else args.__ptr__(),
        block_dim=config.block_dim,
        aicpu_thread_num=config.aicpu_thread_num,
        enable_profiling=config.enable_profiling,
    )
    options: dict[str, Any] = {
        "worker_index": worker_index,
        "after": after,
        "priority": priority,
        "timeout_ms": timeout_ms,
        "host_index": host_index,
    }
    if not worker._core.is_started:
        worker.start()
    owners = [] if args is None else list(args._owners.values())
    if worker._core.level < 4:
        return _native.submit_to_chip(worker._core, payload, owners, options)
    # As for any task, a pin with no host is on the first.
    host = 0 if host_index is None and worker_index is not None else host_index
    inner = {"worker_index": worker_index, "timeout_ms": timeout_ms}
    outer: dict[str, Any] = {"after": after, "priority": priority, "host_index": host, "on": "dist"}
    return worker.submit(_on_a_host, Forwarded.of(payload, None, owners), inner, **outer)


def _on_a_host(forwarded: Forwarded, options: dict[str, Any]) -> None:
    (callable, (args,)), payload = forwarded.rebuild(), forwarded.payload
    config = CallConfig(payload.block_dim, payload.aicpu_thread_num, payload.enable_profiling)
    submit(current_worker(), callable, args, config, **options)


def run_payload(worker: Worker, payload: WorkerPayload) -> None:
    _native.submit_to_chip(worker._core, payload, [], {})
    worker.drain()


def run_callable(
    worker: Worker,
    callable: ChipCallable,
    args: ChipStorageTaskArgs | None,
    config: CallConfig | None = None,
    **kwargs: Any,
) -> None:
    """As in PyPTO, the keywords are written into `config`."""
    config = config or CallConfig()
    for name, value in kwargs.items():
        setattr(config, name, value)
    submit(worker, callable, args, config)
    worker.drain()


class _ChipWorker:
    """One device in this process, through a PTO host runtime that is named file by file."""

    def __init__(self) -> None:
        self._files: list[_Path] | None = None
        self._worker: Worker | None = None
        self._device_id = -1
        self._is_finalized = False

    def init(
        self,
        host_lib_path: _Path,
        aicpu_path: _Path,
        aicore_path: _Path,
        sim_context_lib_path: _Path | None = "",
    ) -> None:
        """Checks that the runtime loads. It cannot be changed later."""
        if self._is_finalized:
            raise RuntimeError("the ChipWorker has been finalized")
        if self._files:
            raise RuntimeError("the ChipWorker is already initialized")
        # The loader searches for a library that is named without a directory.
        libraries = [host_lib_path, *filter(None, [sim_context_lib_path])]
        host, *context = (os.path.abspath(it) if os.path.dirname(it) else it for it in libraries)
        files = [host, os.path.abspath(aicpu_path), os.path.abspath(aicore_path), *context]
        try:
            _native.probe_platform({"pto_files": files})
        except (NotImplementedError, OSError) as error:
            raise RuntimeError(str(error)) from None
        self._files = files

    def set_device(self, device_id: int) -> None:
        """Binds a device."""
        if not self._files:
            raise RuntimeError("the ChipWorker is not initialized; call init() first")
        if self._worker:
            raise RuntimeError("a device is already set; call reset_device() first")
        worker = Worker(level=2, num_threads=1, device_ids=[device_id], pto_files=self._files)
        self._worker, self._device_id = worker.__enter__(), device_id

    def reset_device(self) -> None:
        """Releases the device, if one is bound."""
        worker, self._worker, self._device_id = self._worker, None, -1
        if worker:
            worker.close()

    def finalize(self) -> None:
        """Releases the device and the runtime, for good."""
        self._files, self._is_finalized = None, True
        self.reset_device()

    def _bound(self) -> Worker:
        if not self._worker:
            raise RuntimeError("device not set; call set_device() first")
        return self._worker

    def run(
        self,
        callable: ChipCallable,
        args: ChipStorageTaskArgs | None,
        config: CallConfig | None = None,
        **kwargs: Any,
    ) -> None:
        """Runs a callable and waits for it. The keywords are fields of `config`."""
        run_callable(self._bound(), callable, args, config, **kwargs)

    def run_raw(
        self,
        callable: int,
        args: int,
        block_dim: int = 1,
        aicpu_thread_num: int = 3,
        enable_profiling: bool = False,
    ) -> None:
        """`run`, by addresses."""
        payload = WorkerPayload(callable=callable, args=args, block_dim=block_dim)
        payload.aicpu_thread_num, payload.enable_profiling = aicpu_thread_num, enable_profiling
        self._execute(payload)

    def _execute(self, payload: WorkerPayload) -> None:
        run_payload(self._bound(), payload)

    @property
    def device_id(self) -> int:
        """-1 if none is set."""
        return self._device_id

    @property
    def initialized(self) -> bool:
        return self._files is not None

    @property
    def device_set(self) -> bool:
        return self._worker is not None


class ChipWorker(_ChipWorker):
    """One device in this process: `init`, `set_device`, `run` any number of times, `finalize`."""

    def init(  # type: ignore[override]
        self,
        host_path: _Path,
        aicpu_path: _Path,
        aicore_path: _Path,
        sim_context_lib_path: _Path | None = "",
    ) -> None:
        """Checks that the runtime loads. It cannot be changed later."""
        super().init(host_path, aicpu_path, aicore_path, sim_context_lib_path)
