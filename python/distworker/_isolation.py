"""Keeps a task on a thread from seeing what the caller changes after `submit`.

Each object of the call is passed in one of four ways:

- *Copied*: containers, estimators and the user's plain objects. The task's changes are written back.
- *Shared*: what a task that waits for other threads visibly changes or polls, and all of a call that
  uses a lock or starts further work. A copy of those, or an order, could make it wait for ever.
- *Ordered*: what any other task visibly changes. It is checked too, and `_ordering.py` orders by it.
- *Checked*: what cannot be copied, such as a library's object or a class. The task fails if the
  caller has changed it.
"""

import argparse
import copy
import threading
import weakref
from abc import ABC
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Generic, NamedTuple

from numpy import ndarray

from . import _claims, _code, _effects, _freezing, _ordering, _states
from ._code import IMMUTABLE, Slot, Variable
from ._freezing import Freezer
from ._native import Guards, Mark, Token
from ._search import Search
from ._states import State, Watch

# Copied by `copy.copy`, which keeps a `default_factory` or a `maxlen`.
_STANDARD = (list, dict, set, deque, OrderedDict, defaultdict, Counter, SimpleNamespace)
_PLAIN_BASES = (object, ABC, Generic, dict, list, OrderedDict, *argparse.Namespace.__mro__)
_LOCKS = (
    *(type(threading.Lock()), type(threading.RLock())),
    *(threading.Barrier, threading.Condition, threading.Semaphore),
)
# Code that uses one of these may hand its objects to work that outlasts it.
_STARTS_WORK = frozenset(("Thread", "Timer", "current_worker", "submit"))
# A task that has an object of these packages, or uses one of these names, may wait for another.
_CHANNELS = (_code.OPAQUE_PACKAGES - {"logging", "weakref"}) | {"socket", "_socket"}
_WAITS = frozenset(("accept", "recv", "should_stop", "wait"))


@_code.by_type
def _is_plain(kind: type) -> bool:
    """Whether an object of this type is no more than its items and attributes."""
    if kind in _STANDARD:
        return True
    is_own = all(it in _PLAIN_BASES or _code.is_defined_by_user(it) for it in kind.__mro__)
    is_known = is_own or _states.is_estimator(kind)
    return is_known and kind is not object and not hasattr(kind, "__del__")


def _is_flat(value: list[Any] | dict[Any, Any]) -> bool:
    """Whether it holds only numbers and texts, as most of a large data set's records do."""
    items = (*value, *value.values()) if isinstance(value, dict) else value
    return IMMUTABLE.issuperset(map(type, items))


def _sort_out(roots: Iterable[Any], registered: Container[int]) -> tuple[dict[int, Any], list[Any]]:
    """By their ids, the plain objects in `roots`; and the other objects that those hold."""
    plain, others, stack, seen = {}, [], list(roots), set()
    while stack:
        value = stack.pop()
        kind = type(value)
        if kind in IMMUTABLE or id(value) in seen or id(value) in registered:
            continue
        seen.add(id(value))
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            stack += (*value, kind)
        elif (kind is list or kind is dict) and _is_flat(value):
            plain[id(value)] = value
        # A weak reference may be the key of a table that a copy would not be found in.
        elif _is_plain(kind) and not weakref.getweakrefcount(value):
            plain[id(value)] = value
            contents, attributes = _states.state_of(value)
            stack += (*contents, *attributes.values(), kind)
        else:
            others.append(value)
    return plain, others


