"""Finding the rest of the user's PyPTO."""

import os
import sys
from pathlib import Path

SCRIPTS = Path("examples/scripts")


def find_root() -> Path | None:
    """The user's simpler: `DISTWORKER_PTO_ROOT`, or else the tree with modules on `sys.path`."""
    if named := os.environ.get("DISTWORKER_PTO_ROOT"):
        return Path(named).absolute()
    for entry in sys.path:
        directory = Path(os.path.abspath(entry))
        for root in directory.parents[:2]:
            is_its_own = directory in (root / "python", root / SCRIPTS)
            if is_its_own and os.path.isfile(root / SCRIPTS / "runtime_builder.py"):
                return root
    return None
