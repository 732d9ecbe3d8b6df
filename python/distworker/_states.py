"""The state of a mutable object: how to read it, to notice that it has changed, and to put it back.

A state is shallow. It says which objects this one holds, and each of those has a state of its own.
The elements of arrays are no part of any state, since the engine orders and copies those.
"""

import array
import copyreg
import enum
import io
import pathlib
import pickle
import sys
import zlib
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from operator import add, is_
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from . import _arrays, _code
from ._code import IMMUTABLE, Slot

_DEFINITIONS = (type, ModuleType, FunctionType, BuiltinFunctionType, np.ufunc)
# What never changes, or is never copied, although it has attributes or a `__setstate__`.
_CONSTANTS = (
    *_DEFINITIONS,
    *(str, bytes, int, float, tuple, frozenset, MethodType, partial, staticmethod, classmethod),
    *(enum.Enum, pathlib.PurePath, np.ndarray, np.generic, np.dtype),
)
_CONSTANT_PACKAGES = _code.OPAQUE_PACKAGES | {"functools", "pandas", "pyarrow", "typing"}
_CONTAINERS = (dict, list, set, deque, bytearray, array.array)


class State(NamedTuple):
    """What an object holds. The contents of a dict are its keys and then its values."""

    contents: tuple[Any, ...]
    attributes: dict[str, Any]


@_code.by_type
def _is_frame(kind: type) -> bool:
    pandas = sys.modules.get("pandas")
    return issubclass(kind, (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())))


@_code.by_type
def _slots_of(kind: type) -> list[str]:
    names: list[str] = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    return names


@_code.by_type
def is_mutable(kind: type) -> bool:
    """Whether objects of this type have a state that a task could change."""
    if issubclass(kind, _CONTAINERS) or _is_frame(kind):
        return True
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, _CONSTANTS) or package in _CONSTANT_PACKAGES:
        return False
    # scikit-learn's trees of neighbours never change, but count their queries.
    if package == "sklearn" and kind.__name__.startswith(("KDTree", "BallTree")):
        return False
    has_attributes = kind.__dictoffset__ != 0 or bool(_slots_of(kind))
    return has_attributes or hasattr(kind, "__setstate__") or hasattr(kind, "__next__")


@_code.by_type
def _has_own_pickle(kind: type) -> bool:
    """Whether its state is what it says to pickle, and not its items and attributes."""
    if issubclass(kind, _CONTAINERS) or kind is Slot or kind is CellType or _is_frame(kind):
        return False
    hooks = "__reduce_ex__", "__reduce__", "__getstate__"
    return any(getattr(kind, name) is not getattr(object, name) for name in hooks)


def _contents_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, dict):
        base = OrderedDict if isinstance(value, OrderedDict) else dict
        return (*base.keys(value), *base.values(value))  # type: ignore[arg-type]
    if isinstance(value, list | set | deque):
        return tuple(value)
    if isinstance(value, bytearray | array.array):
        return (bytes(value),)
    if type(value) is CellType:
        return (_code.contents_of(value),)
    return (value.read(),) if type(value) is Slot else ()


def _state_of_frame(frame: Any) -> State:
    """Its columns and labels. pandas has no public way to name those without a copy."""
    parts = [*frame.axes, *chain.from_iterable(axis.names for axis in frame.axes)]
    for block in frame._mgr.blocks:
        values = getattr(block.values, "_pa_array", block.values)
        parts += values, block.mgr_locs.as_array.tobytes() if frame.ndim > 1 else None
    return State((*parts, vars(frame).get("_name"), *chain(*frame.attrs.items())), {})


def state_of(value: Any) -> State:
    """Its items and its attributes."""
    kind = type(value)
    if kind is list or kind is dict:
        return State((*value, *value.values()) if kind is dict else tuple(value), {})
    if _is_frame(kind):
        return _state_of_frame(value)
    if _arrays.is_tensor(value):
        attributes = {"requires_grad": value.requires_grad, "grad": value.grad}
        return State((value.data_ptr(),), attributes) if _has_gradient(value) else State((), {})
    attributes = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name in () if kind is Slot else _slots_of(kind):
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return State(_contents_of(value), attributes)


