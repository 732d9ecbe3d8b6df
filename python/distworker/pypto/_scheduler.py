"""PyPTO's `DistWorker`: the engine's graph over workers that the caller provides."""

import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import TypeAlias

from .. import _native
from .._native import DistSubmitResult
from .._worker import Worker
from ._chips import _ChipWorker
from ._values import (
    DIST_CHIP_MAILBOX_SIZE,
    DistInputSpec,
    DistOutputSpec,
    WorkerPayload,
    WorkerType,
)

_MOST_ARGS_BYTES = DIST_CHIP_MAILBOX_SIZE - 64


class _Mailbox:
    def __init__(self, address: int, kind: WorkerType, pid: int | None, args_bytes: int) -> None:
        if operator.index(address) <= 0:
            raise ValueError(f"`mailbox_ptr` is {address}")
        self._fields = address, kind, pid or 0, args_bytes

    def shutdown(self) -> None:
        """Tells the child to leave. It does not wait."""
        _native.use_mailbox(None, self._fields)


class DistSubWorker(_Mailbox):
    """The child behind a sub worker's mailbox. Given its `pid`, its death fails its tasks."""

    def __init__(self, mailbox_ptr: int, *, pid: int | None = None) -> None:
        super().__init__(mailbox_ptr, WorkerType.SUB, pid, 0)


class DistChipProcess(_Mailbox):
    """The child behind a chip's mailbox. Given its `pid`, its death fails its tasks."""

    def __init__(self, mailbox_ptr: int, args_size: int, *, pid: int | None = None) -> None:
        if not 0 <= operator.index(args_size) <= _MOST_ARGS_BYTES:
            raise ValueError(f"`args_size` is {args_size}; the limit is {_MOST_ARGS_BYTES}")
        # To the C API, 0 means the default.
        super().__init__(mailbox_ptr, WorkerType.CHIP, pid, args_size or 1)


_Lower: TypeAlias = "_ChipWorker | DistWorker"
# The workers in this process that serve as chips, by the key that the engine knows.
_executors: "weakref.WeakValueDictionary[int, _Lower]" = weakref.WeakValueDictionary()
_keys = itertools.count()


def _dispatch(
    key: int, callable: int, args: int, blocks: int, threads: int, profiling: bool, function: int
) -> None:
    kind = WorkerType.CHIP if callable else WorkerType.SUB
    payload = WorkerPayload(-1, kind, callable, args, blocks, threads, profiling, function)
    _executors[key]._execute(payload)


class DistWorker:
    """A task graph. Add workers, `init`, then `submit` and `drain`."""

    def __init__(self, level: int) -> None:
        self._level = operator.index(level)
        self._members: list[_Mailbox | _Lower] = []
        self._running: tuple[Worker, _native.Ledger] | None = None

    def _add(self, worker: "_Mailbox | _Lower", kind: type) -> None:
        if not isinstance(worker, kind):
            raise TypeError(f"a {type(worker).__name__} is no {kind.__name__}")
        if self._running:
            raise RuntimeError("a worker cannot be added after init()")
        if worker in self._members:
            raise ValueError("that worker has been added already")
        self._members.append(worker)

    def add_sub_worker(self, worker: DistSubWorker) -> None:
        self._add(worker, DistSubWorker)

    def add_chip_process(self, worker: DistChipProcess) -> None:
        self._add(worker, DistChipProcess)

    def add_chip_worker_native(self, worker: _ChipWorker) -> None:
        self._add(worker, _ChipWorker)

    def add_chip_worker(self, worker: "DistWorker") -> None:
        """Adds a worker of a lower level as a chip.

        It runs each payload on a chip of its own, or one with no `callable` on a sub worker.
        """
        if isinstance(worker, DistWorker) and worker._contains(self):
            raise ValueError("a DistWorker cannot be one of its own workers")
        self._add(worker, DistWorker)

    def _contains(self, other: "DistWorker") -> bool:
        lower = (it for it in self._members if isinstance(it, DistWorker))
        return self is other or any(it._contains(other) for it in lower)

    def init(self) -> None:
        if self._running:
            raise RuntimeError("the DistWorker is already initialized")
        worker = Worker(num_threads=1)
        for member in self._members:
            if isinstance(member, _Mailbox):
                _native.use_mailbox(worker._core, member._fields)
            else:
                _executors[key := next(_keys)] = member
                _native.add_executor(worker._core, _dispatch, key)
        self._running = worker.__enter__(), _native.Ledger(worker, None)

    def _started(self) -> tuple[Worker, _native.Ledger]:
        if not self._running:
            raise RuntimeError("the DistWorker is not initialized; call init() first")
        return self._running

    def _submit(
        self,
        worker_type: WorkerType,
        payload: WorkerPayload,
        inputs: Iterable[DistInputSpec],
        outputs: Iterable[DistOutputSpec],
        args_list: list[int] | None,
    ) -> DistSubmitResult:
        addresses, sizes = [it.base_ptr for it in inputs], [it.size for it in outputs]
        return self._started()[1].submit(worker_type, payload, addresses, sizes, args_list)

    def submit(
        self,
        worker_type: WorkerType,
        payload: WorkerPayload,
        inputs: Iterable[DistInputSpec] = (),
        outputs: Iterable[DistOutputSpec] = (),
    ) -> DistSubmitResult:
        """Adds a task. What the payload points to must stay valid until it has ended."""
        return self._submit(worker_type, payload, inputs, outputs, None)

    def submit_group(
        self,
        worker_type: WorkerType,
        payload: WorkerPayload,
        args_list: Iterable[int],
        inputs: Iterable[DistInputSpec] = (),
        outputs: Iterable[DistOutputSpec] = (),
    ) -> DistSubmitResult:
        """Adds one task that holds a worker for each of `args_list`."""
        if not (members := list(args_list)):
            raise ValueError("`args_list` is empty")
        return self._submit(worker_type, payload, inputs, outputs, members)

    def _execute(self, payload: WorkerPayload) -> None:
        self.submit(payload.worker_type, payload)
        self.drain()

    def scope_begin(self) -> None:
        """Keeps every output until the matching `scope_end`."""
        self._started()[1].scope_begin()

    def scope_end(self) -> None:
        self._started()[1].scope_end()

    def drain(self) -> None:
        """Waits for all that has been submitted, and raises the first failure."""
        if self._running:
            self._running[0].drain()

    def close(self) -> None:
        """Waits for the tasks and ends the graph. The caller shuts the children down."""
        running, self._running = self._running, None
        if running:
            running[0].close()

    @property
    def level(self) -> int:
        return self._level

    @property
    def idle(self) -> bool:
        """Whether every task has ended."""
        return not (self._running and self._running[0]._core.unsettled())
