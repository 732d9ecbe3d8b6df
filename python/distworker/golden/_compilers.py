"""From a directory of kernels to a `ChipCallable`: by a C++ compiler, or by the user's PyPTO."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

from .. import _tree
from ..pypto.task_interface import ChipCallable, CoreCallable
from . import _machine
from ._cache import BINARY, DEPENDENCIES, Cache, identify
from ._config import Config, Unit
from ._results import Problem, log

_MACROS = {"aiv": "-D__DAV_VEC__", "aic": "-D__DAV_CUBE__"}


class Compiler(Protocol):
    def recipe(self, unit: Unit) -> object:
        """All that decides the binary, besides the source and its headers."""

    def compile(self, unit: Unit, scratch: Path) -> None:
        """As `Cache.make` asks."""


def _execute(
    command: Sequence[str], failure: str, scratch: Path | None, variables: Mapping[str, str] = {}
) -> None:
    """Runs a tool. If it fails, its own text is the details of the `Problem`."""
    log.debug("%s", shlex.join(command))
    done = subprocess.run(
        command,
        cwd=scratch,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    text = done.stdout.decode(errors="replace").rstrip()
    if done.returncode:
        raise Problem(failure, text or f"{command[0]} ended with status {done.returncode}")
    if text:
        log.debug("%s", text)


class CpuCompiler:
    def __init__(self, isa: Path | None) -> None:
        self._command, self._isa = _machine.compiler(), isa
        self._identity = identify(self._command)

    def _flags(self, unit: Unit) -> list[str]:
        flags = ["-shared", "-fPIC", "-O2", "-pthread", f"-I{_tree.PREFIX}/include/distworker/pto"]
        if unit.core_type is None:
            return [*flags, "-std=c++17"]
        flags += ["-fpermissive", "-Wno-ignored-attributes", "-D__gm__=", "-D__aicore__="]
        flags += ["-D__CPU_SIM", "-DPTO_CPU_MAX_THREADS=1", "-DNDEBUG", _MACROS[unit.core_type]]
        return flags + (
            [f"-I{self._isa}/include", f"-I{self._isa}/include/pto"] if self._isa else []
        )

    def _takes(self, flag: str) -> bool:
        command = [*self._command, flag, "-Werror", "-E", "-xc++", os.devnull]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    @cached_property
    def _newest_standard(self) -> str:
        return next(filter(self._takes, ["-std=c++2b", "-std=c++2a"]), "-std=c++17")

    @cached_property
    def _own_statics(self) -> list[str]:
        """Otherwise GCC merges the static variables of inline functions across all kernels."""
        return list(filter(self._takes, ["-fno-gnu-unique"]))

    def recipe(self, unit: Unit) -> object:
        return self._command, self._identity, self._flags(unit)

    def compile(self, unit: Unit, scratch: Path) -> None:
        flags = [self._newest_standard] if unit.core_type else self._own_statics
        flags = [*self._flags(unit), *flags, "-MD", "-MF", DEPENDENCIES, "-o", BINARY]
        command = [*self._command, *flags, "-xc++", str(unit.source)]
        _execute(command, f"{unit.source} did not compile", scratch)


class PyptoCompiler:
    """The user's own compiler wrapper, in a process of its own: see `_pypto_tool.py`."""

    def __init__(self, root: Path, platform: str, runtime: str, isa: Path | None) -> None:
        self._root, self.isa = root, isa
        self._settings = {"root": str(root), "platform": platform, "runtime": runtime}

    def _ask(self, failure: str, scratch: Path | None = None, **request: object) -> None:
        request |= self._settings | {"isa": self.isa and str(self.isa)}
        tool = str(Path(__file__).with_name("_pypto_tool.py"))
        # GCC lists the headers there. The name is relative, as it cannot hold a space.
        variables = {"DEPENDENCIES_OUTPUT": DEPENDENCIES} if scratch else {}
        _execute([sys.executable, "-P", tool, json.dumps(request)], failure, scratch, variables)

    def build_runtime(self) -> None:
        self._ask(f"the PyPTO in {self._root} could not build its runtime", job="build")

    def provide_isa(self, protocol: str, commit: str | None) -> None:
        failure = f"the PyPTO in {self._root} could not clone PTO-ISA"
        self._ask(failure, job="clone", protocol=protocol, commit=commit)
        self.isa = _machine.pto_isa(self._root)

    @cached_property
    def _identity(self) -> object:
        files = [
            *self._root.glob("python/*.py"),
            *self._root.glob("src/*/runtime/*/build_config.py"),
        ]
        texts = [path.read_bytes().hex() for path in sorted(files)]
        return texts, identify(["g++-15", "g++"]), os.environ.get("ASCEND_HOME_PATH")

    def recipe(self, unit: Unit) -> object:
        return self._settings, self.isa, self._identity, unit.core_type

    def compile(self, unit: Unit, scratch: Path) -> None:
        request = {"source": str(unit.source), "core_type": unit.core_type, "output": BINARY}
        self._ask(f"{unit.source} did not compile", scratch, job="compile", **request)


def _explain(problem: Problem, isa: Path | None) -> Problem:
    """Adds the cause of a failed compile to its one line."""
    if re.search(
        r"pto/\S+ (No such file|file not found)|pto_isa_root is required", problem.details
    ):
        lack = f"which is not in {isa / 'include'}" if isa else "which was not found"
        return Problem(
            f"{problem.why}: it needs PTO-ISA, {lack}; {_machine.NO_ISA}", problem.details
        )
    first = re.search(r"\berror: .*", problem.details)
    cause = first[0] if first else problem.details.splitlines()[-1]
    return Problem(f"{problem.why}: {cause}", problem.details)


def build(
    config: Config, compiler: Compiler, isa: Path | None, show: Callable[[str], None]
) -> ChipCallable:
    units = dict.fromkeys([*(it.unit for it in config.kernels.values()), config.orchestration])
    cache = Cache()
    binaries = {it: found for it in units if (found := cache.find(compiler.recipe(it), it.source))}
    missing = [unit for unit in units if unit not in binaries]
    log.info("compiling %d of %d sources; %d cached", len(missing), len(units), len(binaries))
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        jobs = [
            pool.submit(cache.make, compiler.recipe(it), it.source, partial(compiler.compile, it))
            for it in missing
        ]
        for done, (unit, job) in enumerate(zip(missing, jobs, strict=True)):
            show(f"compiling {done + 1}/{len(missing)}: {unit.source.name}")
            binaries[unit] = job.result()
    except Problem as problem:
        raise _explain(problem, isa) from None
    finally:
        pool.shutdown(cancel_futures=True)
    try:
        kernels = [
            (func_id, CoreCallable.build(kernel.signature, binaries[kernel.unit]))
            for func_id, kernel in config.kernels.items()
        ]
        main = binaries[config.orchestration]
        return ChipCallable.build(config.signature, config.function_name, main, kernels)
    except ValueError as error:
        raise Problem(f"{config.path}: {error}") from None
