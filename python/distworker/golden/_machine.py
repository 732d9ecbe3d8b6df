"""What is installed here: CANN, a C++ compiler, and the user's PyPTO and PTO-ISA."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from ..pypto import find_root
from ._results import Problem

PLATFORMS = ("cpu", "a2a3", "a2a3sim", "a5", "a5sim")
HARDWARE = ("a2a3", "a5")
NO_ISA = "set PTO_ISA_ROOT to your copy of PTO-ISA"


def cann() -> Path | None:
    places = os.environ.get("ASCEND_HOME_PATH", ""), "/usr/local/Ascend/ascend-toolkit/latest"
    return next((Path(place) for place in places if os.path.isdir(place)), None)


def default_platform() -> tuple[str, str]:
    """The platform, and why."""
    home = cann()
    return ("a2a3", f"CANN is installed in {home}") if home else ("cpu", "CANN is not installed")


def compiler() -> list[str]:
    """The command of platform `cpu`, with its program as an absolute path."""
    named = os.environ.get("CXX", "").strip()
    try:
        commands = [shlex.split(named)] if named else [["g++-15"], ["c++"], ["g++"], ["clang++"]]
    except ValueError:
        commands = []
    # A path with spaces needs no quotes.
    for program, *flags in [[named], *commands]:
        if path := shutil.which(program):
            return [os.path.abspath(path), *flags]
    found = f"CXX is {named!r}, which was not found" if named else "no C++ compiler was found"
    raise Problem(f"{found}; install g++ or clang++, or set CXX")


def pypto_root(named: str | os.PathLike[str] | None, inside: Path) -> Path | None:
    """The user's simpler: the one named, or else the one that holds `inside`."""
    if root := Path(named).absolute() if named else find_root():
        return root
    marker = "examples/scripts/runtime_builder.py"
    return next((it for it in inside.parents if os.path.isfile(it / marker)), None)


def pto_isa(root: Path | None) -> Path | None:
    if named := os.environ.get("PTO_ISA_ROOT"):
        return Path(named).absolute()
    own = root and root / "examples/scripts/_deps/pto-isa"
    return own if own and os.path.isdir(own / "include") else None


def check_commit(isa: Path | None, commit: str) -> None:
    if isa is None:
        raise Problem(f"there is no PTO-ISA to check for commit {commit}; {NO_ISA}")

    def resolve(name: str) -> str:
        git = ["git", f"--git-dir={isa / '.git'}", "rev-parse", "--verify", "--end-of-options"]
        done = subprocess.run([*git, f"{name}^{{commit}}"], capture_output=True, check=False)
        return done.stdout.decode().strip()

    if not (shutil.which("git") and (head := resolve("HEAD"))):
        raise Problem(f"{isa}: git cannot tell which commit this PTO-ISA is at")
    if resolve(commit) != head:
        raise Problem(f"{isa}: PTO-ISA is at commit {head[:12]}, not {commit}; check that one out")