def _has_gradient(tensor: Any) -> bool:
    return bool(tensor.is_leaf and _arrays.is_dense(tensor))


def restore(value: Any, state: State) -> None:
    """Gives `value` a state from `state_of`. No method of a subclass is run."""
    contents, kind = state.contents, type(value)
    if isinstance(value, dict):
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        base.clear(value)
        for key, item in zip(contents, contents[len(contents) // 2 :], strict=False):
            base.__setitem__(value, key, item)
    elif isinstance(value, list):
        list.__setitem__(value, slice(None), contents)
    elif isinstance(value, set):
        set.__init__(value, contents)
    elif isinstance(value, deque):
        deque.__init__(value, contents, value.maxlen)
    elif isinstance(value, bytearray):
        value[:] = contents[0]
    elif isinstance(value, array.array):
        value[:] = array.array(value.typecode, contents[0])
    elif kind is CellType:
        _code.set_contents(value, contents[0])
    elif kind is Slot:
        return value.write(contents[0])  # type: ignore[no-any-return]
    present, slots = state_of(value).attributes, _slots_of(kind)
    for name in present.keys() - state.attributes.keys():
        object.__delattr__(value, name)
    for name, item in state.attributes.items():
        if name in slots or _arrays.is_tensor(value):
            object.__setattr__(value, name, item)
        else:
            object.__getattribute__(value, "__dict__")[name] = item


def walk(roots: Iterable[Any]) -> dict[int, Any]:
    """By their ids, the mutable objects in `roots`, but none in a library's private attributes."""
    found: dict[int, Any] = {}
    stack, tuples = list(roots), set()
    while stack:
        value = stack.pop()
        kind = type(value)
        if issubclass(kind, tuple) and id(value) not in tuples:
            tuples.add(id(value))
            stack += value
        elif kind not in IMMUTABLE and is_mutable(kind) and id(value) not in found:
            found[id(value)] = value
            contents, attributes = _visible_state_of(value)
            parts = (*contents, *attributes.values())
            stack += () if IMMUTABLE.issuperset(map(type, parts)) else parts
    return found


@_code.by_type
def is_estimator(kind: type) -> bool:
    """Whether it is a model of scikit-learn, or the user's subclass of one. Those are plain Python."""
    packages = {
        str(it.__module__).partition(".")[0]
        for it in kind.__mro__
        if not _code.is_defined_by_user(it)
    }
    return hasattr(kind, "get_params") and packages - {"abc"} == {"sklearn", "builtins"}


def _visible_state_of(value: Any) -> State:
    state = state_of(value)
    if not state.attributes or _code.is_defined_by_user(type(value)) or is_estimator(type(value)):
        return state
    return State(state.contents, {k: v for k, v in state.attributes.items() if k[:1] != "_"})


class _Digester(pickle.Pickler):
    """Its pickles are only compared."""

    def __init__(self, file: io.BytesIO, known: Container[int]) -> None:
        super().__init__(file, 5)
        # With a memo, equal values could have unequal pickles.
        self._known, self.fast = known, True

    def persistent_id(self, value: Any) -> object:
        if id(value) in self._known or isinstance(value, _DEFINITIONS):
            return id(value)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return f"{value.shape} {zlib.crc32(_arrays.bytes_of(value)[0].data)}"
        return None


def _digest(value: Any, known: Container[int]) -> object:
    """What stands for `value` in a comparison, although each `__getstate__` may make it anew."""
    if type(value) in IMMUTABLE or id(value) in known:
        return value
    file = io.BytesIO()
    _Digester(file, known).dump(value)
    return file.getvalue()


def _reduce(value: Any) -> tuple[object, Any]:
    """What pickle would make the object from, and the state that it would then set."""
    make, args, state, items, pairs = (*value.__reduce_ex__(5), None, None, None)[:5]
    return (make, args, list(items or ()), list(pairs or ())), state


def _pickled_state_of(value: Any, known: Container[int]) -> State:
    if _has_own_pickle(type(value)) and not _arrays.is_tensor(value):
        with suppress(Exception):  # Pickling runs any code.
            origin, state = _reduce(value)
            if type(state) is dict and all(type(name) is str for name in state):
                digests = {name: _digest(it, known) for name, it in state.items()}
                return State((_digest(origin, known),), digests)
            return State((_digest(origin, known), _digest(state, known)), {})
    return state_of(value)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in IMMUTABLE and old == new)


def _are_same(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    return len(old) == len(new) and all(map(_is_same, old, new))


class Change(NamedTuple):
    """An object that has changed."""

    value: Any
    # All that it has done is to fill a `cached_property`, or a private attribute that was None.
    is_cache: bool
    before: State
    # Those of the attributes that have changed, if nothing else has.
    names: frozenset[str] = frozenset()


def _compare(value: Any, before: State, after: State) -> Change | None:
    if not _are_same(before.contents, after.contents):
        return Change(value, False, before)
    old, new = before.attributes, after.attributes
    names = [it for it in old.keys() | new if not _is_same(old.get(it, ...), new.get(it, ...))]

    def is_cache(name: str) -> bool:
        is_lazy = isinstance(getattr(type(value), name, None), cached_property)
        is_filled = old.get(name) is None and (is_lazy or name.startswith("_"))
        # scikit-learn's vectorizers note an address there, which differs in each copy.
        return is_filled or name == "_stop_words_id"

    return Change(value, all(map(is_cache, names)), before, frozenset(names)) if names else None


class Watch:
    """Notices which of some objects change.

    If they have been pickled, `known` has the ids of all the objects in that pickle, and an object
    with a `__reduce__` or a `__getstate__` is judged by that. If not, the private attributes of a
    library's object are ignored.
    """

    _states: list[State] | None = None

    def __init__(self, objects: Iterable[Any], known: Container[int] | None = None) -> None:
        self._known, objects = known, list(objects)
        if not objects:
            return  # A call on a thread has several of these, and most are empty.
        # There may be millions of these two, so no Python code runs for each.
        self._lists = [it for it in objects if type(it) is list]
        self._dicts = [it for it in objects if type(it) is dict]
        self._others = [it for it in objects if type(it) is not list and type(it) is not dict]
        self._contents = self._read_contents()
        self._states = list(map(self._read, self._others))

    def _read_contents(self) -> list[tuple[Any, ...]]:
        values = map(tuple, map(dict.values, self._dicts))
        return [*map(tuple, self._lists), *map(add, map(tuple, self._dicts), values)]

    def _read(self, value: Any) -> State:
        if self._known is None:
            return _visible_state_of(value)
        return _pickled_state_of(value, self._known)

    def changes(self) -> Iterator[Change]:
        if self._states is None:
            return
        old, new = self._contents, self._read_contents()
        has_same_sizes = list(map(len, old)) == list(map(len, new))
        if not (has_same_sizes and all(map(is_, *map(chain.from_iterable, (old, new))))):
            for value, before, after in zip(self._lists + self._dicts, old, new, strict=True):
                if not _are_same(before, after):
                    yield Change(value, False, State(before, {}))
        for value, state in zip(self._others, self._states, strict=True):
            if change := _compare(value, state, self._read(value)):
                yield change

    def describe(self, change: Change) -> tuple[Any, ...]:
        """A function and its further arguments, which make the same change to another copy."""
        value = change.value
        if _is_frame(type(value)):
            return _restore_frame, value.copy()
        is_tensor = _arrays.is_tensor(value)
        if not is_tensor and not _has_own_pickle(type(value)):
            return restore, state_of(value)
        after = self._read(value)
        if not _are_same(change.before.contents[:1], after.contents[:1]):
            raise TypeError("its new state cannot be given to an object that exists already")
        if is_tensor:
            return restore, after
        removed = list(change.before.attributes.keys() - after.attributes.keys())
        return _set_state, _reduce(value)[1], removed


def _restore_frame(frame: Any, new: Any) -> None:
    frame._update_inplace(new)
    frame.attrs = new.attrs
    if frame.ndim == 1:
        frame.name = new.name


def _set_state(value: Any, state: Any, removed: list[str]) -> None:
    for name in removed:
        getattr(value, "__dict__", {}).pop(name, None)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    else:
        _arrays.set_attributes(value, (state,))
