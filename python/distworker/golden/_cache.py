"""Compiled binaries, kept by the content of all that went into them.

An entry's name is a hash of the command and the source. It holds a line of JSON with a hash of the
binary and of each file that the compiler said it read, and then the binary.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ._results import log

MOST_BYTES = 1 << 30
_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH")
# What a compile leaves in its directory.
BINARY, DEPENDENCIES = "binary", "dependencies"


def cache_directory() -> Path:
    if named := os.environ.get("DISTWORKER_CACHE"):
        return Path(named).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distworker")


def identify(programs: Iterable[str]) -> list[object]:
    """What changes when one of them is replaced."""
    paths = [os.path.realpath(path) for path in map(shutil.which, programs) if path]
    return [(path, (it := os.stat(path)).st_size, it.st_mtime_ns) for path in paths]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _prerequisites(rules: str) -> list[str]:
    """The files in the Make rules that a compiler has written."""
    words = re.findall(r"(?:\\[ \t#]|[^ \t\n])+", rules.replace("\\\n", " "))
    return [re.sub(r"\\([ \t#])|\$(\$)", r"\1\2", it) for it in words if not it.endswith(":")]


class Cache:
    """For one run, in which each file is hashed once."""

    def __init__(self) -> None:
        self._directory = cache_directory()
        self._hashes: dict[str, str] = {}
        self._started = time.time_ns()
        self._has_warned = False

    def _hash_of(self, path: str) -> str:
        if path not in self._hashes:
            with open(path, "rb", buffering=0) as file:
                self._hashes[path] = _hash(file.read())
        return self._hashes[path]

    def _entry(self, recipe: object, source: Path) -> Path:
        # A new header beside the source would hide one on the search path.
        headers = sorted(it.name for it in source.parent.glob("*.h*"))
        variables = [os.environ.get(name) for name in _VARIABLES]
        key = [recipe, source, self._hash_of(str(source)), headers, variables]
        return self._directory / f"{_hash(json.dumps(key, default=str).encode())}.kernel"

    def find(self, recipe: object, source: Path) -> bytes | None:
        with suppress(OSError, ValueError, TypeError, AttributeError):
            entry = self._entry(recipe, source)
            line, _, binary = entry.read_bytes().partition(b"\n")
            own, inputs = json.loads(line)
            if own == _hash(binary) and all(self._hash_of(it) == was for it, was in inputs.items()):
                with suppress(OSError):
                    os.utime(entry)
                return binary
        return None

    def make(self, recipe: object, source: Path, compile_in: Callable[[Path], None]) -> bytes:
        """`compile_in` leaves BINARY, and DEPENDENCIES if it can, in the given directory."""
        with tempfile.TemporaryDirectory(prefix="distworker-") as name:
            scratch = Path(name)
            compile_in(scratch)
            binary = (scratch / BINARY).read_bytes()
            try:
                files = [
                    str(source),
                    *_prerequisites(os.fsdecode((scratch / DEPENDENCIES).read_bytes())),
                ]
                inputs = {it: self._hash_of(it) for it in files}
                # The compiler and the hash may have seen different texts.
                if any(os.stat(it).st_ctime_ns >= self._started for it in files):
                    return binary
            except OSError as error:
                log.debug("%s is not cached, as its headers are unknown: %s", source, error)
                return binary
        try:
            self._store(self._entry(recipe, source), json.dumps([_hash(binary), inputs]), binary)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "compiles are not cached: %s; DISTWORKER_CACHE names another place", error
                )
        return binary

    def _store(self, entry: Path, line: str, binary: bytes) -> None:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Other runs may be reading it.
        with tempfile.NamedTemporaryFile(
            dir=self._directory, suffix=".kernel", delete=False
        ) as file:
            file.write(line.encode() + b"\n" + binary)
        os.replace(file.name, entry)
        self._trim()

    def _trim(self) -> None:
        """Drops the entries that were used longest ago."""
        entries = []
        for path in self._directory.glob("*.kernel"):
            with suppress(FileNotFoundError):
                entries.append(((it := path.stat()).st_mtime_ns, it.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            if (total := total + size) > MOST_BYTES:
                path.unlink(missing_ok=True)
