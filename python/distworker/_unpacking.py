"""A call's arrival in a child.

A child has variables of its own, which its initializer and its tasks may change. It takes the
submitter's value of one only when that has changed since the child last heard of it. The first time,
it compares the value with its own, so that an inherited object that is still right stays itself.
"""

import builtins
import hashlib
import io
import itertools
import pickle
import queue
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from . import _arrays, _code, _environment, _native, _pickling, _states
from ._call_pickler import find_module
from ._code import Slot
from ._freezing import Freezer
from ._joint import Key
from ._packing import Binding, Envelope, Sender
from ._write_back import Inventory, Observer

# By their keys, the functions that the native module need not load again; and None for each
# `Envelope.constants` that is still bound.
known_functions: dict[int, Any] = {}
# The digest of the last value that the submitter has sent, and the owner.
_heard: dict[Key, tuple[bytes, object]] = {}
# Where a task has assigned to a variable that had arrays, a checksum of the submitter's arrays.
_checksums: dict[Key, bytes] = {}
# The globals that the initializer has assigned to.
_initialized: set[Key] = set()
# Those whose objects it has changed.
_prepared: set[Key] = set()
# For each variable that the submitter has replaced, all those that it has replaced in the same pickle.
_linked: dict[Key, set[Key]] = {}
# The handles of the workers with hosts that this process has started.
submitted_here: set[int] = set()

apply_environment = partial(_environment.apply_environment, submitted_here)


def forget_parent() -> None:
    """Drops what a fork has inherited from a child of another worker."""
    for table in known_functions, _heard, _checksums, _initialized, _prepared, _linked:
        table.clear()
    submitted_here.clear()
    _environment.forget_parent()


def keep_fork_hooks_work(heritage: _pickling.Heritage) -> None:
    """What the hooks of `os.register_at_fork` have assigned counts as the initializer's work."""
    _initialized.update((id(module), name) for module, name in heritage.rebound_globals())


def _read(owner: Any, name: str | int) -> Any:
    return Slot(owner, name).read()


def _write(owner: Any, name: str | int, value: Any) -> None:
    Slot(owner, name).write(value)


def _is_initializers(owner: Any, binding: Binding) -> bool:
    """Whether the initializer has set or changed the variable, and the submitter has not since."""
    key = id(owner), binding.name
    if key not in _heard:
        return binding.is_original and key in _initialized
    return key in _prepared and _heard[key][0] == binding.digest


def _has_digest(value: object, binding: Binding) -> bool:
    digest = digest_of(value)
    return digest is not None and binding.digest.startswith(digest)


def _is_in_place(owner: Any, binding: Binding, linked: set[Key]) -> bool:
    """Whether the variable has the submitter's value, and shares objects as that does."""
    key = id(owner), binding.name
    own = _read(owner, binding.name)
    is_same = _heard[key][0] == binding.digest if key in _heard else _has_digest(own, binding)
    is_linked = _linked[key] >= linked if key in _linked else binding.is_original
    return is_linked and is_same


def digest_of(value: object, *, with_elements: bool = False) -> bytes | None:
    if value is ...:
        return None
    with suppress(Exception):
        piece = Sender(_pickling.current(), lambda address: False).dump(value)
        digest = hashlib.blake2b(piece.digest)
        for item in piece.items if with_elements else ():
            if isinstance(getattr(item, "target", None), np.ndarray):
                digest.update(_arrays.bytes_of(item.target)[0].data)
        return digest.digest() if with_elements else piece.digest
    return None


def _is_outlet(value: object) -> bool:
    """Whether what a task puts in a fork's copy of it would never reach the submitter."""
    if isinstance(value, io.TextIOWrapper):
        return not value.closed and value.writable() and not value.line_buffering
    return isinstance(value, queue.Queue | queue.SimpleQueue | io.BufferedWriter)


