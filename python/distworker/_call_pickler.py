"""The pickler of a call's values, and the functions that its pickles call in a child."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple, cast

import numpy as np

from . import _arrays, _code, _native, _pickling, _search
from ._arrays import Array, Reduction
from ._native import In, InOut, Mark, Out, Task, Token

# In a child, the globals of the user's modules that it has had no reason to import.
_private_modules: dict[str, ModuleType] = {}


def find_module(name: str, may_import: bool) -> ModuleType:
    if may_import:
        __import__(name)
    return sys.modules.get(name) or _private_modules.setdefault(name, ModuleType(name))


def _make_function(code: Any, module: str, is_library: bool, closure: Any) -> FunctionType:
    return FunctionType(code, vars(find_module(module, is_library)), closure=closure)


def _set_attributes(owner: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _make_cell() -> CellType:
    return CellType()


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _middle(_before: None, value: Any, _after: None) -> Any:
    return value


def _rebuild(make: Callable[..., Any], memory: Array, dtype: Any, more: tuple[Any, ...]) -> Any:
    return make(memory if dtype is None else memory.view(dtype), *more)


def _is_lazy_copy(value: Any) -> bool:
    """Whether pandas would copy some of its data before a write. No public call tells that."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame | pandas.Series):
        return False
    if int(pandas.__version__.partition(".")[0]) < 3 and (
        getattr(pandas.options.mode, "copy_on_write", False) is not True
    ):
        return False
    return any(block.refs.has_reference() for block in value._mgr.blocks)


class _Switch(NamedTuple):
    """Changes the access of the arrays that are pickled after it."""

    access: type[Mark] | None


