"""How a task's function reaches a child, without being pickled for each task where that is safe."""

import builtins
import dis
import itertools
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal, TypeAlias

from . import _native, _pickling

# The most entries of each cache, and the largest pickle that is kept in one.
_MOST_ENTRIES = 4096
_MOST_BYTES = 16384
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, ModuleType})

# What `submit.c` needs: the callable's id; a key and a pickle, or None if the function is pickled
# with each call, or False if it is native; and the function, so that its id is not used again.
Route: TypeAlias = tuple[int, bytes | Literal[False] | None, object]


class NativeFunction:
    """A `DistTaskFn` that has been registered with a worker. `Worker.load` makes one.

    It is submitted with arrays and tokens, and then at most one `bytes`, its parameters.
    """

    def __init__(self, worker: _native.Door, callable_id: int) -> None:
        self._owner = worker._core.handle()
        self._callable_id = callable_id

    def __repr__(self) -> str:
        return f"NativeFunction(callable_id={self._callable_id})"


@lru_cache(maxsize=_MOST_ENTRIES)
def _globals_of(code: CodeType) -> tuple[str, ...]:
    steps = dis.get_instructions(code)
    names = {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(_globals_of(constant))
    return tuple(names)


@lru_cache(maxsize=_MOST_ENTRIES)
def _rebinds(code: CodeType) -> bool:
    """Whether it assigns to a variable that outlives the call, so that a copy cannot run twice."""
    return any(
        step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        or (step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars)
        for step in dis.get_instructions(code)
    ) or any(isinstance(inner, CodeType) and _rebinds(inner) for inner in code.co_consts)


def _captured_by(function: FunctionType) -> list[Any]:
    """Its defaults, and the variables that it names. A builtin stands as its module."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    for name in _globals_of(function.__code__):
        values.append(function.__globals__.get(name, builtins if hasattr(builtins, name) else ...))
    return values


class Router:
    """One worker's routes."""

    def __init__(self, core: _native.Core, heritage: _pickling.Heritage) -> None:
        self._core, self._heritage = core, heritage
        # Registered before the start, so that the children know the later names.
        self._unnamed = core.name(b"python")
        self._callables: dict[str, int] = {}
        # A child hears from the workers of several levels, whose slots differ.
        self._keys = itertools.count(core.first_slot << 36)
        # By the ids of a function's parts: its key and pickle, and those parts.
        self._known: dict[tuple[int, ...], tuple[bytes | None, list[object]]] = {}

    def route(self, function: Any, is_local: bool) -> Route:
        if isinstance(function, NativeFunction):
            # Another rank has the same callables, under another handle.
            if function._owner != self._core.handle() and self._core.outer is None:
                raise ValueError(f"{function!r} belongs to another worker")
            return self._settle((function._callable_id, False, function))
        if not callable(function):
            raise TypeError(f"a task's function must be callable, not {type(function).__name__}")
        callable_id = self._callable_id(function)
        if is_local:
            return callable_id, None, function
        if self._heritage.is_referable(function):
            return self._settle((callable_id, self._pickle(function), function))
        parts: list[object] = []
        if not self._take_apart(function, parts):
            return callable_id, None, function
        key = tuple(map(id, parts))
        known = self._known.get(key)
        if known is None:
            if len(self._known) >= _MOST_ENTRIES:
                self._known.clear()
            known = self._known[key] = self._pickle(function), parts
        route = callable_id, known[0], function
        is_constant = not function.__closure__ and all(type(it) is ModuleType for it in parts[1:])
        return self._settle(route) if is_constant else route

    def _settle(self, route: Route) -> Route:
        """Lets `submit` find `route` without asking again."""
        if len(self._core.routes) >= _MOST_ENTRIES:
            self._core.routes.clear()
        self._core.routes[id(route[2])] = route
        return route

    def _callable_id(self, function: Any) -> int:
        """An id with the function's name, for errors and traces."""
        while isinstance(function, partial):
            function = function.func
        name = str(getattr(function, "__qualname__", type(function).__qualname__))
        if name not in self._callables and len(self._callables) < _MOST_ENTRIES:
            text = name[-250:].replace("\0", " ").encode(errors="replace")
            self._callables[name] = self._core.name(text)
        return self._callables.get(name, self._unnamed)

    def _pickle(self, function: object) -> bytes | None:
        data = _pickling.dump(function, self._heritage)
        return next(self._keys).to_bytes(8) + data if len(data) <= _MOST_BYTES else None

    def _take_apart(self, function: Any, parts: list[object]) -> bool:
        """Lists all that the pickle of `function` depends on. False if some of it is mutable."""
        if type(function) is not FunctionType or function.__dict__ or _rebinds(function.__code__):
            return False
        # Functions that call each other, or two closures of one definition.
        if any(part is function.__code__ for part in parts):
            return False
        parts.append(function.__code__)
        try:
            values = _captured_by(function)
        except ValueError:  # A cell is empty.
            return False
        for value in values:
            is_large = type(value) in (str, bytes) and len(value) > _MOST_BYTES
            if (type(value) in _IMMUTABLE and not is_large) or self._heritage.is_referable(value):
                parts.append(value)
            elif not self._take_apart(value, parts):
                return False
        return True
