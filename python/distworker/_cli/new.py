"""Writes a small working example to start from."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from .. import _tree

_EXAMPLES = _tree.PREFIX / "share/distworker/examples"


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="no file in it is overwritten")
    names = sorted(path.parent.name for path in _EXAMPLES.glob("*/golden.py"))
    parser.add_argument("--example", choices=names, default="vector", help="default: vector")


def main(options: argparse.Namespace) -> int:
    example, directory = _EXAMPLES / options.example, options.directory
    # pip leaves bytecode there.
    files = [it for it in sorted(example.rglob("*")) if it.is_file() and it.suffix != ".pyc"]
    copies = {directory / it.relative_to(example): it for it in files}
    try:
        if taken := next(filter(os.path.lexists, copies), None):
            raise FileExistsError(f"{taken} exists already, so nothing was written")
        for copy, original in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(original.read_bytes())
    except OSError as error:
        print(f"[ERROR] {error}", file=sys.stderr)
        return 1
    start = os.path.join(".", directory) if str(directory).startswith("-") else directory
    command = ["distworker", "run", "-k", f"{start}/kernels", "-g", f"{start}/golden.py"]
    print(f"Wrote the example {options.example} to {directory}. Test it with:")
    print(f"  {shlex.join(command)}")
    return 0
