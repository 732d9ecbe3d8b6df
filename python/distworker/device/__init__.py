"""A device behind any `libruntime.so`: Ascend's, its simulator, or the CPU device."""

from .._tree import PREFIX
from ._abi import DeviceError
from ._device import Context, Device, Overrun, Stream, TaskFailure
from ._kernel import Kernel
from ._memory import Buffer
from ._task import KernelTask

CPU_LIBRARIES = PREFIX / "lib" / "distworker" / "cpu"
"""The CPU device under Ascend's names, for `LD_LIBRARY_PATH`."""
ASCEND_HOME = PREFIX / "lib" / "distworker" / "ascend"
"""The same with its headers, for `ASCEND_HOME_PATH`."""

__all__ = [
    "ASCEND_HOME",
    "CPU_LIBRARIES",
    "Buffer",
    "Context",
    "Device",
    "DeviceError",
    "Kernel",
    "KernelTask",
    "Overrun",
    "Stream",
    "TaskFailure",
]
