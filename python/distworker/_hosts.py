"""Levels 4 to 6: what the package says of hosts and of MPI."""

import operator
import shlex
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from . import _tree

Residence: TypeAlias = Literal["home", "constant", "resident"]
# By `DistResidence`.
RESIDENCES = ("home", "constant", "resident")


class MpiComm(Protocol):
    """A communicator of mpi4py."""

    def py2f(self) -> int: ...


@dataclass(frozen=True, slots=True)
class HostInfo:
    """What one host has done: the fields of `DistHostInfo`."""

    name: str
    pid: int
    tasks: int
    running: int
    respawned: int
    bytes_sent: int
    bytes_received: int
    copy_bytes: int


def handle_of(comm: MpiComm | int) -> int:
    """The 32 bits of `DistWorkerConfig.mpi_comm`. Those of MPICH are negative."""
    try:
        handle = operator.index(comm.py2f() if hasattr(comm, "py2f") else comm)
    except TypeError:
        kinds = "a communicator of mpi4py, or what MPI_Comm_c2f gives"
        raise TypeError(f"`mpi_comm` is {comm!r}; it must be {kinds}") from None
    return handle % 2**32 if -(2**31) <= handle < 0 else handle


def how_to_get_the_plugin() -> str:
    source = _tree.PREFIX / "share/distworker/mpi/transport.c"
    plugin = _tree.PREFIX / "lib/distworker/libdistworker_mpi.so"
    command = shlex.join(["mpicc", "-shared", "-fPIC", "-O2", str(source), "-o", str(plugin)])
    return f"With the MPI of your launcher installed, this builds the plug-in:\n{command}"
