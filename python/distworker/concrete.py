"""Runs the dataflow tasks of Zama's Concrete on distworker, in the place of HPX.

    import distworker.concrete
    distworker.concrete.install()
    from concrete import fhe
"""

import ctypes
import os
from pathlib import Path

from . import _tree

__all__ = ["LIBRARY", "install"]

LIBRARY: Path = _tree.PREFIX / "lib" / "libdistworker_dfr.so"
"""The library, for `LD_PRELOAD`."""


def _loaded_files() -> dict[range, str]:
    """The names of the files that this process has mapped, by their addresses."""
    files = {}
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, *_, path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        files[range(start, end)] = os.path.basename(os.fsdecode(path))
    return files


def install() -> None:
    """Makes the circuits of this process, and of its forks, use distworker.

    Call it before anything imports Concrete, or it raises `RuntimeError`. It starts no thread,
    and calling it again does nothing.
    """
    files = _loaded_files()
    other = next((name for name in files.values() if "libConcretelangRuntime" in name), None)
    if start := getattr(ctypes.CDLL(None), "_dfr_start", None):
        address = ctypes.cast(start, ctypes.c_void_p).value
        other = next(name for addresses, name in files.items() if address in addresses)
        if other.startswith(LIBRARY.name):
            return
    if other:
        raise RuntimeError(
            f"too late: Concrete's own dataflow runtime, in {other}, is already loaded. Call "
            f"distworker.concrete.install() before importing concrete, or set LD_PRELOAD={LIBRARY}"
        )
    ctypes.CDLL(str(LIBRARY), mode=os.RTLD_GLOBAL)
