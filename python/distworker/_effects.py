"""What a function's code visibly does to the objects that it names.

`effects_of` is a guess from the bytecode, and only chooses between two ways to pass an object. An
instruction acts on the name whose source text starts where its own does: in `log["a"].append(x)`,
the subscript, the method and the call all start at `log`.
"""

import dis
import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from . import _code

_MUTATORS = frozenset(
    (
        *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert"),
        *("move_to_end", "pop", "popitem", "popleft", "put", "put_nowait", "remove", "reverse"),
        *("rotate", "set_result", "setdefault", "sort", "update", "__delitem__", "__setitem__"),
    )
)
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_LOADS = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_PURE_BUILTINS = frozenset(
    (
        *(
            "abs",
            "all",
            "any",
            "bool",
            "bytes",
            "dict",
            "divmod",
            "enumerate",
            "float",
            "int",
            "len",
        ),
        *(
            "list",
            "max",
            "min",
            "pow",
            "range",
            "round",
            "set",
            "sorted",
            "str",
            "sum",
            "tuple",
            "zip",
        ),
    )
)
_PURE_NUMPY = frozenset(
    ("arange", "array", "asarray", "empty", "eye", "fft", "full", "linalg", "ones", "zeros")
)
_Place: TypeAlias = tuple[int, int]
# A field of `Effects`.
Use: TypeAlias = Literal["written", "polled", "awaited"]


class Call(NamedTuple):
    """`root(...)` or `root.method(...)`."""

    root: str
    method: str | None
    # The names that are whole arguments.
    args: frozenset[str]


class Effects(NamedTuple):
    """The names in a function's code, and but for the first two in that of the functions inside it."""

    # The globals that it reads.
    loaded: frozenset[str]
    # The functions and the methods that it calls.
    called: frozenset[str]
    # Those whose objects it changes, as in `x[0] = 1` and `x.append(1)`.
    written: frozenset[str]
    # Those that it reads in a `while` loop, and so may be waiting to see changed.
    polled: frozenset[str]
    # Those of them that it surely waits for: the loop sleeps, or tests them as it would a flag.
    awaited: frozenset[str]
    # The attributes that it assigns to, other than those of `self`.
    assigned_attributes: frozenset[str]
    calls: frozenset[Call]


def is_mutator(name: str | None) -> bool:
    return name in _MUTATORS


def span_of(step: dis.Instruction) -> tuple[_Place, _Place]:
    line, end_line, column, end_column = (it or 0 for it in step.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)


