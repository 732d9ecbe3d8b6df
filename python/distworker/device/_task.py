"""A kernel launch as a task of a worker's graph."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _native
from .._functions import NativeFunction
from .._future import Future
from ._kernel import tiling_bytes
from ._paths import AnyPath, runtime_name

if TYPE_CHECKING:
    from .._worker import Worker


class KernelTask:
    """The kernel of `NAME.o` and `NAME.json`, to run on the devices of a worker's chips.

    `runtime` and `soc` are as for `Device`. Each chip opens its device at its first such task.
    """

    def __init__(
        self,
        worker: "Worker",
        path: AnyPath,
        *,
        runtime: AnyPath | None = None,
        soc: str | None = None,
    ) -> None:
        self._worker = worker
        self._kernel = os.path.abspath(path), runtime_name(runtime), soc
        # The worker has registered the function before its start, so this is only a new name.
        number = _native.name_kernel_task(worker._core, Path(path).name)
        self._function = NativeFunction(worker, number)

    def submit(
        self,
        *args: Any,
        tiling: Any = None,
        tiling_key: int = 0,
        block_dim: int | None = None,
        **options: Any,
    ) -> Future[Any]:
        """Submits a launch, with the options of `Worker.submit`.

        Arrays follow the task to its device as their marks say, and stay there until the host needs
        them. A `Token` is passed as the device address that it holds. The kernel's workspaces and
        its tiling data come last.
        """
        data = tiling_bytes(tiling)
        params = _native.pack_kernel_task(*self._kernel, data, tiling_key, block_dim or 0)
        return self._worker.submit(self._function, *args, params, on="chip", **options)
