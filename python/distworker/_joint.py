"""The variables that travel in one pickle with a call's arguments, and not each in its own.

Two pickles cannot share an object. So variables that hold the same mutable object as each other are
*linked*. A variable is *lent* if it holds one of the arguments' objects or a random generator, or if
the task visibly changes it and the submitting code reads it. A child has a lent variable only for
that task, and sends its changes back.
"""

import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from . import _code, _effects, _states
from ._code import Variable

# The id of a variable's owner, and its name.
Key: TypeAlias = tuple[int, str | int]


class Joint(NamedTuple):
    lent: list[Key]
    linked: list[Key]


def join(arguments: dict[int, Any], variables: dict[Key, dict[int, Any]], lent: set[Key]) -> Joint:
    """Takes the mutable objects of each by their ids, and the variables that are `lent` anyway."""
    reached, rest = set(arguments), dict(variables)
    found = [key for key in rest if key in lent or not reached.isdisjoint(rest[key])]
    all_lent: list[Key] = []
    while found:
        all_lent += found
        reached.update(*map(rest.pop, found))
        found = [key for key in rest if not reached.isdisjoint(rest[key])]
    seen: set[int] = set()
    repeated: set[int] = set()
    for objects in rest.values():
        repeated |= seen.intersection(objects)
        seen.update(objects)
    return Joint(all_lent, [key for key in rest if not repeated.isdisjoint(rest[key])])


class Callers:
    """What the code that calls `submit`, and its callers, read.

    A variable that only tasks use, such as a cache, is each child's own. A change to one of these
    has to come back, or to be an error.
    """

    def __init__(self) -> None:
        frame: FrameType | None = sys._getframe()
        self._frames: list[tuple[CodeType, dict[str, Any]]] = []
        while frame is not None:
            if _code.is_users(sys.modules.get(frame.f_globals.get("__name__", ""))):
                self._frames.append((frame.f_code, frame.f_globals))
            frame = frame.f_back

    def read(self, owner: Any, name: str | int) -> bool:
        if not isinstance(owner, ModuleType | type):
            return False
        return any(
            name in (_effects.effects_of(code).loaded if space is vars(owner) else code.co_names)
            for code, space in self._frames
        )


def visibly_changed(functions: list[FunctionType], variables: Iterable[Variable]) -> list[Variable]:
    """Those of the variables that the functions' code assigns to, or whose objects it changes."""
    assigned, written, attributes = set[Key](), set[Key](), set[str]()
    for function in functions:
        module, effects = id(_code.module_of(function)), _effects.effects_of(function.__code__)
        usage = _code.usage_of(function.__code__)
        assigned.update((module, name) for name in usage.assigned_globals)
        written.update((module, name) for name in effects.written.intersection(usage.globals))
        attributes |= effects.assigned_attributes

    def is_changed(owner: Any, name: str | int, value: Any) -> bool:
        is_written = (id(owner), name) in written and _states.is_mutable(type(value))
        return is_written or (id(owner), name) in assigned or name in attributes

    return [it for it in variables if is_changed(*it)]