def loaded_by(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may stand for two."""
    if not any(it in step.opname for it in _LOADS):
        return ()
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return names[1:] if step.opname.startswith("STORE") else names


def _while_loops(steps: list[dis.Instruction]) -> Iterator[list[dis.Instruction]]:
    index = {step.offset: at for at, step in enumerate(steps)}
    for at, step in enumerate(steps):
        if "BACKWARD" in step.opname and "NO_INTERRUPT" not in step.opname:
            body = [it for it in steps[index[step.argval] : at] if it.opname != "EXTENDED_ARG"]
            if body and body[0].opname != "FOR_ITER" and not _is_after_handler(body):
                yield [*body, step]


def _awaited_in(loop: list[dis.Instruction]) -> set[str]:
    tests = {span_of(it)[0][0] for it in loop if "_IF_" in it.opname}
    bounds = {
        span_of(it)[0][0] for it in loop if it.opname == "COMPARE_OP" and it.argval[0] in "<>"
    }
    sleeps = any(it.argval == "sleep" for it in loop if it.opname != "LOAD_CONST")
    steps = (it for it in loop if sleeps or span_of(it)[0][0] in tests - bounds)
    return {name for it in steps for name in loaded_by(it)}


def _is_after_handler(body: list[dis.Instruction]) -> bool:
    """A handler lies after the function's end, and jumps back to what follows its block."""
    is_handler = any(it.opname == "PUSH_EXC_INFO" for it in body)
    return is_handler and span_of(body[0])[0] > span_of(body[-1])[0]


@_code.by_code
def effects_of(code: CodeType) -> Effects:
    steps = list(dis.get_instructions(code))
    roots: dict[_Place, set[str]] = defaultdict(set)
    # The second of two loads in one instruction has no place, so it is known only by its line.
    unplaced: dict[int, set[str]] = defaultdict(set)
    methods: dict[_Place, str] = {}
    # The places of the names that are only the start of a longer expression.
    continued: set[_Place] = set()
    written, attributes, calls = set[str](), set[str](), set[Call]()
    for step in steps:
        (start, end), loaded = span_of(step), loaded_by(step)
        if loaded:
            roots[start].add(loaded[0])
            unplaced[start[0]].update(loaded[1:])
        names = roots.get(start) or unplaced[start[0]]
        if step.opname in _STORES or (step.opname == "BINARY_OP" and step.argrepr[-1:] == "="):
            written |= names
            if "ATTR" in step.opname and (names != {"self"} or "__class__" in code.co_names):
                attributes.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            methods[start] = step.argval
            written |= names if is_mutator(step.argval) else set()
        elif step.opname in ("CALL", "CALL_KW"):
            whole = (it for at, it in roots.items() if start < at < end and at not in continued)
            args = frozenset[str]().union(*whole)
            calls.update(Call(root, methods.get(start), args) for root in names)
        if step.opname.startswith(("BINARY_", "LOAD_ATTR", "LOAD_METHOD")):
            continued.add(start)

    loops = list(_while_loops(steps))
    polled = {name for loop in loops for it in loop for name in loaded_by(it)}
    awaited = set[str]().union(*map(_awaited_in, loops))
    loads = {it.argval for it in steps if it.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    called = {it.method or it.root for it in calls}
    for inner in (it for it in code.co_consts if isinstance(it, CodeType)):
        effects, own = effects_of(inner), {*inner.co_varnames, *inner.co_cellvars}
        written |= effects.written - own
        polled |= effects.polled - own
        awaited |= effects.awaited - own
        # A comprehension runs where it stands.
        if inner.co_name.endswith(("comp>", "<genexpr>")):
            loads |= effects.loaded
            called |= effects.called
        attributes |= effects.assigned_attributes
        calls.update(it._replace(args=it.args - own) for it in effects.calls if it.root not in own)
    sets = loads, called, written, polled, awaited, attributes, calls
    return Effects(*map(frozenset, sets))  # type: ignore[arg-type]


def _is_pure_numpy(name: str) -> bool:
    value = vars(np).get(name)
    is_computation = isinstance(value, np.ufunc | float | type(np.sum)) and "save" not in name
    return is_computation or name in _PURE_NUMPY or value in np.sctypeDict.values()


def is_closed(function: object, reached: list[FunctionType]) -> bool:
    """Whether, given numbers, texts and arrays, it surely uses no file, stream or variable of the
    environment. `reached` has the user's functions that it may call, itself included."""

    def is_pure(value: object) -> bool:
        name = getattr(value, "__name__", "") if callable(value) else ""
        is_numpys = value is vars(np).get(name, ...) and _is_pure_numpy(name)
        return is_numpys or type(value) in _code.IMMUTABLE or any(value is it for it in reached)

    def has_pure_code(user: FunctionType) -> bool:
        usage, variables = _code.usage_of(user.__code__), user.__globals__
        values = [*map(variables.get, usage.globals), *_code.captured_by(user)]
        return (
            not usage.imports
            and _PURE_BUILTINS.issuperset(it for it in usage.globals if it not in variables)
            and all(it is np or it is math or is_pure(it) for it in values)
            and not any(it in ("tofile", "dump") or it[:1] == "_" for it in attributes)
            and not (any(it is np for it in values) and has_impure_numpy)
        )

    # A module may be passed from one function to another.
    attributes = {name for it in reached for name in _code.usage_of(it.__code__).attributes}
    has_impure_numpy = not all(map(_is_pure_numpy, attributes.intersection(dir(np))))
    return is_pure(function) and all(map(has_pure_code, reached))


def parameters_of(code: CodeType) -> tuple[str, ...]:
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[:count]


def look_up(function: FunctionType, name: str, parameters: Mapping[str, Any]) -> Any:
    """The object that a name in `function` stands for; None if that is not known."""
    code = function.__code__
    if name in code.co_varnames or name in code.co_cellvars:
        return parameters.get(name)
    if name in code.co_freevars:
        return _code.contents_of((function.__closure__ or ())[code.co_freevars.index(name)])
    return function.__globals__.get(name)


def shared_names(
    function: FunctionType,
    parameters: Mapping[str, Any],
    known: dict[int, set[str]],
    use: Use,
) -> set[str]:
    """The names whose objects it uses so, by itself or in the user's functions. To put an object
    into another counts as writing both.

    `known` has the answers so far, by the ids of the functions.
    """
    if id(function) in known:
        return known[id(function)]
    effects = effects_of(function.__code__)
    names = known[id(function)] = set(getattr(effects, use))
    for root, method, args in effects.calls:
        if use == "written" and is_mutator(method):
            names |= args
        owner = look_up(function, root, parameters)
        is_bound = method is not None or type(owner) is not FunctionType
        callee = getattr(type(owner), method or "__call__", None) if is_bound else owner
        if type(callee) is FunctionType and _code.is_users_function(callee):
            own = parameters_of(callee.__code__)
            bound = dict(zip(own, [owner] * is_bound, strict=False))
            inner = shared_names(callee, bound, known, use).intersection(own)
            names |= {root} if inner & bound.keys() else set()
            names |= args if inner - bound.keys() else set()
    return names
