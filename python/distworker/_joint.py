"""The variables that travel in one pickle with a call's arguments, and not each in its own.

Two pickles cannot share an object. So variables that hold the same mutable object as each other are
*linked*. A variable is *lent* if it holds one of the arguments' objects or a random generator, or if
the task visibly changes it and its child may not *keep* that change. A child has a lent variable
only for that task, and sends its changes back.
"""

import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple, TypeAlias

from . import _caching, _code, _effects, _states
from ._code import Variable

# The id of a variable's owner, and its name.
Key: TypeAlias = tuple[int, str | int]
# Code and its globals.
_Frame: TypeAlias = tuple[CodeType, dict[str, Any]]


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


def _nested(code: CodeType) -> Iterator[CodeType]:
    for inner in (it for it in code.co_consts if isinstance(it, CodeType)):
        yield inner
        yield from _nested(inner)


def _definitions(frames: list[_Frame]) -> dict[str, list[_Frame]]:
    """By the name that calls it, the user's code, including what `frames` have yet to define."""
    found: dict[str, list[_Frame]] = defaultdict(list)
    for code, space in frames:
        for inner in _nested(code):
            path = inner.co_qualname.split(".")
            found[path[-2] if path[1:] and path[-1] == "__init__" else path[-1]] += [(inner, space)]
    for module in filter(_code.is_users, list(sys.modules.values())):
        for name, value in list(vars(module).items()):
            is_class = issubclass(type(value), type) and _code.is_defined_by_user(value)
            for member, it in list(vars(value).items()) if is_class else [(name, value)]:
                it = it.__func__ if type(it) in (staticmethod, classmethod) else it
                if type(it) is FunctionType and _code.is_users_function(it):
                    found[name if member == "__init__" else member] += [
                        (it.__code__, it.__globals__)
                    ]
    return found


class Callers:
    """What the code that calls `submit`, its callers, and the functions that those call, read."""

    # By the ids of some callers' code, that code and all that it may call.
    _reaches: ClassVar[dict[tuple[int, ...], list[_Frame]]] = {}

    def __init__(self) -> None:
        frame: FrameType | None = sys._getframe()
        self._frames: list[_Frame] = []
        while frame is not None:
            if _code.is_users(sys.modules.get(frame.f_globals.get("__name__", ""))):
                self._frames.append((frame.f_code, frame.f_globals))
            frame = frame.f_back

    def _reach(self) -> list[_Frame]:
        key = tuple(id(code) for code, _ in self._frames)
        reach = self._reaches.get(key)
        if reach is None:
            definitions, reach = _definitions(self._frames), list(self._frames)
            for code, _ in reach:
                for name in _effects.effects_of(code).called:
                    reach += definitions.pop(name, ())
            if len(self._reaches) >= _code.MAX_ENTRIES:
                self._reaches.clear()
            self._reaches[key] = reach
        return reach

    def read(self, owner: Any, name: str | int, ignored: Container[int] = ()) -> bool:
        """`ignored` has the ids of code that does not count."""
        if not isinstance(owner, ModuleType | type | FunctionType):
            return False
        return any(
            name in (_effects.effects_of(code).loaded if space is vars(owner) else code.co_names)
            for code, space in self._reach()
            if id(code) not in ignored
        )


def _names_of(variable: Variable) -> tuple[str, ...]:
    """What code calls it."""
    owner, name, _ = variable
    if isinstance(name, int):
        return (owner.__code__.co_freevars[name],)
    return _effects.parameters_of(owner.__code__) if name.endswith("defaults__") else (name,)


class Keeping:
    """Says which variables a task may change in its child alone. Others have to come back."""

    def __init__(self, functions: list[FunctionType], is_pinned: bool, is_only_child: bool) -> None:
        self.caches = _caching.caches_of(functions)
        self._codes = {id(it.__code__) for it in functions}
        # The next cell of a notebook may read anything.
        is_script = hasattr(sys.modules["__main__"], "__file__")
        self._has_its_child = is_pinned or (is_only_child and is_script)

    @cached_property
    def _callers(self) -> Callers:
        return Callers()

    def allows(self, variable: Variable, is_kept: bool) -> bool:
        """`is_kept` says that an earlier task has put it in the children of its choice."""
        owner, name, _ = variable
        if not self.caches.isdisjoint(_names_of(variable)):
            # The submitter may call the same functions, and so fill a cache of its own.
            return not self._callers.read(owner, name, self._codes)
        is_placed = is_kept or self._has_its_child
        return is_placed and not self._callers.read(owner, name)


def changes_itself(function: FunctionType) -> bool:
    """Whether it visibly changes its own attributes, closure or defaults, other than a cache."""
    variables = list(_code.own_variables(function))
    if not variables or not _code.is_users_function(function):
        return False
    code = function.__code__
    written = _effects.effects_of(code).written
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    names = {name for it in visibly_changed([function], variables) for name in _names_of(it)}
    names |= {it for it in written & defaults.keys() if _states.is_mutable(type(defaults[it]))}
    return bool(names) and not names <= _caching.caches_of([function])


def visibly_changed(functions: list[FunctionType], variables: Iterable[Variable]) -> list[Variable]:
    """Those of the variables that the functions' code assigns to, or whose objects it changes."""
    assigned, written, attributes = set[Key](), set[Key](), set[str]()
    for function in functions:
        code = function.__code__
        module, effects = id(_code.module_of(function)), _effects.effects_of(code)
        usage = _code.usage_of(code)
        assigned.update((module, name) for name in usage.assigned_globals)
        written.update((module, name) for name in effects.written.intersection(usage.globals))
        for at, name in enumerate(code.co_freevars):
            assigned.update([(id(function), at)] * (name in usage.assigned_cells))
            written.update([(id(function), at)] * (name in effects.written))
        attributes |= effects.assigned_attributes

    def is_changed(owner: Any, name: str | int, value: Any) -> bool:
        is_written = (id(owner), name) in written and _states.is_mutable(type(value))
        return is_written or (id(owner), name) in assigned or name in attributes

    return [it for it in variables if is_changed(*it)]
