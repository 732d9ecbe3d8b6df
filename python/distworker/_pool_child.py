"""Makes an `Executor`'s children look and end like those of `multiprocessing`.

That module has no public way to say that a process is one of its own, so this file sets what its
`Process._bootstrap` does.
"""

import atexit
import fcntl
import itertools
import logging
import multiprocessing.context
import multiprocessing.process
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

from . import _copying, _native, _pickling, _pool_globals
from ._context import context

_process: Any = multiprocessing.process
_util: Any = multiprocessing.util
_tracker: Any = multiprocessing.resource_tracker._resource_tracker


@dataclass
class _Inherited:
    """A descriptor that a spawned child has from its start."""

    number: int

    def detach(self) -> int:
        # A number of its own, since the object that it goes to will close it.
        return os.dup(self.number)


class _Spawning:
    """Stands for the `Popen` through which queues, locks and pipes pickle themselves for a new child."""

    DupFd = _Inherited

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        # Without close-on-exec, and above the numbers that the engine gives its own.
        self.descriptors.append(fcntl.fcntl(descriptor, fcntl.F_DUPFD, 16))
        return self.descriptors[-1]


@dataclass
class Plan:
    """What each child of one pool is told."""

    start_method: str
    # For each worker, the name and the numbers of a `multiprocessing.Process`.
    identities: list[tuple[str, tuple[int, ...]]]
    parent: tuple[str, int]
    authkey: bytes
    # The initializer and its arguments; for a spawned child, their pickle.
    call: tuple[Any, ...] | bytes
    # A byte of the arena, which a child sets if it may not open its host's descriptors.
    flag_address: int
    # For a spawned child, the descriptors that it inherits. The first leads to the resource tracker.
    descriptors: list[int]


@contextmanager
def planning(
    mp_context: BaseContext,
    count: int,
    call: tuple[Any, ...],
    heritage: _pickling.Heritage,
    flag_address: int,
) -> Iterator[Plan]:
    """The plan for `count` children that are started in the block."""
    method, current, spawning = (
        mp_context.get_start_method(),
        _process.current_process(),
        _Spawning(),
    )
    processes = [mp_context.Process() for _ in range(count)]  # type: ignore[attr-defined]
    identities = [(it.name, it._identity) for it in processes]
    parent = current.name, os.getpid()
    plan = Plan(
        method,
        identities,
        parent,
        bytes(current.authkey),
        call,
        flag_address,
        spawning.descriptors,
    )
    try:
        if method != "fork":
            spawning.duplicate_for_child(_tracker.getfd())
            multiprocessing.context.set_spawning_popen(spawning)  # type: ignore[arg-type]
            try:
                plan.call = _copying.Pickler(heritage, is_in_band=True).dumps(call)
            finally:
                multiprocessing.context.set_spawning_popen(None)
        yield plan
    finally:
        for descriptor in spawning.descriptors:
            os.close(descriptor)


def _take_identity(plan: Plan) -> None:
    process = multiprocessing.get_context(plan.start_method).Process()  # type: ignore[attr-defined]
    process.name, process._identity = plan.identities[context().worker_index]
    process.authkey, process.daemon = plan.authkey, False
    multiprocessing.set_start_method(plan.start_method, force=True)
    # A child ends with its host, so the pipe that would tell it of that end stays open.
    sentinel, _ = os.pipe()
    _process._parent_process = _process._ParentProcess(*plan.parent, sentinel)
    _process._current_process, _process._process_counter = process, itertools.count(1)
    _util._close_stdin()
    # The thread that has forked may be a daemon, and new threads would take after it.
    main: Any = threading.current_thread()
    main.name, main._daemonic = "MainThread", False


def start(plan: Plan) -> None:
    """The initializer of the pool's worker."""
    _take_identity(plan)
    _copying.forget_parent()
    _pickling.wrap_result = _copying.wrap_result
    if plan.descriptors:
        _tracker._fd = plan.descriptors[0]
        for descriptor in plan.descriptors:
            os.set_inheritable(descriptor, False)
    else:
        atexit._clear()
    try:
        initializer: Callable[..., object] | None
        initializer, *args = (
            pickle.loads(plan.call) if isinstance(plan.call, bytes) else plan.call
        )
        for descriptor in plan.descriptors[1:]:
            os.close(descriptor)
        with _pool_globals.initializing([initializer, *args]):
            if initializer is not None:
                initializer(*args)
    except BaseException:
        logging.getLogger("concurrent.futures").critical(
            "Exception in initializer:", exc_info=True
        )
        # The log may go through a queue, whose thread has to send it.
        _util._exit_function()
        raise
    if not os.access(f"/proc/{plan.parent[1]}/cwd", os.F_OK, effective_ids=True):
        flag: Any = _native.borrow_memory(plan.flag_address, 1)
        memoryview(flag)[0] = 1


def finish() -> None:
    """Waits for the threads that tasks have started, and runs the exit handlers."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
