"""A call on a thread of this process. It is given the caller's own objects, and copies only what a
child would not see change: the variables of its function, its results, and a capture's arguments."""

import copy
import gc
import itertools
import pickle
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import partial
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any, NamedTuple

import numpy as np

from . import _arrays, _code, _native
from ._arrays import Array
from ._code import Guard
from ._context import rank_and_size
from ._native import In, InOut, Mark, PerRank, Task, Token

_ATOMS = _code.IMMUTABLE | {ModuleType, CodeType, FrameType, GeneratorType, TracebackType}
# What an object of these packages holds belongs to other threads.
_OPAQUE = frozenset(
    (
        "threading",
        "_thread",
        "queue",
        "_queue",
        "logging",
        "asyncio",
        "concurrent",
        "multiprocessing",
        "weakref",
        "distworker",
    )
)

# The variables that some task on a thread assigns to, by the name of their module, their own name,
# and whether they are cells. Every task has to see the real ones.
assigned: set[tuple[object, str, bool]] = set()


def _note_assignments(function: FunctionType) -> None:
    usage, module = _code.usage_of(function.__code__), function.__globals__.get("__name__")
    assigned.update((module, name, False) for name in usage.assigned_globals)
    assigned.update((module, name, True) for name in usage.assigned_cells)
    if usage.is_dynamic:
        assigned.add((module, "*", False))


class _Pending(NamedTuple):
    """Stands for the value of a future until the task runs."""

    future: Any


class Search:
    """Finds the arrays, marks, tokens and futures in objects, and can replace them."""

    def __init__(self, registered: Container[int] = (), *, enters_code: bool = True) -> None:
        self._registered, self._enters_code = registered, enters_code
        self._seen: dict[int, object] = {}
        self._parents: dict[int, list[int]] = {}
        # Each with the mark around it, if any.
        self.arrays: list[tuple[Any, type[Mark] | None]] = []
        # The marks, futures and placeholders that are no variables of a function.
        self.replaceable: list[Any] = []
        self.tokens: list[Token | Mark] = []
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
            if id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if isinstance(value, FunctionType | type):
                stack += ((it, 0, access, True) for it in self._variables_of(value))
            elif isinstance(value, Mark | Task | _Pending):
                self.is_constant = False
                if not is_variable:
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
            attributes = [it.value for it in _code.attributes_of(definition, self.guards)]
            return [*definition.__bases__, *attributes]
        if not _code.is_users_function(definition):
            is_wrapper = _code.is_defined_by_user(definition) or not _code.has_its_name(definition)
            return _code.captured_by(definition) if is_wrapper else []
        _note_assignments(definition)
        _code.guard_function(definition, self.guards)
        return [it.value for it in _code.globals_of(definition, self.guards)] + _code.captured_by(
            definition
        )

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
        self.arrays.append((array, access))
        return (
            list(getattr(target, "__dict__", {}).values()) if isinstance(target, np.ndarray) else []
        )

    def _parts_of(self, value: Any, access: type[Mark] | None) -> Iterable[Any]:
        kind = type(value)
        if kind is tuple or kind is frozenset:
            return value  # type: ignore[no-any-return]
        if kind.__module__ == "builtins" and kind.__name__ == "builtin_function_or_method":
            return [value.__self__]
        if isinstance(
            value, ModuleType | np.ufunc | np.generic | staticmethod | classmethod | property
        ):
            return _code.functions_in(value)
        self.is_constant = False
        package = str(kind.__module__).partition(".")[0]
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
        elif package == "pyarrow":
            buffers: list[pickle.PickleBuffer] = []
            with suppress(Exception):
                pickle.dumps(value, 5, buffer_callback=buffers.append)
            self.arrays += ((np.asarray(buffer.raw()), In) for buffer in buffers)
        elif package not in _OPAQUE and not isinstance(value, _native.Submitter):
            return gc.get_referents(value)
        return []

    def replace(self, root: Any, replacements: dict[int, Any]) -> Any:
        """`root` with other objects for those with these ids. Only what leads to one is copied."""
        memo, stack = dict(self._seen), list(replacements)
        while stack:
            if memo.pop(current := stack.pop(), ...) is not ...:
                stack += self._parents[current]
        return copy.deepcopy(root, memo | replacements) if replacements else root


def check_mark(mark: Mark) -> None:
    """A mark on an object with no array in it is a mistake."""
    found = Search(enters_code=False).visit(mark.target)
    if not found.arrays and not found.tokens:
        kinds = "an array, a tensor, a buffer, a Token or an object that holds arrays"
        raise TypeError(f"In, Out and InOut take {kinds}, not {type(mark.target).__name__}")


def _memory_of(value: Any) -> Array:
    array = (
        np.ndarray.view(value, np.ndarray)
        if isinstance(value, np.ndarray)
        else _arrays.as_array(value, False)
    )
    assert array is not None
    return array


def _map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    found = Search(enters_code=False)
    try:
        found.visit(value)
    except TypeError:  # It holds marks, which mean nothing here.
        return value
    changed = ((array, change(array)) for array, _ in found.arrays)
    return found.replace(
        value, {id(old): new for old, new in changed if new is not old and id(old) in found._seen}
    )


