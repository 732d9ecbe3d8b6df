"""Gives a child's task the environment, the working directory and the `sys.path` of its `submit`.

A call carries how those differ from what they were at the worker's start, which mostly is nothing.
A child keeps its own value of everything else, such as what its initializer has set. A thread has
only the process's own, so its task fails if what it may read has changed since `submit`.
"""

import importlib
import os
import pickle
import sys
from collections.abc import Container
from typing import Any

from . import _code, _effects, _native
from ._search import Search

# Keys that no variable of the environment can have.
_DIRECTORY, _PATH = "=directory", "=path"

# In a child: the differences that it has applied last, and its own values under those keys.
_applied: dict[str, Any] = {}
_own: dict[str, Any] = {}


def _read() -> dict[str, Any]:
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        directory = None
    return {**os.environ, _DIRECTORY: directory, _PATH: list(map(str, sys.path))}


class Environment:
    """The submitter's side."""

    def __init__(self, core: _native.Core) -> None:
        self._core = core
        self.note_start()

    def note_start(self) -> None:
        self._at_start, self._path = _read(), list(sys.path)

    def check_path(self) -> None:
        """The native module notices a change to the other two, but not one to `sys.path`."""
        if self._path != sys.path:
            self._path = list(sys.path)
            self._core.forget_environment()

    def read(self) -> tuple[bytes, dict[str, Any]]:
        """The pickle of the differences from the start, and all of it."""
        start, present = self._at_start, _read()
        keys = sorted(it for it in start.keys() | present if start.get(it) != present.get(it))
        return pickle.dumps({key: present.get(key) for key in keys}) if keys else b"", present


def check_environment(at_submit: dict[str, Any], call: tuple[Any, list[Any]]) -> None:
    """The native module calls this around a thread's task, if there has been any change."""
    present, found = _read(), Search().visit(call)
    codes = [it.__code__ for it in found.functions]
    names = {getattr(call[0], "__name__", None)}.union(
        *(_code.usage_of(it).attributes for it in codes)
    )
    if at_submit[_DIRECTORY] != present[_DIRECTORY] and "chdir" not in names:
        raise _changed("the working directory", "Wait for the task before `os.chdir`")
    is_writer = not names.isdisjoint(("putenv", "unsetenv")) or any(
        _effects.effects_of(it).written & {"environ", "os"} for it in codes
    )
    if is_writer or names.isdisjoint(("environ", "environb", "expandvars", "getenv", "getenvb")):
        return
    # An import may add variables at any time, so a new one counts only if the task has its name.
    texts = [*call[1], *(it.value for it in found.variables)]
    texts += (it for code in codes for it in code.co_consts)
    named = {it for it in texts if type(it) is str} | at_submit.keys()
    for name in sorted(named - {_DIRECTORY, _PATH}):
        if at_submit.get(name) != present.get(name):
            raise _changed(f"`os.environ[{name!r}]`", "Pass the value, or wait for the task first")


def _changed(what: str, advice: str) -> ValueError:
    return ValueError(
        f"{what} has changed since `submit`, and a task on a thread cannot be given it as it was. "
        + advice
    )


def forget_parent() -> None:
    """What a fork has inherited is this process's own."""
    _applied.clear()
    _own.clear()


def _write(key: str, value: Any) -> None:
    if key == _DIRECTORY:
        if value is None:
            raise FileNotFoundError("the working directory had been deleted at `submit`")
        os.chdir(value)
    elif key == _PATH:
        sys.path[:] = value + [it for it in _own[key] if it not in value]
        importlib.invalidate_caches()
    elif value is None:
        os.environ.pop(key, None)
    else:
        os.environ[key] = value


def apply_environment(at_home: Container[int], data: bytes) -> None:
    """The native module calls this before a task whose differences are not those of the last one.

    `at_home` has the handles of the workers whose thread tasks run in the submitter's own process.
    """
    running = _native.running_worker()
    if running is not None and running[0] in at_home:
        return
    changes, present = pickle.loads(data) if data else {}, _read()
    for key in changes.keys() | _applied.keys():
        if changes.get(key, ...) != _applied.get(key, ...):
            _write(key, changes.get(key, _own.setdefault(key, present.get(key))))
            if key in changes:
                _applied[key] = changes[key]
            else:
                del _applied[key], _own[key]
