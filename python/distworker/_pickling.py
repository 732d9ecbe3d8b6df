"""Values between processes: cloudpickle, except for what both sides already have."""

import functools
import io
import pickle
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from . import _arrays, _code, _frames, _native, _sentinels, _states
from ._arrays import Reduction

# What names an inherited object: its id, which a fork keeps; or among ranks, its qualified name and
# how many of that name came before it.
_Key: TypeAlias = int | tuple[str, int]
# What some worker's children have inherited.
_bequeathed: weakref.WeakValueDictionary[_Key, Any] = weakref.WeakValueDictionary()
# The classes that have been pickled by value, or made from such a pickle, in this process.
_complete_classes: weakref.WeakSet[type] = weakref.WeakSet()
# By the name of its class, where a module keeps its own random generator. `random.random` is a
# method of one, and a copy would give every task the same number.
_GENERATORS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Generator": ("torch", "default_generator"),
}


def _identity(value: object) -> tuple[int, object]:
    """Holds `value`, so that its id stays its own, unless it may be large."""
    is_held = type(value) in _code.IMMUTABLE or isinstance(value, FunctionType | type | ModuleType)
    return id(value), value if is_held else type(value)


class Heritage:
    """What a worker's children have from their start, and is therefore never copied."""

    def __init__(self, has_ranks: bool = False) -> None:
        self.has_ranks = has_ranks
        self.objects: dict[_Key, Any] = {}
        # By id.
        self.keys: dict[int, _Key] = {}
        # The ids of what `Worker.register` was given. Nothing looks inside those.
        self.registered: set[int] = set()
        self._namesakes: Counter[str] = Counter()
        # Whether the children import `__main__` again, and are no forks.
        self.is_by_name = False
        # The variables of a module, a class or a function as they were at the start, or when a task
        # first needed them.
        self._originals: weakref.WeakKeyDictionary[Any, dict[str | int, tuple[int, object]]]
        self._originals = weakref.WeakKeyDictionary()

    def __reduce__(self) -> Reduction:
        """A spawned child inherits nothing."""
        return Heritage, (self.has_ranks,)

    def add(self, value: object) -> None:
        key: _Key = id(value)
        if key in self.keys:
            return
        if self.has_ranks:
            name = str(getattr(value, "__qualname__", type(value).__qualname__))
            key = name, self._namesakes[name]
            self._namesakes[name] += 1
        self.keys[id(value)], self.objects[key] = key, value
        with suppress(TypeError):
            _bequeathed[key] = value

    def add_definitions(self, values: Iterable[Any]) -> None:
        """Adds those of `values` that `__main__` has defined, and their methods."""
        for value in list(values):
            if type(value) in (staticmethod, classmethod):
                self.add_definitions([value.__func__])
            elif type(value) is FunctionType or issubclass(type(value), type) or is_cached(value):
                is_new = value.__module__ == "__main__" and id(value) not in self.keys
                if is_new and (_code.has_its_name(value) or not self.is_by_name):
                    self.add(value)
                    self._originals_of(value)
                    self.add_definitions(vars(value).values())

    def note_originals(self) -> None:
        """Remembers the globals of the user's modules as they are at the start."""
        for module in filter(_code.is_users, list(sys.modules.values())):
            self._originals_of(module)

    def _originals_of(self, owner: Any) -> dict[str | int, tuple[int, object]]:
        originals = self._originals.get(owner)
        if originals is None:
            variables: dict[str | int, Any] = dict(vars(owner))  # type: ignore[arg-type]
            if type(owner) is FunctionType:
                variables.update(it[1:] for it in _code.own_variables(owner))
                variables["__code__"] = owner.__code__
            originals = self._originals[owner] = {
                name: _identity(it) for name, it in variables.items()
            }
        return originals

    def is_original(self, owner: Any, name: str | int, value: object) -> bool:
        """Whether the variable still names the object that it did at the start."""
        return self._originals_of(owner).get(name, (0,))[0] == id(value)

    def note_sent(self, owner: Any, name: str | int) -> None:
        """Remembers that a child may have this variable, in case it is deleted."""
        self._originals_of(owner).setdefault(name, (0, None))

    def deleted(self, owner: Any, names: Iterable[str] | None = None) -> list[str]:
        """Those of `names`, or of all, that a child may have and `owner` has no longer."""
        known, present = self._originals_of(owner), vars(owner)
        return [
            name
            for name in (list(known) if names is None else names)
            if name not in present and name in known and isinstance(name, str)
        ]

    def modules(self) -> list[ModuleType]:
        """The user's modules that it knows of."""
        return [it for it in list(self._originals) if isinstance(it, ModuleType)]

    def rebound_globals(self) -> Iterator[tuple[ModuleType, str]]:
        """The globals that are no longer what they were at the start."""
        for module in self.modules():
            variables = list(vars(module).items())
            yield from (
                (module, name) for name, it in variables if not self.is_original(module, name, it)
            )

    def is_referable(self, value: Any) -> bool:
        """Whether a child finds `value` without a copy."""
        if id(value) not in self.keys:
            if not _code.has_its_name(value) or value.__module__ == "__main__":
                return False
            if _code.is_sent_by_value(value.__module__):
                return False
            if not _code.is_defined_by_user(value):
                return True
            # A module that has been reloaded has other functions than a child's.
            module, name = (sys.modules[value.__module__], value.__qualname__.partition(".")[0])
            if not self.is_original(module, name, getattr(module, name)):
                return False
        is_function = type(value) is FunctionType and id(value) not in self.registered
        return not is_function or self.is_original(value, "__code__", value.__code__)


