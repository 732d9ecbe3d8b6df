"""Gives a child's task the environment, the working directory and the `sys.path` of its `submit`.

A call carries how those differ from what they were at the worker's start, which mostly is nothing.
A child keeps its own value of everything else, such as what its initializer has set.
"""

import importlib
import os
import pickle
import sys
from collections.abc import Container
from typing import Any

from . import _native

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

    def dump_changes(self) -> bytes:
        start, present = self._at_start, _read()
        keys = sorted(it for it in start.keys() | present if start.get(it) != present.get(it))
        return pickle.dumps({key: present.get(key) for key in keys}) if keys else b""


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
