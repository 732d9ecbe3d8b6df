"""Values between processes: cloudpickle, except for what both sides already have."""

import io
import pickle
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from types import FunctionType
from typing import Any, TypeAlias

import cloudpickle

from . import _native
from ._arrays import is_shared

# What names an inherited object: its id, which a fork keeps; or among ranks, its qualified name and
# how many of that name came before it.
_Key: TypeAlias = int | tuple[str, int]
# What some worker's children have inherited.
_bequeathed: weakref.WeakValueDictionary[_Key, Any] = weakref.WeakValueDictionary()
# By the name of its class, where a module keeps its own random generator. `random.random` is a
# method of one, and a copy would give every task the same number.
_GENERATORS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
    "Generator": ("torch", "default_generator"),
}


class Heritage:
    """The objects that a worker's children have from their start, and that are never copied.

    cloudpickle would copy those of `__main__`, with their globals, and a task would then not see
    what the initializer has put there.
    """

    def __init__(self, has_ranks: bool = False) -> None:
        self.objects: dict[_Key, Any] = {}
        # By id.
        self.keys: dict[int, _Key] = {}
        self._namesakes: Counter[str] | None = Counter() if has_ranks else None
        # Whether the children import `__main__` again, and are no forks.
        self.is_by_name = False

    def add(self, value: object) -> None:
        key: _Key = id(value)
        if key in self.keys:
            return
        if self._namesakes is not None:
            name = str(getattr(value, "__qualname__", type(value).__qualname__))
            key = name, self._namesakes[name]
            self._namesakes[name] += 1
        self.keys[id(value)], self.objects[key] = key, value
        with suppress(TypeError):
            _bequeathed[key] = value

    def add_definitions(self, values: Iterable[Any]) -> None:
        """Adds those of `values` that `__main__` has defined, and their methods."""
        for value in list(values):
            kind = type(value)
            if kind in (staticmethod, classmethod):
                self.add_definitions([value.__func__])
            elif kind is FunctionType or issubclass(kind, type):
                is_new = value.__module__ == "__main__" and id(value) not in self.keys
                if is_new and (has_its_name(value) or not self.is_by_name):
                    self.add(value)
                    self.add_definitions(vars(value).values())

    def is_referable(self, value: Any) -> bool:
        """Whether a child finds `value` without a copy."""
        if id(value) in self.keys:
            return True
        return has_its_name(value) and value.__module__ != "__main__"


# In a child, what it shares with its host.
heritage = Heritage()
# Those of the workers with hosts, until they are closed.
of_hosts: dict[_native.Core, Heritage] = {}


def current() -> Heritage:
    """What the task on this thread shares with its submitter."""
    running = _native.running_core() if of_hosts else None
    return of_hosts.get(running[0], heritage) if running else heritage


def has_its_name(value: Any) -> bool:
    """Whether its module and qualified name lead to `value`."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return False
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value


def _inherited(key: _Key) -> Any:
    objects = current().objects
    if key in objects:
        return objects[key]
    if isinstance(key, tuple) and key not in _bequeathed:
        raise NameError(f"this rank had not defined {key[0]!r} when its worker started")
    return _bequeathed[key]


def _generator(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _view(index: int) -> Any:
    raise AssertionError("`_ViewLoader` replaces this function")


class _Pickler(cloudpickle.Pickler):
    heritage: Heritage
    core: _native.Core | None
    shared: list[object]

    def reducer_override(self, value: Any) -> Any:
        if key := self.heritage.keys.get(id(value)):
            return NotImplemented if self.heritage.is_by_name else (_inherited, (key,))
        place = _GENERATORS.get(type(value).__name__)
        if place and value is getattr(sys.modules.get(place[0]), place[1], None):
            return _generator, place
        if self.core is not None and is_shared(value, self.core):
            self.shared.append(value)
            return _view, (len(self.shared) - 1,)
        return super().reducer_override(value)


class _ViewLoader(pickle.Unpickler):
    views: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.views.__getitem__ if found is _view else found


def dump(
    value: object,
    heritage: Heritage,
    core: _native.Core | None = None,
    shared: list[object] | None = None,
) -> bytes:
    """Pickles `value`. Its marks and arrays of `core`'s arena go into `shared`, if that is given."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.heritage, pickler.core = heritage, None
    if shared is not None:
        pickler.core, pickler.shared = core, shared
    pickler.dump(value)
    return file.getvalue()


def dump_result(value: object) -> bytes:
    return dump(value, current())


def load(data: bytes | memoryview, views: Sequence[Any] = ()) -> Any:
    """`views` stand for what `dump` has put into `shared`."""
    if not views:
        return pickle.loads(data)
    loader = _ViewLoader(io.BytesIO(data))
    loader.views = views
    return loader.load()