def is_cached(value: object) -> bool:
    """Whether `functools.lru_cache` has made it."""
    return type(value) is type(_code._is_library_file)


# In a child, what it shares with its host.
heritage = Heritage()
# Those of the workers with hosts, by their handles, until they are closed.
of_hosts: dict[int, Heritage] = {}


def current() -> Heritage:
    """What the task on this thread shares with its submitter."""
    running = _native.running_worker() if of_hosts else None
    return of_hosts.get(running[0], heritage) if running else heritage


def inherited(key: _Key) -> Any:
    objects = current().objects
    if key in objects:
        return objects[key]
    if isinstance(key, tuple) and key not in _bequeathed:
        raise NameError(f"this rank had not defined {key[0]!r} when its worker started")
    return _bequeathed[key]


def is_generator(value: object) -> bool:
    """Whether it is a random generator of the user's own."""
    package = str(type(value).__module__).partition(".")[0]
    is_librarys = package in ("random", "numpy", "torch") and type(value).__name__ in _GENERATORS
    return is_librarys and not place_of_generator(value)


def is_consumed(value: object) -> bool:
    """Whether a use changes it unseen, as that of a random generator or an iterator does."""
    is_iterator = hasattr(type(value), "__next__") and not isinstance(value, io.TextIOWrapper)
    return is_iterator or is_generator(value)


def place_of_generator(value: object) -> tuple[str, str] | None:
    """The module and the name of a library's global random generator."""
    place = _GENERATORS.get(type(value).__name__)
    return place if place and value is getattr(sys.modules.get(place[0]), place[1], None) else None