def _checksum(items: list[Any]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for array in (it for it in items if isinstance(it, np.ndarray)):
        digest.update(_arrays.bytes_of(array)[0].data)
    return digest.digest()


class _Arrival:
    """The variables of one call."""

    def __init__(self, items: list[Any]) -> None:
        self.items = iter(items)
        # The variables that hold the task's own arrays, with their former and their present values.
        self.borrowed: list[tuple[Any, Binding, object, object]] = []
        # On a thread of a host, the globals that this task alone sees. In a child, None.
        running = _native.running_worker()
        self.overrides: dict[Key, Any] | None = {} if running else None
        self.is_at_home = running is not None and running[0] in submitted_here
        self._arrays: dict[Key, list[Any]] = {}
        self.withheld: dict[object, TypeError] = {}
        self.bindings: list[tuple[Any, Binding]] = []
        # The lent variables, with their former values.
        self.lent: list[tuple[Slot, object]] = []
        self.inventory: Inventory | None = None
        self._met: set[Key] = set()
        self.fixed: list[tuple[Any, Binding]] = []
        self.caches: tuple[str, ...] = ()

    def _take(self, count: int) -> list[Any]:
        return list(itertools.islice(self.items, count))

    def open(self, loaded: Any) -> list[Any]:
        """Gives the call's values."""
        joint: dict[tuple[int, str | int], Any] = {}
        if isinstance(loaded, dict):
            envelope = Envelope(**loaded)
            if envelope.constants:
                _bind_constants(envelope.constants)
            self.items = _with_spilled(self.items, envelope.spilled)
            joint, self.caches = dict.fromkeys(envelope.joint[0]), envelope.caches
            for at, (place, count, bindings) in enumerate(envelope.owners):
                if isinstance(place, str):
                    owner = find_module(place, bool(count))
                else:
                    owner = pickle.loads(place, buffers=self._take(count))
                for binding in map(Binding._make, bindings):
                    self.bindings.append((owner, binding))
                    if (at, binding.name) in envelope.fixed:
                        self.fixed.append((owner, binding))
                    if (at, binding.name) in joint:
                        joint[at, binding.name] = owner, binding
                    else:
                        self._bind(owner, binding, self._take(binding.num_items))
            loaded = pickle.loads(envelope.values, buffers=self.items)
        if loaded and type(loaded[-1]) is Inventory:
            self.inventory = inventory = loaded[-1]
            if joint:
                members = zip(joint.values(), inventory.variables, strict=True)
                self._bind_jointly(
                    inventory, [(*it, new) for it, new in members], *envelope.joint[1:]
                )
        if self.overrides is None:
            return list(loaded)
        freezer = Freezer(_pickling.current().registered, self.overrides)
        return [freezer.freeze(value) for value in loaded]

    def _bind_jointly(
        self,
        inventory: Inventory,
        members: list[tuple[Any, Binding, Any]],
        num_lent: int,
        has_arrays: bool,
    ) -> None:
        """Binds the variables of `_joint.py`."""
        slots = [Slot(owner, binding.name) for owner, binding, _ in members[:num_lent]]
        for at, (owner, binding, value) in enumerate(members):
            slot, is_lent = Slot(owner, binding.name), at < num_lent
            if self.overrides is not None or _is_initializers(owner, binding):
                if self.overrides is not None:
                    self.overrides[id(vars(owner)), binding.name] = value
                # The real variable is not this task's, so a stand-in that never changes is watched.
                slots[at : at + 1] = [Slot(Inventory, "__doc__")] * is_lent
            elif is_lent or has_arrays:
                self.lent.append((slot, slot.read()))
                slot.write(value)
        inventory.mutable = slots + inventory.mutable
        linked = [it for it in members[num_lent:] if not _is_initializers(*it[:2])]
        if self.overrides is not None or has_arrays:
            return
        keys = {(id(owner), binding.name) for owner, binding, _ in linked}
        is_in_place = all(_is_in_place(owner, binding, keys) for owner, binding, _ in linked)
        for owner, binding, value in linked:
            _heard[key := (id(owner), binding.name)] = binding.digest, owner
            _linked[key] = _linked.get(key, set()) | keys if is_in_place else keys
            if not is_in_place:
                _write(owner, binding.name, value)
                _prepared.discard(key)
                known_functions.clear()

    def _bind(self, owner: Any, binding: Binding, items: list[Any]) -> None:
        name, is_original, digest, data, _ = binding
        key, own = (id(owner), name), _read(owner, name)
        heard = _heard.get(key, (None,))[0]
        if key in _checksums and _checksums[key] != _checksum(items):
            del _checksums[key]
            heard = b""
        # It may share an object here with another variable of this call, and does not in the submitter.
        if key not in _prepared and any(it in self._met for it in _linked.get(key, ())):
            heard = b""
        self._met.add(key)
        if heard == digest or (heard is None and is_original and key in _initialized):
            return
        if isinstance(data, str):
            is_lost = self.overrides is None and _is_outlet(own)
            if own is ... or is_lost or not (is_original or self.is_at_home):
                self._withhold(owner, binding, own)
            return
        may_stay = is_original or self.overrides is not None or not _states.is_mutable(type(own))
        is_right = heard is None and not items and may_stay and _has_digest(own, binding)
        if self.overrides is not None:
            if not is_right:
                value = self.overrides[id(vars(owner)), name] = pickle.loads(data, buffers=items)
                # Methods see the real variables, which at home are the submitter's.
                if (
                    not self.is_at_home
                    and not items
                    and (own is ... or not isinstance(owner, ModuleType))
                ):
                    _write(owner, name, value)
            return
        if not is_right:
            _heard.pop(key, None)
            value = pickle.loads(data, buffers=items)
            _write(owner, name, value)
            if items:
                self._arrays[key] = items
                return self.borrowed.append((owner, binding, own, value))
            _linked[key] = {key}
            _prepared.discard(key)
            # Those that were loaded earlier may need the former value.
            known_functions.clear()
        _heard[key] = digest, owner

    def _withhold(self, owner: Any, binding: Binding, own: object) -> None:
        """Unbinds a global that has no pickle, so that the task fails only if it does use it."""
        name = binding.name
        error = TypeError(
            f"the task needs the variable {name!r}, which has no pickle. {binding.data!s}"
        )
        if not isinstance(owner, ModuleType) or hasattr(builtins, str(name)):
            raise error
        self.withheld[name] = error
        if self.overrides is not None:
            self.overrides[id(vars(owner)), name] = ...
        elif own is not ...:
            _write(owner, name, ...)
            self.borrowed.append((owner, binding, own, ...))

    def give_back(self) -> None:
        """Unbinds the task's arrays, unless the task has assigned to their variable."""
        for owner, binding, former, value in self.borrowed:
            if _read(owner, binding.name) is value:
                _write(owner, binding.name, former)
            else:
                key = id(owner), binding.name
                _heard[key] = binding.digest, owner
                _checksums[key] = _checksum(self._arrays.get(key, []))
        for slot, former in self.lent:
            slot.write(former)
        self.lent.clear()
        self.borrowed.clear()
        self._arrays.clear()


def _bind_constants(constants: bytes) -> None:
    key = int.from_bytes(constants[:8], "little", signed=True)
    if key not in known_functions:
        _Arrival([]).open(pickle.loads(constants[8:]))
        _remember(key, None)


def _remember(key: int, function: Any) -> None:
    if len(known_functions) >= _code.MAX_ENTRIES:
        known_functions.clear()
    known_functions[key] = function


class _Fixed:
    """Watches a variable whose changes would stay in this child, and be missed elsewhere."""

    def __init__(self, owner: Any, name: str | int, caches: tuple[str, ...]) -> None:
        self._slot, self._caches = Slot(owner, name), caches
        self._objects = _states.walk([self._slot.read()]).values()
        self._watch = _states.Watch(self._objects)

    def _are_caches(self, changes: list[_states.Change]) -> bool:
        """Those are the attributes that the user's code fills, and a library's growing dicts."""
        caches, tables = list[Any](), set[int]()
        for value in self._objects:
            attributes = _states.state_of(value).attributes
            caches += (attributes[name] for name in self._caches if name in attributes)
            if not (_code.is_defined_by_user(type(value)) or isinstance(value, Mapping)):
                tables.update(id(it) for it in attributes.values() if type(it) is dict)
        cached = _states.walk(caches)
        return all(
            id(value) in cached
            or (id(value) in tables and 2 * len(value) > len(before.contents))
            or (names and names.issubset(self._caches))
            for value, _, before, names in changes
        )

    def check(self) -> None:
        changes = [it for it in self._watch.changes() if not it.is_cache]
        if changes and not self._are_caches(changes):
            # The next task is to get the submitter's value again.
            _heard[id(self._slot.owner), self._slot.name] = b"", self._slot.owner
            known_functions.clear()
            raise ValueError(
                f"the task has changed the object of {self._slot.describe()}, and that cannot come "
                "back from a child. Pass it as an argument. If each child is to have its own, make "
                "it in the `initializer`, or give the function to Worker.register"
            )


def _with_spilled(items: Iterator[Any], spilled: dict[int, bytes]) -> Iterator[Any]:
    for place in itertools.count() if spilled else ():
        if place in spilled:
            value = _pickling.load_watched(spilled[place])
            yield _arrays.read_only(value) if type(value) is np.ndarray else value
        elif (item := next(items, ...)) is not ...:
            yield item
        else:
            return
    yield from items


def _guarded(
    arrival: _Arrival,
    checks: list[Callable[[], str | None]],
    fixed: list[_Fixed],
    observer: Observer | None,
    function: Any,
    args: Any,
    keywords: Any,
) -> tuple[Any, bytes | None]:
    """Makes the call, and gives its result and what it has changed."""
    try:
        result = function(*args, **(keywords or {}))
        for variable in fixed:
            variable.check()
        changes = observer.report([*args, *(keywords or {}).values()]) if observer else None
    except (NameError, AttributeError) as error:
        if error.name in arrival.withheld:
            raise arrival.withheld[error.name] from error
        raise
    finally:
        arrival.give_back()
    for problem in filter(None, (check() for check in checks)):
        lost = ValueError(f"the task has {problem}, and that cannot come back from a child")
        lost.add_note(_arrays.HOW_TO_WRITE)
        raise lost
    return result, changes


def load_call(data: Any, items: list[Any]) -> tuple[list[Any], Callable[..., Any] | None]:
    """Gives the values of a call, and what to make the call through, if it needs watching."""
    arrival = _Arrival(items)
    try:
        values = arrival.open(pickle.loads(data, buffers=arrival.items))
    except BaseException:
        arrival.give_back()
        raise
    finally:
        checks, loaded = _arrays.take_checks(), _pickling.take_loaded()
    observer = None
    if inventory := arrival.inventory:
        # The result of a group is a list of its members' results.
        members = ([it, *it] if type(it) is list else [it] for it in inventory.futures)
        results = [[it for one in each for it in loaded.get(id(one), ())] for each in members]
        observer = Observer(inventory, results) if inventory.mutable or any(results) else None
    fixed = [
        _Fixed(owner, it.name, arrival.caches)
        for owner, it in arrival.fixed
        if not _is_initializers(owner, it)
    ]
    is_watched = checks or fixed or observer or arrival.borrowed or arrival.lent or arrival.withheld
    return values, partial(_guarded, arrival, checks, fixed, observer) if is_watched else None


def load_function(key: int, data: bytes) -> Any:
    (function,), guard = load_call(data, []) if data else ([_pickling.inherited(key)], None)
    if guard is not None:
        return lambda *args, **keywords: guard(function, args, keywords)[0]
    _remember(key, function)
    return function


def initialize(data: bytes, items: list[Any], inherited: tuple[Any, ...] | None) -> None:
    """Runs an initializer, and notes which variables it has changed.

    `data` is a call with its variables. The values are the initializer and its arguments, unless a
    fork has `inherited` those.
    """
    arrival, loaded = _Arrival(items), pickle.loads(data, buffers=items)
    if inherited is None:
        inherited = tuple(arrival.open(loaded))
    elif isinstance(loaded, dict):
        for place, count, bindings in Envelope(**loaded).owners:
            with suppress(Exception):
                owner = find_module(place, False) if isinstance(place, str) else pickle.loads(place)
                arrival.bindings += ((owner, Binding._make(it)) for it in bindings)
    _arrays.take_checks()

    def digests() -> list[bytes | None]:
        return [
            digest_of(_read(owner, it.name), with_elements=True) for owner, it in arrival.bindings
        ]

    modules = {it for it in sys.modules.values() if _code.is_users(it)}
    modules |= {owner for owner, _ in arrival.bindings if isinstance(owner, ModuleType)}
    before, variables = digests(), {module: dict(vars(module)) for module in modules}
    inherited[0](*inherited[1:])
    for (owner, binding), old, new in zip(arrival.bindings, before, digests(), strict=True):
        if old != new:
            _heard[id(owner), binding.name] = binding.digest, owner
            _prepared.add((id(owner), binding.name))
    for module, old_values in variables.items():
        changed = (
            name for name, value in vars(module).items() if old_values.get(name, ...) is not value
        )
        _initialized.update((id(module), name) for name in changed)
