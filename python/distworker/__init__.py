"""A task runtime: it orders tasks by the bytes they use, and runs them in processes and threads."""

from . import _bridge, _native
from . import joblib as joblib
from ._actor import Actor
from ._collective import Communicator, communicator
from ._context import TaskContext, context, should_stop
from ._errors import (
    ActorDied,
    Error,
    RemoteTraceback,
    Served,
    TaskFailed,
    TaskTimeout,
    WorkerDied,
)
from ._executor import Executor
from ._functions import NativeFunction
from ._future import Event, Future
from ._graph import Graph
from ._hosts import HostInfo
from ._job import Job
from ._native import DeviceArray, In, InOut, OnDevice, Out, PerRank, Token, finish_later
from ._updates import Commute, Reduce, Reduction, Sliced
from ._worker import Counters, Worker, current_worker
from .device import Device, DeviceError

_native.bind(_bridge)

__version__ = ".".join(
    str(_native.VERSION // unit % 1000) for unit in (1000000, 1000, 1)
)
__all__ = [
    "Actor",
    "ActorDied",
    "Communicator",
    "Commute",
    "Counters",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Error",
    "Event",
    "Executor",
    "Future",
    "Graph",
    "HostInfo",
    "In",
    "InOut",
    "Job",
    "NativeFunction",
    "OnDevice",
    "Out",
    "PerRank",
    "Reduce",
    "Reduction",
    "RemoteTraceback",
    "Served",
    "Sliced",
    "TaskContext",
    "TaskFailed",
    "TaskTimeout",
    "Token",
    "Worker",
    "WorkerDied",
    "communicator",
    "context",
    "current_worker",
    "finish_later",
    "should_stop",
]
