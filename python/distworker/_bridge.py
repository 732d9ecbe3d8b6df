"""What the native module takes from the package: `Package` in `package.rs`."""

from functools import partial

from numpy import frombuffer, ndarray

from ._arrays import as_array, builtin_dtypes, read_only, scalar_types
from ._child import start_child, start_host, stop_child
from ._environment import check_environment
from ._errors import from_status
from ._freed import hold_weakly
from ._future import Future
from ._local import own_result
from ._logging import log
from ._pickling import dump_result, load_result
from ._raising import dump_error, summarize
from ._unpacking import apply_environment, known_functions, load_call, load_function
from .device._errors import from_fault

__all__ = [
    "Future",
    "apply_environment",
    "as_array",
    "builtin_dtypes",
    "check_environment",
    "dump_error",
    "dump_result",
    "from_fault",
    "from_status",
    "frombuffer",
    "hold_weakly",
    "known_functions",
    "load_call",
    "load_function",
    "load_result",
    "log",
    "ndarray",
    "own_result",
    "partial",
    "read_only",
    "scalar_types",
    "start_child",
    "start_host",
    "stop_child",
    "summarize",
]
