"""`python -m distworker` is the command `distworker`."""

import sys

from ._cli import main

sys.exit(main())
