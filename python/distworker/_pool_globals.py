"""The globals of a function that goes to an `Executor`'s child by value, such as a lambda.

It comes with copies of the host's globals. Where the child has changed a global since its start and
the host has not, the child's value takes the place of the copy.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from . import _code, _packing, _pickling, _unpacking
from ._arrays import Reduction

# In a child, by the name of a module: its globals, and a copy of those from before the initializer.
# The copy lacks the objects that the initializer has changed in place.
_modules: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}


def _module_name(variables: dict[str, Any]) -> str:
    name = str(variables.get("__name__"))
    return "__main__" if name == "__mp_main__" else name


def _functions_behind(values: Iterable[Any]) -> list[FunctionType]:
    """The user's functions that a call with these values may run."""
    found: list[FunctionType] = []
    stack, seen = _packing.definitions_in(list(values)), set()
    while stack:
        if id(definition := stack.pop()) in seen:
            continue
        seen.add(id(definition))
        if isinstance(definition, type):
            inner = [it for value in vars(definition).values() for it in _code.functions_in(value)]
            inner += definition.__bases__
        else:
            inner = _code.captured_by(definition)
            if _code.is_users_function(definition):
                found.append(definition)
                inner += (it.value for it in _code.globals_of(definition, []))
        stack += _packing.definitions_in(inner)
    return found


@contextmanager
def initializing(call: Iterable[Any]) -> Iterator[None]:
    """Notes which globals a child changes from here on. The block runs its initializer, `call`."""
    functions = _functions_behind(call)
    spaces = [vars(it) for it in list(sys.modules.values()) if _code.is_users(it)]
    # In a spawned child, the functions of `__main__` have another dict than that module.
    main = vars(sys.modules["__main__"]).values()
    spaces += (it.__globals__ for it in main if type(it) is FunctionType)
    spaces += (it.__globals__ for it in functions)
    by_name = {_module_name(it): it for it in spaces}
    _modules.clear()
    _modules.update((name, (it, dict(it))) for name, it in by_name.items())

    named = {
        (_module_name(function.__globals__), name): value
        for function in functions
        for name in _code.usage_of(function.__code__).globals
        if not isinstance(value := function.__globals__.get(name), FunctionType | type)
    }
    digests = {key: _unpacking.digest_of(it, with_elements=True) for key, it in named.items()}
    yield
    for (module, name), value in named.items():
        if _unpacking.digest_of(value, with_elements=True) != digests[module, name]:
            _modules[module][1].pop(name, None)


def reduce_function(
    function: FunctionType, reduction: Reduction, heritage: _pickling.Heritage
) -> Reduction:
    """Adds to cloudpickle's `reduction` which globals the host has not assigned to since the start."""
    module = _code.module_of(function)
    if module is None:
        return reduction
    variables = vars(module)
    names = [
        name
        for name in _code.usage_of(function.__code__).globals
        if name not in variables or heritage.is_original(module, name, variables[name])
    ]
    if not names:
        return reduction
    make, args, state, _, _, set_state = reduction
    return make, args, (set_state, state, module.__name__, names), None, None, _complete_function


def _complete_function(
    function: FunctionType, packed: tuple[Callable[[Any, Any], object], Any, str, list[str]]
) -> None:
    set_state, state, module, names = packed
    set_state(function, state)
    present, former = _modules.get(module, ({}, {}))
    for name in names:
        if name in present and present[name] is not former.get(name, ...):
            function.__globals__[name] = present[name]
