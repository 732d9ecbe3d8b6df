"""The `dist_device_` part of `distworker.h`, through ctypes."""

import ctypes
import operator
import os
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, TypeAlias

from .._errors import Error, from_status
from .._tree import LIBRARY

AnyPath: TypeAlias = str | os.PathLike[str]

_DEVICE_ERROR = 11
_STREAM_SYNC_TIMEOUT = 507046
# By `DistFaultClass`.
_CLASSES = [
    "",
    "OTHER",
    "TRAP",
    "AIC_ERROR",
    "VEC_ERROR",
    "TIMEOUT",
    "LOST_HEARTBEAT",
    "OVERRUN",
]


class DeviceError(Error):
    """A device has refused a call or reported a failure."""

    __module__ = "distworker"

    code: int
    """The runtime's code; 0 for an overrun."""
    name: str
    """Such as `ACL_ERROR_RT_AICORE_EXCEPTION`."""
    fault_class: str
    """TRAP, AIC_ERROR, VEC_ERROR, TIMEOUT, LOST_HEARTBEAT, OVERRUN or OTHER."""
    call: str
    """The runtime's function that gave the code."""


class DeviceTimeout(DeviceError, TimeoutError):
    """A wait for a device has run out. Its kernels go on."""

    __module__ = "distworker.device"


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _sized(name: str, /, **fields: Any) -> Any:
    """A struct that begins with its size, which its constructor sets."""

    def init(self: ctypes.Structure, **values: Any) -> None:
        ctypes.Structure.__init__(self, size=ctypes.sizeof(self), **values)

    return type(name, (_struct(name, size=c_size_t, **fields),), {"__init__": init})


Config = _sized("Config", runtime=c_char_p, device_id=c_int32, flags=c_uint32, soc=c_char_p)
Info = _sized(
    "Info", path=c_char_p, soc=c_char_p, generation=c_uint32, is_cpu=c_bool, is_simulator=c_bool
)
Fault = _sized("Fault", code=c_uint32, fault_class=c_uint32, name=c_char_p, call=c_char_p)
BufferConfig = _sized("BufferConfig", name=c_char_p, flags=c_uint32, memory_type=c_uint32)
Overrun = _struct("Overrun", address=c_size_t, bytes=c_size_t, excess=c_size_t)
KernelInfo = _sized(
    "KernelInfo",
    name=c_char_p,
    json=c_char_p,
    workspaces=ctypes.POINTER(ctypes.c_int64),
    num_workspaces=c_size_t,
    block_dim=c_uint32,
    is_mix=c_bool,
    has_tiling_keys=c_bool,
)
Tensor = _struct("Tensor", address=c_size_t, shape=ctypes.POINTER(ctypes.c_int64), ndims=c_size_t)
LaunchArg = _struct(
    "LaunchArg", value=c_uint64, tensors=ctypes.POINTER(Tensor), num_tensors=c_size_t
)
Launch = _sized(
    "Launch",
    kernel=c_uint64,
    stream=c_size_t,
    args=ctypes.POINTER(LaunchArg),
    num_args=c_size_t,
    tiling=c_char_p,
    tiling_bytes=c_size_t,
    debug_args=ctypes.POINTER(LaunchArg),
    num_debug_args=c_size_t,
    tiling_key=c_uint64,
    block_dim=c_uint32,
    schedule_mode=c_uint32,
    local_memory_bytes=c_uint32,
    reserved=c_uint32,
)
KernelTask = _sized(
    "KernelTask",
    path=c_char_p,
    runtime=c_char_p,
    soc=c_char_p,
    tiling=c_char_p,
    tiling_bytes=c_size_t,
    tiling_key=c_uint64,
    block_dim=c_uint32,
    reserved=c_uint32,
)
FailureFn = ctypes.CFUNCTYPE(None, c_void_p, ctypes.POINTER(Fault), c_uint32, c_uint32)


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(LIBRARY))
    loaded.dist_last_error.restype = c_char_p
    return loaded


def class_of(fault: Any) -> str:
    return _CLASSES[fault.fault_class if fault.fault_class < len(_CLASSES) else 1]


def call(function: str, *arguments: Any) -> None:
    """Calls `dist_<function>`, and raises its failure. An `int` is passed as a whole word."""
    words = [c_uint64(it) if isinstance(it, int) else it for it in arguments]
    status = getattr(library(), "dist_" + function)(*words)
    if status == 0:
        return
    message = library().dist_last_error().decode(errors="replace")
    if status != _DEVICE_ERROR:
        raise from_status(status, message)
    fault = Fault()
    library().dist_device_last_fault(ctypes.byref(fault))
    error = (DeviceTimeout if fault.code == _STREAM_SYNC_TIMEOUT else DeviceError)(message)
    error.code, error.fault_class = fault.code, class_of(fault)
    error.name, error.call = fault.name.decode(), fault.call.decode()
    raise error


def number(name: str, value: Any, bits: int = 32) -> int:
    """Checks an unsigned integer, which ctypes would cut short without a word."""
    checked = operator.index(value)
    if not 0 <= checked < 1 << bits:
        raise ValueError(f"`{name}` is {checked}; it must be from 0 to {(1 << bits) - 1}")
    return checked


def text(value: AnyPath | None) -> bytes | None:
    """Checks a C string. A `Path` stays a path, even if it has no slash."""
    if value is None:
        return None
    encoded = os.fsencode(value if isinstance(value, str) else os.path.abspath(value))
    if b"\0" in encoded:
        raise ValueError(f"{value!r} has a null byte")
    return encoded
