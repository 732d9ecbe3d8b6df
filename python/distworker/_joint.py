"""The variables that travel in one pickle with a call's arguments, and not each in its own.

Two pickles cannot share an object. So variables that hold the same mutable object as each other are
*linked*. A variable is *lent* if it holds one of the arguments' objects, or if the task changes it and
the submitting code reads it. A child has a lent variable only for that task, and sends its changes back.
"""

import sys
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from . import _code, _effects, _states
from ._code import Slot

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


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def read_by_submitter(function: FunctionType) -> Iterator[Slot]:
    """The globals that `function` visibly changes, and that the code which submits it reads.

    A global that only tasks use, such as a cache, is each child's own.
    """
    module, code = _code.module_of(function), function.__code__
    if module is None:
        return
    usage, variables = _code.usage_of(code), vars(module)
    written = _effects.effects_of(code).written.intersection(usage.globals)
    mutated = (it for it in written if _states.is_mutable(type(variables.get(it))))
    for name in usage.assigned_globals.union(mutated):
        frames = (it for it in _callers() if it.f_globals is variables and it.f_code is not code)
        if name in variables and any(
            name in _effects.effects_of(it.f_code).loaded for it in frames
        ):
            yield Slot(module, name)
