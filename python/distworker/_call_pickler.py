"""The pickler of a call's values, and the functions that its pickles call in a child."""

import io
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from operator import itemgetter, not_
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple, cast

import numpy as np

from . import _arrays, _code, _frames, _joint, _native, _pickling, _search, _states
from ._arrays import Array, Reduction
from ._native import In, InOut, Mark, Out, Task, Token
from ._write_back import Inventory, make_inventory

# In a child, the globals of the user's modules that it has had no reason to import.
_private_modules: dict[str, ModuleType] = {}


def find_module(name: str, may_import: bool) -> ModuleType:
    if may_import:
        __import__(name)
    return sys.modules.get(name) or _private_modules.setdefault(name, ModuleType(name))


def _make_function(code: Any, module: str, is_library: bool, closure: Any) -> FunctionType:
    return FunctionType(code, vars(find_module(module, is_library)), closure=closure)


def _set_attributes(owner: object, attributes: tuple[tuple[str, object], ...]) -> None:
    for name, value in attributes:
        setattr(owner, name, value)


def _make_cell() -> CellType:
    return CellType()


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _middle(_before: None, value: Any, _after: None) -> Any:
    return value


def _rebuild(make: Callable[..., Any], memory: Array, dtype: Any, more: tuple[Any, ...]) -> Any:
    return make(memory if dtype is None else memory.view(dtype), *more)


def _with_gradient(tensor: Any, gradient: Any) -> Any:
    tensor.grad = gradient
    return tensor


class _Reduced(NamedTuple):
    """Is pickled by a reduction that has been made already."""

    reduction: Any


