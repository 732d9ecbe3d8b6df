"""Runs an unchanged PyPTO program on this engine."""

import os
import runpy
import sys

from . import install

USAGE = "usage: python -m distworker.pypto (SCRIPT | -m MODULE) [ARGUMENT...]"


def main(words: list[str]) -> int:
    if words[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    is_module = words[:1] == ["-m"]
    sys.argv = words[is_module:]
    if not sys.argv:
        print(USAGE, file=sys.stderr)
        return 2
    if not is_module and not os.path.exists(sys.argv[0]):
        print(f"there is no script {sys.argv[0]}", file=sys.stderr)
        return 2
    if not is_module and not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    install()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        script = os.path.abspath(sys.argv[0])
        runpy.run_path(script, run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
