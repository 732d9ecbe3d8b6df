"""A loaded kernel, and the arguments of its launches."""

import json
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

from ._memory import Buffer, flatten
from ._resource import Resource

if TYPE_CHECKING:
    from ._device import Device, Stream

Argument: TypeAlias = Buffer | Sequence[Buffer] | SupportsIndex | None


def tiling_bytes(tiling: Any) -> bytes:
    return b"" if tiling is None else flatten(tiling)[0].tobytes()


def _tensor(buffer: Buffer) -> tuple[int, tuple[int, ...]]:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"a tensor list holds buffers, not {type(buffer).__name__}")
    return buffer.address, buffer.shape


def _slot(argument: Any) -> int | list[tuple[int, tuple[int, ...]]]:
    if isinstance(argument, Buffer):
        return argument.address
    if isinstance(argument, list | tuple):
        return list(map(_tensor, argument))
    is_integer = hasattr(argument, "__index__") and getattr(argument, "ndim", 0) == 0
    if argument is not None and not is_integer:
        kinds = "a Buffer, a list of them, an integer or None"
        raise TypeError(f"a kernel's argument must be {kinds}, not {type(argument).__name__}")
    value = operator.index(argument or 0)
    if not -(1 << 63) <= value < 1 << 64:
        raise ValueError(f"the argument {value} does not fit 64 bits")
    return value % (1 << 64)


class Kernel(Resource):
    """A kernel on a device. `Device.load` makes one."""

    def __init__(self, device: "Device", number: int) -> None:
        super().__init__(device)
        self._id = number
        name, text, workspaces, block_dim, is_mix, has_keys = device._handle.kernel_info(number)
        self.name: str = name
        self.block_dim: int | None = block_dim or None
        self.is_mix: bool = is_mix
        self.has_tiling_keys: bool = has_keys
        self.workspace_sizes: list[int] = workspaces
        """Negative where the tiling decides."""
        self.description: dict[str, Any] = json.loads(text)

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
        self.device._handle.launch(
            kernel=self._id,
            stream=0 if stream is None else stream.handle,
            args=list(map(_slot, args)),
            tiling=tiling_bytes(tiling),
            debug_args=list(map(_slot, debug_args)),
            tiling_key=tiling_key,
            block_dim=block_dim or 0,
            schedule_mode=schedule_mode,
            local_memory_bytes=local_memory_bytes,
        )

    def close(self) -> None:
        """Unloads it at once: synchronise the streams that run it first."""
        self._end(self.device._handle.kernel_unload, self._id)
