"""Installs the peers, builds the programs, and says what they run on."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from .measure import BenchError

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
PROGRAMS = TARGET / "benches"
PEERS = PROGRAMS / "peers"
PACKAGES = ["libomp-19-dev", "clang-19", "libstarpu-dev", "libtbb-dev", "libopenblas-dev"]
PACKAGES += ["libopenmpi-dev", "openmpi-bin", "python3-pip"]
TASKFLOW, TBB = "taskflow=4.0.0", "tbb-devel==2023.2.0"
# What the programs were built with, which travels with them.
VERSIONS = "versions.json"
GLIBC = re.compile(r"lib(c|m|dl|rt|pthread)\.so")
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


def install_packages() -> None:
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


def install_missing() -> None:
    """Debian's Taskflow and oneTBB are too old. Without them, the sections that run them fail."""
    install_packages()
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), "micromamba")
    from_conda = [conda, "create", "--yes", "--override-channels", "-c", "conda-forge", "--no-deps"]
    from_pip = [sys.executable, "-m", "pip", "install", "--ignore-installed"]
    for name, installer, package in (("taskflow", from_conda, TASKFLOW), ("tbb", from_pip, TBB)):
        prefix = PEERS / name
        if any(prefix.glob("include/*")):
            continue
        print(f"Installing {package}", flush=True)
        try:
            call(*installer, "--prefix", prefix, package)
        except BenchError as error:
            print(f"{package} is left out: {error}", file=sys.stderr)
        # Debian's pip installs under `local`.
        for directory in list(prefix.glob("local/*")):
            directory.rename(prefix / directory.name)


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
    (PROGRAMS / VERSIONS).write_text(json.dumps(versions()), encoding="utf-8")


def pack(destination: Path) -> None:
    """Copies the programs and their libraries, for a machine that cannot build them.

    It needs a glibc as new as this one's. StarPU, MPI and OpenBLAS are large, and stay behind.
    """
    (destination / "lib").mkdir(parents=True, exist_ok=True)
    shutil.copy(PROGRAMS / VERSIONS, destination)
    for program in PROGRAMS.glob("*_bench"):
        if program.name.startswith(("starpu", "cluster")):
            continue
        call("strip", "-o", destination / program.name, program)
        listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=True)
        for name, path in re.findall(r"(\S+) => (/.*) \(", listing.stdout):
            if not GLIBC.match(name):
                call("strip", "--strip-debug", "-o", destination / "lib" / name, path)


def versions() -> list[list[str]]:
    def cached(variable: str) -> str:
        cache = (PROGRAMS / "CMakeCache.txt").read_text(encoding="utf-8")
        return next(iter(re.findall(rf"^{variable}:\w+=(.*)", cache, re.MULTILINE)), "")

    def declared(path: str, pattern: str) -> str:
        text = Path(path).read_text(encoding="utf-8") if Path(path).exists() else ""
        return next(iter(re.findall(pattern, text)), "unknown")

    commit = output("git", "describe", "--always", "--dirty") or "no commit"
    taskflow = f"{cached('TASKFLOW_INCLUDE')}/taskflow/taskflow.hpp"
    tbb = f"{cached('TBB_DIR')}/TBBConfigVersion.cmake"
    return [
        ["distworker", f"{commit}, {output('rustc', '--version')}"],
        ["libgomp", output("g++", "--version")],
        ["libomp", output(cached("CLANGXX"), "--version")],
        ["Taskflow", declared(taskflow, r'return "([\d.]+)"')],
        ["oneTBB", declared(tbb, r'PACKAGE_VERSION "?([\d.]+)')],
        ["StarPU", starpu_version()],
    ]


def describe_machine(programs: Path, cpus: str) -> list[list[str]]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    processor = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        processor += f" (family {cpu['cpu family']}, model {cpu['model']})"
    if "hypervisor" in cpu.get("flags", ""):
        processor += ", virtual"
    rows = [
        ["date", time.strftime("%Y-%m-%d", time.gmtime())],
        ["processor", f"{processor}; {cpus}"],
        ["system", f"Linux {platform.release()}, {' '.join(platform.libc_ver())}"],
        *json.loads((programs / VERSIONS).read_text(encoding="utf-8")),
    ]
    if blas := output(programs / "bare_bench", "openblas"):
        settings = [f"`{k}={v}`" for k, v in sorted(os.environ.items()) if k.startswith("OPENBLAS_")]
        rows.append(["BLAS", "; ".join([blas, *settings])])
    return rows


def starpu_version() -> str:
    versions = (output("pkg-config", "--modversion", f"starpu-{v}") for v in ("1.4", "1.3"))
    return next(filter(None, versions), "unknown")
