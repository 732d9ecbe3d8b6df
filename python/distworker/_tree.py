"""Where the files of the installed tree are: the package's directory is its prefix."""

from pathlib import Path

from . import _native

PREFIX = Path(_native.__file__).absolute().parent
LIBRARY = PREFIX / "lib" / "libdistworker.so.0"
