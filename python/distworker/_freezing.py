"""Copies of functions that see their variables as those were at `submit`, for threads."""

from collections.abc import Callable, Container, Iterable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from . import _code, _effects
from ._code import Variable

# The variables that some task on a thread assigns to, by the name of their module, their own name,
# and whether they are cells. An attribute has None for its module. Every task has to see the real ones.
assigned: set[tuple[object, str, bool]] = set()


def note_assignments(function: FunctionType) -> None:
    usage, module = (_code.usage_of(function.__code__), function.__globals__.get("__name__"))
    assigned.update((module, name, False) for name in usage.assigned_globals)
    assigned.update((module, name, True) for name in usage.assigned_cells)
    if usage.is_dynamic:
        assigned.add((module, "*", False))
    attributes = _effects.effects_of(function.__code__).assigned_attributes
    assigned.update((None, name, False) for name in attributes)


def is_assigned(variable: Variable) -> bool:
    """Whether a task on a thread may be the one that has assigned to it."""
    owner, name, _ = variable
    if isinstance(name, int):
        return (
            owner.__globals__.get("__name__"),
            owner.__code__.co_freevars[name],
            True,
        ) in assigned
    places = None, owner.__name__
    return any((place, it, False) in assigned for place in places for it in (name, "*"))


class Freezer:
    """Copies the user's functions, so that they see their variables as those are now."""

    def __init__(
        self,
        registered: Container[int],
        overrides: dict[tuple[int, Any], Any] | None = None,
        translate: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        """`translate` gives what the copies have in the place of each of the `data`."""
        self._registered, self._overrides, self._translate = (
            registered,
            overrides or {},
            translate,
        )
        self._copies: dict[int, Any] = {}
        # The functions that it has copied, and the ids of those that have kept their real globals.
        self.frozen: list[FunctionType] = []
        self._unfrozen: set[int] = set()
        self._real_cells: list[CellType] = []
        # The other objects that it has met.
        self.data: list[Any] = []

    def freeze(self, value: Any) -> Any:
        if id(value) in self._registered:
            return value
        if type(value) is MethodType:
            return MethodType(self.freeze(value.__func__), self._take(value.__self__))
        if type(value) is partial:
            keywords = {name: self.freeze_variable(it) for name, it in value.keywords.items()}
            args = map(self.freeze_variable, value.args)
            return partial(self.freeze(value.func), *args, **keywords)
        if type(value) is not FunctionType or not _code.is_users_function(value):
            return self._take(value)
        return self._copies.get(id(value)) or self._copy(value)

    def freeze_call(self, function: Any, values: Iterable[Any]) -> tuple[Any, list[Any]]:
        return self.freeze(function), list(map(self.freeze_variable, values))

    def _take(self, value: Any) -> Any:
        self.data.append(value)
        return self._translate(value)

    def unfrozen_variables(self) -> list[Variable]:
        """What the copies read only when they run, such as the variables of another module."""
        return [
            variable
            for function in self.frozen
            for variable in _code.globals_of(function, [])
            if id(function) in self._unfrozen or variable.owner is not _code.module_of(function)
        ]

    def unfrozen_values(self) -> list[Any]:
        """The objects that the copies have in common with their originals, besides the `data`."""
        values = list(map(_code.contents_of, self._real_cells))
        for function in self.frozen:
            values += function.__defaults__ or ()
            values += (*(function.__kwdefaults__ or {}).values(), *vars(function).values())
        return values

    def _copy(self, function: FunctionType) -> FunctionType:
        note_assignments(function)
        code, source = function.__code__, function.__globals__
        usage, module = _code.usage_of(code), source.get("__name__")
        self.frozen.append(function)
        if not usage.globals and not function.__closure__:
            return self._copies.setdefault(id(function), function)  # type: ignore[no-any-return]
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
        if is_shared:
            self._unfrozen.add(id(function))
        else:
            names = (
                "__builtins__",
                "__name__",
                "__file__",
                "__package__",
                "__spec__",
                "__loader__",
            )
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
            if cell is original:
                self._real_cells.append(cell)
            else:
                cell.cell_contents = self.freeze_variable(original.cell_contents)
        for name in () if is_shared else usage.globals:
            value = self._overrides.get((id(real), name), source.get(name, ...))
            if value is not ...:
                variables[name] = self.freeze_variable(value)
        return made

    def freeze_variable(self, value: Any) -> Any:
        return self.freeze(value) if type(value) is FunctionType else self._take(value)
