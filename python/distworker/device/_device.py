"""`Device`, with its contexts and streams."""

import ctypes
import math
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Any, Literal, Self, SupportsIndex

import numpy as np

from . import _abi
from ._abi import AnyPath, DeviceError, DeviceTimeout
from ._kernel import Kernel
from ._memory import Buffer, element_type, flatten, size_of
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


class _Handle:
    """A `DistDevice *`, which is closed only once no thread is in a call on it."""

    def __init__(self, address: int) -> None:
        self._address, self._pid = address, os.getpid()
        # Reentrant for signal handlers and finalizers.
        self._lock = threading.RLock()
        self._calls = 0
        self.is_closed = False
        # Those that the library may call.
        self.callbacks: list[object] = []

    def call(self, function: str, *arguments: Any) -> None:
        with self._lock:
            if self.is_closed:
                raise RuntimeError("the device is closed")
            self._calls += 1
        try:
            _abi.call("device_" + function, self._address, *arguments)
        finally:
            self._leave(1)

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.is_closed = True
            self._leave(0)

    def _leave(self, calls: int) -> None:
        with self._lock:
            self._calls -= calls
            if self._calls or not self.is_closed:
                return
            address, self._address = self._address, 0
        _abi.call("device_destroy", address)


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
                return self.device._call("stream_synchronize", self.handle, ms)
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
        self._end("stream_destroy", self.handle, force)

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
        self._end("context_destroy", self.handle)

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
        config = _abi.Config(
            runtime=_abi.text(runtime),
            device_id=_abi.number("device_id", device_id, 31),
            flags=(1 if attach else 0) | (0 if teardown else 2),
            soc=_abi.text(soc),
        )
        address, info = ctypes.c_size_t(), _abi.Info()
        _abi.call("device_create", ctypes.byref(config), ctypes.byref(address))
        self._handle = _Handle(address.value)
        self._call = self._handle.call
        self._buffers: dict[int, Buffer] = {}
        # Changes when all that has been made is released.
        self._era = object()
        weakref.finalize(self, self._handle.close)
        self._call("info", ctypes.byref(info))
        self.device_id = device_id
        self.path = Path(os.fsdecode(info.path))
        self.soc: str = info.soc.decode(errors="replace")
        self.is_cpu: bool = info.is_cpu
        self.is_simulator: bool = info.is_simulator

    def __repr__(self) -> str:
        return f"Device({str(self.path)!r}, {self.device_id})"

    def __reduce__(self) -> Any:
        raise TypeError("a Device cannot be pickled: another process must open its own")

    def _make(self, function: str, *arguments: Any) -> int:
        made = ctypes.c_uint64()
        self._call(function, *arguments, ctypes.byref(made))
        return made.value

    def reset(self) -> None:
        """Stops and releases all that was made through this object, which stays usable."""
        self._buffers, self._era = {}, object()
        self._call("reset")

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
        return Context(self, self._make("context_create", _abi.number("mode", mode)))

    def set_context(self, context: Context | None) -> None:
        """None names the first."""
        self._call("context_set", 0 if context is None else context.handle)

    def stream(self, priority: int = 0) -> Stream:
        """Makes a stream."""
        return Stream(self, self._make("stream_create", _abi.number("priority", priority, 31)))

    def synchronize(self, timeout: float | None = None) -> None:
        """`Stream.synchronize` for the default stream."""
        Stream(self, 0).synchronize(timeout)

    @staticmethod
    def _options(name: str, guarded: bool, memory_type: int = 0) -> Any:
        kind = _abi.number("memory_type", memory_type)
        options = _abi.BufferConfig(name=_abi.text(name), flags=bool(guarded), memory_type=kind)
        return ctypes.byref(options)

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
        dimensions = tuple(_abi.number("shape", operator.index(size), 63) for size in sizes)
        element = element_type(dtype)
        size = _abi.number("the size", size_of(dimensions, element), 63)
        address = self._make("alloc", size, self._options(name, guarded, memory_type))
        return Buffer(self, address, dimensions, element, name)

    def upload(self, data: Any, *, guarded: bool = False, name: str = "") -> Buffer:
        """A copy of an array, a tensor or bytes, in row-major order. 4-bit types are packed."""
        flat, shape, dtype = flatten(data)
        address = self._make("upload", flat.ctypes.data, flat.nbytes, self._options(name, guarded))
        return Buffer(self, address, shape, dtype, name)

    def upload_file(self, path: AnyPath, *, guarded: bool = False, name: str = "") -> Buffer:
        """A copy of a file's bytes."""
        address, size, options = ctypes.c_size_t(), ctypes.c_size_t(), self._options(name, guarded)
        self._call("upload_file", _abi.text(path), options, *map(ctypes.byref, (address, size)))
        return Buffer(self, address.value, (size.value,), np.dtype(np.uint8), name)

    def read(self, address: int, nbytes: int) -> bytes:
        """The bytes at any device address, such as `overflow_address`."""
        room = ctypes.create_string_buffer(_abi.number("nbytes", nbytes, 63))
        self._call("read", room, _abi.number("address", address, 64), nbytes)
        return room.raw

    def overruns(self) -> list[Overrun]:
        """The guarded buffers that have been written past their last block of 32 bytes."""
        buffers = dict(self._buffers)
        found, count = (_abi.Overrun * len(buffers))(), ctypes.c_size_t()
        try:
            self._call("check_guards", found, len(found), ctypes.byref(count))
        except DeviceError as error:
            if error.fault_class != "OVERRUN":
                raise
        known = [it for it in found[: count.value] if it.address in buffers]
        return [Overrun(buffers[it.address], it.excess) for it in known]

    def check_guards(self) -> None:
        """Raises a `DeviceError` that names the `overruns`, if there are any."""
        self._call("check_guards", None, 0, None)

    def load(self, path: AnyPath) -> Kernel:
        """The kernel of `NAME.o` and `NAME.json`. `path` is either of them, or `NAME`."""
        return Kernel(self, self._make("kernel_load", _abi.text(path)))

    def register(self, binary: bytes, description: dict[str, Any]) -> Kernel:
        """The same with the contents of the two files."""
        image, json = bytes(memoryview(binary)), dumps(description).encode()
        return Kernel(self, self._make("kernel_register", image, len(image), json))

    def warm_up(self, directory: AnyPath) -> None:
        """Runs the kernel `warmup` of `directory`, and waits for it."""
        self._call("warm_up", _abi.text(directory))

    def clear(self, directory: AnyPath, buffer: Literal["l1", "ub"], value: Any) -> None:
        """Fills a buffer inside the cores with `value`, a NumPy scalar or its bytes."""
        if buffer not in ("l1", "ub"):
            raise ValueError(f"`buffer` is {buffer!r}; it must be 'l1' or 'ub'")
        data = flatten(value)[0].tobytes()
        self._call("clear_core", _abi.text(directory), buffer == "ub", data, len(data))

    def peek_ub(self, directory: AnyPath) -> bytes:
        """The 64 bytes that the kernel `test_clear_ub` finds in the unified buffer."""
        room = ctypes.create_string_buffer(64)
        self._call("peek_ub", _abi.text(directory), room)
        return room.raw

    @property
    def overflow_address(self) -> int:
        """Where the current context has its 512 bytes of overflow flags."""
        return self._make("overflow_address")

    def set_saturation(self, saturate: bool) -> None:
        """Whether an overflow gives the largest finite value, and not infinity or NaN."""
        self._call("set_saturation", not saturate)

    def set_stack_limits(self, *, warp: int | None = None, divergence: int | None = None) -> None:
        """Sets the bytes of an Ascend950's SIMT stacks."""
        for stack, (name, size) in enumerate([("warp", warp), ("divergence", divergence)], 1):
            if size is not None:
                self._call("set_stack_limit", stack, _abi.number(name, size))

    @contextmanager
    def profile(self) -> Iterator[None]:
        """Runs the runtime's profiler during the block."""
        self._call("profiler_start")
        try:
            yield
        finally:
            self._call("profiler_stop")

    def on_failure(self, callback: Callable[[Fault], object] | None) -> None:
        """Has `callback` told of each task that fails, on any thread. It must not use a device."""

        def tell(_: object, pointer: Any, task: int, stream: int) -> None:
            fault, name = pointer.contents, pointer.contents.name.decode()
            if callback is not None:
                callback(Fault(fault.code, name, _abi.class_of(fault), task, stream))

        if callback is not None and not callable(callback):
            raise TypeError("`callback` must be callable")
        function = None if callback is None else _abi.FailureFn(tell)
        self._handle.callbacks.append(function)
        self._call("set_failure_hook", function, None)
        del self._handle.callbacks[: self._handle.callbacks.index(function)]
