"""`Device`, with its contexts and streams."""

import math
import operator
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from json import dumps
from typing import Any, Literal, Self, SupportsIndex

import numpy as np

from .. import _native
from ._errors import DeviceTimeout
from ._kernel import Kernel
from ._memory import Buffer, element_type, flatten, size_of
from ._paths import AnyPath, runtime_name
from ._resource import Resource


@dataclass(frozen=True, slots=True)
class Overrun:
    """A guarded buffer that something has written past."""

    buffer: Buffer
    excess: int
    """The bytes from its end to the last that was written."""


@dataclass(frozen=True, slots=True)
class Fault:
    """What a failure callback is told."""

    code: int
    name: str
    fault_class: str
    task_id: int
    stream_id: int


def _size(name: str, value: SupportsIndex) -> int:
    size = operator.index(value)
    if not 0 <= size <= sys.maxsize:
        raise ValueError(f"`{name}` is {size}, which is negative or too large")
    return size


class Stream(Resource):
    """A queue of kernels. `Device.stream` makes one."""

    def __init__(self, device: "Device", handle: int) -> None:
        super().__init__(device)
        self.handle = handle
        """The runtime's `rtStream_t`."""

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for its kernels, and raises the failure of any.

        After `timeout` seconds it raises `DeviceTimeout`, a `TimeoutError`.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"`timeout` is {timeout}; it must not be negative")
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        # Short waits let Ctrl-C in. Only the CPU device is known to let one be taken up again.
        longest = 0.1 if self.device.is_cpu else math.inf
        while True:
            span = min(end - time.monotonic(), longest)
            ms = 0 if span > 2e6 else max(1, math.ceil(span * 1000))
            try:
                return self.device._handle.stream_synchronize(self.handle, ms)
            except DeviceTimeout:
                if span != longest or span == math.inf:
                    raise

    def close(self, *, force: bool = False) -> None:
        """Synchronises and destroys it. With `force`, or if that wait fails, it ends at once."""
        try:
            if self._is_live and not force:
                self.synchronize()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self._end(self.device._handle.stream_destroy, self.handle, bool(force))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            return self.close()
        # The exception that is on its way says more.
        with suppress(RuntimeError, ValueError):
            self.close(force=True)


class Context(Resource):
    """A further context of a device. `Device.context` makes one."""

    def __init__(self, device: "Device", handle: int) -> None:
        super().__init__(device)
        self.handle = handle

    def close(self) -> None:
        """Destroys it, with its streams."""
        self._end(self.device._handle.context_destroy, self.handle)

    def __enter__(self) -> Self:
        self.device.set_context(self)
        return self


