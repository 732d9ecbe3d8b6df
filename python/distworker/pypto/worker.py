"""PyPTO's module `worker`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

from .. import _native, _worker
from .._native import DistSubmitResult
from ._arguments import ChipStorageTaskArgs
from ._callables import ChipCallable
from ._chips import run_callable, run_payload
from ._forwarding import Forwarded
from ._root import find_root
from ._values import WorkerPayload, WorkerType

__all__ = ["Task", "Worker"]

_SETTINGS = frozenset(inspect.signature(_worker.Worker.__init__).parameters) - {"self"}
_NOT_STARTED = "the Worker is not initialized; call init() first"


@dataclass
class Task:
    """What a worker of level 3 or above runs: `orch(worker, args)`, which submits."""

    orch: Callable[["Worker", Any], object]
    args: Any = None


# A registered function as a sub worker calls it, and as a worker of the level below does.
_Calls: TypeAlias = tuple[Callable[[], None], Callable[[Any], None]]


def _calls_of(function: Callable[..., object], all_calls: list[_Calls]) -> _Calls:
    """PyPTO ignores what a function returns, so that need not be picklable."""

    def call() -> None:
        function()

    def orchestrate(args: Any) -> None:
        function(Worker._around(_worker.current_worker(), all_calls), args)

    named: Any = function
    while isinstance(named, partial):
        named = named.func
    call.__qualname__ = str(getattr(named, "__qualname__", type(named).__qualname__))
    orchestrate.__qualname__ = call.__qualname__
    return call, orchestrate


def _run_on_chips(worker: "Worker", forwarded: Forwarded) -> None:
    callable, lists = forwarded.rebuild()
    payload = replace(forwarded.payload, callable=callable.buffer_ptr(), args=lists[0].__ptr__())
    worker.submit(WorkerType.CHIP, payload, args_list=[it.__ptr__() for it in lists])


@contextmanager
def _scope(ledger: _native.Ledger) -> Iterator[None]:
    ledger.scope_begin()
    try:
        yield
    finally:
        ledger.scope_end()


class Worker:
    """One chip in this process (level 2), or a process for each chip and sub worker (level 3).

    At levels 4 to 6 each host has those. On an MPI rank other than the first, `init` serves, and
    then raises `distworker.Served`.

    The settings are `platform`, `runtime`, `device_id` at level 2, `device_ids` and
    `num_sub_workers` at level 3, and any keyword of `distworker.Worker`. Others are ignored.
    """

    def __init__(self, level: int, **config: Any) -> None:
        self.level = level
        self._config = config
        self._functions: list[_Calls] = []
        # From `init` on: those, and from level 4 on then `_run_on_chips`.
        self._all_calls: list[_Calls] = []
        self._worker: _worker.Worker | None = None
        # From level 3 on, from `init` to `close`.
        self._ledger: _native.Ledger | None = None

    @staticmethod
    def _around(worker: _worker.Worker, functions: list[_Calls]) -> "Worker":
        """The worker that a `DIST` task is given. It has one ledger, which outlives the task."""
        known: Worker | None = vars(worker).get("_pypto")
        if known is None:
            made = Worker(worker._core.level)
            made._worker, made._functions = worker, functions[:-1]
            made._ledger = _native.Ledger(worker, tuple(functions))
            known = vars(worker).setdefault("_pypto", made)
        return known

    def register(self, fn: Callable[..., object]) -> int:
        """Gives the `callable_id` by which sub workers call `fn()`.

        A task of type `DIST` calls `fn(worker, payload.args)`, with a worker of the level below.
        """
        if self._worker:
            raise RuntimeError("register() must be called before init()")
        if not callable(fn):
            raise TypeError(f"a task's function must be callable, not {type(fn).__name__}")
        self._functions.append(_calls_of(fn, self._all_calls))
        return len(self._functions) - 1

    def _settings(self) -> dict[str, Any]:
        settings = {name: value for name, value in self._config.items() if name in _SETTINGS}
        if self.level == 2:
            settings.update(device_ids=[self._config.get("device_id", 0)], num_sub_workers=0)
        elif not (settings.get("device_ids") or settings.get("num_devices")):
            settings.update(platform=None, runtime=None)
            if self.level == 3:
                settings["num_threads"] = 1
        if settings.get("platform") not in (None, "cpu"):
            settings["pto_root"] = settings.get("pto_root") or find_root()
            # Only the chips of platform `cpu` use threads, and `DIST` tasks.
            settings.setdefault("num_threads", 1 if self.level < 4 else None)
        return settings

    def init(self) -> None:
        """Forks the children and binds the devices. It raises if one cannot start."""
        if self._worker:
            raise RuntimeError("the Worker is already initialized")
        if self.level not in range(2, 7):
            raise ValueError(f"`level` is {self.level}; it must be from 2 to 6")
        worker = _worker.Worker(level=self.level, **self._settings())
        own = [_calls_of(_run_on_chips, self._all_calls)] if self.level > 3 else []
        self._all_calls[:] = self._functions + own
        for calls in self._all_calls:
            for call in calls:
                worker.register(call)
        self._worker = worker.__enter__()
        if self.level != 2:
            self._ledger = _native.Ledger(worker, tuple(self._all_calls))

    def run(
        self,
        task_or_payload: Task | ChipCallable | WorkerPayload,
        args: ChipStorageTaskArgs | None = None,
        **kwargs: Any,
    ) -> None:
        """Runs a `Task` from level 3 on, or a callable or a payload at level 2, and waits for it.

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
            raise TypeError(
                f"a level {self.level} worker runs a Task, not a {type(task).__name__}"
            )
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
            raise AssertionError("a graph needs level 3" if self._worker else _NOT_STARTED)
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
        if self.level > 3:
            count = len(self._functions)
            if worker_type == WorkerType.CHIP:
                forwarded: Any = Forwarded.of(payload, args_list)
                worker_type, args_list = WorkerType.DIST, None
                payload = WorkerPayload(args=forwarded, callable_id=count)
            elif (asked := payload.callable_id) >= count:
                raise ValueError(f"`callable_id` is {asked}, but {count} functions are registered")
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
        if self._worker and self._worker._core.is_inner:
            self._worker.close()
        worker, self._worker, self._ledger = self._worker, None, None
        if worker:
            worker.close(cancel=kind is not None)
