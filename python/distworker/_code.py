"""Which code is the user's own, and which variables a function or a class depends on."""

import dataclasses
import dis
import enum
import os
import re
import sys
import sysconfig
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache, singledispatch
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import cloudpickle

T = TypeVar("T")

# The most entries of each cache.
MAX_ENTRIES = 4096
# In the globals of a function that `_local.freeze` has copied, the globals that they stand for.
REAL_GLOBALS = "__distworker_globals__"
IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})
# What an object of these packages holds belongs to other threads.
OPAQUE_PACKAGES = frozenset(
    (
        *("threading", "_thread", "queue", "_queue", "logging", "asyncio", "_asyncio"),
        *("concurrent", "multiprocessing", "weakref", "distworker"),
    )
)

_LIBRARY_PATHS = tuple(
    os.path.join(path, "")
    for path in (
        sysconfig.get_path("stdlib"),
        os.path.dirname(os.__file__),
        os.path.dirname(__file__),
    )
)

# What the native module checks before it uses a route again: an object or a mapping, a name, the
# value under it (`...` for none), and whether that is an attribute. The name None asks for a length.
Guard: TypeAlias = tuple[object, object, object, bool]


def by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function of a class."""
    return lru_cache(maxsize=MAX_ENTRIES)(function)


def by_code(function: Callable[[CodeType], T]) -> Callable[[CodeType], T]:
    """Caches a function of a code object by its identity, since its hash reads all of it."""
    known: dict[int, tuple[CodeType, T]] = {}

    def cached(code: CodeType) -> T:
        entry = known.get(id(code))
        if entry is None:
            if len(known) >= MAX_ENTRIES:
                known.clear()
            entry = known[id(code)] = code, function(code)
        return entry[1]

    return cached


class Variable(NamedTuple):
    """A global of a module, an attribute of a class or a function, or a cell of a function."""

    owner: Any
    # A number is an index into the closure.
    name: str | int
    value: Any


class Slot:
    """The place of a `Variable`. `...` stands for no value."""

    __slots__ = ("name", "owner")

    def __init__(self, owner: Any, name: str | int) -> None:
        self.owner, self.name = owner, name

    def read(self) -> Any:
        owner, name = self.owner, self.name
        if isinstance(name, int):
            return contents_of(owner.__closure__[name])
        if name == "registry" and is_dispatcher(owner):
            return implementations_of(owner)
        return getattr(owner, name) if name.endswith("defaults__") else vars(owner).get(name, ...)

    def write(self, value: Any) -> None:
        owner, name = self.owner, self.name
        if isinstance(name, int):
            set_contents(owner.__closure__[name], value)
        elif name == "registry" and is_dispatcher(owner):
            register_all(owner, value)
        elif value is not ...:
            setattr(owner, name, value)
        elif self.read() is not ...:
            delattr(owner, name)

    def describe(self) -> str:
        owner, name = self.owner, self.name
        if isinstance(name, int):
            return f"the variable {owner.__code__.co_freevars[name]!r}"
        is_main = owner is sys.modules["__main__"]
        return f"the variable {name if is_main else f'{owner.__name__}.{name}'!r}"


class Usage(NamedTuple):
    """What a function's code does with variables, that of the functions inside it included."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    assigned_globals: frozenset[str]
    assigned_cells: frozenset[str]
    # It may reach any global, by `globals()` or `eval`.
    is_dynamic: bool
    # The modules that it imports itself.
    imports: frozenset[str]


@by_code
def usage_of(code: CodeType) -> Usage:
    steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    inner = [usage_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]

    def named(*operations: str) -> frozenset[str]:
        return frozenset(name for operation, name in steps if operation.endswith(operations))

    names = named("_GLOBAL", "LOAD_NAME", "_OR_GLOBALS").union(*(it.globals for it in inner))
    # An expression of pandas names a variable as `@name`.
    texts = (it for it in code.co_consts if isinstance(it, str))
    names |= {name for text in texts for name in re.findall(r"@(\w+)", text)}
    imports = named("IMPORT_NAME")
    imports |= {f"{package}.{name}" for package in imports for name in named("IMPORT_FROM")}
    cells = named("STORE_DEREF", "DELETE_DEREF").union(*(it.assigned_cells for it in inner))
    return Usage(
        tuple(sorted(names)),
        frozenset(code.co_names).union(*(it.attributes for it in inner)),
        named("STORE_GLOBAL", "DELETE_GLOBAL").union(*(it.assigned_globals for it in inner)),
        cells.intersection(code.co_freevars),
        not names.isdisjoint(("globals", "eval", "exec")),
        imports.union(*(it.imports for it in inner)),
    )


