"""`Packer`: the part of `submit` that takes Python, for calls that the native module cannot send alone."""

import inspect
import itertools
import math
import weakref
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from . import (
    _arrays,
    _claims,
    _code,
    _effects,
    _freezing,
    _isolation,
    _local,
    _native,
    _ordering,
    _packing,
    _pickling,
)
from ._code import Guard
from ._environment import Environment
from ._future import Event
from ._native import Guards, In, InOut, Mark, Task, Token
from ._search import Pending, Search
from ._write_back import ChildClaim

# The largest pickle of a function that a child is asked to remember.
_MAX_KNOWN_BYTES = 16384


class NativeFunction:
    """A `DistTaskFn` that has been registered with a worker. `Worker.load` makes one.

    It is submitted with arrays and tokens, and then at most one `bytes`, its parameters.
    """

    def __init__(self, worker: _native.Submitter, callable_id: int) -> None:
        self._owner = worker._core.handle()
        self._callable_id = callable_id

    def __repr__(self) -> str:
        return f"NativeFunction(callable_id={self._callable_id})"


class Route(NamedTuple):
    """How a function reaches the place where it runs."""

    callable_id: int
    is_native: bool = False
    # For a child, a key of 8 bytes and a pickle; for a thread, what it calls. None if the function
    # goes with the arguments of each call.
    stand_in: object = None
    # The route holds for as long as these do. None if it is for one call.
    guards: list[Guard] | None = None
    # It only computes with its arguments, so it needs no environment and leaves no output to flush.
    is_closed: bool = False


def _parameters_of(function: Any) -> dict[str, float]:
    """The names that it takes as keywords and has no value for yet, each with its position."""
    if type(function) is FunctionType and not function.__dict__:
        code = function.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        places = {name: at if at < code.co_argcount else math.inf for at, name in enumerate(names)}
        return dict(itertools.islice(places.items(), code.co_posonlyargcount, None))
    if type(function) is MethodType:
        return {name: at - 1 for name, at in _parameters_of(function.__func__).items()}
    if isinstance(function, partial):
        inner = _parameters_of(function.func).items()
        return {
            name: at - len(function.args) for name, at in inner if name not in function.keywords
        }
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return {}
    by_name = (it for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY))
    return {
        it.name: math.inf if it.kind is it.KEYWORD_ONLY else parameters.index(it) for it in by_name
    }


def _is_whole_array(value: Any) -> bool:
    """Whether it is read and written if it is an argument with no mark."""
    if _arrays.is_tensor(value):
        is_plain = type(value).__name__ == "Tensor" and not value.requires_grad
        return is_plain and _arrays.is_dense(value)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject and value.flags.writeable


def _as_argument(value: object) -> object:
    return InOut(value) if _is_whole_array(value) else value


