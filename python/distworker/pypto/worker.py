"""PyPTO's module `worker`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from .. import _native, _worker
from .._native import DistSubmitResult
from ._arguments import ChipStorageTaskArgs
from ._callables import ChipCallable
from ._chips import run_callable, run_payload
from ._install import find_root
from ._values import WorkerPayload, WorkerType

__all__ = ["Task", "Worker"]

_SETTINGS = frozenset(inspect.signature(_worker.Worker.__init__).parameters) - {"self"}
_NOT_STARTED = "the Worker is not initialized; call init() first"


@dataclass
class Task:
    """What a level 3 worker runs: `orch(worker, args)`, which submits."""

    orch: Callable[["Worker", Any], object]
    args: Any = None


def _without_result(function: Callable[[], object]) -> Callable[[], None]:
    """PyPTO ignores what a function returns, so that need not be picklable."""

    def call() -> None:
        function()

    named: Any = function
    while isinstance(named, partial):
        named = named.func
    call.__qualname__ = str(getattr(named, "__qualname__", type(named).__qualname__))
    return call


@contextmanager
def _scope(ledger: _native.Ledger) -> Iterator[None]:
    ledger.scope_begin()
    try:
        yield
    finally:
        ledger.scope_end()


class Worker:
    """One chip in this process (level 2), or a process for each chip and sub worker (level 3).

    The settings are `platform`, `runtime`, `device_id` at level 2, `device_ids` and
    `num_sub_workers` at level 3, and any keyword of `distworker.Worker`. Others are ignored.
    """

    def __init__(self, level: int, **config: Any) -> None:
        self.level = level
        self._config = config
        self._functions: list[Callable[[], None]] = []
        self._worker: _worker.Worker | None = None
        # At level 3, from `init` to `close`.
        self._ledger: _native.Ledger | None = None

    def register(self, fn: Callable[[], object]) -> int:
        """Gives the `callable_id` by which sub workers call `fn()`."""
        if self._worker:
            raise RuntimeError("register() must be called before init()")
        if not callable(fn):
            raise TypeError(f"a task's function must be callable, not {type(fn).__name__}")
        self._functions.append(_without_result(fn))
        return len(self._functions) - 1

    def _settings(self) -> dict[str, Any]:
        settings = {name: value for name, value in self._config.items() if name in _SETTINGS}
        if self.level == 2:
            settings.update(device_ids=[self._config.get("device_id", 0)], num_sub_workers=0)
        elif not (settings.get("device_ids") or settings.get("num_devices")):
            settings.update(platform=None, runtime=None, num_threads=1)
        if settings.get("platform") not in (None, "cpu"):
            settings["pto_root"] = settings.get("pto_root") or find_root()
            # Only the chips of platform `cpu` use threads.
            settings.setdefault("num_threads", 1)
        return settings

    def init(self) -> None:
        """Forks the children and binds the devices. It raises if one cannot start."""
        if self._worker:
            raise RuntimeError("the Worker is already initialized")
        if self.level not in (2, 3):
            raise ValueError(f"`level` is {self.level}, which is not supported; it must be 2 or 3")
        worker = _worker.Worker(level=self.level, **self._settings())
        functions = tuple(map(worker.register, self._functions))
        self._worker = worker.__enter__()
        if self.level == 3:
            self._ledger = _native.Ledger(worker, worker._core, functions)

    def run(
        self,
        task_or_payload: Task | ChipCallable | WorkerPayload,
        args: ChipStorageTaskArgs | None = None,
        **kwargs: Any,
    ) -> None:
        """Runs a `Task` at level 3, or a callable or a payload at level 2, and waits for it.

        It raises the first failure in submit order, and the worker stays usable.
        """
        worker = self._worker
        if not worker:
            raise AssertionError(_NOT_STARTED)
        work: Any = task_or_payload
        if self._ledger:
            self._orchestrate(worker, work)
        elif isinstance(work, WorkerPayload):
            run_payload(worker, work)
        else:
            run_callable(worker, work, args, **kwargs)

    def _orchestrate(self, worker: _worker.Worker, task: Task) -> None:
        if not hasattr(task, "orch"):
            raise TypeError(f"a level 3 worker runs a Task, not a {type(task).__name__}")
        try:
            task.orch(self, task.args)
            worker.drain()
        except BaseException as error:
            # The caller's tensors may not outlive the exception, so no task may either.
            with suppress(Exception):
                if not isinstance(error, Exception):
                    worker.cancel_all()
                worker.drain()
            raise

    def _level_3(self) -> _native.Ledger:
        if not self._ledger:
            raise AssertionError("only level 3 has a graph" if self._worker else _NOT_STARTED)
        return self._ledger

    def submit(
        self,
        worker_type: WorkerType,
        payload: WorkerPayload,
        inputs: Sequence[int] | None = None,
        outputs: Sequence[int] | None = None,
        args_list: Sequence[int] | None = None,
    ) -> DistSubmitResult:
        """Adds a task that follows the producers of `inputs`, and allocates `outputs` for it.

        Two or more addresses in `args_list` make a group, with one as each member's `args`.
        """
        if args_list is not None and len(args_list) < 2:
            args_list = None
        ledger = self._ledger or self._level_3()
        return ledger.submit(worker_type, payload, inputs, outputs, args_list)

    def scope(self) -> AbstractContextManager[None]:
        """Keeps every output until the block ends."""
        return _scope(self._level_3())

    def close(self) -> None:
        """Waits for the tasks and ends the children. The worker can then `init` again."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        worker, self._worker, self._ledger = self._worker, None, None
        if worker:
            worker.close(cancel=kind is not None)
