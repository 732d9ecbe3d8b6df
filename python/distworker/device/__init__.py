"""A device behind any `libruntime.so`: Ascend's, its simulator, or the CPU device."""

from .. import _tree
from ._device import Context, Device, Fault, Overrun, Stream
from ._errors import DeviceError, DeviceTimeout
from ._kernel import Kernel
from ._memory import Buffer
from ._task import KernelTask

CPU_LIBRARIES = _tree.PREFIX / "lib" / "distworker" / "cpu"
"""The CPU device under Ascend's names, for `LD_LIBRARY_PATH`."""
ASCEND_HOME = _tree.PREFIX / "lib" / "distworker" / "ascend"
"""The same with its headers, for `ASCEND_HOME_PATH`."""

__all__ = [
    "ASCEND_HOME",
    "CPU_LIBRARIES",
    "Buffer",
    "Context",
    "Device",
    "DeviceError",
    "DeviceTimeout",
    "Fault",
    "Kernel",
    "KernelTask",
    "Overrun",
    "Stream",
]
