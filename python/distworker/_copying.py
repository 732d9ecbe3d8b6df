"""How an `Executor` sends calls and results: as copies, with the reducers of `multiprocessing`."""

import itertools
import pickle
import threading
import weakref
from collections import ChainMap
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, ClassVar

from . import _native, _pickling, _pool_globals
from ._errors import WorkerDied
from ._functions import Packer
from ._raising import summarize

# A buffer of this size goes as a snapshot, which tasks can share. Each holds a descriptor.
_LARGE = 1 << 20
_MAX_SNAPSHOTS = 64
# How long an idle child keeps its last task's snapshots mapped, in seconds.
_LINGER = 0.2

# The snapshots that unfinished tasks hold, by the address and the length of their source.
_snapshots: weakref.WeakValueDictionary[tuple[int, int], _native.Snapshot]
_snapshots = weakref.WeakValueDictionary()
_serials: weakref.WeakKeyDictionary[_native.Snapshot, int] = weakref.WeakKeyDictionary()
_next_serial = itertools.count()
# In a child, the views of the last task that had any, by serial; and the timer that drops them.
_views: dict[int, _native.SnapshotView] = {}
_timer: threading.Timer | None = None


class _Call:
    """Unpickling it calls `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduction = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class Pickler(_pickling.Pickler):
    """It also pickles pipes, sockets, and whatever else has been registered with `multiprocessing`."""

    # cloudpickle comes first, since it has better reducers for methods.
    dispatch_table: ClassVar[ChainMap[type, Any]] = ChainMap(
        _pickling.Pickler.dispatch_table,
        ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
    )


class CallPickler(Pickler):
    """A function that it copies sees the globals that its child has set."""

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        if type(value) is FunctionType and reduction is not NotImplemented and len(reduction) == 6:
            return _pool_globals.reduce_function(value, reduction, self.heritage)
        return reduction


def _load(what: str, data: Any, buffers: list[Any]) -> Any:
    """As in `ProcessPoolExecutor`, a pickle that cannot be loaded is a `BrokenProcessPool`."""
    try:
        return pickle.loads(data, buffers=buffers)
    except (Exception, SystemExit) as error:
        raise WorkerDied(f"{what} could not be unpickled: {summarize(error)}") from error


def wrap_result(value: object) -> object:
    """What a child pickles in the place of a task's result."""
    pickler = Pickler(_pickling.heritage)
    data = pickle.PickleBuffer(pickler.dumps(value))
    return _Call(_load, "the result", data, list(map(pickle.PickleBuffer, pickler.items)))


def _open_snapshots(buffers: list[Any]) -> list[Any]:
    """Replaces each (serial, path) by its memory.

    Mapping the pages costs more than reading them, so the next task may use the same view.
    """
    global _views, _timer
    former, views, opened = _views, {}, []
    for buffer in buffers:
        if isinstance(buffer, tuple):
            serial, path = buffer
            view = former.pop(serial, None)
            views[serial] = view if view and view.is_unused() else _native.SnapshotView(path)
            buffer = views[serial].memory()
        opened.append(buffer)
    if _timer is not None:
        _timer.cancel()
    _views, _timer = views, threading.Timer(_LINGER, views.clear)
    _timer.daemon = True
    _timer.start()
    return opened


def forget_parent() -> None:
    """Drops what a fork has inherited, whose descriptors and serials are another process's."""
    _snapshots.clear()
    _views.clear()


def _snapshot_of(buffer: Any) -> _native.Snapshot | None:
    """One with the bytes that `buffer` has now. None if they have to go in the pickle."""
    key = _native.address_of(buffer), buffer.nbytes
    try:
        snapshot = _snapshots.get(key)
        if snapshot is not None and snapshot.equals(buffer):
            return snapshot
        if len(_serials) >= _MAX_SNAPSHOTS:
            return None
        snapshot = _snapshots[key] = _native.Snapshot(buffer)
    except OSError:
        # The limit on file size or on descriptors, or a process that has called `setuid`.
        return None
    _serials[snapshot] = next(_next_serial)
    return snapshot


class CopyingPacker(Packer):
    """Every value is copied at `submit`, and a child's globals are its own."""

    def __init__(
        self,
        core: _native.Core,
        heritage: _pickling.Heritage,
        pickler: type[CallPickler] = CallPickler,
    ) -> None:
        super().__init__(core, heritage)
        self._pickler = pickler
        self.copies_only = True
        self.uses_snapshots = True
        # What the call that is being submitted needs until its task has ended.
        self.held: list[_native.Snapshot] = []

    def pack(
        self,
        submitter: _native.Submitter,
        values: list[Any],
        arguments: list[Any],
        room: int,
        is_captured: bool,
        is_pinned: bool,
    ) -> tuple[bytes, list[Any], None]:
        pickler = self._pickler(self._heritage)
        data = pickler.dumps(values)
        parts = [self._part(buffer) for buffer in pickler.items]
        buffers = _Call(_open_snapshots, parts) if tuple in map(type, parts) else parts
        return pickle.dumps(_Call(_load, "the call", data, buffers), 5), [], None

    def _part(self, buffer: Any) -> object:
        snapshot = _snapshot_of(buffer) if buffer.nbytes >= _LARGE and self.uses_snapshots else None
        if snapshot is None:
            return pickle.PickleBuffer(buffer)
        self.held.append(snapshot)
        return _serials[snapshot], snapshot.path
