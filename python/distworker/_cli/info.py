"""Prints the version, the install paths, and which platforms work here."""

import argparse
import shlex
import shutil
from pathlib import Path

from .. import __version__, _tree, pypto
from ..golden import _machine
from ..golden._cache import cache_directory
from ..golden._results import Problem

_CMAKE_DIR = _tree.PREFIX / "lib/cmake/DistWorker"
_RUNTIMES = ("host_build_graph", "tensormap_and_ringbuffer", "aicpu_build_graph")


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cmake-dir", action="store_true", help="prints only the directory for -DDistWorker_DIR")
    add("--pto-root", metavar="DIR", help="your own PyPTO; default: DISTWORKER_PTO_ROOT")


def _state(platform: str, root: Path | None) -> str:
    if platform == "cpu":
        try:
            return f"works, with {shlex.join(_machine.compiler())}: host_build_graph"
        except Problem as problem:
            return f"does not work: {problem.why}"
    reasons, runtimes, refusals = [], [], []
    if platform in _machine.HARDWARE and not _machine.cann():
        reasons.append("CANN is not installed (ASCEND_HOME_PATH)")
    if platform not in _machine.HARDWARE and not shutil.which("g++-15"):
        reasons.append("PyPTO compiles kernels with g++-15, which was not found")
    for runtime in _RUNTIMES if root else ():
        try:
            pypto.probe(platform, runtime, root)
            runtimes.append(runtime)
        except (NotImplementedError, OSError) as error:
            refusals.append(str(error))
    if not runtimes:
        reasons.insert(0, refusals[0] if refusals else "there is no PyPTO")
    return f"does not work: {'; '.join(reasons)}" if reasons else f"works: {', '.join(runtimes)}"


def main(options: argparse.Namespace) -> int:
    if options.cmake_dir:
        print(_CMAKE_DIR)
        return 0
    root = _machine.pypto_root(options.pto_root, Path("kernels").absolute())
    default, reason = _machine.default_platform()
    facts = {
        "version": __version__,
        "prefix": _tree.PREFIX,
        "library": _tree.LIBRARY,
        "headers": _tree.PREFIX / "include",
        "CMake": _CMAKE_DIR,
        "cache": cache_directory(),
        "PyPTO": root or "none: set DISTWORKER_PTO_ROOT to the root of a built simpler",
        "PTO-ISA": _machine.pto_isa(root)
        or f"none: for kernels that include it, {_machine.NO_ISA}",
        "platform": f"{default} by default, as {reason}",
        **{f"  {name}": _state(name, root) for name in _machine.PLATFORMS},
    }
    for name, fact in facts.items():
        print(f"{name:10} {fact}")
    return 0
