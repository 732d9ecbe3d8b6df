"""Copies of functions that see their variables as those were at `submit`, for threads."""

from collections.abc import Container
from functools import partial
from types import (
    CellType,
    FunctionType,
    MethodType,
)
from typing import Any

from . import _code

# The variables that some task on a thread assigns to, by the name of their module, their own name,
# and whether they are cells. Every task has to see the real ones.
assigned: set[tuple[object, str, bool]] = set()


def note_assignments(function: FunctionType) -> None:
    usage, module = _code.usage_of(function.__code__), function.__globals__.get("__name__")
    assigned.update((module, name, False) for name in usage.assigned_globals)
    assigned.update((module, name, True) for name in usage.assigned_cells)
    if usage.is_dynamic:
        assigned.add((module, "*", False))


class Freezer:
    """Copies the user's functions, so that they see their variables as those are now."""

    def __init__(
        self, registered: Container[int], overrides: dict[tuple[int, Any], Any] | None = None
    ) -> None:
        self._registered, self._overrides = registered, overrides or {}
        self._copies: dict[int, Any] = {}

    def freeze(self, value: Any) -> Any:
        if id(value) in self._registered:
            return value
        if type(value) is MethodType:
            return MethodType(self.freeze(value.__func__), value.__self__)
        if type(value) is partial:
            return partial(self.freeze(value.func), *value.args, **value.keywords)
        if type(value) is not FunctionType or not _code.is_users_function(value):
            return value
        return self._copies.get(id(value)) or self._copy(value)

    def _copy(self, function: FunctionType) -> FunctionType:
        note_assignments(function)
        code, source = function.__code__, function.__globals__
        usage, module = _code.usage_of(code), source.get("__name__")
        if not usage.globals and not function.__closure__:
            return function
        real = source.get(_code.REAL_GLOBALS, source)
        is_shared = any((module, name, False) in assigned for name in (*usage.globals, "*"))
        variables = real if is_shared else {_code.REAL_GLOBALS: real}
        originals = function.__closure__ or ()
        cells = tuple(
            cell
            if (module, name, True) in assigned or _code.contents_of(cell) is ...
            else CellType()
            for name, cell in zip(code.co_freevars, originals, strict=True)
        )
        if not is_shared:
            names = "__builtins__", "__name__", "__file__", "__package__", "__spec__", "__loader__"
            variables.update((name, source[name]) for name in names if name in source)
        made = self._copies[id(function)] = FunctionType(
            code, variables, function.__name__, function.__defaults__, cells
        )
        made.__kwdefaults__ = function.__kwdefaults__ and dict(function.__kwdefaults__)
        made.__dict__, made.__qualname__, made.__doc__ = (
            function.__dict__,
            function.__qualname__,
            function.__doc__,
        )
        for cell, original in zip(cells, originals, strict=True):
            if cell is not original:
                cell.cell_contents = self.freeze_variable(original.cell_contents)
        for name in () if is_shared else usage.globals:
            value = self._overrides.get((id(real), name), source.get(name, ...))
            if value is not ...:
                variables[name] = self.freeze_variable(value)
        return made

    def freeze_variable(self, value: Any) -> Any:
        return self.freeze(value) if type(value) is FunctionType else value