class _Copies:
    """Copies of plain objects, which hold each other as the originals do."""

    def __init__(self, originals: dict[int, Any]) -> None:
        self._copies = {key: self._blank(it) for key, it in originals.items()}
        self.objects = list(self._copies.values())
        self.originals = dict(zip(map(id, self.objects), originals.values(), strict=True))
        self._tuples: dict[int, Any] = {}
        # A key needs its attributes before it can be hashed.
        for value in sorted(originals.values(), key=lambda it: isinstance(it, dict | set)):
            if type(value) in (list, dict) and _is_flat(value):
                continue
            contents, attributes = _states.state_of(value)
            attributes = {name: self.of(it) for name, it in attributes.items()}
            _states.restore(self.of(value), State(tuple(map(self.of, contents)), attributes))

    @staticmethod
    def _blank(value: Any) -> Any:
        kind = type(value)
        if kind in _STANDARD:
            return value.copy() if kind is list or kind is dict else copy.copy(value)
        base: Any = next(it for it in (OrderedDict, dict, list, object) if issubclass(kind, it))
        return base.__new__(kind)

    def of(self, value: Any) -> Any:
        if not isinstance(value, tuple):
            return self._copies.get(id(value), value)
        if id(value) not in self._tuples:
            items = list(map(self.of, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            self._tuples[id(value)] = value if is_same else getattr(value, "_make", tuple)(items)
        return self._tuples[id(value)]

    def undo(self, value: Any) -> Any:
        """`value` with the originals in the place of the copies."""
        if type(value) in IMMUTABLE or id(value) in self.originals:
            return self.originals.get(id(value), value)
        with suppress(Exception):  # Copying runs any code.
            found = Search(enters_code=False).visit(value)
            return found.replace(
                value, {k: v for k, v in self.originals.items() if k in found.seen}
            )
        return value


def _parameters(function: Any, values: Sequence[Any], names: Sequence[str]) -> tuple[Any, Any]:
    """The function behind a call, and the values of its parameters."""
    count = len(values) - len(names)
    args, keywords = [*values[:count]], dict(zip(names, values[count:], strict=True))
    while type(function) is not FunctionType:
        if type(function) is partial:
            args, keywords = [*function.args, *args], function.keywords | keywords
            function = function.func
        elif type(function) is MethodType:
            args, function = [function.__self__, *args], function.__func__
        elif type(method := getattr(type(function), "__call__", None)) is FunctionType:  # noqa: B004
            args, function = [function, *args], method
        else:
            return function, args
    code = function.__code__
    rest = _effects.parameters_of(code)[code.co_argcount + code.co_kwonlyargcount :]
    bound = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False))
    return function, dict.fromkeys(rest, (args[code.co_argcount :], keywords)) | bound | keywords


def _roots(call: tuple[Any, Any], functions: list[FunctionType], use: _effects.Use) -> list[Any]:
    """The objects that the task visibly uses so."""
    top, parameters = call
    roots: list[Any] = []
    if type(top) is not FunctionType:
        # Such as `log.append` or `list.append`.
        if use == "written" and _effects.is_mutator(getattr(top, "__name__", None)):
            roots += (*parameters, top.__self__ if type(top) is BuiltinFunctionType else None)
    elif use == "written" and top.__name__ in ("put", "put_nowait", "set_result"):
        roots += parameters.values()
    known: dict[int, set[str]] = {}
    for function in sorted(functions, key=lambda it: it is not top):
        bound = parameters if function is top else {}
        names = _effects.shared_names(function, bound, known, use)
        roots += (_effects.look_up(function, name, bound) for name in names)
    return [it for it in roots if type(it) not in IMMUTABLE]


def _reached(roots: list[Any], objects: dict[int, Any]) -> set[int]:
    """The ids of those of `objects` that are among `roots`, or in them."""
    return objects.keys() & Search(enters_code=False).visit(roots).seen.keys() if roots else set()


@_code.by_type
def _is_channel(kind: type) -> bool:
    return not issubclass(kind, Mark | Token) and any(
        str(it.__module__).partition(".")[0] in _CHANNELS for it in kind.__mro__
    )


def _may_wait(call: tuple[Any, Any], functions: list[FunctionType], found: Search) -> bool:
    """Whether the task may be waiting for something that a later task does."""
    # A future that is an argument has ended before the task starts.
    ended = set(map(id, found.replaceable))
    kinds = {type(it) for key, it in found.seen.items() if key not in ended}
    if any(map(_is_channel, kinds)) or not _WAITS.isdisjoint(_names_in(functions)):
        return True
    awaited = {name for it in functions for name in _effects.effects_of(it.__code__).awaited}
    return bool(awaited) and (
        any(name in awaited for _, name, _ in _freezing.assigned)
        or any(
            _states.is_mutable(type(it)) or isinstance(it, ndarray)
            for it in _roots(call, functions, "awaited")
        )
    )


def _names_in(functions: Iterable[FunctionType]) -> set[str]:
    return {name for it in functions for name in _code.usage_of(it.__code__).attributes}


