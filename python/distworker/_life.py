"""A worker's start and end, however that comes: by `close`, by being dropped, or at exit."""

import atexit
import os
import signal
import sys
import threading
from concurrent import futures
from contextlib import suppress
from typing import Any

from . import _child, _hosts, _logging, _native, _pickling, _unpacking
from ._errors import Served
from ._functions import Packer
from ._future import await_callbacks, finish_callbacks, has_callbacks

UNFINISHED = "the last tasks were cancelled, since they waited for events that nobody completed"


class Life:
    """The part of a `Worker` that outlives it, until its children have gone."""

    def __init__(self, core: _native.Core, children: list[tuple[int, int]]) -> None:
        self.core = core
        # The `DistWorkerType` and index of each.
        self.children = children
        self.spawner: _child.Spawner | None = None
        # Those of the workers below it, which its tasks in this process have asked for.
        self.inner_cores: list[_native.Core] = []
        self.replaces_children = False
        # Whether its children may take any time to end, as an executor's may.
        self.ends_slowly = False
        # Reentrant for signal handlers.
        self.lock = threading.RLock()
        _lives.add(self)

    def start(self, setup: _child.Setup, packer: Packer) -> None:
        if _child.is_importing_main:
            raise RuntimeError(
                "a spawned child has started a worker while it imported the main module; "
                "put that code under `if __name__ == '__main__':`"
            )
        with _child.providing(setup, self.core, packer, self.spawner if self.children else None):
            if self.core.level > 3:
                self._start_hosts(setup)
            elif self.children and (self.spawner is not None or setup.initializer is not None):
                self._start_slowly()
            else:
                self.core.init()

    def _start_hosts(self, setup: _child.Setup) -> None:
        _pickling.of_hosts[self.core.handle()] = setup.heritage
        _unpacking.submitted_here.add(self.core.handle())
        try:
            self.core.init()
        except Served:
            self.end()
            raise
        except NotImplementedError as error:
            if "DISTWORKER_MPI_PLUGIN" in str(error) or "MPI plug-in" in str(error):
                error.add_note(_hosts.how_to_get_the_plugin())
            raise

    def _start_slowly(self) -> None:
        """Starts on another thread, so that this one can take Ctrl-C and kill the children."""
        started: futures.Future[None] = futures.Future()

        def start() -> None:
            try:
                self.core.init()
                started.set_result(None)
            except BaseException as error:  # noqa: BLE001 - raised again by `result`
                started.set_exception(error)

        threading.Thread(target=start, name="dw-start", daemon=True).start()
        try:
            started.result()
        finally:
            while not started.done():
                for pid in filter(None, (self.core.child_pid(*it) for it in self.children)):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                futures.wait([started], 0.01)

    def wait(self) -> bool:
        """Waits for the tasks, and forgets nothing. False if the rest wait for events in vain."""
        while self.core.is_started and not self.core.is_closed:
            if not self.core.finish():
                # It also gives up when another thread begins to close the worker.
                with self.lock:
                    return self.core.is_closed
            # Callbacks may submit more.
            await_callbacks(self.core)
            if not self.core.unsettled():
                break
        return True

    def end(self, *, wait: bool = False, cancel: bool = False) -> bool:
        """Closes the worker. False if it has waited, and had to give tasks up."""
        if not self.core.is_ours():
            return True
        if self.core.is_inside():
            raise RuntimeError("a worker cannot be closed by one of its own tasks")
        has_finished = False
        try:
            has_finished = not wait or self.wait()
        finally:
            if cancel or not has_finished:
                self.core.cancel(None)
            self._close()
            if cancel or not has_finished:
                _lives.discard(self)
        finish_callbacks(self.core)
        _lives.discard(self)
        return has_finished

    def _close(self) -> None:
        with self.lock:
            was_open, handle = not self.core.is_closed, self.core.handle()
            self.core.close()
            if was_open and handle in _pickling.of_hosts:
                del _pickling.of_hosts[handle]
                _unpacking.submitted_here.discard(handle)
                _unpacking.known_functions.clear()
            for core in self.inner_cores:
                core.close()
                inner_workers.pop((handle, core.level), None)

    def abandon(self) -> None:
        """Ends the worker once its tasks have ended, without waiting for them."""
        if self.core.is_ours() and not self.core.is_closed:
            if (
                self.core.unsettled()
                or has_callbacks(self.core)
                or (self.ends_slowly and self.core.is_started)
            ):
                threading.Thread(target=self._end_later, name="dw-close", daemon=True).start()
            else:
                self.end()
        self.core.take_failures()

    def _end_later(self) -> None:
        # The exit may close the worker first.
        with suppress(RuntimeError):
            if not self.end(wait=True):
                _logging.LOGGER.error(UNFINISHED)
        self.core.take_failures()


_lives: set[Life] = set()
# By the handle of the topmost worker and their level, the workers that `current_worker` has made.
inner_workers: dict[tuple[int, int], Any] = {}


def life_of(handle: int) -> Life | None:
    return next((life for life in list(_lives) if life.core.handle() == handle), None)


@atexit.register
def _end_all() -> None:
    """A normal exit finishes what was submitted. One that an exception has caused cancels it."""
    # At a prompt, the last exception is one that the user has gone on from.
    is_unwinding = getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1")
    is_interrupted = is_unwinding and isinstance(sys.last_value, KeyboardInterrupt)
    for life in [it for it in _lives if it.core.is_ours()]:
        cancels = is_interrupted or is_unwinding
        try:
            if not life.end(wait=not cancels, cancel=cancels):
                _logging.LOGGER.error(UNFINISHED)
            if (unreported := life.core.take_failures()[1]) is not None and not cancels:
                error = unreported.exception()
                _logging.LOGGER.error("a task has failed, and nobody was told", exc_info=error)
        except KeyboardInterrupt:
            is_interrupted = True
    _native.set_log_level(0)
