"""An object that lives in one child, and whose methods are tasks."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, Self

from . import _native
from ._arrays import address_of, as_array
from ._errors import ActorDied
from ._future import Future
from ._local import split_keywords
from ._native import In, InOut, Token
from ._search import Search

# Each actor has a token, which orders its calls. These addresses are no memory's.
_addresses = itertools.count(1 << 59, 64)
# In a child, the objects, by the process of their submitter and the address of their token.
_objects: dict[tuple[int, int], object] = {}


def _create(
    token: Token,
    pid: int,
    names: tuple[str, ...],
    _held: object,
    factory: Callable[..., object],
    *values: Any,
) -> None:
    args, keywords = split_keywords(values, names)
    _objects[pid, token.address] = factory(*args, **keywords)


def _find(pid: int, token: Token) -> object:
    if (pid, token.address) not in _objects:
        raise ActorDied(
            "the actor is gone: its child has died or was killed, or it could not be made"
        )
    return _objects[pid, token.address]


def _delete(pid: int, address: int) -> None:
    _objects.pop((pid, address), None)


def _task_for(kind: Any, method: str) -> Callable[..., Any]:
    # With the class, or the function that makes it, among its defaults, each call brings the variables that its methods use.
    def call(
        token: Token,
        pid: int,
        names: tuple[str, ...],
        _held: object,
        *values: Any,
        method: str = method,
        kind: Any = kind,
    ) -> Any:
        args, keywords = split_keywords(values, names)
        return getattr(_find(pid, token), method)(*args, **keywords)

    call.__qualname__ = f"{kind.__qualname__ if isinstance(kind, type) else 'actor'}.{method}"
    return call


class _Place:
    """Where an actor's object is. This outlives the `Actor`, to delete that."""

    def __init__(self, worker: _native.Submitter, options: dict[str, Any]) -> None:
        self.worker, self.options = worker, options
        self.token = Token(next(_addresses))
        # The object may keep these arrays of the arena, so they order each of its calls.
        self.held: tuple[Any, ...] = ()
        self.last: Future[Any] | None = None
        self._lock = threading.Lock()

    def submit(self, task: Callable[..., Any], keywords: dict[str, Any], *args: Any) -> Future[Any]:
        # Keywords travel as the last values, so that none is taken for an option of `submit`.
        start = InOut(self.token), os.getpid(), tuple(keywords), self.held
        with self._lock:
            self.last = self.worker.submit(task, *start, *args, *keywords.values(), **self.options)
            return self.last

    def release(self) -> None:
        """The deletion has no token, which a failed call would have poisoned."""
        if self.last is not None and self.worker._core.is_ours():
            self.last.add_done_callback(self._delete)
            self.last = None

    def _delete(self, _: object) -> None:
        # The worker may be closed, and the object gone with its child.
        with suppress(RuntimeError):
            if not self.worker._core.is_capturing():
                self.worker.submit(_delete, os.getpid(), self.token.address, **self.options)


class Actor:
    """`actor.method(...)` is a task that calls the method, and gives a future. `Worker.actor` makes one.

    The calls run one at a time, in order. The object is deleted after the last of them, once the
    actor has been dropped or its `with` block has ended.
    """

    def __init__(
        self,
        worker: _native.Submitter,
        options: dict[str, Any],
        factory: Callable[..., object],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        if not callable(factory):
            raise TypeError(f"an actor is made by a callable, not by a {type(factory).__name__}")
        self._kind = factory if isinstance(factory, type) else None
        is_function = isinstance(factory, FunctionType) and not factory.__closure__
        self._function = factory if is_function else None
        self._tasks: dict[str, Callable[..., Any]] = {}
        self._place = _Place(worker, options)
        self._place.submit(_create, keywords, factory, *args)
        found = Search(enters_code=False).visit([args, keywords]).arrays
        arrays = ((as_array(it, is_marked=False), access) for it, access in found)
        self._place.held = tuple(
            In(array) if access is In else array
            for array, access in arrays
            if array is not None and worker._core.owns(address_of(array))
        )
        self._release = weakref.finalize(self, self._place.release)
        self._release.atexit = False

    def __getattr__(self, name: str) -> Callable[..., Future[Any]]:
        kind = None if name.startswith("_") else self._kind
        is_missing = (
            kind is not None
            and not hasattr(kind, "__getattr__")
            and not callable(getattr(kind, name, None))
        )
        if name.startswith("_") or is_missing:
            raise AttributeError(f"the actor has no public method {name!r}")
        return partial(self._call, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._call("__call__", *args, **kwargs)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not self._release.alive:
            raise RuntimeError("the actor's `with` block has ended")
        if name not in self._tasks:
            self._tasks[name] = _task_for(self._kind or self._function, name)
        return self._place.submit(self._tasks[name], kwargs, *args)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def __reduce__(self) -> Any:
        raise TypeError("an Actor cannot be pickled: only the process that has made it can call it")

    def __repr__(self) -> str:
        name = self._kind.__qualname__ if self._kind else "an object"
        return f"<distworker.Actor: {name} in {self._place.options['on']} {self._place.options['worker_index']}>"
