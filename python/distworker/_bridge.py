"""What the native module takes from the package: `PYTHON_SIDE` in `native.h`."""

from numpy import frombuffer, ndarray

from ._arrays import adapt, element_of, layout_of, scalar_types, unwrap
from ._child import start_child, start_host, stop_child
from ._errors import from_status
from ._future import Future
from ._logging import log
from ._pickling import dump_result, load
from ._raising import dump_error, summarize

__all__ = [
    "Future",
    "adapt",
    "dump_error",
    "dump_result",
    "element_of",
    "from_status",
    "frombuffer",
    "layout_of",
    "load",
    "log",
    "ndarray",
    "scalar_types",
    "start_child",
    "start_host",
    "stop_child",
    "summarize",
    "unwrap",
]