class Device:
    """A device behind a `libruntime.so`. Any thread may use it. It is closed at exit at the latest.

    `runtime` is "ascend", "simulator", "cpu", or the path of a library or its directory; by default
    Ascend's if the loader finds one, and otherwise the CPU device. The rest is as in
    `DistDeviceConfig`.
    """

    def __init__(
        self,
        runtime: AnyPath | None = None,
        device_id: int = 0,
        *,
        soc: str | None = None,
        attach: bool = False,
        teardown: bool = True,
    ) -> None:
        self._handle = _native.DeviceHandle(
            runtime_name(runtime), device_id, soc, bool(attach), bool(teardown)
        )
        self._buffers: dict[int, Buffer] = {}
        # Changes when all that has been made is released.
        self._era = object()
        weakref.finalize(self, self._handle.close)
        self.device_id = device_id
        self.path, self.soc, self.is_cpu, self.is_simulator = self._handle.info()

    def __repr__(self) -> str:
        return f"Device({str(self.path)!r}, {self.device_id})"

    def __reduce__(self) -> Any:
        raise TypeError("a Device cannot be pickled: another process must open its own")

    def reset(self) -> None:
        """Stops and releases all that was made through this object, which stays usable."""
        self._buffers, self._era = {}, object()
        self._handle.reset()

    def close(self) -> None:
        """The same, for good. If other threads are in calls, the last of them does it."""
        self._buffers, self._era = {}, object()
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def context(self, mode: int = 0) -> Context:
        """Makes a further context, in which new streams and memory are made from now on."""
        return Context(self, self._handle.context_create(mode))

    def set_context(self, context: Context | None) -> None:
        """None names the first."""
        self._handle.context_set(0 if context is None else context.handle)

    def stream(self, priority: int = 0) -> Stream:
        """Makes a stream."""
        return Stream(self, self._handle.stream_create(priority))

    def synchronize(self, timeout: float | None = None) -> None:
        """`Stream.synchronize` for the default stream."""
        Stream(self, 0).synchronize(timeout)

    def alloc(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: Any = np.uint8,
        *,
        guarded: bool = False,
        name: str = "",
        memory_type: int = 0,
    ) -> Buffer:
        """Memory with unspecified content, for a NumPy or a torch `dtype`."""
        sizes: Any = shape if np.iterable(shape) else [shape]
        dimensions = tuple(_size("shape", size) for size in sizes)
        element = element_type(dtype)
        address = self._handle.alloc(size_of(dimensions, element), name, bool(guarded), memory_type)
        return Buffer(self, address, dimensions, element, name)

    def upload(self, data: Any, *, guarded: bool = False, name: str = "") -> Buffer:
        """A copy of an array, a tensor or bytes, in row-major order. 4-bit types are packed."""
        flat, shape, dtype = flatten(data)
        address = self._handle.upload(flat, name, bool(guarded))
        return Buffer(self, address, shape, dtype, name)

    def upload_file(self, path: AnyPath, *, guarded: bool = False, name: str = "") -> Buffer:
        """A copy of a file's bytes."""
        address, size = self._handle.upload_file(path, name, bool(guarded))
        return Buffer(self, address, (size,), np.dtype(np.uint8), name)

    def read(self, address: int, nbytes: int) -> bytes:
        """The bytes at any device address, such as `overflow_address`."""
        room = np.empty(_size("nbytes", nbytes), np.uint8)
        self._handle.read(room, address)
        return room.tobytes()

    def overruns(self) -> list[Overrun]:
        """The guarded buffers that have been written past their last block of 32 bytes."""
        buffers = dict(self._buffers)
        found = self._handle.overruns(len(buffers))
        return [Overrun(buffers[at], excess) for at, excess in found if at in buffers]

    def check_guards(self) -> None:
        """Raises a `DeviceError` that names the `overruns`, if there are any."""
        self._handle.check_guards()

    def load(self, path: AnyPath) -> Kernel:
        """The kernel of `NAME.o` and `NAME.json`. `path` is either of them, or `NAME`."""
        return Kernel(self, self._handle.kernel_load(path))

    def register(self, binary: bytes, description: dict[str, Any]) -> Kernel:
        """The same with the contents of the two files."""
        image = bytes(memoryview(binary))
        return Kernel(self, self._handle.kernel_register(image, dumps(description)))

    def warm_up(self, directory: AnyPath) -> None:
        """Runs the kernel `warmup` of `directory`, and waits for it."""
        self._handle.warm_up(directory)

    def clear(self, directory: AnyPath, buffer: Literal["l1", "ub"], value: Any) -> None:
        """Fills a buffer inside the cores with `value`, a NumPy scalar or its bytes."""
        if buffer not in ("l1", "ub"):
            raise ValueError(f"`buffer` is {buffer!r}; it must be 'l1' or 'ub'")
        self._handle.clear_core(directory, buffer == "ub", flatten(value)[0].tobytes())

    def peek_ub(self, directory: AnyPath) -> bytes:
        """The 64 bytes that the kernel `test_clear_ub` finds in the unified buffer."""
        return self._handle.peek_ub(directory)

    @property
    def overflow_address(self) -> int:
        """Where the current context has its 512 bytes of overflow flags."""
        return self._handle.overflow_address()

    def set_saturation(self, saturate: bool) -> None:
        """Whether an overflow gives the largest finite value, and not infinity or NaN."""
        self._handle.set_saturation(bool(saturate))

    def set_stack_limits(self, *, warp: int | None = None, divergence: int | None = None) -> None:
        """Sets the bytes of an Ascend950's SIMT stacks."""
        self._handle.set_stack_limits(warp, divergence)

    @contextmanager
    def profile(self) -> Iterator[None]:
        """Runs the runtime's profiler during the block."""
        self._handle.profiler_start()
        try:
            yield
        finally:
            self._handle.profiler_stop()

    def on_failure(self, callback: Callable[[Fault], object] | None) -> None:
        """Has `callback` told of each task that fails, on any thread. It must not use a device."""
        if callback is None:
            return self._handle.set_failure_hook(None)
        if not callable(callback):
            raise TypeError("`callback` must be callable")
        self._handle.set_failure_hook(lambda *fields: callback(Fault(*fields)))
