"""Keeps the identity of a sentinel, a global such as `MISSING = object()`, between processes."""

import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeAlias

# The module and the name under which a sentinel was first found, and its id in that process.
_Key: TypeAlias = tuple[str, str, int]

_by_key: dict[_Key, object] = {}
_key_by_id: dict[int, _Key] = {}


def _note(key: _Key, value: object) -> object:
    value = _by_key.setdefault(key, value)
    _key_by_id.setdefault(id(value), key)
    return value


def _find(key: _Key, is_original: bool) -> object:
    """A global that the sender has had from the start stands for the one that this process has."""
    module, name, _ = key
    own = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return _note(key, own if is_original and type(own) is object else object())


def reduce(
    value: object, modules: Iterable[ModuleType], is_original: Callable[[Any, str, object], bool]
) -> Any:
    """`NotImplemented` if `value` is no global of these modules."""
    for module in () if id(value) in _key_by_id else modules:
        for name in [name for name, it in list(vars(module).items()) if it is value]:
            _note((module.__name__, name, id(value)), value)
    key = _key_by_id.get(id(value))
    if key is None:
        return NotImplemented
    home = sys.modules.get(key[0])
    return _find, (key, home is not None and is_original(home, key[1], value))
