"""What a running task can ask about itself."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from . import _native

Place: TypeAlias = Literal["chip", "sub", "thread"]
# The values of `DistWorkerType`.
WORKER_TYPES: dict[Place, int] = {"chip": 0, "sub": 1, "thread": 3}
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


def _call() -> tuple[int, int, int, int, int, bool]:
    call = _native.describe_call()
    if call is None:
        raise RuntimeError("this thread is not running a task")
    return call


def context() -> TaskContext:
    """Where the calling task runs, and its place in its group."""
    worker_type, index, device, rank, size, _ = _call()
    return TaskContext(_PLACES[worker_type], index, device if device >= 0 else None, rank, size)


def rank_and_size() -> tuple[int, int]:
    return _call()[3:5]


def should_stop() -> bool:
    """Whether the calling task has been cancelled or has timed out. A thread cannot be killed."""
    return _call()[-1]
