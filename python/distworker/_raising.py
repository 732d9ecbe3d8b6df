"""An exception's way from a child to the host, even if it cannot be pickled."""

import pickle
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from . import _arrays, _pickling
from ._errors import RemoteTraceback, TaskFailed


class _Part(NamedTuple):
    """A value, if it could be pickled, and its `repr`."""

    data: bytes | None
    text: str

    @classmethod
    def of(cls, value: object) -> "_Part":
        data, text = None, object.__repr__(value)
        with suppress(Exception):
            data = _pickling.dump(value, _pickling.current())
        with suppress(Exception):
            text = repr(value)[:4096]
        return cls(data, text)

    def load(self) -> Any:
        with suppress(Exception):
            if self.data is not None:
                return pickle.loads(self.data)
        return self.text


class _Report(NamedTuple):
    traceback: str
    summary: str
    # The exception itself, if it survives a round trip.
    whole: bytes | None
    # The id, module and name of its class; and that class and its bases.
    identity: tuple[int, str, str]
    classes: list[_Part]
    args: list[_Part]
    attributes: dict[str, _Part]


def summarize(error: BaseException) -> str:
    """The exception's type and text."""
    text = ""
    with suppress(Exception):
        text = str(error).encode(errors="replace").decode()
    return f"{type(error).__qualname__}: {text}" if text else type(error).__qualname__


def _identity(kind: type) -> tuple[int, str, str]:
    return id(kind), kind.__module__, kind.__qualname__


def _whole(error: BaseException) -> bytes | None:
    # A copy of a class that the host has too would not be caught by the host's `except`.
    if _pickling.current().is_referable(type(error)):
        with suppress(Exception):
            data = _pickling.dump(error, _pickling.current())
            copy = pickle.loads(data)
            if type(copy) is type(error) and str(copy) == str(error):
                return data
    return None


def dump_error(error: BaseException) -> bytes:
    kind = type(error)
    if kind is ValueError and "read-only" in summarize(error):
        error.add_note(_arrays.HOW_TO_WRITE)
    report = _Report(
        "".join(traceback.format_exception(error)),
        summarize(error),
        _whole(error),
        _identity(kind),
        [_Part.of(base) for base in kind.__mro__ if issubclass(base, BaseException)],
        [_Part.of(arg) for arg in error.args],
        {name: _Part.of(value) for name, value in vars(error).items()},
    )
    return pickle.dumps(report)


def _family(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for subclass in type.__subclasses__(kind):
        yield from _family(subclass)


def _class_of(report: _Report) -> type[BaseException]:
    """The host's own class if a fork has passed it on; else a copy, or one of the same name."""
    for kind in _family(BaseException):
        if _identity(kind) == report.identity:
            return kind
    _, module, name = report.identity
    kinds = enumerate(part.load() for part in report.classes)
    distance, base = next((at, kind) for at, kind in kinds if isinstance(kind, type))
    if distance == 0:
        return base
    return type(name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": name})


def _rebuild(report: _Report) -> BaseException:
    with suppress(Exception):
        if report.whole is not None:
            whole: BaseException = pickle.loads(report.whole)
            return whole
    with suppress(Exception):
        # Not by `__init__`, whose parameters need not be the exception's `args`.
        kind, args = _class_of(report), tuple(part.load() for part in report.args)
        error = kind.__new__(kind, *args)
        error.args = args
        vars(error).update((name, part.load()) for name, part in report.attributes.items())
        return error
    return TaskFailed(report.summary)


def load_error(data: bytes) -> BaseException:
    report: _Report = pickle.loads(data)
    error = _rebuild(report)
    # A frozen dataclass refuses an assignment.
    object.__setattr__(error, "__cause__", RemoteTraceback(f"\n{report.traceback}"))
    return error
