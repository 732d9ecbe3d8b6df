"""The command `distworker`. Each module has `describe`, for its options, and `main`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from . import info, new, run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="distworker")
    parser.add_argument("--version", action="version", version=f"distworker {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"run": run, "new": new, "info": info}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.describe(command)
        command.set_defaults(main=module.main)
    options = parser.parse_args(arguments)
    # Paths need not be in the encoding of the locale.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="surrogateescape")
    try:
        return int(options.main(options))
    except KeyboardInterrupt:
        # By the signal, so that a shell's loop ends too.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
        return 128 + signal.SIGINT
