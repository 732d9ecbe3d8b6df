"""Installs the peers, builds the programs, and says what they run on."""

import os
import platform
import shutil
import subprocess
import time
from pathlib import Path

from .measure import BenchError

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
PROGRAMS = TARGET / "benches"
PACKAGES = ["libomp-dev", "clang", "libstarpu-dev", "libtbb-dev", "libopenblas-dev"]
TOOLS = {"cmake": "cmake", "make": "make", "g++": "g++", "pkg-config": "pkg-config"}


def output(*command: str | Path) -> str:
    """The first line that a command prints; empty if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    except FileNotFoundError:
        return ""
    return done.stdout.partition("\n")[0].strip() if done.returncode == 0 else ""


def call(*command: str | Path) -> None:
    """Runs a step of the build, whose output is shown only if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    except FileNotFoundError:
        raise BenchError(f"{command[0]} is not installed") from None
    if done.returncode:
        raise BenchError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def install_missing() -> None:
    if not shutil.which("apt-get"):
        print(f"This is not Debian, so the likes of these must be installed: {' '.join(PACKAGES)}")
        return
    missing = [package for tool, package in TOOLS.items() if not shutil.which(tool)]
    missing += [
        package
        for package in PACKAGES
        if output("dpkg-query", "-Wf", "${db:Status-Status}", package) != "installed"
    ]
    if missing:
        print(f"Installing {' '.join(missing)}", flush=True)
        apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
        call(*apt, "update")
        call(*apt, "install", "-y", "--no-install-recommends", *missing)


def build(library: Path | None) -> None:
    """Builds the programs on `library`, or else on a release build of this checkout."""
    print("Building", flush=True)
    if library is None:
        call("cargo", "build", "--release", "--lib", "--target-dir", TARGET)
        library = TARGET / "release/libdistworker.so"
    # GCC is named because libgomp is one of the peers.
    settings = ["-DCMAKE_CXX_COMPILER=g++", f"-DDISTWORKER_LIBRARY={library.resolve()}"]
    call("cmake", "-S", ROOT / "benches", "-B", PROGRAMS, *settings)
    call("cmake", "--build", PROGRAMS, "--parallel", str(len(os.sched_getaffinity(0))))


def describe_machine() -> list[list[str]]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    processor = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        processor += f" (family {cpu['cpu family']}, model {cpu['model']})"
    if "hypervisor" in cpu.get("flags", ""):
        processor += ", virtual"
    blas = [output(PROGRAMS / "bare_bench", "openblas")]
    blas += [f"`{k}={v}`" for k, v in sorted(os.environ.items()) if k.startswith("OPENBLAS_")]
    commit = output("git", "describe", "--always", "--dirty") or "no commit"
    return [
        ["date", time.strftime("%Y-%m-%d", time.gmtime())],
        ["processor", f"{processor}; {len(os.sched_getaffinity(0))} of {os.cpu_count()} CPUs"],
        ["system", f"Linux {platform.release()}, {' '.join(platform.libc_ver())}"],
        ["distworker", f"{commit}, {output('rustc', '--version')}"],
        ["libgomp", output("g++", "--version")],
        ["libomp", output("clang++", "--version")],
        ["StarPU", starpu_version()],
        ["oneTBB", output("pkg-config", "--modversion", "tbb")],
        ["BLAS", "; ".join(blas)],
    ]


def starpu_version() -> str:
    versions = (output("pkg-config", "--modversion", f"starpu-{v}") for v in ("1.4", "1.3"))
    return next(filter(None, versions), "unknown")
