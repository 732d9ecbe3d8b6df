"""`Worker`. Its `submit` is native, in `submit.rs`."""

import ctypes
import itertools
import math
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _arrays, _child, _hosts, _logging, _native, _pickling, _tree
from ._actor import Actor
from ._context import WORKER_TYPES, Place
from ._errors import Error
from ._functions import NativeFunction, Packer
from ._future import Future
from ._graph import Graph
from ._hosts import HostInfo, MpiComm, Residence
from ._job import Job, Submitter
from ._life import UNFINISHED, Life, inner_workers, life_of
from .device._paths import runtime_name

F = TypeVar("F", bound=Callable[..., Any])

# The values of `DistTraceFormat`.
_TRACE_FORMATS = {".json": 0, ".dot": 1, ".txt": 2}
MAX_WINDOW = _native.MAX_WINDOW // 4


@dataclass(frozen=True, slots=True)
class Counters:
    """What a worker has done: the fields of `DistCounters`."""

    submitted: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    retried: int
    respawned: int
    arena_in_use: int
    arena_bytes: int
    staging_in_use: int
    bytes_to_devices: int = 0
    bytes_from_devices: int = 0
    device_transfers: int = 0
    device_evictions: int = 0
    device_bytes_in_use: int = 0


class Worker(Submitter):
    """A task graph, with the threads, processes and memory that run it.

    The keywords are most of the fields and flags of `DistWorkerConfig`, and None is the default.
    Each child, replacements included, calls `initializer(*initargs)` before its first task.
    For `OnDevice`, `device_memory` names a runtime as for `Device`, or is the library and the symbol
    of a `DistDeviceMemory.open`. `device_bytes` limits what copies take on each device.
    The worker starts at `with`, at `start` or at its first task. If its hosts are MPI ranks, the
    start on any but the first serves until that is done, and then raises `Served`.
    """

    def __init__(
        self,
        *,
        level: int = 3,
        num_threads: int | None = None,
        num_sub_workers: int = 0,
        device_ids: Iterable[int] | None = None,
        num_devices: int | None = None,
        platform: str | None = None,
        runtime: str | None = None,
        pto_root: str | os.PathLike[str] | None = None,
        pto_files: Sequence[str | os.PathLike[str]] | None = None,
        arena_bytes: int | None = None,
        staging_bytes: int | None = None,
        window: int | None = None,
        init_timeout_ms: int | None = None,
        grace_ms: int | None = None,
        stall_ms: int | None = None,
        max_tasks_per_child: int | None = None,
        thread_stack_bytes: int | None = None,
        spawn: bool = False,
        check_writes: bool = False,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        num_hosts: int | None = None,
        pod_size: int | None = None,
        supernode_size: int | None = None,
        mpi_comm: MpiComm | int | None = None,
        host_timeout_ms: int | None = None,
        copy_bytes: int | None = None,
        result_bytes: int | None = None,
        device_memory: str | os.PathLike[str] | tuple[str | os.PathLike[str], str] | None = None,
        device_bytes: int | None = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("`initializer` must be callable")
        devices = _devices(device_ids, num_devices)
        window = operator.index(window or 16384)
        if not 0 < window <= MAX_WINDOW:
            raise ValueError(f"`window` is {window}; it must be from 1 to {MAX_WINDOW}")
        # A caller that ran a task could not take Ctrl-C.
        flags = _native.CONFIG_NO_HELPING
        flags |= _native.CONFIG_SPAWN if spawn else 0
        flags |= _native.CONFIG_CHECK_WRITES if check_writes else 0
        flags |= _native.CONFIG_MPI if mpi_comm is not None else 0
        spawner = _child.Spawner() if spawn else None
        fields = {
            "level": level,
            "num_threads": num_threads,
            "num_sub_workers": num_sub_workers,
            "device_ids": devices,
            "platform": platform,
            "runtime": runtime,
            "pto_root": pto_root,
            "pto_files": pto_files,
            "arena_bytes": arena_bytes,
            "staging_bytes": staging_bytes,
            "flags": flags,
            "result_bytes": result_bytes,
            "window": window,
            "init_timeout_ms": init_timeout_ms,
            "grace_ms": grace_ms,
            "stall_ms": stall_ms,
            "max_tasks_per_child": max_tasks_per_child,
            "thread_stack_bytes": thread_stack_bytes,
            "child_program": spawner and sys.executable,
            "child_arguments": spawner and spawner.arguments(),
            "num_hosts": num_hosts,
            "pod_size": pod_size,
            "supernode_size": supernode_size,
            "mpi_comm": None if mpi_comm is None else _hosts.handle_of(mpi_comm),
            "host_timeout_ms": host_timeout_ms,
            "copy_bytes": copy_bytes,
        }
        _logging.connect(is_needed=bool(stall_ms))
        default_type = WORKER_TYPES["sub" if num_sub_workers else "thread"]
        core = _native.Core(fields, default_type)
        self._connect(core)
        children = [(WORKER_TYPES["chip"], i) for i in range(len(devices) if level != 2 else 0)]
        children += [(WORKER_TYPES["sub"], i) for i in range(num_sub_workers or 0)]
        self._life = Life(core, children)
        self._life.spawner, self._life.replaces_children = (
            spawner,
            bool(max_tasks_per_child),
        )
        heritage = _pickling.Heritage(core.has_ranks)
        self._setup = _child.Setup(heritage, initializer, tuple(initargs))
        self._setup.num_children = len(children) * (1 if core.has_ranks else num_hosts or 1)
        self._packer, self._actors = Packer(core, heritage), itertools.count()
        self._packer.sender.has_one_child = len(children) == 1 and not max_tasks_per_child
        _workers[core.handle()] = self
        if devices:
            # The chips must have it from the start, for any `device.KernelTask` that is made later.
            core.load(os.fsencode(_tree.LIBRARY), "dist_kernel_task_run")
        if isinstance(device_memory, tuple):
            function = ctypes.CDLL(os.fspath(device_memory[0]))[device_memory[1]]
            address = ctypes.cast(function, ctypes.c_void_p).value or 0
            _native.set_device_memory(core, address, None, device_bytes or 0)
        elif device_memory is not None or device_bytes:
            name = None if device_memory is None else runtime_name(device_memory)
            _native.set_device_memory(core, 0, name, device_bytes or 0)
        weakref.finalize(self, self._life.abandon).atexit = False

    @property
    def _handle(self) -> int:
        """The `DistWorker *`, valid while this object lives."""
        return self._core.handle()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Worker cannot be pickled: a task in a child cannot use its worker, "
            "and one on a host uses distworker.current_worker()"
        )

    def start(self) -> None:
        """Starts the children and the threads, unless they run already."""
        # On another host, the thread that starts the worker never lets go of the lock.
        self._core.check_open()
        with self._life.lock:
            if not self._core.is_started:
                heritage = self._setup.heritage
                if self._life.spawner is None or heritage.is_by_name:
                    heritage.add_definitions(vars(sys.modules["__main__"]).values())
                heritage.note_originals()
                self._life.start(self._setup, self._packer)

    def close(self, *, cancel: bool = False) -> None:
        """Waits for the tasks, or cancels them, and ends the children. Arrays stay valid.

        Unless it cancels, it raises the first failure that no future or `drain` has reported.
        """
        try:
            has_finished = self._life.end(wait=not cancel, cancel=cancel)
        finally:
            unreported = self._core.take_failures()[1]
        if not cancel and self._core.is_ours():
            if unreported is not None:
                unreported.result()
            if not has_finished:
                raise Error(UNFINISHED)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close(cancel=True)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None)

    def array(
        self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float
    ) -> NDArray[Any]:
        """A zeroed array in the arena, which every child sees without a copy.

        It is freed with its last view, after the tasks that use it.
        """
        element = np.dtype(dtype)
        if element.hasobject:
            raise TypeError(f"an array of dtype {element} holds pointers, and cannot be shared")
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))  # type: ignore[arg-type]
        if any(size < 0 for size in sizes):
            raise ValueError(f"`shape` is {sizes}; a size is not negative")
        memory: Any = self._core.alloc(math.prod(sizes) * element.itemsize)
        return np.ndarray(sizes, element, memory)

    def share(
        self, data: ArrayLike, dtype: DTypeLike | None = None, *, readonly: bool = False
    ) -> NDArray[Any]:
        """A copy of `data` in a new `array`, in row-major order.

        If it is `readonly`, it and its views are `In` wherever they go, with no mark.
        """
        is_foreign = _arrays.has_dlpack(data) and not hasattr(data, "__array__")
        source = np.asarray(np.from_dlpack(data) if is_foreign else data, dtype)  # type: ignore[arg-type]
        copy = self.array(source.shape, source.dtype)
        copy[...] = source
        copy.flags.writeable = not readonly
        return copy

    def register(self, function: F, /) -> F:
        """Before the start, lets forked children inherit `function`, so that it is never pickled.

        Nothing then looks at its variables: it sees the child's own, and their arrays order nothing.
        Only a function that uses something large or unpicklable needs this. It can decorate.
        """
        if not callable(function):
            raise TypeError(f"a task's function must be callable, not {type(function).__name__}")
        if self._core.is_inside():
            return function
        with self._life.lock:
            if not self._core.is_started and self._life.spawner is None:
                self._setup.heritage.add(function)
                self._setup.heritage.registered.add(id(function))
        return function

    def load(self, library: str | os.PathLike[str], symbol: str) -> NativeFunction:
        """The `DistTaskFn` that a shared library exports. For children, load it before the start."""
        return NativeFunction(self, self._core.load(os.fsencode(library), symbol))

    def drain(self, timeout: float | None = None) -> None:
        """Waits for all that has been submitted, and raises the first failure in submit order.

        It forgets the failures, so that later tasks can read what the failed ones would have
        written. After `timeout` seconds it raises `TimeoutError`, and forgets nothing.
        """
        self.start()
        drained = self._core.drain(timeout)
        if drained is None:
            raise TimeoutError(f"tasks were still unfinished after {timeout} s")
        first, _ = drained[2]
        if first is not None:
            first.result()

    def job(self) -> Job:
        """A new set of tasks with a wait, a cancel and a first failure of its own."""
        self.start()
        return Job(self)

    def actor(
        self,
        factory: Callable[..., object],
        /,
        *args: Any,
        on: Place = "sub",
        worker_index: int | None = None,
        host_index: int | None = None,
        **kwargs: Any,
    ) -> Actor:
        """Makes `factory(*args, **kwargs)` in one child, where it stays. Its methods are tasks.

        By default actors take the sub workers, or the chips, in turn.
        """
        count = sum(kind == WORKER_TYPES.get(on) for kind, _ in self._life.children)
        if not count:
            raise ValueError(f"an actor lives in a child, and the worker has none for on={on!r}")
        if self._life.replaces_children:
            raise ValueError(
                "an actor cannot outlive its child, which `max_tasks_per_child` replaces"
            )
        given = {
            "on": on != "sub",
            "worker_index": worker_index is not None,
            "host_index": host_index is not None,
        }
        self._packer.check_options(factory, [name for name in given if given[name]], len(args))
        index = next(self._actors) % count if worker_index is None else worker_index
        return Actor(
            self,
            {"on": on, "worker_index": index, "host_index": host_index},
            factory,
            args,
            kwargs,
        )

    def cancel(self, future: Future[Any]) -> None:
        """Cancels a task or a launch, and those that need its output. It does not wait.

        A child that runs it is killed and replaced. On a thread, `should_stop()` becomes true.
        """
        if future is None:
            raise TypeError("`cancel` needs a future; see `cancel_all`")
        self._core.cancel(future)

    def cancel_all(self) -> None:
        """Cancels all that has not ended. It does not wait."""
        self._core.cancel(None)

    @contextmanager
    def capture(self, *arrays: Any, reentrant: bool = False) -> Iterator[Graph]:
        """Records the tasks that this thread submits in the block, and runs none of them.

        `arrays` are the graph's arguments, which each launch may replace. No task may write one
        that is marked `In`. The launches of a graph that has any, or is `reentrant`, run at once
        unless one writes what another uses. Those of any other run in turn.
        """
        self.start()
        with Graph(self, arrays)._capture(reentrant or bool(arrays)) as graph:
            yield graph

    @contextmanager
    def trace(
        self, *paths: str | os.PathLike[str], max_events: int | None = None
    ) -> Iterator[None]:
        """Traces the tasks submitted in the block, waits for them, and writes each of `paths`.

        A `.json` file is for Perfetto, a `.dot` file is for Graphviz, and a `.txt` is a summary.
        """
        if not paths or any(Path(path).suffix not in _TRACE_FORMATS for path in paths):
            raise ValueError(f"a trace needs paths that end in {', '.join(_TRACE_FORMATS)}")
        self._core.trace_start(0 if max_events is None else max_events)
        try:
            yield
            self._life.wait()
        finally:
            self._core.trace_stop()
            for path in paths:
                self._core.trace_write(_TRACE_FORMATS[Path(path).suffix], os.fsencode(path))

    def counters(self) -> Counters:
        """What the worker has done so far."""
        return Counters(*self._core.counters())

    def dump(self) -> str:
        """Says, in words, what is running, and what each waiting task waits for."""
        return self._core.dump()

    def child_pid(self, on: Place, worker_index: int) -> int | None:
        """The process of a chip or a sub worker of the first host; None while it is replaced."""
        if on not in WORKER_TYPES:
            raise ValueError(f"`on` is {on!r}; it must be 'sub' or 'chip'")
        return self._core.child_pid(WORKER_TYPES[on], worker_index)

    def num_hosts(self) -> int:
        """1 below level 4."""
        self.start()
        return self._core.num_hosts()

    def host_info(self, host_index: int) -> HostInfo:
        """What a host has done so far."""
        self.start()
        name, pid, counts = self._core.host_info(host_index)
        return HostInfo(name, pid, *counts)

    def set_residence(self, array: NDArray[Any], residence: Residence) -> None:
        """Says what this program does between tasks with a contiguous part of an arena array.

        At "home" it may read and write it, if "constant" it only reads it, and if "resident" it
        leaves it to the tasks. Other ranks and devices then keep their copies across waits.
        """
        if residence not in _hosts.RESIDENCES:
            raise ValueError(f"`residence` is {residence!r}; it must be one of {_hosts.RESIDENCES}")
        if type(array) is not np.ndarray or not self._core.owns(_arrays.address_of(array)):
            raise TypeError("only an array from this worker's `array` or `share` has a residence")
        if not (array.flags.c_contiguous or array.flags.f_contiguous):
            raise ValueError("only a contiguous array has a residence")
        self.start()
        code = _hosts.RESIDENCES.index(residence)
        self._core.set_residence(_arrays.address_of(array), array.nbytes, code)


