"""Running the user's Python files, so that what they raise is one line with its place."""

import hashlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from ..pypto import task_interface
from ._results import Problem, log


@contextmanager
def blaming(path: Path, what: str, hint: str = "") -> Iterator[None]:
    """Turns an exception in the block into a `Problem` at its last line in `path`."""
    try:
        yield
    # A `sys.exit(0)` must not pass the test.
    except (Exception, SystemExit) as error:
        log.debug("%s raised:", what, exc_info=True)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        text = " ".join(str(error).split())
        if isinstance(error, SyntaxError) and error.filename == str(path):
            lines, text = [error.lineno], error.msg
        place = f"{path}:{lines[-1]}" if lines and lines[-1] else str(path)
        cause = type(error).__name__ + (f": {text}" if text else "")
        raise Problem(f"{place}: {what} raised {cause}{hint}") from error


@contextmanager
def pypto_imports(root: Path | None) -> Iterator[None]:
    """Lets the block import `task_interface`, and the golden files of the PyPTO at `root`."""
    is_ours = "task_interface" not in sys.modules
    sys.modules.setdefault("task_interface", task_interface)
    added = [str(root / "golden")] if root else []
    sys.path += added
    try:
        yield
    finally:
        for entry in set(added).intersection(sys.path):
            sys.path.remove(entry)
        if is_ours:
            sys.modules.pop("task_interface", None)


def load(path: Path) -> ModuleType:
    """Runs a file as a module. It leaves no bytecode beside it, which could be stale next time."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise Problem(f"{path}: {error.strerror}") from None
    if b"\0" in source:
        raise Problem(f"{path}: it has NUL bytes, as UTF-16 does; save it as UTF-8")
    module = ModuleType(f"_golden_{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with blaming(path, "importing it"):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))  # noqa: S102
    return module
