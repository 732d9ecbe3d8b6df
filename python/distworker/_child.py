"""The Python side of a child's start and end."""

import gc
import marshal
import multiprocessing.process
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import random
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import threadpoolctl

from . import _arrays, _native, _packing, _pickling, _unpacking
from ._functions import Packer

# What libraries read, when they are loaded, for their number of threads.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
)

# A spawned child is importing its host's `__main__`.
is_importing_main = False


@dataclass
class Setup:
    """What a child does before its first task, and after its last."""

    heritage: _pickling.Heritage
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    finalizer: Callable[[], object] | None = None
    # How many share the CPUs of this machine.
    num_children: int = 1
    # The process that has made the worker.
    pid: int = field(default_factory=os.getpid)
    # The initializer's call, with the variables that it may reach; and the items of that.
    call: tuple[bytes, list[Any]] | None = None
    # In a spawned child, how to import the host's `__main__`, if it has to.
    main: dict[str, str] = field(default_factory=dict)


# By their handles, those of the workers that are starting. A spawned child has its own under 0.
_setups: dict[int, Setup] = {}
# That of this child.
_own_setup: Setup | None = None


class Spawner:
    """Starts the template as a fresh interpreter, which reads all else from a file.

    The file exists only during the start. A descriptor would have to be opened through `/proc`, which
    a process that has called `setuid` does not allow.
    """

    def __init__(self) -> None:
        self.path = os.path.join(tempfile.gettempdir(), f"distworker-{secrets.token_hex(16)}")

    def arguments(self) -> list[str]:
        program = (
            "import marshal, sys; file = open(sys.argv[1], 'rb'); "
            "sys.path[:], *rest = marshal.load(file); file.close(); "
            "from distworker._child import become_template; become_template(*rest)"
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return [*flags, "-c", program, self.path]

    def write(self, setup: Setup) -> None:
        with open(self.path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            marshal.dump(
                (list(map(str, sys.path)), sys.argv, _pickling.dump(setup, setup.heritage)), file
            )


def _pack_initializer(setup: Setup, packer: Packer, is_spawned: bool) -> tuple[bytes, list[Any]]:
    """A fork inherits the call itself, and needs only to know its variables."""
    values = [setup.initializer, *setup.initargs]
    if packer.copies_only:
        return _pickling.dump(values if is_spawned else [], setup.heritage), []
    if is_spawned:
        piece = packer.sender.dump(values, is_variable=False)
    else:
        piece = _packing.Piece(pickle.dumps([]), [], _packing.definitions_in(values), b"")
    survey = packer.sender.survey(piece.reached)
    assert survey is not None
    envelope, items = packer.sender.seal(piece, survey)
    if not is_spawned:
        for *_, bindings in envelope.owners:
            bindings[:] = [it._replace(data=b"") for it in bindings]
    return _packing.dump_envelope(envelope), items if is_spawned else []


class _ArenaView:
    """Pickles an array of the arena as its address, which is the same in a spawned child."""

    def __init__(self, array: _arrays.Array) -> None:
        self.array = array

    def __reduce__(self) -> _arrays.Reduction:
        array, (low, high) = self.array, _arrays.bounds_of(self.array)
        layout = array.shape, array.dtype, _arrays.address_of(array) - low, array.strides
        return _view_arena, (low, high - low, *layout, array.flags.writeable)


def _view_arena(
    address: int, nbytes: int, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool
) -> Any:
    memory: Any = _native.borrow_memory(address, nbytes)
    array = np.ndarray(shape, dtype, memory, offset, strides)
    return array if is_writable else _arrays.read_only(array)


@contextmanager
def providing(
    setup: Setup, core: _native.Core, packer: Packer, spawner: Spawner | None
) -> Iterator[None]:
    """Lets the children that start in the block find `setup`."""
    if setup.initializer is not None and setup.num_children:
        setup.call = _pack_initializer(setup, packer, spawner is not None)
    try:
        if spawner is None:
            _setups[core.handle()] = setup
        else:
            main = _how_to_import_main() if setup.heritage.is_by_name else {}
            # `setup` holds the items, and so their memory, for as long as the worker lives.
            call = setup.call and (setup.call[0], [_portable(it, core) for it in setup.call[1]])
            spawner.write(replace(setup, initializer=None, initargs=(), call=call, main=main))
        packer.environment.note_start()
        yield
        # MPI sets variables at its start, which are this rank's alone.
        if core.has_ranks:
            packer.environment.note_start()
    finally:
        _setups.pop(core.handle(), None)
        if spawner is not None:
            with suppress(FileNotFoundError):
                os.unlink(spawner.path)


def _portable(item: Any, core: _native.Core) -> Any:
    array = getattr(item, "target", None)
    if not isinstance(array, np.ndarray):
        raise TypeError(f"an initializer cannot be given {item!r}")
    if core.owns(_arrays.address_of(array)):
        return _ArenaView(_arrays.as_memory(array))
    return _arrays.as_memory(array)


def _how_to_import_main() -> dict[str, str]:
    """In the terms of `multiprocessing.spawn.prepare`. Empty if it has no file."""
    main = sys.modules["__main__"]
    if name := getattr(main.__spec__, "name", None):
        return {} if name.endswith("__main__") else {"init_main_from_name": name}
    path = getattr(main, "__file__", None)
    return {"init_main_from_path": os.path.abspath(path)} if path and os.path.isfile(path) else {}


def can_import_main() -> bool:
    return bool(_how_to_import_main())


def become_template(argv: list[str], setup: bytes) -> NoReturn:
    words, sys.argv = (sys.executable, *sys.argv[2:]), argv
    _setups[0] = pickle.loads(setup)
    # The tasks' functions will have these globals, and must not find this program's there.
    for name in "marshal", "sys", "file", "rest", "become_template":
        delattr(sys.modules["__main__"], name)
    _native.become_template(words)


def _import_main(main: dict[str, str]) -> None:
    global is_importing_main
    is_importing_main = True
    multiprocessing.spawn.prepare(main)
    is_importing_main = False


def _leave_the_host_behind() -> None:
    # A collection would copy the host's pages, and run the finalizers of its garbage.
    gc.freeze()
    # The threads that were importing did not survive the fork, but their locks did.
    getattr(sys.modules["_frozen_importlib"], "_module_locks", {}).clear()
    # As `multiprocessing` does in its children, so that its queues and proxies work here.
    process: Any = multiprocessing.process
    util: Any = multiprocessing.util
    process._children = set()
    util._finalizer_registry.clear()
    util._run_after_forkers()
    _unpacking.forget_parent()
    _pickling.wrap_result = _pickling.same


def _share_the_cpus(num_children: int) -> None:
    """Gives BLAS and OpenMP this child's part of the CPUs, unless the environment has said."""
    if not any(os.environ.get(name) for name in _THREAD_VARIABLES):
        share = max(len(os.sched_getaffinity(0)) // num_children, 1)
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(share)))
        for library in threadpoolctl.ThreadpoolController().lib_controllers:
            if (library.num_threads or 0) > share:
                library.set_num_threads(share)
        if (torch := sys.modules.get("torch")) and torch.get_num_threads() > share:
            torch.set_num_threads(share)


def _tune_malloc() -> None:
    """Spares each task the page faults of its temporary arrays, unless the environment has said."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not (is_tuned or {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()):
        _native.keep_freed_memory()


def _reseed() -> None:
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def start_child(handle: int) -> None:
    """`handle` is that of the worker, or 0 in a spawned child."""
    global _own_setup
    setup = _setups[handle]
    # The chip of a level 2 worker is the host itself.
    if setup.pid != os.getpid():
        _own_setup = setup
        if handle:
            signal.set_wakeup_fd(-1)
            _leave_the_host_behind()
            _unpacking.keep_fork_hooks_work(setup.heritage)
        _pickling.heritage = setup.heritage
        _share_the_cpus(setup.num_children)
        _tune_malloc()
        _import_main(setup.main)
        _reseed()
    if setup.call is not None:
        _unpacking.initialize(*setup.call, (setup.initializer, *setup.initargs) if handle else None)
    elif setup.initializer is not None:
        setup.initializer(*setup.initargs)


def start_host(handle: int, index: int) -> None:
    """Comes before a host's first thread task. The first host is the submitter's own process."""
    if handle in _setups and _setups[handle].pid != os.getpid():
        _leave_the_host_behind()
    if index != 0:
        _unpacking.submitted_here.discard(handle)
        _reseed()


def stop_child(handle: int) -> None:
    """Lets the queues of `multiprocessing` send what they hold."""
    if _own_setup is not None and _own_setup is _setups.get(handle):
        if _own_setup.finalizer is not None:
            _own_setup.finalizer()
        multiprocessing.util._exit_function()  # type: ignore[attr-defined]
