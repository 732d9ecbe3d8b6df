"""PyPTO's enums and plain records."""

from dataclasses import dataclass
from enum import Enum, IntEnum

CONTINUOUS_TENSOR_MAX_DIMS = 5
DIST_SUB_MAILBOX_SIZE = 256
DIST_CHIP_MAILBOX_SIZE = 4096


class _Code(IntEnum):
    __str__ = Enum.__str__

    def __repr__(self) -> str:
        return str(self)


class DataType(_Code):
    """The type of a tensor's elements."""

    FLOAT32 = 0
    FLOAT16 = 1
    INT32 = 2
    INT16 = 3
    INT8 = 4
    UINT8 = 5
    BFLOAT16 = 6
    INT64 = 7
    UINT64 = 8


class ArgDirection(_Code):
    """One entry of a callable's signature."""

    SCALAR = 0
    IN = 1
    OUT = 2
    INOUT = 3


class TensorArgType(_Code):
    """The tag of a tensor in `TaggedTaskArgs`."""

    INPUT = 0
    OUTPUT = 1
    INOUT = 2


class WorkerType(_Code):
    """Where a payload runs. Below level 4, `DIST` means the same workers as `CHIP`."""

    CHIP = 0
    SUB = 1
    DIST = 2


class TaskState(_Code):
    """The states of a task in PyPTO's scheduler. No call gives one."""

    FREE = 0
    PENDING = 1
    READY = 2
    RUNNING = 3
    COMPLETED = 4
    CONSUMED = 5


def get_element_size(dtype: DataType) -> int:
    """The bytes of one element."""
    return (4, 2, 4, 2, 1, 1, 2, 8, 8)[DataType(dtype)]


def get_dtype_name(dtype: DataType) -> str:
    """Such as "FLOAT32"."""
    return DataType(dtype).name


def arg_direction_name(direction: ArgDirection) -> str:
    """Such as "INOUT"."""
    return ArgDirection(direction).name


@dataclass(slots=True, eq=False)
class WorkerPayload:
    """What one worker is to run: `callable` and `args` on a chip, `callable_id` on a sub worker."""

    task_slot: int = -1
    worker_type: WorkerType = WorkerType.CHIP
    callable: int = 0
    args: int = 0
    block_dim: int = 1
    aicpu_thread_num: int = 3
    enable_profiling: bool = False
    callable_id: int = -1


@dataclass(slots=True, eq=False)
class CallConfig:
    """How a chip runs a callable."""

    block_dim: int = 24
    aicpu_thread_num: int = 3
    enable_profiling: bool = False


@dataclass(slots=True, eq=False)
class DistInputSpec:
    """The address of an earlier output."""

    base_ptr: int = 0


@dataclass(slots=True, eq=False)
class DistOutputSpec:
    """The size of a buffer to allocate."""

    size: int = 0
