"""The Python side of a child's start and end."""

import gc
import marshal
import multiprocessing.process
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import random
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _native, _pickling

# A spawned child is importing its host's `__main__`.
is_importing_main = False


@dataclass
class Setup:
    """What a child does before its first task."""

    heritage: _pickling.Heritage
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]


class Spawner:
    """Starts the template as a fresh interpreter, which reads all else from a file in memory."""

    def __init__(self) -> None:
        self._file = open(os.memfd_create("distworker-setup"), "wb")  # noqa: SIM115 - see `close`

    def arguments(self) -> list[str]:
        program = (
            "import marshal, sys; sys.path[:], *rest = marshal.load(open(sys.argv[1], 'rb')); "
            "from distworker._child import become_template; become_template(*rest)"
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return [*flags, "-c", program, _path_of(self._file.fileno())]

    def prepare(self, core: _native.Core, setup: Setup) -> None:
        main = _how_to_import_main() if setup.heritage.is_by_name else {}
        hook = _pickling.dump((setup.initializer, setup.initargs), setup.heritage)
        replies = _path_of(core.replies_file), core.replies_capacity
        self._file.seek(0)
        marshal.dump((list(map(str, sys.path)), sys.argv, *replies, (main, hook)), self._file)
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _how_to_import_main() -> dict[str, str]:
    """In the terms of `multiprocessing.spawn.prepare`. Empty if it has no file."""
    main = sys.modules["__main__"]
    if name := getattr(main.__spec__, "name", None):
        return {} if name.endswith("__main__") else {"init_main_from_name": name}
    path = getattr(main, "__file__", None)
    return {"init_main_from_path": os.path.abspath(path)} if path and os.path.isfile(path) else {}


def can_import_main() -> bool:
    return bool(_how_to_import_main())


def become_template(argv: list[str], replies: str, capacity: int, setup: object) -> NoReturn:
    words, sys.argv = (sys.executable, *sys.argv[2:]), argv
    _native.become_template(words, replies, capacity, setup)


def _unpack(main: dict[str, str], hook: bytes) -> Setup:
    global is_importing_main
    is_importing_main = True
    multiprocessing.spawn.prepare(main)
    is_importing_main = False
    return Setup(_pickling.Heritage(), *pickle.loads(hook))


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
    if torch := sys.modules.get("torch"):
        # Its OpenMP threads did not survive the fork, and a parallel region would wait for them.
        torch.set_num_threads(1)


def _reseed() -> None:
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def start_child(setup: Setup | tuple[dict[str, str], bytes], is_child: bool) -> None:
    """`is_child` is false for the chip of a level 2 worker, which is the host itself."""
    if not isinstance(setup, Setup):
        setup = _unpack(*setup)
    elif is_child:
        signal.set_wakeup_fd(-1)
        _leave_the_host_behind()
    if is_child:
        _pickling.heritage = setup.heritage
        _reseed()
    if setup.initializer is not None:
        setup.initializer(*setup.initargs)


def start_host(index: int, is_forked: bool) -> None:
    """Comes before a host's first thread task. The first host is the submitter's own process."""
    if is_forked:
        _leave_the_host_behind()
    if index != 0:
        _reseed()


def stop_child() -> None:
    """Lets the queues of `multiprocessing` send what they hold."""
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
