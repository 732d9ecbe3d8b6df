"""A worker's start and end, however that comes: by `close`, by being dropped, or at exit."""

import atexit
import os
import signal
import sys
import threading
from concurrent import futures
from contextlib import suppress
from typing import Any

from . import _child, _hosts, _native, _pickling
from ._errors import Served
from ._future import finish_callbacks, has_callbacks


class Life:
    """The part of a `Worker` that outlives it, until its children have gone."""

    def __init__(self, core: _native.Core, children: list[tuple[int, int]]) -> None:
        self.core = core
        # The `DistWorkerType` and index of each.
        self.children = children
        self.spawner: _child.Spawner | None = None
        # Those of the workers below it, which its tasks in this process have asked for.
        self.inner_cores: list[_native.Core] = []
        # Whether the interpreter's exit waits for the tasks, and not only for `grace_ms`.
        self.holds_up_exit = False
        # Reentrant for signal handlers.
        self.lock = threading.RLock()
        _lives.add(self)

    def start(self, setup: _child.Setup) -> None:
        if _child.is_importing_main:
            raise RuntimeError(
                "a spawned child has started a worker while it imported the main module; "
                "put that code under `if __name__ == '__main__':`"
            )
        if self.spawner is not None:
            self.spawner.prepare(self.core, setup)
        if self.core.level > 3:
            self._start_hosts(setup)
        elif self.children and (self.spawner is not None or setup.initializer is not None):
            self._start_slowly(setup)
        else:
            self.core.init(setup)

    def _start_hosts(self, setup: _child.Setup) -> None:
        _pickling.of_hosts[self.core] = setup.heritage
        try:
            self.core.init(setup)
        except Served:
            self.end()
            raise
        except NotImplementedError as error:
            if "DISTWORKER_MPI_PLUGIN" in str(error) or "MPI plug-in" in str(error):
                error.add_note(_hosts.how_to_get_the_plugin())
            raise

    def _start_slowly(self, setup: _child.Setup) -> None:
        """Starts on another thread, so that this one can take Ctrl-C and kill the children."""
        started: futures.Future[None] = futures.Future()

        def start() -> None:
            try:
                self.core.init(setup)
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

    def wait(self) -> None:
        """Waits for the tasks, those that their callbacks submit included, and forgets nothing."""
        while tickets := [it for it in self.core.unsettled() if it._outcome(0) is None]:
            for ticket in reversed(tickets):
                ticket._outcome(None)

    def end(self, *, wait: bool = False, cancel: bool = False) -> None:
        """Closes the worker. With neither flag, its tasks have `grace_ms` to finish."""
        if not self.core.is_ours():
            return
        if self.core.is_inside():
            raise RuntimeError("a worker cannot be closed by one of its own tasks")
        try:
            if wait and not self.core.is_closed:
                self.wait()
        except BaseException:
            cancel = True
            raise
        finally:
            if cancel:
                self.core.cancel(None)
            with self.lock:
                self.core.close()
                _pickling.of_hosts.pop(self.core, None)
                for core in self.inner_cores:
                    core.close()
                    inner_workers.pop((self.core, core.level), None)
                if self.spawner is not None:
                    self.spawner.close()
            if cancel:
                _lives.discard(self)
        finish_callbacks(self.core)
        _lives.discard(self)

    def abandon(self) -> None:
        """Ends the worker once its tasks have ended, without waiting for them."""
        if self.core.is_ours() and not self.core.is_closed:
            if self.core.unsettled() or has_callbacks(self.core):
                threading.Thread(target=self._end_later, name="dw-close", daemon=True).start()
            else:
                self.end()
        self.core.failures.clear()

    def _end_later(self) -> None:
        # The exit may close the worker first.
        with suppress(RuntimeError):
            self.end(wait=True)
        self.core.failures.clear()


_lives: set[Life] = set()
# By the topmost core and their level, the workers that `current_worker` has made.
inner_workers: dict[tuple[_native.Core, int], Any] = {}


def life_of(core: _native.Core) -> Life | None:
    return next((life for life in list(_lives) if life.core is core), None)


@atexit.register
def _end_all() -> None:
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for life in list(_lives):
        try:
            life.end(wait=life.holds_up_exit and not is_interrupted, cancel=is_interrupted)
        except KeyboardInterrupt:
            is_interrupted = True
    _native.set_log_level(0)