class Unfrozen:
    """The variables that a task reads when it runs: those of classes, modules and methods."""

    def __init__(self, freezer: Freezer, others: list[Any], registered: Container[int]) -> None:
        variables = freezer.unfrozen_variables()
        roots = [*others, *(it.value for it in variables), *freezer.unfrozen_values()]
        used, skipped = _names_in(freezer.frozen), set[Any]()

        def is_called(method: Variable) -> bool:
            is_named = method.name in used or "getattr" in used or str(method.name)[:2] == "__"
            skipped.add(None if is_named else method.name)
            return is_named or not _is_plain(method.owner)

        while True:
            skipped.clear()
            found = Search(registered, is_called=is_called).visit(roots)
            former, used = used, used | _names_in(found.functions)
            if skipped.isdisjoint(used) and ("getattr" in former) == ("getattr" in used):
                break
        variables += found.variables
        self.roots, self.seen = roots + [it.value for it in variables], found.seen
        self.functions = freezer.frozen + found.functions
        is_checked = "setattr" not in used
        self._variables = [
            (Slot(it.owner, it.name), it) for it in variables if is_checked and it.owner is not None
        ]

    def __bool__(self) -> bool:
        return bool(self._variables)

    def check(self) -> None:
        for slot, variable in self._variables:
            if slot.read() is not variable.value and not _freezing.is_assigned(variable):
                raise ValueError(
                    f"{slot.describe()} has changed since `submit`, and a task on a thread cannot "
                    "be given its earlier value. Pass it as an argument, or wait for the task first"
                )

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        self.check()
        result = function(*args, **keywords)
        self.check()
        return result


class Constant(NamedTuple):
    """A function that reaches no mutable object, so that no call has to look into it again."""

    original: Any
    # What a thread calls in its place.
    frozen: Any
    # The user's functions that it reaches.
    functions: list[FunctionType]
    guards: Guards


def freeze_constant(function: Any, registered: Container[int]) -> Any:
    """Makes `Constant.frozen`."""
    freezer = Freezer(registered)
    frozen = freezer.freeze(function)
    unfrozen = Unfrozen(freezer, _sort_out(freezer.data, registered)[1], registered)
    return partial(unfrozen.call, frozen) if unfrozen else frozen


