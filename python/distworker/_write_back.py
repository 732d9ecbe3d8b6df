"""What a child's task has changed in the objects of its call, on its way back to the caller's own.

The call's pickle ends with an `Inventory`: the same objects in the same order on both sides. The
child watches them, and replies with the new state of each that has changed.
"""

import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from numpy import ndarray

from . import _claims, _pickling
from ._lending import Lending
from ._native import In, InOut, Mark, Out
from ._states import Change, Watch


class Inventory:
    """The objects of a call. The pickler fills it in, once it has met them all."""

    def __init__(self, variables: tuple[Any, ...], arguments: Iterable[Any] = ()) -> None:
        # The values of the variables that travel with the arguments.
        self.variables = variables
        self.mutable: list[Any] = []
        # Those that a new state may refer to, and that must then stay themselves.
        self.others: list[Any] = []
        # In the submitter the futures, and in a child their results.
        self.futures: list[Any] = []
        # By their places among the arguments, the arrays that travel beside the pickle. A new state
        # may refer to those too. A child has only the places.
        arrays = (it.target if type(it) in (In, Out, InOut) else it for it in arguments)
        self.arrays: dict[int, Any] = {
            at: it for at, it in enumerate(arrays) if type(it) is ndarray
        }


def make_inventory(
    variables: tuple[Any, ...], places: tuple[int, ...], *lists: list[Any]
) -> Inventory:
    made = Inventory(variables)
    made.arrays = dict.fromkeys(places)
    made.mutable, made.others, made.futures = lists
    return made


class _ChangePickler(_pickling.ResultPickler):
    def __init__(self, places: dict[int, int]) -> None:
        super().__init__(_pickling.current())
        self._places = places

    def persistent_id(self, value: object) -> int | None:
        return self._places.get(id(value))


class _ChangeUnpickler(pickle.Unpickler):
    def __init__(self, parts: list[bytes], objects: list[Any]) -> None:
        super().__init__(io.BytesIO(parts[0]), buffers=map(bytearray, parts[1:]))
        self._objects = objects

    def persistent_load(self, place: int) -> Any:
        value = self._objects[place]
        return value.target if isinstance(value, Mark) else value


class Observer:
    """In a child, watches the objects of one call."""

    def __init__(self, inventory: Inventory, results: list[list[Any]]) -> None:
        """`results` has the mutable objects in the result of each future."""
        self._objects, self._arrays = inventory.mutable + inventory.others, inventory.arrays
        known = set(map(id, self._objects)).union(*(map(id, it) for it in results))
        self._watch = Watch(inventory.mutable, known)
        self._results = [Watch(objects, known) for objects in results]

    def report(self, arguments: list[Any]) -> bytes | None:
        """For `ChildClaim.write_back`. None if the task has changed nothing."""
        changes = list(self._watch.changes())
        futures = [
            at for at, it in enumerate(self._results) if any(not c.is_cache for c in it.changes())
        ]
        if not changes and not futures:
            return None
        # An object may be there twice, as itself and then as its mark.
        objects = self._objects + [arguments[at] for at in self._arrays]
        places = {id(it): at for at, it in reversed(list(enumerate(objects)))}
        needed, parts, problem = [it for it in changes if not it.is_cache], None, ""
        for attempt in (changes, needed) if len(needed) < len(changes) else (changes,):
            try:
                parts, changes = self._dump(attempt, places), attempt
                break
            except Exception as error:  # noqa: BLE001 - pickling runs any code
                changes, problem = needed, f"{type(error).__name__}: {error}"
        changed = [(places[id(it.value)], it.is_cache) for it in changes]
        return pickle.dumps((changed, parts, problem, futures), 5)

    def _dump(self, changes: list[Change], places: dict[int, int]) -> list[Any]:
        pickler = _ChangePickler(places)
        data = pickler.dumps(list(map(self._watch.describe, changes)))
        return [data, *map(pickle.PickleBuffer, pickler.items)]


class ChildClaim(_claims.Claim):
    """The claim of a task that gets its call as a pickle."""

    _objects: list[Any]
    _watch: Watch

    def take(self, inventory: Inventory, read: dict[int, Any]) -> None:
        """`read` has further objects that the call has copied, and that do not come back."""
        if not (inventory.mutable or inventory.futures or read):
            return
        self._objects = inventory.mutable + inventory.others
        self._watch = Watch(inventory.mutable, set(map(id, self._objects)))
        self._objects += inventory.arrays.values()
        self._lendings: list[Lending] = [future._lend() for future in inventory.futures]
        objects = {id(it): it for it in (*inventory.mutable, *self._lendings)}
        # The rest matter only to an earlier task that is unfinished.
        objects |= {key: read[key] for key in read.keys() & _claims.records.keys()}
        self.hold(objects)
        self.note_read(objects)

    def write_back(self, changes: list[bytes]) -> None:
        lost: list[Any] = []
        problem = ""
        for report in changes:
            problem = self._apply(lost, *pickle.loads(report)) or problem
        # A change to an object that only this task was given is of interest to nobody.
        self.release()
        if lost and (name := _first_in_use(lost)):
            raise ValueError(
                f"the task has changed {name}, and that cannot come back from a child. {problem}"
            )

    def _apply(
        self,
        lost: list[Any],
        changed: list[tuple[int, bool]],
        parts: list[bytes] | None,
        problem: str,
        futures: list[int],
    ) -> str | None:
        """Gives the `problem`, if it has added to `lost`."""
        objects = [self._objects[at] for at, _ in changed]
        needed = [self._objects[at] for at, is_cache in changed if not is_cache]
        lendings = [self._lendings[at] for at in futures]
        steps = parts and _ChangeUnpickler(parts, self._objects).load()
        with _claims.locked():
            self.check_write(needed + lendings)
            for lending in lendings:
                lending.note_change()
            if parts is None:
                lost += needed
                return problem
            outdated = self.check_unchanged(self._watch, needed)
            for value, (function, *args) in zip(objects, steps or (), strict=True):
                if id(value) not in outdated:
                    function(value, *args)
            self.note_written(needed)
        return None

    def release(self) -> None:
        super().release()
        vars(self).pop("_objects", None)
        vars(self).pop("_watch", None)


def _first_in_use(objects: list[Any]) -> str | None:
    """Empties the list, and names the first object to which anything else refers."""
    objects.reverse()
    unused = [object()]
    while objects:
        if sys.getrefcount(objects[-1]) > sys.getrefcount(unused[-1]):
            return _claims.name_of(objects[-1])
        objects.pop()
    return None
