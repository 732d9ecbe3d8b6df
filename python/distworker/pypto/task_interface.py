"""PyPTO's module `task_interface`, with its native part `_task_interface`."""

from .._native import DistSubmitOutput, DistSubmitResult
from ._arguments import (
    ChipStorageTaskArgs,
    ContinuousTensor,
    DynamicTaskArgs,
    TaggedTaskArgs,
    make_tensor_arg,
    scalar_to_uint64,
    torch_dtype_to_datatype,
)
from ._callables import ChipCallable, CoreCallable
from ._chips import ChipWorker
from ._chips import _ChipWorker as _ChipWorker  # noqa: PLC0414 - exported, but not by `*`
from ._scheduler import DistChipProcess, DistSubWorker, DistWorker
from ._values import (
    CONTINUOUS_TENSOR_MAX_DIMS,
    DIST_CHIP_MAILBOX_SIZE,
    DIST_SUB_MAILBOX_SIZE,
    ArgDirection,
    CallConfig,
    DataType,
    DistInputSpec,
    DistOutputSpec,
    TaskState,
    TensorArgType,
    WorkerPayload,
    WorkerType,
    arg_direction_name,
    get_dtype_name,
    get_element_size,
)

__all__ = [
    "CONTINUOUS_TENSOR_MAX_DIMS",
    "DIST_CHIP_MAILBOX_SIZE",
    "DIST_SUB_MAILBOX_SIZE",
    "ArgDirection",
    "CallConfig",
    "ChipCallable",
    "ChipStorageTaskArgs",
    "ChipWorker",
    "ContinuousTensor",
    "CoreCallable",
    "DataType",
    "DistChipProcess",
    "DistInputSpec",
    "DistOutputSpec",
    "DistSubWorker",
    "DistSubmitOutput",
    "DistSubmitResult",
    "DistWorker",
    "DynamicTaskArgs",
    "TaggedTaskArgs",
    "TaskState",
    "TensorArgType",
    "WorkerPayload",
    "WorkerType",
    "arg_direction_name",
    "get_dtype_name",
    "get_element_size",
    "make_tensor_arg",
    "scalar_to_uint64",
    "torch_dtype_to_datatype",
]
