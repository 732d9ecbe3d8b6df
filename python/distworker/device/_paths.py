"""The paths that the device layer takes."""

import os
from typing import TypeAlias

AnyPath: TypeAlias = str | os.PathLike[str]


def runtime_name(runtime: AnyPath | None) -> str | None:
    """The library tells a path from a name such as "cpu" by a slash, so a `Path` is given one."""
    return runtime if runtime is None or isinstance(runtime, str) else os.path.abspath(runtime)
