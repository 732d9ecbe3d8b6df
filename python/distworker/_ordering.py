"""Orders the thread tasks that use one object or variable itself, as the engine does by arrays.

Each has a token in its `Record`. A task that visibly changes it writes that token, and a task that
only uses it reads the token. A writer has `Out`, so that the failure of one cancels no other.
"""

import itertools
from collections.abc import Iterable
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from . import _caching, _claims, _code, _effects, _freezing
from ._code import Slot
from ._native import In, Mark, Out, Token
from ._search import Search

# These addresses are no memory's, and no actor's.
_addresses = itertools.count(1 << 58)
# Past this many tokens, a task takes one that covers them all.
_MAX_TOKENS = 32
MAX_MARKS = 2 * _MAX_TOKENS
# Always the same object, since a claim goes by identity.
_slot = lru_cache(maxsize=_code.MAX_ENTRIES)(Slot)


def _assigned_attributes(function: FunctionType) -> frozenset[str]:
    """Those that it may assign to in a class, a module or a function, and not only in an object."""
    effects = _effects.effects_of(function.__code__)
    roots = (_effects.look_up(function, name, {}) for name in effects.written)
    has_owner = any(isinstance(it, type | ModuleType | FunctionType) for it in roots)
    has_class = effects.written & {"cls", "type"} or "__class__" in function.__code__.co_names
    return effects.assigned_attributes if has_owner or has_class else frozenset()


def assigned_variables(found: Search) -> tuple[dict[int, Any], dict[int, Any]]:
    """By their ids, the places of the variables that tasks assign to, and of those that this does.

    A cache is no such variable, since it does not matter which task fills it.
    """
    shared, written = {}, {}
    variables = [it for it in found.variables if it.owner is not None and _freezing.is_assigned(it)]
    codes = [it.__code__ for it in found.functions] if variables else []
    caches = _caching.caches_of(found.functions if variables else ())
    assigned = frozenset[str]().union(
        *(_code.usage_of(it).assigned_globals | _code.usage_of(it).assigned_cells for it in codes),
        *(_assigned_attributes(it) for it in found.functions if variables),
    )
    for owner, key, _ in variables:
        if isinstance(key, int):
            assert type(owner) is FunctionType and owner.__closure__
            name, place = owner.__code__.co_freevars[key], owner.__closure__[key]
        else:
            name, place = key, _slot(owner, key)  # type: ignore[assignment]
        if name not in caches:
            shared[id(place)] = place
            written.update({id(place): place} if name in assigned else {})
    return shared, written


def address_of(record: _claims.Record) -> int:
    record.address = record.address or next(_addresses)
    return record.address


def _tokens(addresses: set[int]) -> list[Token]:
    if len(addresses) <= _MAX_TOKENS:
        return [Token(it, 1) for it in addresses]
    return [Token(min(addresses), max(addresses) - min(addresses) + 1)]


def marks(written: set[int], read: Iterable[_claims.Record]) -> list[Mark]:
    """What orders a task that writes the tokens at these addresses, and reads these objects."""
    followed = set[int]()
    for at, record in enumerate(read):
        followed.update(record.writers)
        # It keeps a later task from changing the object first.
        if record.address or at < _MAX_TOKENS // 2:
            followed.add(address_of(record))
    return [*map(Out, _tokens(written)), *map(In, _tokens(followed - written))]
