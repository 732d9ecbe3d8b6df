"""A loaded kernel, and the arguments of its launches."""

import ctypes
import json
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

from . import _abi
from ._memory import Buffer, flatten
from ._resource import Resource

if TYPE_CHECKING:
    from ._device import Device, Stream

Argument: TypeAlias = Buffer | Sequence[Buffer] | SupportsIndex | None


def tiling_bytes(tiling: Any) -> bytes:
    return b"" if tiling is None else flatten(tiling)[0].tobytes()


def _tensor(buffer: Buffer) -> Any:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"a tensor list holds buffers, not {type(buffer).__name__}")
    shape = (ctypes.c_int64 * len(buffer.shape))(*buffer.shape)
    return _abi.Tensor(buffer.address, shape, len(shape))


def _slot(argument: Any) -> Any:
    if isinstance(argument, Buffer):
        return _abi.LaunchArg(argument.address)
    if isinstance(argument, list | tuple):
        tensors = (_abi.Tensor * len(argument))(*map(_tensor, argument))
        return _abi.LaunchArg(0, tensors, len(tensors))
    is_integer = hasattr(argument, "__index__") and getattr(argument, "ndim", 0) == 0
    if argument is not None and not is_integer:
        kinds = "a Buffer, a list of them, an integer or None"
        raise TypeError(f"a kernel's argument must be {kinds}, not {type(argument).__name__}")
    value = operator.index(argument or 0)
    if not -(1 << 63) <= value < 1 << 64:
        raise ValueError(f"the argument {value} does not fit 64 bits")
    return _abi.LaunchArg(value)


def _slots(arguments: Sequence[Argument]) -> Any:
    return (_abi.LaunchArg * len(arguments))(*map(_slot, arguments))


class Kernel(Resource):
    """A kernel on a device. `Device.load` makes one."""

    def __init__(self, device: "Device", number: int) -> None:
        super().__init__(device)
        self._id = number
        info = _abi.KernelInfo()
        device._call("kernel_info", number, ctypes.byref(info))
        self.name: str = info.name.decode()
        self.block_dim: int | None = info.block_dim or None
        self.is_mix: bool = info.is_mix
        self.has_tiling_keys: bool = info.has_tiling_keys
        self.workspace_sizes: list[int] = info.workspaces[: info.num_workspaces]
        """Negative where the tiling decides."""
        self.description: dict[str, Any] = json.loads(info.json)

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def launch(
        self,
        *args: Argument,
        tiling: Any = None,
        tiling_key: int = 0,
        block_dim: int | None = None,
        debug_args: Sequence[Argument] = (),
        schedule_mode: int = 0,
        local_memory_bytes: int = 0,
        stream: "Stream | None" = None,
    ) -> None:
        """Adds it to a stream, and does not wait. The keywords are the fields of `DistLaunch`.

        An argument is a buffer, a list of them for a tensor list, an integer, or None for a null
        address. `tiling` is bytes or an array.
        """
        data = tiling_bytes(tiling)
        launch = _abi.Launch(
            kernel=self._id,
            stream=0 if stream is None else stream.handle,
            args=_slots(args),
            num_args=len(args),
            tiling=data,
            tiling_bytes=len(data),
            debug_args=_slots(debug_args),
            num_debug_args=len(debug_args),
            tiling_key=_abi.number("tiling_key", tiling_key, 64),
            block_dim=_abi.number("block_dim", block_dim or 0),
            schedule_mode=_abi.number("schedule_mode", schedule_mode),
            local_memory_bytes=_abi.number("local_memory_bytes", local_memory_bytes),
        )
        self.device._call("launch", ctypes.byref(launch))

    def close(self) -> None:
        """Unloads it at once: synchronise the streams that run it first."""
        self._end("kernel_unload", self._id)
