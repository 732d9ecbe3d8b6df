"""Standing in for PyPTO's modules."""

import sys

from ._root import SCRIPTS, find_root


def install() -> None:
    """Makes `worker`, `task_interface` and `_task_interface` import as this package's modules.

    It raises `ImportError`, and changes nothing, if one of the names has been imported already.
    """
    from . import task_interface, worker

    ours = {"worker": worker, "task_interface": task_interface, "_task_interface": task_interface}
    for name, module in ours.items():
        if (other := sys.modules.get(name, module)) is not module:
            raise ImportError(f"{other!r} has been imported already; call install() before that")
    sys.modules.update(ours)
    # PyPTO's `worker` does so too, and programs then import its compiler wrapper from there.
    if (root := find_root()) and str(root / SCRIPTS) not in sys.path:
        sys.path.append(str(root / SCRIPTS))