class CallPickler(_pickling.Pickler):
    """Leaves out each array with a mark, each token and each future."""

    def __init__(
        self, heritage: _pickling.Heritage, owns: Callable[[int], bool], is_variable: bool
    ) -> None:
        super().__init__(heritage)
        self._owns, self._is_variable = owns, is_variable
        # That of the mark around the object which is being pickled.
        self._access: type[Mark] | None = None
        # The user's functions, classes and modules that it has met.
        self.reached: list[Any] = []
        self.object_arrays: list[Array] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return self._reduce_array(value, self._access_of(value), np.asarray, ())
        if (
            kind is FunctionType
            or issubclass(kind, type | ModuleType)
            or _pickling.is_cached(value)
        ):
            return self._reduce_definition(value)
        if kind is CellType:
            return self._reduce_cell(value)
        if kind is _Switch:
            self._access = value.access
            return _pickling.same, (None,)
        if isinstance(value, Mark):
            return self._reduce_mark(value)
        if kind is Token:
            return _pickling.same, (self.leave_out(value),)
        if isinstance(value, Task):
            return self._reduce_future(value)
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            self.object_arrays.append(value)
            make, args, state = cast(Reduction, value.__reduce__())
            return make, args, state, None, None, _arrays.set_object_state
        if kind is Connection:
            if self._is_variable:
                raise TypeError("a pipe's end can be an argument, but not a variable")
            return ForkingPickler._extra_reducers[kind](value)  # type: ignore[attr-defined]
        if self._access in (Out, InOut) and _is_lazy_copy(value):
            raise ValueError(
                f"a child cannot write a {kind.__name__} that shares its data with another pandas "
                "object, since both would change. Mark a copy() of it, or use a thread"
            )
        return _arrays.reduce_wrapper(value) or super().reducer_override(value)

    def _access_of(self, array: Array) -> type[Mark]:
        if not array.flags.writeable:
            return In
        return self._access or (InOut if self._owns(_arrays.address_of(array)) else In)

    def _reduce_array(
        self, array: Array, access: type[Mark], make: Callable[..., Any], more: tuple[Any, ...]
    ) -> Any:
        if array.itemsize == 0:
            return np.empty, (array.shape, array.dtype)
        dtype = None if _arrays.has_builtin_dtype(array) else array.dtype
        return _rebuild, (make, self.leave_out(access(array)), dtype, more)  # type: ignore[call-arg]

    def _reduce_mark(self, mark: Mark) -> Reduction:
        access, target = type(mark), mark.target
        if access is _native.PerRank or isinstance(target, Mark):
            raise TypeError("PerRank must be a whole argument, and a mark is for an array")
        if type(target) is Token:
            return _pickling.same, (self.leave_out(mark),)
        array = _arrays.as_array(target, is_marked=True)
        if array is not None and (type(target) is np.ndarray or not isinstance(target, np.ndarray)):
            return self._reduce_array(array, access, *_arrays.reduce_marked(target, array))  # type: ignore[no-any-return]
        if access is not In and array is not None and not array.flags.writeable:
            raise ValueError("a read-only array cannot be Out or InOut")
        _search.check_mark(mark)
        # An object has more than the elements of one array, so it cannot be written in full.
        is_bare = array is not None and isinstance(target, np.memmap | np.recarray)
        parts = (
            _Switch(InOut if access is Out and not is_bare else access),
            target,
            _Switch(self._access),
        )
        is_masked = (
            access is not In and hasattr(target, "_mask") and isinstance(target, np.ma.MaskedArray)
        )
        if array is None and access is not In:
            return _watched_object, parts
        return (_watched_middle if is_masked else _middle), parts

    def _reduce_future(self, future: Any) -> Reduction:
        if self._is_variable:
            raise TypeError("a future can be an argument, but not a variable")
        if future._has_value():
            return _pickling.same, (future.result(),)
        return _pickling.same, (self.leave_out(future),)

    def _reduce_cell(self, cell: CellType) -> Reduction:
        contents = _code.contents_of(cell)
        if isinstance(contents, Task):
            raise TypeError("a child cannot use a future of a closure; pass it as an argument")
        state = {} if contents is ... else {"cell_contents": contents}
        return _make_cell, (), state, None, None, _set_attributes

    def _reduce_definition(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            if _code.is_users(value):
                self.reached.append(value)
            return super().reducer_override(value)
        is_function = type(value) is FunctionType
        is_users = _code.is_defined_by_user(value) or (
            is_function and _code.is_users_function(value)
        )
        if is_users and id(value) not in self.heritage.registered:
            self.reached.append(value)
        if issubclass(type(value), type) or self.heritage.is_referable(value):
            return super().reducer_override(value)
        if _code.is_dispatcher(value):
            return super().reducer_override(value)
        if not is_function:
            return (
                (_make_cached, (value.__wrapped__, value.cache_parameters()))
                if is_users
                else NotImplemented
            )
        module = _code.module_of(value)
        if module is None:
            return super().reducer_override(value)
        names = (
            "__name__",
            "__qualname__",
            "__module__",
            "__doc__",
            "__defaults__",
            "__kwdefaults__",
            "__dict__",
        )
        state = {name: getattr(value, name) for name in names}
        with suppress(NameError):  # From Python 3.14 on, they are evaluated only now.
            state["__annotations__"] = value.__annotations__
        args = value.__code__, module.__name__, not _code.is_users(module), value.__closure__
        return _make_function, args, state, None, None, _set_attributes


def _watched_object(_before: None, value: Any, _after: None) -> Any:
    """Only the elements of a marked object's arrays come back, so all else has to stay as it is."""

    def all_but_elements() -> bytes | None:
        with suppress(Exception):  # The task may have put anything there.
            return CallPickler(_pickling.current(), lambda address: False, True).dumps(value)
        return None

    def memory() -> list[Array]:
        found = _search.Search(enters_code=False).visit(value).arrays
        arrays = (_arrays.as_array(array, is_marked=False) for array, _ in found)
        return [array for array in arrays if array is not None and array.flags.writeable]

    def check() -> str | None:
        after = set(map(_arrays.bounds_of, memory()))
        if not all(_arrays.bounds_of(array) in after for array in before):
            return "replaced an array of a marked object"
        is_same = all_but_elements() == rest
        return None if is_same else "changed an attribute or an item of a marked object"

    # Those that unpickling has made are no views of the task's arguments, and never came back.
    before = [array for array in memory() if _is_lent(array)]
    rest = all_but_elements()
    _arrays.check_later(check)
    return value


def _is_lent(array: Any) -> bool:
    while array is not None and not isinstance(array, _native.Memory):
        array = getattr(array, "base", None)
    return array is not None


def _watched_middle(_before: None, value: Any, _after: None) -> Any:
    return _arrays.watch_mask(value)
