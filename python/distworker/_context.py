"""What a running task can ask about itself."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from . import _native

Place: TypeAlias = Literal["chip", "sub", "thread", "dist"]
# The values of `DistWorkerType`.
WORKER_TYPES: dict[Place, int] = {"chip": 0, "sub": 1, "dist": 2, "thread": 3}
_PLACES = {number: place for place, number in WORKER_TYPES.items()}


@dataclass(frozen=True, slots=True)
class TaskContext:
    """Where a task or an initializer runs."""

    on: Place
    worker_index: int
    device_id: int | None
    """The device of the chip; None elsewhere."""
    rank: int
    group_size: int
    host_index: int = 0
    """Among all the hosts of the topmost worker."""


def _call() -> tuple[int, int, int, int, int, int, bool]:
    call = _native.describe_call()
    if call is None:
        raise RuntimeError("this thread is not running a task")
    return call


def context() -> TaskContext:
    """Where the calling task runs, and its place in its group."""
    worker_type, index, device, rank, size, host, _ = _call()
    device_id = device if device >= 0 else None
    return TaskContext(_PLACES[worker_type], index, device_id, rank, size, host)


def rank_and_size() -> tuple[int, int]:
    return _call()[3:5]


def should_stop() -> bool:
    """Whether the calling task has been cancelled or has timed out. A thread cannot be killed."""
    return _call()[-1]
