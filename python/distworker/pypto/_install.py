"""Standing in for PyPTO's modules, and finding the rest of the user's PyPTO."""

import os
import sys
from pathlib import Path

_SCRIPTS = Path("examples/scripts")


def find_root() -> Path | None:
    """The user's simpler: `DISTWORKER_PTO_ROOT`, or else the tree with modules on `sys.path`."""
    if named := os.environ.get("DISTWORKER_PTO_ROOT"):
        return Path(named).absolute()
    for entry in sys.path:
        directory = Path(os.path.abspath(entry))
        for root in directory.parents[:2]:
            is_its_own = directory in (root / "python", root / _SCRIPTS)
            if is_its_own and os.path.isfile(root / _SCRIPTS / "runtime_builder.py"):
                return root
    return None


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
    if (root := find_root()) and str(root / _SCRIPTS) not in sys.path:
        sys.path.append(str(root / _SCRIPTS))