def _generator(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _complete_class(kind: type, packed: tuple[Callable[[type, Any], object], Any]) -> None:
    """cloudpickle finds a class that the process has already, and would overwrite its attributes."""
    set_state, state = packed
    if kind not in _complete_classes:
        set_state(kind, state)
        _complete_classes.add(kind)


def _reduce_dispatcher(dispatcher: Any) -> Reduction:
    state = _code.implementations_of(dispatcher)
    args = (dispatcher.__wrapped__,)
    return functools.singledispatch, args, state, None, None, _code.register_all


def same(value: Any) -> Any:
    return value


class Pickler(cloudpickle.Pickler):
    """It can leave objects out of the pickle, as pickle does its out-of-band buffers.

    Those are gathered in `items`. `pickle.loads` takes their replacements as its `buffers`.
    """

    def __init__(self, heritage: Heritage, *, is_in_band: bool = False) -> None:
        self._file, self.heritage = io.BytesIO(), heritage
        self.items: list[Any] = []
        self._stand_ins: dict[pickle.PickleBuffer, object] = {}
        items, stand_ins = self.items, self._stand_ins

        # It is no method, since a cycle would keep the pickled objects alive.
        def take_out(buffer: pickle.PickleBuffer) -> None:
            items.append(stand_ins[buffer] if buffer in stand_ins else np.asarray(buffer.raw()))

        super().__init__(self._file, 5, buffer_callback=None if is_in_band else take_out)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def leave_out(self, item: object) -> pickle.PickleBuffer:
        """What to pickle in the place of `item`."""
        stand_in = pickle.PickleBuffer(bytearray())
        self._stand_ins[stand_in] = item
        return stand_in

    def reducer_override(self, value: Any) -> Any:
        key = self.heritage.keys.get(id(value))
        if key and self.heritage.is_referable(value):
            return NotImplemented if self.heritage.is_by_name else (inherited, (key,))
        if type(value) is object:
            return _sentinels.reduce(value, self.heritage.modules(), self.heritage.is_original)
        if type(value) is memoryview:
            return _arrays.reduce_memoryview(value)
        if _code.is_dispatcher(value) and not self.heritage.is_referable(value):
            return _reduce_dispatcher(value)
        if place := place_of_generator(value):
            return _generator, place
        reduction = super().reducer_override(value)
        if (
            issubclass(type(value), type)
            and reduction is not NotImplemented
            and len(reduction) == 6
        ):
            _complete_classes.add(value)
            make, args, state, _, _, set_state = reduction
            return make, args, (set_state, state), None, None, _complete_class
        return reduction


def dump(value: object, heritage: Heritage) -> bytes:
    """A pickle that has all of `value`."""
    return Pickler(heritage, is_in_band=True).dumps(value)


class ResultPickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return (
                NotImplemented if value.dtype.hasobject or not value.nbytes else self._array(value)
            )
        return _arrays.reduce_wrapper(value) or super().reducer_override(value)

    def _array(self, array: _arrays.Array) -> Reduction:
        data, is_fortran = _arrays.bytes_of(array)
        dtype = _arrays.describe_dtype(array.dtype)
        return _arrays.from_bytes, (self.leave_out(data), dtype, array.shape, is_fortran)


# What is pickled in the place of a result. A child of an `Executor` replaces it.
wrap_result: Callable[[Any], object] = same


def dump_result(value: object) -> list[Any]:
    """The pickle of what a task has returned, and then its out-of-band buffers."""
    pickler = ResultPickler(current())
    return [pickler.dumps(wrap_result(value)), *pickler.items]


class _Loaded(threading.local):
    def __init__(self) -> None:
        # By the id of each value, the mutable objects in it.
        self.objects: dict[int, list[Any]] = {}


_loaded = _Loaded()


def load_watched(data: Any, buffers: Iterable[Any] = ()) -> Any:
    """Unpickles the result of a future for a task, and notes its objects for `take_loaded`."""
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    value = unpickler.load()
    objects = (it for it in unpickler.memo.copy().values() if _states.is_mutable(type(it)))
    _loaded.objects[id(value)] = [it for it in objects if not place_of_generator(it)]
    for it in _loaded.objects[id(value)]:
        _frames.copy_on_write(it)
    return value


def take_loaded() -> dict[int, list[Any]]:
    taken, _loaded.objects = _loaded.objects, {}
    return taken


def load_result(parts: list[Any], copies: bool) -> Any:
    """Unless it `copies`, it is for a task, and the arrays are read-only views of `parts`."""
    data, *buffers = parts
    if not copies:
        return load_watched(data, buffers)
    return pickle.loads(data, buffers=[np.frombuffer(it, np.uint8).copy() for it in buffers])
