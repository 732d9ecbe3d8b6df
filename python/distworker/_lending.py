"""A future's result as an argument of other tasks, which only read it."""

import copy
import weakref
from typing import Any

from . import _claims
from ._search import Pending, Search


class Lending:
    """What tasks have done with the result of one future, before the caller has asked for it."""

    _name_in_errors = "the result of a future"

    def __init__(self) -> None:
        # Stand-ins of the unfinished tasks that read the very object, on threads.
        self.readers: weakref.WeakSet[Pending] = weakref.WeakSet()
        self.is_changed = False
        # What the caller has been given, once it has.
        self.revealed: list[Any] = []

    def check_unchanged(self) -> None:
        if self.is_changed:
            raise ValueError(
                "a task that took this future has changed its result, which therefore is gone. "
                "Have that task return the changed object, and use its future"
            )

    def note_change(self) -> None:
        """No harm comes of a task's change if nobody else ever looks at the result."""
        if self.revealed:
            raise _claims.conflict(
                "the task has changed the result of a future, which the caller had been given "
                "without that change"
            )
        self.is_changed = True

    def reveal(self, value: Any) -> Any:
        """The caller's own object, which it may change while the readers are unfinished."""
        if not self.revealed:
            self.check_unchanged()
            self.revealed.append(_copy_of(value) if self.readers else value)
        return self.revealed[0]


def _copy_of(value: Any) -> Any:
    """What cannot be copied, such as a lock or a file, is shared."""
    objects = Search(enters_code=False).visit(value).seen
    shared = {key: it for key, it in objects.items() if not _is_copyable(type(it))}
    try:
        return copy.deepcopy(value, shared)
    except Exception:  # noqa: BLE001 - copying runs any code
        return value


def _is_copyable(kind: type) -> bool:
    """The copy of an object with a finalizer would close what the original still uses."""
    return not Search.is_opaque(kind) and not hasattr(kind, "__del__")
