"""`kernel_config.py`, read and checked."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from ..pypto.task_interface import ArgDirection
from ._results import Problem, log
from ._spelling import check_names, nearest
from ._user_code import load

_MOST_KERNELS, _MOST_DIRECTIONS, _LONGEST_NAME = 32, 16, 63
MOST_ROUNDS = 10_000_000
_RUNTIME_KEYS = ("runtime", "block_dim", "aicpu_thread_num", "rounds")
_TOLERANCES = {name: f"{name} in the golden file" for name in ("RTOL", "ATOL")}


@dataclass(frozen=True)
class Unit:
    """What one compile takes."""

    source: Path
    core_type: str | None
    """None for the orchestration."""


@dataclass(frozen=True)
class Kernel:
    unit: Unit
    name: str
    signature: list[ArgDirection]


class _Table:
    """A dict of the file. Its errors say which one."""

    def __init__(self, path: Path, title: str, entries: object) -> None:
        self._path, self._title = path, title
        if not isinstance(entries, Mapping):
            state = (
                "is missing" if entries is None else f"is a {type(entries).__name__}, not a dict"
            )
            raise Problem(f"{path}: {title} {state}")
        self.entries = entries

    def check_keys(self, known: Sequence[str]) -> None:
        """A key that is like none of them may be for another tool, so it only warns."""
        for key in self.entries:
            if key in known:
                continue
            meant = nearest(key, [*known, *_TOLERANCES])
            text = f"{self._path}: {self._title} has the unknown key {key!r}"
            if meant in _TOLERANCES:
                raise Problem(f"{text}; set {_TOLERANCES[meant]}")
            if meant and meant not in self.entries:
                raise Problem(f"{text}; did you mean {meant!r}?")
            log.warning("%s, which is ignored; the keys are %s", text, ", ".join(known))

    def refuse(self, key: str, rule: str) -> Problem:
        return Problem(f"{self._path}: {self._title}[{key!r}] is {self.entries[key]!r}; {rule}")

    def _get(self, key: str, default: object) -> Any:
        if key not in self.entries and default is None:
            raise Problem(f"{self._path}: {self._title} has no key {key!r}")
        return self.entries.get(key, default)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str | os.PathLike) or not value or "\0" in str(value):
            raise self.refuse(key, "it must be a string")
        return os.fsdecode(value)

    def number(self, key: str, least: int, most: int, default: int | None = None) -> int:
        value = self._get(key, default)
        if not (isinstance(value, Integral) and least <= int(value) <= most):
            raise self.refuse(key, f"it must be an integer from {least} to {most:,}")
        return int(value)

    def source(self) -> Path:
        """A relative one is beside the file, or as in PyPTO in the working directory."""
        name = self.text("source")
        for path in self._path.parent / name, Path(name).absolute():
            if os.path.isfile(path):
                return path.parent.resolve() / path.name
        raise self.refuse("source", "there is no such file")

    def signature(self) -> list[ArgDirection]:
        try:
            # The file may have PyPTO's own enum.
            codes = [getattr(it, "value", it) for it in self.entries.get("signature") or ()]
            if len(codes) <= _MOST_DIRECTIONS:
                return list(map(ArgDirection, codes))
        except (TypeError, ValueError):
            pass
        raise self.refuse("signature", f"it must list at most {_MOST_DIRECTIONS} ArgDirections")


class Config:
    """A directory of kernels."""

    def __init__(self, directory: Path) -> None:
        self.path = path = directory / "kernel_config.py"
        names = vars(load(path))
        tables = "ORCHESTRATION", "KERNELS", "RUNTIME_CONFIG", "RUNTIME_ENV"
        keys = {key: f"RUNTIME_CONFIG[{key!r}]" for key in _RUNTIME_KEYS}
        check_names(path, names, tables, keys | _TOLERANCES)

        main = _Table(path, "ORCHESTRATION", names.get("ORCHESTRATION"))
        main.check_keys(["source", "function_name", "signature"])
        self.orchestration = Unit(main.source(), None)
        self.function_name, self.signature = main.text("function_name"), main.signature()
        if len(self.function_name.encode()) > _LONGEST_NAME:
            raise main.refuse("function_name", f"the limit is {_LONGEST_NAME} bytes")
        self.kernels = _kernels(path, names.get("KERNELS"))

        settings = _Table(path, "RUNTIME_CONFIG", names.get("RUNTIME_CONFIG") or {})
        settings.check_keys(_RUNTIME_KEYS)
        self.runtime = settings.text("runtime", "host_build_graph")
        # The engine knows the limits of each platform.
        self.aicpu_thread_num = settings.number("aicpu_thread_num", 1, 1024, default=3)
        self.block_dim = settings.number("block_dim", 1, 1024, default=24)
        self.rounds = settings.number("rounds", 1, MOST_ROUNDS, default=1)

        variables = _Table(path, "RUNTIME_ENV", names.get("RUNTIME_ENV") or {})
        self.environment: dict[str, str] = {}
        for key, value in variables.entries.items():
            if not (key and isinstance(key, str)) or "=" in key or "\0" in f"{key}{value}":
                raise variables.refuse(key, "the environment cannot hold that")
            is_path = key.endswith(("_DIR", "_PATH")) and str(value)
            self.environment[key] = str(directory / str(value) if is_path else value)


def _kernels(path: Path, entries: object) -> dict[int, Kernel]:
    """By `func_id`."""
    if not isinstance(entries, list | tuple):
        raise Problem(f"{path}: KERNELS {'is missing' if entries is None else 'must be a list'}")
    kernels: dict[int, Kernel] = {}
    for index, entry in enumerate(entries):
        table = _Table(path, f"KERNELS[{index}]", entry)
        table.check_keys(["func_id", "source", "core_type", "name", "signature"])
        func_id, core_type = table.number("func_id", 0, _MOST_KERNELS - 1), table.text("core_type")
        if func_id in kernels:
            raise table.refuse(
                "func_id", f"that is a duplicate: {kernels[func_id].name} has it too"
            )
        if core_type.lower() not in ("aic", "aiv"):
            raise table.refuse("core_type", "it must be 'aic' or 'aiv'")
        unit = Unit(table.source(), core_type.lower())
        kernels[func_id] = Kernel(unit, table.text("name", unit.source.stem), table.signature())
    return kernels
