"""The exceptions of the device layer."""

from .._errors import Error

_STREAM_SYNC_TIMEOUT = 507046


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


def from_fault(message: str, code: int, name: str, fault_class: str, call: str) -> DeviceError:
    """The exception for the text of `dist_last_error` and a `DistDeviceFault`."""
    error = (DeviceTimeout if code == _STREAM_SYNC_TIMEOUT else DeviceError)(message)
    error.code, error.name, error.fault_class, error.call = (code, name, fault_class, call)
    return error