class _InnerWorker(Worker):
    """The worker of a host, as the tasks that it runs see it."""

    def __init__(self, life: Life) -> None:
        core = life.core.inner()
        self._connect(core)
        self._life, self._actors = life, itertools.count()
        self._packer = Packer(core, _pickling.of_hosts[core.handle()])
        life.inner_cores.append(core)

    def start(self) -> None:
        pass

    def close(self, *, cancel: bool = False) -> None:
        raise RuntimeError("a host's worker ends with the topmost one")


# By their handles.
_workers: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()
_making_inner = threading.Lock()


def current_worker() -> Worker:
    """The worker that runs the calling "thread" or "dist" task, to submit nested tasks to."""
    running = _native.running_worker()
    if running is None:
        raise RuntimeError("this thread is not running a 'thread' or 'dist' task")
    if running[0] not in _pickling.of_hosts:
        worker = _workers.get(running[0])
    else:
        with _making_inner:
            worker = inner_workers.get(running)
            if worker is None and (life := life_of(running[0])):
                worker = inner_workers[running] = _InnerWorker(life)
    if worker is None:
        raise RuntimeError("the worker has been dropped or closed")
    return worker


def _devices(ids: Iterable[int] | None, count: int | None) -> list[int]:
    if count is not None and not 0 <= operator.index(count) <= _native.MAX_WORKERS:
        raise ValueError(f"`num_devices` is {count}; it must be from 0 to {_native.MAX_WORKERS}")
    devices = list(range(count or 0) if ids is None else ids)
    if count is not None and count != len(devices):
        raise ValueError(f"`num_devices` is {count}, but `device_ids` has {len(devices)}")
    return devices
