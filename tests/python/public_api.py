"""The package's public names and signatures, as lines that stay true when it only grows.

Run as a program, it appends the new ones to public_api.txt.

A callable's line has its required parameters. Each optional one has a line of its own, with its
position if it has one. So a new optional parameter at the end adds a line, and any other change to
a signature takes one away. A `submit` that passes keywords on to a function also has a line with
all its own, since a new one would be taken from that function.
"""

import ast
import ctypes
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

LIST = Path(__file__).with_name("public_api.txt")
# Users are given these, and do not make them.
NOT_CONSTRUCTED = {
    *(
        "Communicator",
        "Future",
        "Graph",
        "HostInfo",
        "NativeFunction",
        "TaskContext",
        "CaseResult",
    ),
    *("Buffer", "Context", "Fault", "Kernel", "Overrun", "Stream", "RunFailed"),
    *(
        "DistSubmitOutput",
        "DistSubmitResult",
        "Counters",
        "Actor",
        "Event",
        "Job",
        "DeviceArray",
    ),
}
PASS_ON_KEYWORDS = {"distworker.Worker.submit", "distworker.Executor.submit"}
PASS_ON_KEYWORDS |= {
    "distworker.Job.submit",
    "distworker.Worker.map",
    "distworker.Worker.actor",
}
PROTOCOLS = {
    "__enter__",
    "__exit__",
    "__len__",
    "__iter__",
    "__getitem__",
    "__call__",
    "__ptr__",
}


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "distworker"


def modules(name="distworker"):
    module = importlib.import_module(name)
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not child.name.startswith("_"):
            yield from modules(f"{name}.{child.name}")


def show(value):
    return value.__name__ if isinstance(value, type) else repr(value)


def describe_call(name, function, skip=0):
    required = []
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for position, it in enumerate(parameters):
        label = {
            it.POSITIONAL_ONLY: f"#{position}",
            it.POSITIONAL_OR_KEYWORD: f"#{position} {it.name}",
            it.KEYWORD_ONLY: it.name,
            it.VAR_POSITIONAL: f"#{position} *",
            it.VAR_KEYWORD: "**",
        }[it.kind]
        if label.endswith("*"):
            yield f"{name} takes {label}"
        elif it.default is it.empty:
            required.append(label)
        else:
            yield f"{name} takes {label} = {show(it.default)}"
    yield f"{name}({', '.join(required)})"
    if name in PASS_ON_KEYWORDS:
        own = sorted(it.name for it in parameters if it.kind == it.KEYWORD_ONLY)
        yield f"{name} passes on every keyword but ({', '.join(own)})"


def attributes(kind):
    """Those that it declares, and those that its `__init__` sets."""
    yield from inspect.get_annotations(kind)
    init = vars(kind).get("__init__")
    if inspect.isfunction(init) and not dataclasses.is_dataclass(kind):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node.value) == "self":
                yield node.attr


def describe_class(name, kind):
    yield f"{name} is a class"
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{it.name} = {it.value}" for it in kind)
        return
    for base in kind.__mro__[1:]:
        # Python's own classes have other bases in other versions.
        is_direct = any(base in it.__bases__ for it in kind.__mro__ if is_ours(it))
        is_public = "._" not in base.__module__ if is_ours(base) else is_direct
        is_caught = issubclass(base, (Exception, SystemExit))
        if is_public and (is_caught or base.__module__.startswith("concurrent")):
            yield f"{name} derives from {base.__module__.partition('.')[0]}.{base.__name__}"
    if issubclass(kind, ctypes.Structure):
        yield f"{name} has {ctypes.sizeof(kind)} bytes"
    elif kind.__name__ not in NOT_CONSTRUCTED and not issubclass(kind, BaseException):
        yield from describe_call(name, kind)
    ours = [it for it in kind.__mro__ if is_ours(it)]
    for member in {member for it in ours for member in (*vars(it), *attributes(it))}:
        found = inspect.getattr_static(kind, member, None)
        if member in PROTOCOLS:
            yield f"{name}.{member}"
        elif member.startswith("_") or re.fullmatch("n_.*fields", member):
            continue
        elif inspect.isroutine(found):
            is_bound = isinstance(found, staticmethod | classmethod)
            yield from describe_call(
                f"{name}.{member}", getattr(kind, member), int(not is_bound)
            )
        else:
            yield f"{name}.{member}"


def describe(module, seen):
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if isinstance(value, type) and seen.setdefault(value, name) != name:
            yield f"{name} is {seen[value]}"
        elif isinstance(value, type):
            yield from describe_class(name, value)
        elif callable(value):
            yield from describe_call(name, value)
        else:
            yield f"{name} = {value}" if isinstance(value, int) else name


def current():
    seen = {}
    return {line for module in modules() for line in describe(module, seen)}


def promised():
    return {line for line in LIST.read_text().splitlines() if not line.startswith("#")}


if __name__ == "__main__":
    new = sorted(current() - promised())
    with LIST.open("a") as file:
        file.writelines(line + "\n" for line in new)
