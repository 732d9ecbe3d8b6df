"""A task runtime: it orders tasks by the bytes they use, and runs them in processes and threads."""

from ._errors import Error, TaskFailed, TaskTimeout, WorkerDied
from ._native import VERSION as _VERSION
from ._worker import Worker

__version__ = f"{_VERSION // 1000000}.{_VERSION // 1000 % 1000}.{_VERSION % 1000}"
__all__ = [
    "Error",
    "TaskFailed",
    "TaskTimeout",
    "Worker",
    "WorkerDied",
]
