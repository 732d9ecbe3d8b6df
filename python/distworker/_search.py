"""Finds the arrays in objects without pickling those, as a task on a thread needs."""

import copy
import gc
import pickle
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    ModuleType,
    TracebackType,
)
from typing import Any

import numpy as np

from . import _arrays, _code, _native
from ._code import Guard, Variable
from ._freezing import note_assignments
from ._native import In, InOut, Mark, PerRank, Task, Token

_ATOMS = _code.IMMUTABLE | {ModuleType, CodeType, FrameType, GeneratorType, TracebackType}


class Pending:
    """Stands for the value of a future until the task runs."""

    def __init__(self, future: Any) -> None:
        self.future = future
        lending = future._lend()
        lending.check_unchanged()
        lending.readers.add(self)

    def value(self) -> Any:
        return self.future._lent_value()


class Search:
    """Finds the arrays, marks, tokens and futures in objects, and can replace them."""

    def __init__(
        self,
        registered: Container[int] = (),
        *,
        enters_code: bool = True,
        is_called: Callable[[Variable], bool] = lambda method: True,
    ) -> None:
        self._registered, self._enters_code, self._is_called = (registered, enters_code, is_called)
        # By their ids, the objects that it has met.
        self.seen: dict[int, object] = {}
        # An object is entered once under each mark, since each gives its arrays an access.
        self._entered: set[tuple[int, type[Mark] | None]] = set()
        self._parents: dict[int, list[int]] = {}
        # Each with the mark around it, if any.
        self.arrays: list[tuple[Any, type[Mark] | None]] = []
        # The marks, futures and placeholders that are no variables of a function.
        self.replaceable: list[Any] = []
        self.tokens: list[Token | Mark] = []
        # The user's functions, and the variables of those and of the user's classes.
        self.functions: list[FunctionType] = []
        self.variables: list[Variable] = []
        self.guards: list[Guard] = []
        # Whether it has met nothing that could change while the guards hold.
        self.is_constant = True

    def visit(self, root: object) -> "Search":
        # An object, the id of the one that holds it, the mark around it, and whether it is a variable.
        stack: list[tuple[Any, int, type[Mark] | None, bool]] = [(root, 0, None, False)]
        while stack:
            value, parent, access, is_variable = stack.pop()
            if type(value) in _ATOMS or id(value) in self._registered:
                continue
            self._parents.setdefault(id(value), []).append(parent)
            is_new = id(value) not in self.seen
            if (id(value), access) in self._entered or (isinstance(value, Mark) and not is_new):
                continue
            self._entered.add((id(value), access))
            self.seen[id(value)] = value
            if isinstance(value, (FunctionType, type)):
                stack += ((it, 0, access, True) for it in self._variables_of(value))
            elif isinstance(value, (Mark, Task, Pending)):
                self.is_constant = False
                if is_new and not is_variable:
                    self.replaceable.append(value)
                if isinstance(value, Mark):
                    stack += (
                        (it, id(value), type(value), is_variable) for it in self._inside_mark(value)
                    )
            else:
                parts = self._parts_of(value, access)
                stack += (
                    (it, id(value), access, is_variable) for it in parts if type(it) not in _ATOMS
                )
        return self

    def _variables_of(self, definition: Any) -> list[Any]:
        if not self._enters_code:
            return []
        if isinstance(definition, type):
            if not _code.is_defined_by_user(definition):
                return []
            attributes = [
                it
                for it in _code.attributes_of(definition, self.guards)
                if not _code.functions_in(it.value) or self._is_called(it)
            ]
            self.variables += attributes
            return [*definition.__bases__, *(it.value for it in attributes)]
        if not _code.is_users_function(definition):
            is_wrapper = _code.is_defined_by_user(definition) or not _code.has_its_name(definition)
            return _code.captured_by(definition) if is_wrapper else []
        note_assignments(definition)
        _code.guard_function(definition, self.guards)
        variables = _code.globals_of(definition, self.guards)
        self.functions.append(definition)
        self.variables += variables
        self.variables += (it for it in _code.own_variables(definition) if type(it.name) is int)
        return [it.value for it in variables] + _code.captured_by(definition)

    @staticmethod
    def is_opaque(kind: type) -> bool:
        package = str(kind.__module__).partition(".")[0]
        return package in _code.OPAQUE_PACKAGES or issubclass(kind, _native.Submitter)

    def _inside_mark(self, mark: Mark) -> list[Any]:
        access, target = type(mark), mark.target
        if access is PerRank or isinstance(target, Mark):
            raise TypeError("PerRank must be a whole argument, and a mark is for an array")
        if type(target) is Token:
            self.tokens.append(mark)
            return []
        array = _arrays.as_array(target, is_marked=True)
        if array is None:
            check_mark(mark)
            return [target]
        if access is not In and not array.flags.writeable:
            raise ValueError("a read-only array cannot be Out or InOut")
        self.arrays.append((array, access))
        return (
            list(getattr(target, "__dict__", {}).values()) if isinstance(target, np.ndarray) else []
        )

    def _parts_of(self, value: Any, access: type[Mark] | None) -> Iterable[Any]:
        kind = type(value)
        if kind is tuple or kind is frozenset:
            return value  # type: ignore[no-any-return]
        if kind is list or kind is dict:
            self.is_constant = False
            return gc.get_referents(value)
        if kind.__module__ == "builtins" and kind.__name__ == "builtin_function_or_method":
            return [value.__self__]
        if isinstance(
            value, ModuleType | np.ufunc | np.generic | staticmethod | classmethod | property
        ):
            return _code.functions_in(value)
        self.is_constant = False
        if kind is Token:
            self.tokens.append(value)
        elif isinstance(value, np.ndarray) or (
            _arrays.is_tensor(value) and _arrays.is_dense(value)
        ):
            self.arrays.append((value, access and (In if access is In else InOut)))
            objects = (
                value.ravel().tolist()
                if isinstance(value, np.ndarray) and value.dtype == object
                else []
            )
            return [*objects, *getattr(value, "__dict__", {}).values()]
        elif str(kind.__module__).partition(".")[0] == "pyarrow":
            buffers: list[pickle.PickleBuffer] = []
            with suppress(Exception):
                pickle.dumps(value, 5, buffer_callback=buffers.append)
            self.arrays += ((np.asarray(buffer.raw()), In) for buffer in buffers)
        elif not self.is_opaque(kind):
            return gc.get_referents(value)
        return []

    def replace(self, root: Any, replacements: dict[int, Any]) -> Any:
        """`root` with other objects for those with these ids. Only what leads to one is copied."""
        memo, stack = dict(self.seen), list(replacements)
        while stack:
            if memo.pop(current := stack.pop(), ...) is not ...:
                stack += self._parents[current]
        return copy.deepcopy(root, memo | replacements) if replacements else root


def check_mark(mark: Mark) -> Search:
    """Gives what the marked object holds. A mark on an object with no array in it is a mistake."""
    found = Search(enters_code=False).visit(mark.target)
    if not found.arrays and not found.tokens:
        kinds = "an array, a tensor, a buffer, a Token or an object that holds arrays"
        raise TypeError(f"In, Out and InOut take {kinds}, not {type(mark.target).__name__}")
    return found
