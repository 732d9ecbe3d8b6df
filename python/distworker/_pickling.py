"""Values between processes: cloudpickle, except for what both sides already have."""

import io
import pickle
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from types import FunctionType
from typing import Any

import cloudpickle

from . import _native
from ._arrays import is_shared

# By id, what some worker's children have inherited. A fork keeps ids.
_bequeathed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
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

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        # Whether the children import `__main__` again, and are no forks.
        self.is_by_name = False

    def add(self, value: object) -> None:
        self.objects[id(value)] = value
        with suppress(TypeError):
            _bequeathed[id(value)] = value

    def add_definitions(self, values: Iterable[Any]) -> None:
        """Adds those of `values` that `__main__` has defined, and their methods."""
        for value in list(values):
            kind = type(value)
            if kind in (staticmethod, classmethod):
                self.add_definitions([value.__func__])
            elif kind is FunctionType or issubclass(kind, type):
                is_new = value.__module__ == "__main__" and id(value) not in self.objects
                if is_new and (has_its_name(value) or not self.is_by_name):
                    self.add(value)
                    self.add_definitions(vars(value).values())

    def is_referable(self, value: Any) -> bool:
        """Whether a child finds `value` without a copy."""
        if id(value) in self.objects:
            return True
        return has_its_name(value) and value.__module__ != "__main__"


# In a child, what it shares with its host.
heritage = Heritage()


def has_its_name(value: Any) -> bool:
    """Whether its module and qualified name lead to `value`."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return False
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value


def _inherited(key: int) -> Any:
    return heritage.objects[key] if key in heritage.objects else _bequeathed[key]


def _generator(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _view(index: int) -> Any:
    raise AssertionError("`_ViewLoader` replaces this function")


class _Pickler(cloudpickle.Pickler):
    heritage: Heritage
    core: _native.Core | None
    shared: list[object]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.heritage.objects:
            return NotImplemented if self.heritage.is_by_name else (_inherited, (id(value),))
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
    return dump(value, heritage)


def load(data: bytes | memoryview, views: Sequence[Any] = ()) -> Any:
    """`views` stand for what `dump` has put into `shared`."""
    if not views:
        return pickle.loads(data)
    loader = _ViewLoader(io.BytesIO(data))
    loader.views = views
    return loader.load()