@lru_cache(maxsize=MAX_ENTRIES)
def _is_library_file(path: str) -> bool:
    is_installed = (
        f"{os.sep}site-packages{os.sep}" in path or f"{os.sep}dist-packages{os.sep}" in path
    )
    return is_installed or path.startswith(_LIBRARY_PATHS)


def is_users(module: object) -> bool:
    """Whether it is `__main__`, or a module that is neither Python's nor an installed package's."""
    if module is sys.modules["__main__"]:
        return True
    if not isinstance(module, ModuleType):
        return False
    # Without `getattr`, which would wake a module that is imported lazily.
    variables = object.__getattribute__(module, "__dict__")
    path = variables.get("__file__")
    return isinstance(path, str) and path.endswith(".py") and not _is_library_file(path)


def is_defined_by_user(value: object) -> bool:
    name = getattr(value, "__module__", None)
    return isinstance(name, str) and is_users(sys.modules.get(name))


def is_sent_by_value(name: str) -> bool:
    """Whether cloudpickle has been told that children cannot import the module."""
    registered = cloudpickle.list_registry_pickle_by_value()
    return bool(registered) and any(name == it or name.startswith(f"{it}.") for it in registered)


def module_of(function: FunctionType) -> ModuleType | None:
    """The module whose globals it has. None if those are some other dict, as from `exec`."""
    variables = function.__globals__.get(REAL_GLOBALS, function.__globals__)
    name = variables.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) and not is_sent_by_value(name) else None
    return module if getattr(module, "__dict__", None) is variables else None


def is_users_function(function: FunctionType) -> bool:
    module = module_of(function)
    return module is None or is_users(module)


def has_its_name(value: Any) -> bool:
    """Whether its module and qualified name lead to `value`."""
    module, name = (getattr(value, "__module__", None), getattr(value, "__qualname__", None))
    if not (isinstance(module, str) and isinstance(name, str)):
        return False
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value


_DISPATCHER_CODE = singledispatch(repr).__code__  # type: ignore[attr-defined]


def is_dispatcher(value: object) -> bool:
    """Whether `functools.singledispatch` has made it."""
    return type(value) is FunctionType and value.__code__ is _DISPATCHER_CODE


def implementations_of(dispatcher: Any) -> tuple[tuple[type, Any], ...]:
    return tuple(dispatcher.registry.items())


def register_all(dispatcher: Any, implementations: Iterable[tuple[type, Any]]) -> None:
    for kind, function in implementations:
        dispatcher.register(kind, function)


def set_contents(cell: Any, value: Any) -> None:
    """`...` empties it."""
    cell.cell_contents = value
    if value is ...:
        del cell.cell_contents


def contents_of(cell: Any) -> Any:
    """`...` if it is empty."""
    try:
        return cell.cell_contents
    except ValueError:
        return ...


def captured_by(function: FunctionType) -> list[Any]:
    """Its defaults, the contents of its cells, and its attributes."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*values, *map(contents_of, function.__closure__ or ()), *vars(function).values()]


def guard_function(function: FunctionType, guards: list[Guard]) -> None:
    """Adds the guards of its code and of `captured_by`."""
    code = function.__code__
    counts = {
        "__code__": 1,
        "__defaults__": code.co_argcount,
        "__kwdefaults__": code.co_kwonlyargcount,
    }
    guards += ((function, it, getattr(function, it), True) for it in counts if counts[it])
    guards += [
        (cell, "cell_contents", contents_of(cell), True) for cell in function.__closure__ or ()
    ]
    for mapping in vars(function), function.__kwdefaults__:
        if mapping is not None:
            guards.append((mapping, None, len(mapping), False))
            guards += [(mapping, name, value, False) for name, value in mapping.items()]


def _through(
    module: ModuleType, usage: Usage, guards: list[Guard], seen: set[int]
) -> Iterator[Variable]:
    """What the code may reach as `module.name`: the variables of a user's module, and submodules."""
    if id(module) in seen:
        return
    seen.add(id(module))
    variables, is_own = vars(module), is_users(module)
    for name in sorted(it for it in usage.attributes if it in variables):
        value = variables[name]
        is_module = isinstance(value, ModuleType)
        is_submodule = is_module and value.__name__ == f"{module.__name__}.{name}"
        if is_submodule or (is_own and not name.startswith("__")):
            guards.append((variables, name, value, False))
            yield Variable(module, name, value)
            if is_module:
                yield from _through(value, usage, guards, seen)


