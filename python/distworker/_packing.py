"""A call on its way to a child: its values, the arrays in them, and the variables that it needs.

A function travels without its globals, and uses those of its module in the child. Each variable that
it may reach travels beside it, as a `Binding` with a digest of its value. `_unpacking.py` says when a
child takes that value.
"""

import enum
import hashlib
import logging
import pathlib
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from . import _arrays, _code, _effects, _joint, _pickling, _states
from ._arrays import Array
from ._call_pickler import CallPickler
from ._code import Guard, Slot, Variable
from ._native import Guards, In, Mark
from ._write_back import Inventory

# The largest text that counts as a constant, and the longest tuple.
_MAX_TEXT = 16384
_MAX_ITEMS = 64
# A variable of this size is worth a warning, since it is copied for every task.
_LARGE = 128 << 20
_CONSTANT_TYPES = (
    type,
    ModuleType,
    np.ufunc,
    np.number,
    re.Pattern,
    pathlib.PurePath,
    enum.Enum,
    logging.Logger,
)


class Piece(NamedTuple):
    """One value, pickled."""

    data: bytes
    # What stands outside the pickle: marks of arrays, tokens and futures.
    items: list[Any]
    reached: list[Any]
    # The same for two values that a child need not tell apart.
    digest: bytes
    # What has pickled it, unless it is a constant.
    pickler: CallPickler | None = None

    def mutable(self) -> dict[int, Any]:
        """By their ids, the mutable objects in it."""
        return {id(it): it for it in self.pickler.objects()[0]} if self.pickler else {}


class Binding(NamedTuple):
    """A variable as it is at `submit`."""

    name: str | int
    # Whether it names the object that it did when the worker started.
    is_original: bool
    # That of its `Piece`, followed by the id of a mutable object.
    digest: bytes
    # Its pickle, or why it has none.
    data: bytes | str
    num_items: int


class Envelope(NamedTuple):
    """A call's pickle, where that needs more than its values."""

    # The name of a module and whether to import it, or the pickle of a class or a function, with
    # its number of items; and the variables of that.
    owners: list[tuple[str | bytes, int, list[Binding]]]
    values: bytes
    # By their places, the items that a task had no room for.
    spilled: dict[int, bytes]
    # The variables whose values are in the call's `Inventory`, each by the place of its owner and its
    # name; how many of them, from the first, are lent; and whether the linked ones hold arrays.
    joint: tuple[list[tuple[int, str | int]], int, bool] = ([], 0, False)
    # The other variables that the task must not change, and the names of the caches in those.
    fixed: tuple[tuple[int, str | int], ...] = ()
    caches: tuple[str, ...] = ()
    # In the place of `owners`, if all the variables are constants: what `with_key` has made of
    # their envelope. A child opens that only once.
    constants: bytes = b""


@dataclass
class Survey:
    """The variables that a call may reach."""

    # By the id of their owner.
    owners: dict[int, tuple[Any, dict[str | int, tuple[Binding, list[Any]]]]] = field(
        default_factory=dict
    )
    # The modules that a child has to import, because something is found there by name.
    imported: set[str] = field(default_factory=set)
    guards: list[Guard] = field(default_factory=list)
    # The variables that have a pickle, with their values.
    pieces: dict[_joint.Key, tuple[Any, Piece]] = field(default_factory=dict)
    # The user's functions.
    functions: list[FunctionType] = field(default_factory=list)

    def variables(self) -> list[Variable]:
        """Those that have a pickle."""
        pieces = self.pieces.items()
        return [Variable(self.owners[owner][0], name, it) for (owner, name), (it, _) in pieces]


class PackedCall(NamedTuple):
    envelope: Envelope
    items: list[Any]
    inventory: Inventory
    # By their ids, the mutable objects of its variables, if they were wanted.
    read: dict[int, Any]
    object_arrays: list[Array]