class ThreadClaim(_claims.Claim):
    """The claim of a task on a thread. `run` makes its call."""

    _copies: _Copies | None = None
    _has_started = False
    # What orders it after other tasks.
    order: Sequence[Mark] = ()
    # The records of what it visibly changes, each with the address of a token that it writes.
    _writes: Sequence[tuple[_claims.Record, int]] = ()

    def take(
        self,
        function: Any,
        values: list[Any],
        names: Sequence[str],
        registered: Container[int],
        futures: list[Any],
        found: Search,
        constant: Constant | None,
        has_priority: bool,
    ) -> dict[int, Any]:
        """Gives the objects that it has copied. The last `values` are keywords with these `names`.

        `found` has searched the call, but for the `constant` whose frozen form `function` may be. A
        call that `has_priority` is meant to overtake others.
        """
        if lendings := {id(it): it for it in (future._lend() for future in futures)}:
            self.hold(lendings)
            self.note_read(lendings)
        freezer = Freezer(registered)
        self.call = self._shared_call = freezer.freeze_call(function, values)
        plain, others = _sort_out(freezer.data, registered)
        self._unfrozen = Unfrozen(freezer, others, registered)
        objects = plain | _states.walk(self._unfrozen.roots)
        self.is_needed = bool(objects or self._unfrozen)
        variables, assigned = _ordering.assigned_variables(found)
        if not (self.is_needed or variables):
            return {}
        self.hold(objects | variables)
        functions = self._unfrozen.functions + (constant.functions if constant else [])
        call = _parameters(constant.original if constant else function, values, names)
        written = _roots(call, functions, "written")
        uncopied = self._live(objects, written, call, functions)
        shared = _reached(
            [it for key, it in objects.items() if self.held[key].num_sharers], objects
        )
        is_free = self._is_concurrent(functions)
        if is_free:
            shared = set(objects)
        elif variables or uncopied or not objects.keys().isdisjoint(self._unfrozen.seen):
            is_free = has_priority or _may_wait(call, functions, found)
            shared |= uncopied if is_free else set()
        uncopied |= shared | self._unfrozen.seen.keys()
        self._copied = {key: it for key, it in plain.items() if key not in uncopied}
        self._direct = {key: it for key, it in objects.items() if key not in self._copied}
        self.share(shared)
        ordered = [*variables, *(key for key in self._direct if key not in shared)]
        if ordered and not is_free:
            self._order(ordered, [*assigned.values(), *written], objects)
        self._at_submit = Watch(it for key, it in objects.items() if key not in shared)
        if self._copied:
            self._copies = _Copies(self._copied)
            self.call = Freezer(registered, translate=self._copies.of).freeze_call(function, values)
        return self._copied

    def _live(
        self,
        objects: dict[int, Any],
        written: list[Any],
        call: tuple[Any, Any],
        functions: list[FunctionType],
    ) -> set[int]:
        """The ids of what it changes or polls, and of what an unfinished task is to change."""
        roots = written + [it for key, it in objects.items() if self.held[key].writers]
        if any(_effects.effects_of(it.__code__).polled for it in functions):
            roots += _roots(call, functions, "polled")
        return _reached(roots, objects)

    def _is_concurrent(self, functions: list[FunctionType]) -> bool:
        """Whether it uses a lock or starts further work."""
        has_lock = any(isinstance(it, _LOCKS) for it in self._unfrozen.roots)
        return has_lock or not _STARTS_WORK.isdisjoint(_names_in(functions))

    def _order(self, used: list[int], written: list[Any], objects: dict[int, Any]) -> None:
        """Takes the ids of what the task has itself, and what it changes of that."""
        roots = set[int]()
        for value in written:
            roots |= {id(value)} if id(value) in self.held else _reached([value], objects)
        roots.intersection_update(used)
        inside = {key: _reached([objects[key]], objects) for key in roots & objects.keys()}
        # Two models that hold one configuration are still trained together.
        below = set[int]().union(*inside.values()) - roots
        with _claims.locked():
            addresses = {key: _ordering.address_of(self.held[key]) for key in roots}
            read = (self.held[key] for key in used if key not in below)
            self.order = _ordering.marks(set(addresses.values()), read)
            self._writes = [(self.held[it], addresses[key]) for key in inside for it in inside[key]]
            for record, address in self._writes:
                record.writers[address] = record.writers.get(address, 0) + 1

    def release(self) -> None:
        with _claims.locked():
            writes, self._writes = self._writes, ()
            for record, address in writes:
                if count := record.writers.pop(address) - 1:
                    record.writers[address] = count
            super().release()

    def run(self, make_call: Callable[[Any, list[Any]], Any], settle: Callable[[], None]) -> Any:
        """Each member of a group calls this, and each retry."""
        if any(it.num_claims > 1 for it in self.held.values()):
            # What a child has changed is written back only when its task is settled.
            settle()
        self._unfrozen.check()
        with _claims.locked():
            if not self._has_started:
                self._start()
            self._count_running(1)
        try:
            result = make_call(*self.call)
        finally:
            with _claims.locked():
                self._count_running(-1)
                self._finish()
        self._unfrozen.check()
        return self._copies.undo(result) if self._copies else result

    def _count_running(self, step: int) -> None:
        for key in self._direct:
            self.held[key].num_running += step

    def _start(self) -> None:
        records = (self.held[key] for key in self._copied)
        if any(it.writer < self.serial < it.written_at for it in records):
            # The copies lack what an earlier task has written back since.
            self._direct |= self._copied
            self.call, self._copies, self._copied = self._shared_call, None, {}
        for change in self._at_submit.changes() if self._direct else ():
            record = self.held[id(change.value)]
            is_tasks = record.num_running or record.written_at > self.serial
            if id(change.value) in self._direct and not (is_tasks or change.is_cache):
                raise ValueError(
                    f"{_claims.name_of(change.value)} has changed since `submit`, and a task on a "
                    "thread cannot be given it as it was. Submit a copy, or wait for the task first"
                )
        self.note_read(self._copied)
        self._watch()
        self._has_started = True

    def _watch(self) -> None:
        self._watched_since = _claims.now()
        self._direct_watch = Watch(self._direct.values())
        self._copy_watch = Watch(self._copies.objects if self._copies else ())

    def _finish(self) -> None:
        changed = (it.value for it in self._direct_watch.changes() if not it.is_cache)
        # Another task that has used the object meanwhile may be the one that has changed it.
        written = [it for it in changed if self.held[id(it)].written_at < self._watched_since]
        changes = list(self._copy_watch.changes())
        if not written and not changes:
            return
        self._watch()
        self.note_written(written)
        self.check_write(written)
        if changes and (copies := self._copies):
            needed = [copies.originals[id(it.value)] for it in changes if not it.is_cache]
            self.check_write(needed)
            outdated = self.check_unchanged(self._at_submit, needed)
            for value in (it.value for it in changes):
                if id(original := copies.originals[id(value)]) not in outdated:
                    _states.restore(original, State(*copies.undo(tuple(_states.state_of(value)))))
            self.note_written(needed)
            self._at_submit = Watch(self._copied.values())
