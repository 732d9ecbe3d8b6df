"""The exceptions of the package, and which of them each `DistStatus` becomes.

Each gives its public module as its own, which is the name that tracebacks and pickles carry.
"""

from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool


class Error(RuntimeError):
    """A failure that the engine reports, and that no built-in exception describes."""

    __module__ = "distworker"


class TaskFailed(Error):
    """A task failed without a Python exception, as a native function does."""

    __module__ = "distworker"


class WorkerDied(Error, BrokenProcessPool):
    """A child process died or could not start. The worker stays usable."""

    __module__ = "distworker"


class ActorDied(WorkerDied):
    """The object of an actor is gone: its child has died, or it could not be made."""

    __module__ = "distworker"


class TaskTimeout(Error):
    """A task ran longer than its `timeout_ms`, or a child took too long to start.

    It is no `TimeoutError`, which says that a wait has run out and may be tried again.
    """

    __module__ = "distworker"


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a child: the text of its traceback there."""

    __module__ = "distworker"


class Served(SystemExit):
    """This MPI rank has served rank 0, which is done. Uncaught, it exits with status 0."""

    __module__ = "distworker"


_DIST_SERVED = 12
_BY_STATUS: dict[int, type[Exception]] = {
    1: ValueError,
    2: MemoryError,
    3: TaskFailed,
    4: WorkerDied,
    5: TaskTimeout,
    6: CancelledError,
    7: TimeoutError,
    8: OSError,
    9: NotImplementedError,
}


def from_status(status: int, message: str) -> BaseException:
    """The exception for a `DistStatus` and the text of `dist_last_error`."""
    return Served() if status == _DIST_SERVED else _BY_STATUS.get(status, Error)(message)
