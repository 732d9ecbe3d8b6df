"""Which unfinished tasks have been given which mutable objects.

The engine orders tasks by the bytes of arrays, and knows nothing of a list or a model. A task gets a
copy of such an object, and what it changes is written back. That equals a plain call unless a later
task has read the object first. This module notices that *conflict*, so that the tasks can fail.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ._code import Slot
from ._states import Watch

T = TypeVar("T")

ADVICE = (
    "Only arrays order tasks. Wait for the result of the task that changes the object before it is "
    "used again, or give each task a copy of its own, or keep the object in an actor."
)


@dataclass(slots=True)
class Record:
    """What has happened to one object while some claim has held it. Times are from `now`."""

    # It keeps the id from being used again.
    value: Any
    num_claims: int = 0
    # The threads' tasks that use the object itself on purpose, and those that are using it now.
    num_sharers: int = 0
    num_running: int = 0
    # For `_ordering.py`, the address of its token or 0; and those of the tokens of the unfinished
    # tasks that change it, or an object that holds it, each with their number.
    address: int = 0
    writers: dict[int, int] = field(default_factory=dict)
    # The serial of the last task, in submit order, that has read a copy.
    last_reader: int = 0
    # The serial of the last task that has changed it, and when.
    writer: int = 0
    written_at: int = 0
    # The serial of the first task whose change has met a conflict, and when the last one has.
    loser: int = 0
    lost_at: int = 0


now = itertools.count(1).__next__
# By the ids of the objects.
records: dict[int, Record] = {}
# The claims whose objects are being copied, and so are not known yet.
_opening: set["Claim"] = set()
# Reentrant, since the garbage collector may end a claim anywhere.
_lock = threading.RLock()


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    records.clear()
    _opening.clear()


os.register_at_fork(after_in_child=_forget_parent)


def locked() -> AbstractContextManager[object]:
    """Lets no other thread write an object back, or begin to read one."""
    return _lock


def name_of(value: object) -> str:
    if isinstance(value, Slot):
        return value.describe()
    return str(getattr(type(value), "_name_in_errors", f"a {type(value).__qualname__}"))


def conflict(text: str) -> ValueError:
    error = ValueError(text)
    error.add_note(ADVICE)
    return error


class Claim:
    """One task's hold on the mutable objects of its call, from `submit` until it is settled."""

    def __init__(self) -> None:
        self.serial = now()
        self.held: dict[int, Record] = {}
        # The ids of the objects that were written back while it was opening.
        self.missed: set[int] = set()
        self._read: list[Record] = []
        self._shared: list[Record] = []

    def hold(self, objects: dict[int, Any]) -> None:
        with _lock:
            for key in objects.keys() - self.held.keys():
                record = self.held[key] = records.get(key) or Record(objects[key])
                record.num_claims += 1
                records[key] = record

    def share(self, keys: Iterable[int]) -> None:
        """Has later thread tasks use these objects themselves, as this one does."""
        with _lock:
            self._shared = [self.held[key] for key in keys]
            for record in self._shared:
                record.num_sharers += 1

    def note_read(self, keys: Iterable[int]) -> None:
        """The task runs on the copies that it has of these objects."""
        with _lock:
            read = list(map(self.held.__getitem__, keys))
            self._read += read
            for record in [it for it in read if it.last_reader < self.serial]:
                record.last_reader = self.serial

    def check_write(self, objects: Iterable[Any]) -> None:
        """Raises if a later task has read one of these objects without this task's change."""
        late = [it for it in map(self._record_of, objects) if it.last_reader > self.serial]
        for record in late:
            record.loser, record.lost_at = (min(record.loser or self.serial, self.serial), now())
        if late:
            raise conflict(
                f"the task has changed {name_of(late[0].value)}, which a later task had been given "
                "without that change"
            )

    def check_unchanged(self, watch: Watch, objects: Iterable[Any]) -> set[int]:
        """Raises if one of these objects has changed under `watch`. Gives the ids of all that have."""
        outdated = {id(it.value) for it in watch.changes() if not it.is_cache}
        for value in (it for it in objects if id(it) in outdated):
            raise conflict(
                f"the task has changed {name_of(value)}, which has also been changed elsewhere "
                "since `submit`"
            )
        return outdated

    def note_written(self, objects: Iterable[Any]) -> None:
        for record in map(self._record_of, objects):
            record.writer, record.written_at = self.serial, now()
            for claim in list(_opening):
                claim.missed.add(id(record.value))

    def _record_of(self, value: object) -> Record:
        return self.held[id(value)]

    def settle(self, changes: list[bytes] | None) -> None:
        """The native module calls this at the task's end, and fails the task if it raises.

        `changes` are what children have sent back, or None if the task has failed.
        """
        try:
            if changes is not None:
                self._check_read()
                self.write_back(changes)
        finally:
            self.release()

    def _check_read(self) -> None:
        for record in self._read:
            if record.loser < self.serial < record.lost_at:
                raise conflict(
                    f"the task was given {name_of(record.value)} without the change that an "
                    "earlier task has made to it"
                )

    def write_back(self, changes: list[bytes]) -> None:
        """Only a child's task has any."""

    def release(self) -> None:
        with _lock:
            held, shared, self.held, self._shared, self._read = (
                self.held,
                self._shared,
                {},
                [],
                [],
            )
            for record in shared:
                record.num_sharers -= 1
            for key, record in held.items():
                record.num_claims -= 1
                if not record.num_claims and records.get(key) is record:
                    del records[key]

    def __del__(self) -> None:
        """The engine may have refused the task."""
        if self.held:
            self.release()


C = TypeVar("C", bound=Claim)


def opened(kind: type[C], copy: Callable[[C], tuple[T, Iterable[int]]]) -> tuple[T, C | None]:
    """Runs `copy`, again if another thread has meanwhile written back an object that it copies.

    `copy` holds the objects, and gives its outcome and the ids of those that it has copied.
    """
    while True:
        claim = kind()
        _opening.add(claim)
        try:
            outcome, copied = copy(claim)
        finally:
            with _lock:
                _opening.discard(claim)
        if not claim.missed or claim.missed.isdisjoint(copied):
            return outcome, claim if claim.held else None
        claim.release()