class Sender:
    """Pickles the calls of one worker."""

    def __init__(self, heritage: _pickling.Heritage, owns: Callable[[int], bool]) -> None:
        self.heritage, self.owns = heritage, owns
        # By the ids of their parts, the pickles of constants, and those parts.
        self._constants: dict[tuple[int, ...], tuple[Piece, list[object]]] = {}
        # The variables that every call is lent, since some task changes them for the submitter.
        self.lent: set[_joint.Key] = set()
        # Those that a task has changed in the children that it was pinned to.
        self._kept: set[_joint.Key] = set()
        self.has_one_child = False
        # By `is_pinned` and the ids of some definitions, the `Envelope.constants` of a call that
        # has those, what it rests on, and the definitions.
        self._sealed: dict[tuple[int, ...], tuple[bytes | None, Guards, int, list[Any]]] = {}
        self._slots: dict[_joint.Key, Slot] = {}

    def dump(
        self, value: object, *, is_variable: bool = True, unwatched: Iterable[int] = ()
    ) -> Piece:
        pickler = CallPickler(self.heritage, self.owns, is_variable)
        # The list of a call's values is no object of the caller's.
        pickler.unwatched.update(unwatched, () if is_variable else [id(value)])
        data = pickler.dumps(value)
        # A buffer of another library's, such as Arrow's, is only read.
        items = [In(it) if type(it) is np.ndarray else it for it in pickler.items]
        if not is_variable:
            return Piece(data, items, pickler.reached, b"", pickler)
        digest = hashlib.blake2b(data, digest_size=16)
        for array in (it.target for it in items if isinstance(it, Mark)):
            if isinstance(array, np.ndarray):
                digest.update(
                    repr((_arrays.address_of(array), array.shape, array.strides)).encode()
                )
        return Piece(data, items, pickler.reached, digest.digest(), pickler)

    def lend_changed_variables(self, survey: Survey, is_pinned: bool) -> _joint.Keeping:
        """Adds to `lent` the variables that the call is seen to change, unless a child may keep them."""
        variables = survey.variables()
        keeping = _joint.Keeping(survey.functions, is_pinned, self.has_one_child)
        # Children with a copy each would all draw the same numbers.
        self.lent.update(
            (id(it.owner), it.name) for it in variables if _pickling.is_generator(it.value)
        )
        pairs = zip(variables, survey.pieces.values(), strict=True)
        hidden = [
            it for it, (_, piece) in pairs if piece.pickler and piece.pickler.has_hidden_state
        ]
        for variable in _joint.visibly_changed(survey.functions, variables) + hidden:
            key = id(variable.owner), variable.name
            if key not in self.lent and not keeping.allows(variable, key in self._kept):
                self.lent.add(key)
            elif is_pinned:
                self._kept.add(key)
        return keeping

    def dump_call(
        self,
        values: list[Any],
        arguments: list[Any],
        may_lend: bool,
        is_pinned: bool,
        is_tracked: Callable[[], bool],
    ) -> "PackedCall":
        """Pickles `values`, which are some of the call's `arguments` and perhaps its function.

        `is_tracked` says whether the objects of the other variables are wanted too.
        """
        inventory = Inventory((), arguments)
        piece = self.dump([*values, inventory], is_variable=False)
        assert piece.pickler is not None
        if may_lend and (constants := self._constants_of(piece.reached, is_pinned)) is not None:
            envelope = Envelope([], piece.data, {}, constants=constants)
            return PackedCall(envelope, piece.items, inventory, {}, piece.pickler.object_arrays)
        survey = self.survey(piece.reached)
        assert survey is not None
        keeping = self.lend_changed_variables(survey, is_pinned) if may_lend else None
        objects = {id(it): it for it in inventory.mutable}
        pieces = {k: it for k, (_, it) in survey.pieces.items() if it.pickler or k in self.lent}
        variables: dict[_joint.Key, dict[int, Any]] = {}
        if len(pieces) + bool(objects) > 1 or self.lent or is_tracked():
            variables = {key: it.mutable() for key, it in pieces.items()}
        lent, linked = _joint.join(objects, variables, self.lent)
        has_arrays = any(pieces[key].items for key in linked)
        if lent or linked:
            inventory = Inventory(tuple(survey.pieces[key][0] for key in lent + linked), arguments)
            unwatched = (it for key in linked for it in variables[key])
            whole = [*values, inventory.variables, inventory]
            piece = self.dump(whole, is_variable=False, unwatched=unwatched)
            inventory.mutable = [self._slot(survey, it) for it in lent] + inventory.mutable
        for owner, name in lent + linked:
            bindings = survey.owners[owner][1]
            bindings[name] = bindings[name][0]._replace(data=b"", num_items=0), []
        envelope, items = self.seal(piece, survey)
        places = {owner: at for at, owner in enumerate(survey.owners)}
        joint = ([(places[owner], name) for owner, name in lent + linked], len(lent), has_arrays)
        assert piece.pickler is not None
        read = {key: it for held in variables.values() for key, it in held.items()}
        envelope = envelope._replace(joint=joint)
        if keeping is not None and (rest := pieces.keys() - lent):
            fixed = tuple(
                (places[id(it.owner)], it.name)
                for it in survey.variables()
                if (key := (id(it.owner), it.name)) in rest
                and not keeping.allows(it, key in self._kept)
            )
            envelope = envelope._replace(fixed=fixed, caches=tuple(keeping.caches))
        return PackedCall(envelope, items, inventory, read, piece.pickler.object_arrays)

    def seal_constants(
        self, piece: Piece, guards: list[Guard], may_lend: bool, is_pinned: bool
    ) -> tuple[Envelope, Survey] | None:
        """`piece` with its variables, if those stay the same while the `guards` hold."""
        survey = self.survey(piece.reached, only_constants=True)
        if survey is None:
            return None
        if may_lend:
            self.lend_changed_variables(survey, is_pinned)
        envelope, items = self.seal(piece, survey)
        guards += survey.guards
        return None if items or not self.lent.isdisjoint(survey.pieces) else (envelope, survey)

    def _constants_of(self, reached: list[Any], is_pinned: bool) -> bytes | None:
        """None if the definitions reach a mutable variable, or are not worth remembering."""
        if not reached:
            return b""
        key = is_pinned, *map(id, reached)
        known = self._sealed.get(key)
        if known is None or known[2] != len(self.lent) or not known[1].hold():
            # A closure would be kept alive, and is rarely used twice.
            if not all(map(_code.has_its_name, reached)):
                return None
            guards: list[Guard] = []
            nothing = Piece(pickle.dumps([]), [], reached, b"")
            sealed = self.seal_constants(nothing, guards, True, is_pinned)
            data = with_key(dump_envelope(sealed[0])) if sealed else None
            if len(self._sealed) >= _code.MAX_ENTRIES:
                self._sealed.clear()
            known = self._sealed[key] = (
                data,
                Guards(guards if data else []),
                len(self.lent),
                reached,
            )
        return known[0]

    def _slot(self, survey: Survey, key: _joint.Key) -> Slot:
        """Always the same object, since a claim goes by identity."""
        if len(self._slots) >= _code.MAX_ENTRIES:
            self._slots = {it: self._slots[it] for it in self._slots.keys() & self.lent}
        return self._slots.setdefault(key, Slot(survey.owners[key[0]][0], key[1]))

    def constant(self, value: object, guards: list[Guard]) -> Piece | None:
        """The pickle of `value`, unless that could change while the `guards` hold."""
        parts: list[object] = []
        if not self._take_apart(value, parts, guards):
            return None
        key = tuple(map(id, parts))
        known = self._constants.get(key)
        if known is None:
            known = self.dump(value)._replace(pickler=None), parts
            if known[0].items:
                return None
            if len(self._constants) >= _code.MAX_ENTRIES:
                self._constants.clear()
            self._constants[key] = known
        return known[0]

    def _take_apart(self, value: Any, parts: list[object], guards: list[Guard]) -> bool:
        """Lists all that the pickle of `value` depends on. False if some of it is mutable."""
        kind = type(value)
        if kind is FunctionType and not self.heritage.is_referable(value):
            inner = self._parts_of_function(value, parts, guards)
        elif kind is tuple or kind is frozenset:
            parts += kind, len(value)
            inner = list(value) if len(value) <= _MAX_ITEMS else None
        elif kind in (staticmethod, classmethod, property):
            parts.append(value)
            inner = _code.functions_in(value)
        else:
            parts.append(value)
            if kind in _code.IMMUTABLE or value is ...:
                return kind not in (str, bytes) or len(value) <= _MAX_TEXT
            is_builtin = kind is BuiltinFunctionType and isinstance(
                value.__self__, ModuleType | None
            )
            return (
                is_builtin
                or issubclass(kind, _CONSTANT_TYPES)
                or (callable(value) and self.heritage.is_referable(value))
            )
        return inner is not None and all(self._take_apart(it, parts, guards) for it in inner)

    def _parts_of_function(
        self, function: FunctionType, parts: list[object], guards: list[Guard]
    ) -> list[Any] | None:
        code, module = function.__code__, _code.module_of(function)
        usage = _code.usage_of(code)
        # A copy that assigns to a variable of its own cannot run twice.
        if usage.assigned_cells or (
            module is None and (usage.assigned_globals or usage.is_dynamic)
        ):
            return None
        if not _effects.effects_of(code).assigned_attributes.isdisjoint(vars(function)):
            return None
        # Functions that call each other, or two closures of one definition.
        if any(part is code for part in parts):
            return None
        parts += (
            code,
            module,
            function.__name__,
            function.__qualname__,
            function.__module__,
            function.__doc__,
        )
        parts += (
            len(function.__defaults__ or ()),
            *(function.__kwdefaults__ or ()),
            None,
            *vars(function),
            None,
        )
        _code.guard_function(function, guards)
        values = _code.captured_by(function)
        if module is None:
            variables = _code.globals_of(function, guards)
            parts += (it.name for it in variables)
            values += (it.value for it in variables)
        return values

    def _variables_of(
        self, definition: Any, reached: list[Any], guards: list[Guard]
    ) -> Iterable[Variable]:
        """Adds to `reached` what is no variable of `definition`, but may name some."""
        if issubclass(type(definition), type):
            reached += filter(_code.is_defined_by_user, definition.__mro__[1:])
            yield from self._deleted(definition, None, guards)
            for variable in _code.attributes_of(definition, guards):
                functions = _code.functions_in(variable.value)
                # The pickle of a method that calls `super` has its whole class.
                has_class = any(
                    "__class__" in getattr(getattr(it, "__code__", None), "co_freevars", ())
                    for it in functions
                )
                is_costly = has_class or (
                    functions and not self._take_apart(variable.value, [], [])
                )
                if is_costly and self.heritage.is_original(*variable):
                    reached += functions
                else:
                    yield variable
        elif type(definition) is FunctionType and _code.is_users_function(definition):
            _code.guard_function(definition, guards)
            reached += _code.imported_by(definition)
            variables = [it for it in _code.globals_of(definition, guards) if it.owner is not None]
            yield from variables
            usage = _code.usage_of(definition.__code__)
            if (module := _code.module_of(definition)) is not None:
                yield from self._deleted(module, usage.globals, guards)
            for other in (it.value for it in variables if _code.is_users(it.value)):
                yield from self._deleted(other, sorted(usage.attributes), guards)
            if self.heritage.is_referable(definition):
                yield from _code.own_variables(definition)
            else:
                reached += (it for it in _code.captured_by(definition) if type(it) is FunctionType)
        elif _code.is_dispatcher(definition):
            registry, implementations = (definition.registry, _code.implementations_of(definition))
            guards.append((registry, None, len(registry), False))
            guards += ((registry, kind, function, False) for kind, function in implementations)
            reached += (it for it in registry.values() if type(it) is FunctionType)
            if self.heritage.is_referable(definition):
                yield Variable(definition, "registry", implementations)
        elif (wrapped := getattr(definition, "__dict__", {}).get("__wrapped__")) is not None:
            reached.append(wrapped)

    def _deleted(
        self, owner: Any, names: Iterable[str] | None, guards: list[Guard]
    ) -> Iterable[Variable]:
        """The variables that a child has to unbind. Their value is `...`."""
        for name in self.heritage.deleted(owner, names):
            guards.append((vars(owner), name, ..., False))
            yield Variable(owner, name, ...)

    def survey(self, reached: list[Any], *, only_constants: bool = False) -> Survey | None:
        """Follows `reached` to every variable. None if it wants `only_constants` and meets another."""
        survey, reached, seen = Survey(), list(reached), set()
        while reached:
            definition = reached.pop()
            if id(definition) in seen or id(definition) in self.heritage.registered:
                continue
            seen.add(id(definition))
            if isinstance(definition, ModuleType):
                survey.imported.add(definition.__name__)
                for variable in _code.constants_of(definition, survey.guards):
                    if not self._add(variable, survey, reached, only_constants):
                        return None
                continue
            if id(definition) not in self.heritage.keys and self.heritage.is_referable(definition):
                survey.imported.add(definition.__module__)
            if type(definition) is FunctionType and _code.is_users_function(definition):
                survey.functions.append(definition)
            for variable in self._variables_of(definition, reached, survey.guards):
                if not self._add(variable, survey, reached, only_constants):
                    return None
        return survey

    def _add(
        self, variable: Variable, survey: Survey, reached: list[Any], only_constants: bool
    ) -> bool:
        owner, name, value = variable
        if name in survey.owners.get(id(owner), (None, ()))[1]:
            return True
        is_original = self.heritage.is_original(owner, name, value)
        if (
            is_original
            and self.heritage.has_ranks
            and (isinstance(owner, ModuleType) or self.heritage.is_referable(owner))
        ):
            # Each rank has run the script, and has a value of its own.
            if isinstance(value, FunctionType | type) and _code.is_defined_by_user(value):
                reached.append(value)
            return True
        self.heritage.note_sent(owner, name)
        try:
            piece = self.constant(value, survey.guards)
            if piece is None and only_constants:
                return False
            piece = piece or self.dump(value)
            # A child may have changed its copy, so a new object with the same contents is a change.
            identity = b"%d" % id(value) if _states.is_mutable(type(value)) else b""
            items = piece.items
            binding = Binding(name, is_original, piece.digest + identity, piece.data, len(items))
            reached += piece.reached
            survey.pieces[id(owner), name] = value, piece
        except Exception as error:  # noqa: BLE001 - pickling runs any code, and the child may have its own
            reason = f"{type(error).__name__}: {error}"
            binding, items = (Binding(name, is_original, b"%d" % id(value), reason, 0), [])
        copied = len(binding.data) + sum(self._staged_bytes(it) for it in items)
        if copied >= _LARGE:
            warnings.warn(
                f"the variable {name!r} is large, and is copied for each task that may use it. Put "
                "an array in the arena with Worker.share, or give the function to Worker.register",
                RuntimeWarning,
                stacklevel=1,
            )
        survey.owners.setdefault(id(owner), (owner, {}))[1][name] = binding, items
        return True

    def _staged_bytes(self, item: object) -> int:
        array = getattr(item, "target", None)
        return (
            array.nbytes
            if isinstance(array, np.ndarray) and not self.owns(_arrays.address_of(array))
            else 0
        )

    def seal(self, piece: Piece, survey: Survey) -> tuple[Envelope, list[Any]]:
        """A call with its variables, and all their items in the order in which a child takes them."""
        owners: list[tuple[str | bytes, int, list[Binding]]] = []
        items: list[Any] = []
        for owner, variables in survey.owners.values():
            bindings = [binding for binding, _ in variables.values()]
            if isinstance(owner, ModuleType):
                name = "__main__" if owner is sys.modules["__main__"] else owner.__name__
                owners.append(
                    (name, name in survey.imported or not _code.is_users(owner), bindings)
                )
            else:
                whole = self.constant(owner, []) or self.dump(owner)
                owners.append((whole.data, len(whole.items), bindings))
                items += whole.items
            items += (item for _, its_items in variables.values() for item in its_items)
        return Envelope(owners, piece.data, {}), items + piece.items


def definitions_in(values: list[Any]) -> list[Any]:
    """The user's functions and classes behind `values`, found without pickling those."""
    found: list[Any] = []
    for value in values:
        while isinstance(value, partial):
            value = value.func
        found += (
            (value.__func__, type(value.__self__))
            if isinstance(value, MethodType)
            else (value, type(value))
        )
    return [
        it for it in found if isinstance(it, FunctionType | type) and _code.is_defined_by_user(it)
    ]


def with_key(data: bytes) -> bytes:
    """A pickle, after the 8 bytes by which a child remembers it."""
    return hashlib.blake2b(data, digest_size=8).digest() + data


def dump_envelope(envelope: Envelope) -> bytes:
    """The pickle of a dict, or of the values alone if the call has nothing else."""
    if not (envelope.owners or envelope.spilled or envelope.constants):
        return envelope.values
    owners = [
        (owner, count, [tuple(it) for it in bindings]) for owner, count, bindings in envelope.owners
    ]
    return pickle.dumps({**envelope._asdict(), "owners": owners}, 5)