def constants_of(module: ModuleType, guards: list[Guard]) -> list[Variable]:
    """The numbers and texts of a user's module, for code that may ask for any of them by name."""
    variables = vars(module)
    pairs = [it for it in variables.items() if type(it[1]) in IMMUTABLE and it[0][:2] != "__"]
    guards.append((variables, None, len(variables), False))
    guards += ((variables, name, value, False) for name, value in pairs)
    return [Variable(module, name, value) for name, value in pairs]


def imported_by(function: FunctionType) -> list[ModuleType]:
    """The user's modules that it imports inside its body."""
    modules = (sys.modules.get(name) for name in sorted(usage_of(function.__code__).imports))
    return [module for module in modules if module is not None and is_users(module)]


def globals_of(function: FunctionType, guards: list[Guard]) -> list[Variable]:
    """The globals that a user's function names. Their owner is None if they are no module's."""
    if not is_users_function(function):
        return []
    module, usage, found = module_of(function), usage_of(function.__code__), []
    for name in usage.globals:
        value = function.__globals__.get(name, ...)
        guards.append((function.__globals__, name, value, False))
        if value is not ... and name not in ("__name__", "__builtins__"):
            found.append(Variable(module, name, value))
    if usage.is_dynamic and module is not None:
        found += constants_of(module, guards)
    seen: set[int] = set()
    for value in [it.value for it in found] + captured_by(function) + imported_by(function):
        if isinstance(value, ModuleType):
            found += _through(value, usage, guards, seen)
    return found


def own_variables(function: FunctionType) -> Iterator[Variable]:
    """What a child that has `function` already needs to hear of. `guard_function` guards them."""
    for name in "__defaults__", "__kwdefaults__":
        if getattr(function, name):
            yield Variable(function, name, getattr(function, name))
    for index, cell in enumerate(function.__closure__ or ()):
        if contents_of(cell) is not ...:
            yield Variable(function, index, cell.cell_contents)
    yield from (Variable(function, name, value) for name, value in vars(function).items())


def functions_in(value: object) -> list[Any]:
    """The functions behind an attribute of a class."""
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [it for it in (value.fget, value.fset, value.fdel) if it is not None]
    if isinstance(value, cached_property):
        return [value.func]
    return [value] if isinstance(value, FunctionType) else []


def attributes_of(kind: type, guards: list[Guard]) -> Iterator[Variable]:
    """The methods and the data of a user's class, but not what Python or a metaclass has made."""
    variables = vars(kind)
    is_plain = type(kind) in (type, ABCMeta) and not issubclass(kind, tuple)
    guards.append((variables, None, len(variables), False))
    for name, value in variables.items():
        # From Python 3.14 on, this has the whole namespace of the class in its closure.
        if name == "__annotate_func__":
            continue
        if functions := functions_in(value):
            code = getattr(functions[0], "__code__", None)
            is_generated = code is not None and code.co_filename == "<string>" and name[:2] == "__"
            is_wanted = not (is_generated and dataclasses.is_dataclass(kind))
            is_wanted &= (
                code is None
                or is_users_function(functions[0])
                or hasattr(functions[0], "__wrapped__")
            )
        else:
            is_special = (
                name == "_abc_impl" or (name[0] == name[-1] == "_") or issubclass(kind, enum.Enum)
            )
            is_data = not is_special and not hasattr(type(value), "__get__")
            is_wanted = is_data and (is_plain or type(value) in IMMUTABLE)
        if is_wanted:
            guards.append((variables, name, value, False))
            yield Variable(kind, name, value)
