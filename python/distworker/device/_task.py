"""A kernel launch as a task of a worker's graph."""

import ctypes
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._functions import NativeFunction
from .._future import Future
from . import _abi
from ._kernel import tiling_bytes

if TYPE_CHECKING:
    from .._worker import Worker

_MAX_PARAMS_BYTES = 65536


class KernelTask:
    """The kernel of `NAME.o` and `NAME.json`, to run on the devices of a worker's chips.

    `runtime` and `soc` are as for `Device`. Each chip opens its device at its first such task.
    """

    def __init__(
        self,
        worker: "Worker",
        path: _abi.AnyPath,
        *,
        runtime: _abi.AnyPath | None = None,
        soc: str | None = None,
    ) -> None:
        self._worker = worker
        texts = {"path": Path(path), "runtime": runtime, "soc": soc}
        self._texts = {key: _abi.text(value) for key, value in texts.items()}
        # The worker has registered the function before its start, so this is only a new name.
        name, function = _abi.text(Path(path).name), _abi.library().dist_kernel_task_run
        number = ctypes.c_int32()
        _abi.call("worker_register", worker._handle, name, function, None, ctypes.byref(number))
        self._function = NativeFunction(worker, number.value)

    def submit(
        self,
        *args: Any,
        tiling: Any = None,
        tiling_key: int = 0,
        block_dim: int | None = None,
        **options: Any,
    ) -> Future[Any]:
        """Submits a launch, with the options of `Worker.submit`.

        Arrays are uploaded and downloaded as their marks say, and a `Token` is passed as the device
        address that it holds. The kernel's workspaces and its tiling data follow them.
        """
        data = tiling_bytes(tiling)
        task = _abi.KernelTask(
            tiling=data,
            tiling_bytes=len(data),
            tiling_key=_abi.number("tiling_key", tiling_key, 64),
            block_dim=_abi.number("block_dim", block_dim or 0),
            **self._texts,
        )
        room, size = ctypes.create_string_buffer(_MAX_PARAMS_BYTES), ctypes.c_size_t()
        _abi.call("kernel_task_pack", ctypes.byref(task), room, len(room), ctypes.byref(size))
        params = ctypes.string_at(room, size.value)
        return self._worker.submit(self._function, *args, params, on="chip", **options)