class Packer:
    """One worker's. The native module calls its methods by name."""

    def __init__(self, core: _native.Core, heritage: _pickling.Heritage) -> None:
        self._core, self._heritage = core, heritage
        self.sender = _packing.Sender(heritage, core.owns)
        # As in `ProcessPoolExecutor`: every value is copied, and a child's globals are its own.
        self.copies_only = False
        # Registered before the start, so that the children know the later names.
        self._unnamed = core.name(b"python")
        self._callables: dict[str, int] = {}
        self._num_assigned = 0
        # By the ids of their originals.
        self._constants: dict[int, _isolation.Constant] = {}
        self.environment = Environment(core)
        # Whether a thread has been given an array of objects, which a child gets as a copy.
        self._has_shared_objects = False

    def route(self, function: Any, is_local: bool, is_pinned: bool) -> Route:
        """`is_pinned` says that the caller has chosen the task's children."""
        if isinstance(function, NativeFunction):
            # Another rank has the same callables, under another handle.
            if function._owner != self._core.handle() and not self._core.is_inner:
                raise ValueError(f"{function!r} belongs to another worker")
            return Route(function._callable_id, is_native=True, guards=[])
        if not callable(function):
            raise TypeError(f"a task's function must be callable, not {type(function).__name__}")
        self.environment.check_path()
        guards: list[Guard] = []
        if is_local:
            stand_in, is_closed = self._local_route(function, guards)
        else:
            stand_in, is_closed = self._remote_route(function, guards, is_pinned)
        # To send a function with each call is always right, so that answer needs no guards.
        if stand_in is None and type(function) is FunctionType and _code.has_its_name(function):
            return Route(self._callable_id(function), guards=[])
        # The guard of a cell would hold whatever is put there later.
        if stand_in is None or (
            any(it[1] == "cell_contents" for it in guards)
            and not self._heritage.is_referable(function)
        ):
            return Route(self._callable_id(function), False, stand_in)
        return Route(self._callable_id(function), False, stand_in, guards, is_closed)

    def _local_route(self, function: Any, guards: list[Guard]) -> tuple[object, bool]:
        """What a thread calls, if that is always the same; and whether it is closed."""
        if isinstance(function, MethodType | partial):
            return None, False
        found = Search(self._heritage.registered).visit(function)
        self._note_assignments()
        if not found.is_constant or _ordering.assigned_variables(found)[0]:
            return None, False
        guards += found.guards
        frozen = _isolation.freeze_constant(function, self._heritage.registered)
        # The guard of a cell would hold whatever is put there later.
        if type(function) is FunctionType and all(it[1] != "cell_contents" for it in guards):
            if len(self._constants) >= _code.MAX_ENTRIES:
                self._constants.clear()
            constant = _isolation.Constant(function, frozen, found.functions, Guards(guards))
            self._constants[id(function)] = constant
        return frozen, _effects.is_closed(function, found.functions)

    def _note_assignments(self) -> None:
        """A function that was copied earlier may name a variable that tasks have begun to share."""
        if self._num_assigned != (count := len(_freezing.assigned) + len(self.sender.lent)):
            self._num_assigned = count
            self._core.forget_routes()
            self._constants.clear()

    def _remote_route(
        self, function: Any, guards: list[Guard], is_pinned: bool
    ) -> tuple[bytes | None, bool]:
        """Its key and its pickle, if a child can remember it; and whether it is closed."""
        heritage, is_closed = self._heritage, False
        is_alone = heritage.is_referable(function)
        if self.copies_only:
            data = _pickling.dump([function], heritage) if is_alone else None
        else:
            piece = self.sender.constant((function,), guards)
            may_lend = self._core.level < 4
            sealed = piece and self.sender.seal_constants(piece, guards, may_lend, is_pinned)
            self._note_assignments()
            if sealed is None:
                return None, False
            envelope, survey = sealed
            data = _packing.dump_envelope(envelope)
            is_alone &= not envelope.owners
            is_closed = _effects.is_closed(function, survey.functions)
        if data is None or len(data) > _MAX_KNOWN_BYTES:
            return None, False
        # The key of an inherited function is its id, and it needs no pickle.
        if is_alone and heritage.keys.get(id(function)) == id(function) and not heritage.is_by_name:
            return id(function).to_bytes(8, "little"), is_closed
        return _packing.with_key(data), is_closed

    def _callable_id(self, function: Any) -> int:
        """An id with the function's name, for errors and traces."""
        while isinstance(function, partial):
            function = function.func
        name = str(getattr(function, "__qualname__", type(function).__qualname__))
        if name not in self._callables and len(self._callables) < _code.MAX_ENTRIES:
            text = name[-250:].replace("\0", " ").encode(errors="replace")
            self._callables[name] = self._core.name(text)
        return self._callables.get(name, self._unnamed)

    def read_environment(self) -> tuple[bytes, dict[str, Any]]:
        return self.environment.read()

    def check_options(self, function: Any, names: list[str], num_args: int) -> bool:
        """Raises if the function would take one of these keywords too. True if it never would."""
        parameters = _parameters_of(function)
        for name in names:
            if parameters.get(name, -1) >= num_args:
                raise TypeError(
                    f"`{name}` is a keyword of submit, and also a parameter of the function. Give "
                    "the function its value by position, or with functools.partial"
                )
        return parameters.keys().isdisjoint(names)

    def prepare_local(
        self,
        function: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any] | None,
        is_captured: bool,
        has_priority: bool,
    ) -> _local.LocalCall:
        registered, keywords = self._heritage.registered, keywords or {}
        if (constant := self._constants.get(id(function))) and constant.guards.hold():
            function = constant
        call = _local.prepare(
            self._core, registered, function, args, keywords, is_captured, has_priority
        )
        self._note_assignments()
        targets = (it.target for it in call.order if isinstance(it, Mark))
        self._has_shared_objects |= any(
            isinstance(it, np.ndarray) and it.dtype.hasobject for it in targets
        )
        return call

    def pack(
        self,
        submitter: _native.Submitter,
        values: list[Any],
        arguments: list[Any],
        room: int,
        is_captured: bool,
        is_pinned: bool,
    ) -> tuple[bytes, list[Any], _claims.Claim | None]:
        """The pickle of a call's `values`, at most `room` items that it has left out, and its claim.

        `arguments` has all that the function is given, including what needs no pickle.
        """
        values = list(map(_as_argument, values))
        self.environment.check_path()

        def dump(claim: ChildClaim) -> tuple[_packing.PackedCall, Iterable[int]]:
            # From level 4 on, a task may run in this very process, on the real variables.
            may_lend = self._core.level < 4 and not is_captured
            call = self.sender.dump_call(
                values,
                arguments,
                may_lend,
                is_pinned,
                lambda: bool(_claims.records or claim.missed),
            )
            if not is_captured:
                claim.take(call.inventory, call.read)
            return call, claim.held.keys() | call.read.keys()

        call, claim = _claims.opened(ChildClaim, dump)
        if call.object_arrays and self._has_shared_objects and not is_captured:
            bounds, claim = map(_arrays.bounds_of, call.object_arrays), None
            _await_writers(submitter, [In(Token(low, high - low)) for low, high in bounds])
            call, claim = _claims.opened(ChildClaim, dump)
        self._note_assignments()
        envelope, items = call.envelope, call.items

        # What cannot be an argument of the task is waited for, and copied now.
        is_crowded = len(items) > room
        passed = [self._argument_for(submitter, it, is_crowded, is_captured) for it in items]
        spilled = {at: items[at] for at, argument in enumerate(passed) if argument is None}
        if spilled and not is_captured:
            _await_writers(submitter, [it for it in spilled.values() if isinstance(it, Mark)])
        for at, item in spilled.items():
            value = _arrays.as_memory(item.target) if isinstance(item, Mark) else item._lent_value()
            envelope.spilled[at] = _pickling.dump(value, self._heritage)
        return _packing.dump_envelope(envelope), [it for it in passed if it is not None], claim

    def _argument_for(
        self, submitter: _native.Submitter, item: Any, is_crowded: bool, is_captured: bool
    ) -> object:
        """What the native module is given for an item. None if it has to be copied instead."""
        if not isinstance(item, Task):
            is_read = type(item) is In and isinstance(item.target, np.ndarray)
            return None if is_crowded and is_read else item
        if is_crowded or is_captured or not item._belongs_to(self._core):
            return None
        # From level 4 on, no thread task has this process's objects.
        return item._stored() or (_export(submitter, item) if self._core.level < 4 else None)


def _export(submitter: _native.Submitter, future: Any) -> _native.StoredResult | None:
    """Has a task put the result of a thread in shared memory.

    That task belongs to the job of `submitter`, and may be cancelled with it, so no other job uses it.
    """
    owner, stored = vars(future).get("_exported", (lambda: None, None))
    if owner() is not submitter:
        stored = submitter._export(Pending(future).value, future)
        vars(future)["_exported"] = weakref.ref(submitter), stored
    return stored


def _await_writers(submitter: _native.Submitter, marks: list[Mark]) -> None:
    """Waits for the earlier tasks that write these arrays."""
    for start in range(0, len(marks), _native.MAX_ARGS):
        event = submitter._submit_event(Event, tuple(marks[start : start + _native.MAX_ARGS]), {})
        event.set_result(None)
        event.result()
