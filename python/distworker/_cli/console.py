"""The log on standard error and, on a terminal, a line of progress below it."""

import logging
import os
import sys
import threading
import time
from contextlib import suppress

_TICK_SECONDS = 0.25
_CLEAR = "\r\x1b[K"


class Console(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self.setFormatter(logging.Formatter("[%(levelname)s] %(message)s"))
        self._status, self._is_drawn = "starting", False
        self._started, self._ended = time.monotonic(), threading.Event()

    def start_progress(self) -> None:
        if self.stream.isatty() and os.environ.get("TERM") != "dumb":
            threading.Thread(target=self._tick, name="dw-progress", daemon=True).start()

    def show(self, status: str) -> None:
        self._status = status

    def end_progress(self) -> None:
        self._ended.set()
        self._draw("")

    def emit(self, record: logging.LogRecord) -> None:
        self._draw("")
        super().emit(record)

    def _draw(self, line: str) -> None:
        assert self.lock
        with self.lock, suppress(OSError):
            if self._is_drawn or (line and not self._ended.is_set()):
                self._is_drawn = bool(line) and not self._ended.is_set()
                self.stream.write(_CLEAR + line * self._is_drawn)
                self.stream.flush()

    def _tick(self) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            line = f"{time.monotonic() - self._started:.0f} s: {self._status}"
            with suppress(OSError):
                width = os.get_terminal_size(self.stream.fileno()).columns or 80
                self._draw("".join(filter(str.isprintable, line))[: width - 1])
