"""What counts as an array, and how one is taken apart into bare memory and put together again."""

import math
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# What `__reduce__` gives.
Reduction: TypeAlias = tuple[Any, ...]

# The dtypes that the native module knows, the commonest first, and NumPy's numbers of each.
builtin_dtypes = tuple(map(np.dtype, "dflqi?bhBHILQeFD"))
scalar_types = {dtype.type: index for index, dtype in enumerate(builtin_dtypes)}
_builtin_ids = frozenset(map(id, builtin_dtypes))

HOW_TO_WRITE = (
    "A task may write, in place, an array that is a whole argument and not `In`, one in the arena, "
    "and one that is marked `Out` or `InOut` or lies in an object that is. It may only read the "
    "others, and those of a future's result."
)


class _Checks(threading.local):
    """Some arrays cannot be made read-only. Each of these says what the task has done to one."""

    def __init__(self) -> None:
        self.pending: list[Callable[[], str | None]] = []


_checks = _Checks()


def take_checks() -> list[Callable[[], str | None]]:
    """The checks for the arrays that this thread has unpickled since the last call."""
    taken, _checks.pending = _checks.pending, []
    return taken


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_dense(tensor: Any) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not is_lazy


def _memory_of_tensor(tensor: Any) -> Array:
    """It has a type of the same size that NumPy has too, as that lacks bfloat16 and others."""
    torch = sys.modules["torch"]
    sizes = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
    array: Array = tensor.detach().view(sizes[tensor.dtype.itemsize]).numpy()
    return array


def has_dlpack(value: object) -> bool:
    """Arrow's arrays have it too, but it would drop their nulls."""
    return hasattr(type(value), "__dlpack__") and not hasattr(value, "__arrow_c_array__")


def as_array(value: Any, is_marked: bool) -> Array | None:
    """A plain array over the memory of `value`, or None if `value` is no array.

    A buffer or a DLPack tensor of another library is one only if it `is_marked`.
    """
    if isinstance(value, np.ndarray):
        array = value.view(np.ndarray)
    elif is_tensor(value):
        if is_marked and not is_dense(value):
            raise TypeError("only a dense tensor on the CPU can be marked In, Out or InOut")
        return _memory_of_tensor(value) if is_dense(value) else None
    elif not is_marked:
        return None
    elif has_dlpack(value):
        array = np.from_dlpack(value)
    else:
        try:
            array = np.asarray(memoryview(value))
        except TypeError:
            return None
    if is_marked and array.dtype.hasobject:
        raise TypeError(f"an array of dtype {array.dtype} holds pointers, and cannot be marked")
    return None if array.dtype.hasobject else array


def has_builtin_dtype(array: Array) -> bool:
    return id(array.dtype) in _builtin_ids


def as_memory(array: Array) -> Array:
    """The array as the native module gives it to a child."""
    return array if has_builtin_dtype(array) else array.view(f"V{array.itemsize}")


def describe_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | str:
    """Pickle would turn `longlong` into `long`, and make a copy that the native module does not know."""
    return dtype.char if id(dtype) in _builtin_ids else dtype


def reduce_wrapper(value: Any) -> Reduction | None:
    """Reduces a subclass of `ndarray`, or a torch tensor, to a plain array over its memory."""
    if isinstance(value, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        if value.dtype.hasobject or (masked and value is masked.masked):
            return None
        # As in NumPy's own pickles, a `memmap` leaves its file behind.
        state = None if isinstance(value, np.memmap) else object.__getstate__(value)
        view = np.ndarray.view(value, np.ndarray)
        return np.ndarray.view, (view, type(value)), (state,), None, None, set_attributes
    if is_tensor(value) and type(value) is sys.modules["torch"].Tensor and is_dense(value):
        parts = _memory_of_tensor(value), value.dtype, value.requires_grad
        return _make_tensor, parts, (vars(value),), None, None, set_attributes
    return None


def reduce_memoryview(view: memoryview) -> Reduction:
    """Reduces it to an array over its memory. cloudpickle would make `bytes` of it."""
    array = np.asarray(view)
    if array.data.format.lstrip("@<") != view.format.lstrip("@<"):
        raise TypeError(f"a memoryview of format {view.format!r} cannot be sent; cast it to 'B'")
    return memoryview, (array,)


def reduce_marked(target: Any, array: Array) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """What makes the task's argument from `array`, the memory of `target`, and further values."""
    if is_tensor(target):
        return _make_tensor, (target.dtype, False)
    is_foreign = not isinstance(target, np.ndarray) and has_dlpack(target)
    if is_foreign and hasattr(target, "__array_namespace__"):
        return _from_dlpack, (target.__array_namespace__().__name__,)
    return np.asarray, ()


def _writable(array: Array) -> Array:
    """Other libraries have no read-only arrays."""
    interface = {**array.__array_interface__, "data": (address_of(array), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=array))


def _make_tensor(array: Array, dtype: Any, requires_grad: bool) -> Any:
    tensor = import_module("torch").from_numpy(_writable(array)).view(dtype)
    if not array.flags.writeable:
        version = tensor._version
        _checks.pending.append(lambda: None if tensor._version == version else "written a tensor")
    return tensor.requires_grad_(requires_grad)


def _from_dlpack(array: Array, namespace: str) -> Any:
    library = import_module(namespace)
    try:
        return library.from_dlpack(array)
    except BufferError:  # It is too old to take a read-only array.
        return library.from_dlpack(_writable(array))


def set_attributes(value: Any, packed: tuple[Any]) -> None:
    attributes, slots = packed[0] if isinstance(packed[0], tuple) else (packed[0], {})
    if attributes:
        vars(value).update(attributes)
    for name, item in slots.items():
        setattr(value, name, item)


def watch_mask(value: Any) -> Any:
    """A masked array with no mask gets one at its first masked element, and that stays in the child."""
    if np.ma.getmask(value) is np.ma.nomask:
        problem = "masked an element of an array that had no mask"
        _checks.pending.append(lambda: problem if np.ma.is_masked(value) else None)
    return value


def set_object_state(array: Array, state: object) -> None:
    """Unpickles an array of objects, which is a copy. Pandas needs those to be writable."""
    array.__setstate__(state)  # type: ignore[arg-type]
    before = np.array(array)

    def check() -> str | None:
        after = np.asarray(array)
        is_text = array.dtype.kind == "T"
        is_same = (
            after.tolist() == before.tolist() if is_text else after.tobytes() == before.tobytes()
        )
        return None if is_same else "written an array of objects"

    _checks.pending.append(check)


def bytes_of(array: Array) -> tuple[Array, bool]:
    """Its elements as one run of bytes, and whether they are in Fortran's order."""
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    return array.ravel("F" if is_fortran else "C").view(np.uint8), is_fortran


def from_bytes(data: Any, dtype: Any, shape: tuple[int, ...], is_fortran: bool) -> Array:
    return np.ndarray(shape, dtype, data, order="F" if is_fortran else "C")


def bounds_of(array: Array) -> tuple[int, int]:
    """Its lowest address, and the one after its highest."""
    reaches = [
        (count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True)
    ]
    low = address_of(array) + sum(reach for reach in reaches if reach < 0)
    return low, low + (sum(map(abs, reaches)) + array.itemsize if math.prod(array.shape) else 0)