def _is_opened_for_reading(file: io.TextIOWrapper) -> bool:
    """cloudpickle would send a copy, and leave the caller's position where it is."""
    return not file.closed and file.readable()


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
        # Whether it has met an object that a task may change, although its code does not show it.
        self.has_hidden_state = False
        # The ids of the marks of arrays that had none of their own, and the bounds of the arrays in
        # `Out` and `InOut` objects. An array is pickled once, under the first mark that it is met in.
        self._implied: set[int] = set()
        self._written: set[tuple[int, int]] = set()
        # What belongs to a class or a function that its module names, and so to no one call.
        self._definitions: list[Any] = []
        self._assigned_cells: set[int] = set()
        # The ids of further objects that are not to be watched.
        self.unwatched: set[int] = set()

    def dumps(self, value: object) -> bytes:
        self._root = id(value)
        data = super().dumps(value)
        for at, item in enumerate(self.items if self._written else ()):
            if id(item) in self._implied and _arrays.bounds_of(item.target) in self._written:
                self.items[at] = InOut(item.target)
        return data

    def objects(self) -> tuple[list[Any], list[Any]]:
        """What it has pickled but for numbers and texts: the mutable objects in order, and the rest."""
        met = [it for it in self.memo.copy().values() if type(it[1]) not in _code.IMMUTABLE]
        met.sort(key=itemgetter(0))
        ignored = self.unwatched | self.heritage.registered
        if self._definitions:
            ignored = ignored.union(_search.Search(enters_code=False).visit(self._definitions).seen)
        values = list(map(itemgetter(1), met))
        kinds = set(filter(_states.is_mutable, set(map(type, values))))
        cells = self._assigned_cells - ignored
        flags = [type(it) in kinds and id(it) not in ignored or id(it) in cells for it in values]
        return list(compress(values, flags)), list(compress(values, map(not_, flags)))

    def _reduce_inventory(self, inventory: Inventory) -> Reduction:
        mutable, others = self.objects()
        futures = [it for it in self.items if isinstance(it, Task)]
        if not (mutable or futures or inventory.variables):
            return _pickling.same, (None,)
        if mutable or inventory.variables:
            # Not the list of the call's values, since a cycle would keep its arrays alive.
            others = [it for it in others if id(it) != self._root]
            # A child has other objects in the place of these.
            stand_ins = Task, _Switch, _Reduced
            inventory.others = [it for it in others if not isinstance(it, stand_ins)]
        inventory.mutable, inventory.futures, places = mutable, futures, tuple(inventory.arrays)
        return make_inventory, (inventory.variables, places, mutable, inventory.others, futures)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return self._reduce_array(value, None, np.asarray, ())
        if kind is Inventory:
            return self._reduce_inventory(value)
        if kind is _Reduced:
            return value.reduction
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
        if kind is io.TextIOWrapper and not self._is_variable and _is_opened_for_reading(value):
            raise TypeError("a child cannot read on in an open file. Pass its path, or its text")
        lazy = () if self._is_variable and self._access is None else _frames.lazy_blocks(value)
        if lazy and self._access is None:
            return _frames.reduce_lazy(value, lazy)
        if lazy and self._access is not In:
            raise ValueError(
                f"a child cannot write a {kind.__name__} that shares its data with another pandas "
                "object, since both would change. Leave the mark out, or mark a copy() of it"
            )
        self.has_hidden_state |= _pickling.is_consumed(value)
        if _pickling.place_of_generator(value):
            self.unwatched.add(id(value))
        if str(kind.__module__).startswith("pandas."):
            # A group-by fills this table when it is read.
            self.unwatched.add(id(getattr(value, "__dict__", {}).get("_cache")))
        reduction = _arrays.reduce_wrapper(value) or super().reducer_override(value)
        if _arrays.is_tensor(value) and value.is_leaf and value.grad is not None:
            # Torch's own pickle leaves it behind.
            plain = value.__reduce_ex__(5) if reduction is NotImplemented else reduction
            return _with_gradient, (_Reduced(plain), value.grad)
        return reduction

    def _access_of(self, array: Array) -> type[Mark]:
        if not array.flags.writeable:
            return In
        return self._access or (InOut if self._owns(_arrays.address_of(array)) else In)

    def _reduce_array(
        self,
        array: Array,
        access: type[Mark] | None,
        make: Callable[..., Any],
        more: tuple[Any, ...],
    ) -> Any:
        if array.itemsize == 0:
            return np.empty, (array.shape, array.dtype)
        dtype = None if _arrays.has_builtin_dtype(array) else array.dtype
        mark = (access or self._access_of(array))(array)  # type: ignore[call-arg]
        if access is None and type(mark) is In and array.flags.writeable:
            self._implied.add(id(mark))
        return _rebuild, (make, self.leave_out(mark), dtype, more)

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
        for inner, its_access in _search.check_mark(mark).arrays:
            memory = _arrays.as_array(inner, is_marked=False)
            if access is not In and its_access is not In and memory is not None:
                self._written.add(_arrays.bounds_of(memory))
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
        return (_watched_middle if is_masked else _middle), parts

    def _reduce_future(self, future: Any) -> Reduction:
        if self._is_variable:
            raise TypeError("a future can be an argument, but not a variable")
        if future._is_revealed():
            return _pickling.same, (future.result(),)
        future._lend().check_unchanged()
        return _pickling.same, (self.leave_out(future),)

    def _reduce_cell(self, cell: CellType) -> Reduction:
        contents = _code.contents_of(cell)
        if isinstance(contents, Task):
            raise TypeError("a child cannot use a future of a closure; pass it as an argument")
        state = () if contents is ... else (("cell_contents", contents),)
        return _make_cell, (), state, None, None, _set_attributes

    def _reduce_definition(self, value: Any) -> Any:
        if id(value) in _HELPERS:
            return NotImplemented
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
        if issubclass(type(value), type):
            return self._reduce_class(value)
        if self.heritage.is_referable(value) or _code.is_dispatcher(value):
            return super().reducer_override(value)
        if not is_function:
            return (
                (_make_cached, (value.__wrapped__, value.cache_parameters()))
                if is_users
                else NotImplemented
            )
        return self._reduce_function(value)

    def _reduce_class(self, kind: type) -> Any:
        reduction = super().reducer_override(kind)
        if reduction is not NotImplemented and len(reduction) == 6:
            _, (attributes, _) = state = reduction[2]
            if _code.is_defined_by_user(kind):
                # These travel as variables.
                for variable in _code.attributes_of(kind, []):
                    if type(variable.value) in (list, dict, set):
                        attributes.pop(variable.name, None)
            self._definitions.append(state)
        return reduction

    def _reduce_function(self, function: FunctionType) -> Any:
        code, cells = function.__code__, function.__closure__ or ()
        is_changed = _joint.changes_itself(function)
        self.has_hidden_state |= is_changed
        if _code.has_its_name(function) and not is_changed:
            self._definitions += _code.captured_by(function)
        else:
            assigned = _code.usage_of(code).assigned_cells
            pairs = zip(code.co_freevars, cells, strict=True)
            self._assigned_cells.update(id(cell) for name, cell in pairs if name in assigned)
        module = _code.module_of(function)
        if module is None:
            reduction = super().reducer_override(function)
            # These are its globals in a child.
            self.unwatched.add(id(reduction[1][1]))
            return reduction
        names = ["__name__", "__qualname__", "__module__", "__doc__", "__defaults__"]
        names += (it for it in ("__kwdefaults__", "__dict__") if getattr(function, it))
        with suppress(NameError):  # From Python 3.14 on, they are evaluated only now.
            names += ["__annotations__"] * bool(function.__annotations__)
        state = tuple((name, getattr(function, name)) for name in names)
        self.unwatched.update(id(it) for name, it in state if name != "__dict__" or not is_changed)
        args = code, module.__name__, not _code.is_users(module), function.__closure__
        return _make_function, args, state, None, None, _set_attributes


def _watched_middle(_before: None, value: Any, _after: None) -> Any:
    return _arrays.watch_mask(value)


# The ids of the functions that most pickles call. They go by name, and need no further look.
_HELPERS = frozenset(
    id(it)
    for it in (
        *(_make_cell, _make_function, _middle, _rebuild, _set_attributes),
        *(_pickling.inherited, _pickling.same, make_inventory),
    )
)