def own_result(value: Any, arguments: list[Any]) -> Any:
    """`value` with copies in the place of its views of `arguments`, which later tasks may write."""
    arrays = [it for it in arguments if isinstance(it, np.ndarray)]

    def detach(array: Any) -> Any:
        memory = _memory_of(array)
        if not any(np.may_share_memory(memory, it) for it in arrays):
            return array
        return array.copy("K") if isinstance(array, np.ndarray) else array.clone()

    return detach(value) if type(value) is np.ndarray else _map_arrays(value, detach)


def value_for_task(future: Any) -> Any:
    """The value of a future, which other tasks may be reading."""
    return _map_arrays(
        future.result(), lambda it: _arrays.read_only(it) if isinstance(it, np.ndarray) else it
    )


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
        _note_assignments(function)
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
                cell.cell_contents = self._freeze_variable(original.cell_contents)
        for name in () if is_shared else usage.globals:
            value = self._overrides.get((id(real), name), source.get(name, ...))
            if value is not ...:
                variables[name] = self._freeze_variable(value)
        return made

    def _freeze_variable(self, value: Any) -> Any:
        return self.freeze(value) if type(value) is FunctionType else value


def _snapshot(value: Any) -> Any:
    """A deep copy that shares the arrays. What cannot be copied, such as a lock, is shared too."""
    found = Search(enters_code=False).visit(value)
    shared = [array for array, _ in found.arrays] + found.tokens + found.replaceable
    try:
        return copy.deepcopy(value, {id(it): it for it in shared})
    except Exception:  # noqa: BLE001 - copying runs any code
        return value


def _call_later(
    function: Any,
    args: list[Any],
    keywords: dict[str, Any],
    dealt: set[int | str],
    is_captured: bool,
) -> Any:
    """Makes a call whose arguments are known only now."""

    def fill(place: int | str, value: Any) -> Any:
        value = value[rank_and_size()[0]] if place in dealt else value
        if is_captured:
            return _snapshot(value)
        found = Search(enters_code=False).visit(value)
        pending = (it for it in found.replaceable if type(it) is _Pending)
        return found.replace(value, {id(it): value_for_task(it.future) for it in pending})

    args = [fill(*it) for it in enumerate(args)]
    return function(*args, **{name: fill(name, value) for name, value in keywords.items()})


def _coalesce(marks: list[Any], room: int) -> list[Any]:
    """No more than `room` tokens that cover all of `marks`, and as little else as they can."""
    spans = sorted(
        (*_arrays.bounds_of(it.target), type(it) is not In) for it in marks if it.target.size
    )
    gaps = sorted(range(1, len(spans)), key=lambda at: spans[at - 1][1] - spans[at][0])
    cuts = [0, *sorted(gaps[: room - 1]), len(spans)]
    groups = [spans[start:end] for start, end in itertools.pairwise(cuts) if start < end]
    hulls = [
        (group[0][0], max(it[1] for it in group), any(it[2] for it in group)) for group in groups
    ]
    return [
        (InOut if is_written else In)(Token(low, high - low)) for low, high, is_written in hulls
    ]


def prepare(
    core: _native.Core,
    registered: Container[int],
    function: Any,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    is_captured: bool,
) -> tuple[Any, tuple[Any, ...], dict[str, Any], list[Any]]:
    """What the thread calls, with its arguments; and the marks and futures that order the task."""
    places: dict[int | str, Any] = {**dict(enumerate(args)), **keywords}  # type: ignore[dict-item]
    dealt = {place for place, value in places.items() if type(value) is PerRank}
    values = [value.target if place in dealt else value for place, value in places.items()]
    found = Search(registered).visit(values).visit(function)
    futures = [it for it in found.replaceable if isinstance(it, Task)]
    replacements: dict[int, Any] = {}
    for future in futures:
        is_known = is_captured or not future._belongs_to(core)
        replacements[id(future)] = value_for_task(future) if is_known else _Pending(future)
        if future._has_value():
            found.arrays += (
                (it, In) for it, _ in Search(enters_code=False).visit(future.result()).arrays
            )  # type: ignore[attr-defined]
    # The innermost first, since a marked object may hold other marks.
    for mark in reversed([it for it in found.replaceable if isinstance(it, Mark)]):
        is_read = type(mark) is In and isinstance(mark.target, np.ndarray)
        inner = {key: it for key, it in replacements.items() if key != id(mark)}
        is_bare = type(mark.target) is Token or _arrays.as_array(mark.target, True) is not None
        target = mark.target if is_bare else found.replace(mark.target, inner)
        replacements[id(mark)] = _arrays.read_only(target) if is_read else target
    freezer = Freezer(registered)
    values = [freezer._freeze_variable(it) for it in found.replace(values, replacements)]
    places = dict(zip(places, map(_snapshot, values) if is_captured else values, strict=True))

    marks: list[Any] = []
    for value, access in found.arrays:
        array = _memory_of(value)
        marks.append(
            (access if access and access is not InOut else InOut if array.flags.writeable else In)(
                array
            )
        )  # type: ignore[call-arg]
    room = (
        _native.MAX_ARGS
        - len(found.tokens)
        - 1
        - max(map(len, (values[list(places).index(it)] for it in dealt)), default=1)
    )
    order = (marks if len(marks) <= room else _coalesce(marks, room)) + found.tokens
    pending = [it.future for it in replacements.values() if type(it) is _Pending]
    function, args = freezer.freeze(function), tuple(places[at] for at in range(len(args)))
    keywords = {name: places[name] for name in keywords}
    if dealt or pending or is_captured:
        return _call_later, (function, args, keywords, dealt, is_captured), {}, order + pending
    return function, args, keywords, order
