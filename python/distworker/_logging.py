"""The engine's log, as the logger `distworker`."""

import logging

from . import _native

LOGGER = logging.getLogger("distworker")
# By `DistLogLevel`, less one.
_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)


def log(level: int, message: str) -> None:
    LOGGER.log(_LEVELS[level - 1], "%s", message)


def connect(is_needed: bool) -> None:
    """Passes the log on if it `is_needed`, or if the logger has been given a level."""
    if is_needed or LOGGER.level != logging.NOTSET:
        _native.set_log_level(sum(map(LOGGER.isEnabledFor, _LEVELS)))
