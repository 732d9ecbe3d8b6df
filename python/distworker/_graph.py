"""Captured tasks."""

from collections.abc import Iterable
from typing import Any

from . import _native
from ._future import Future


class Graph:
    """Tasks that `Worker.capture` has recorded. It keeps their arrays and their worker alive."""

    def __init__(self, worker: _native.Submitter) -> None:
        self._worker = worker
        self._captured: _native.CapturedGraph | None = None

    def launch(
        self,
        *,
        after: Future[Any] | Iterable[Future[Any]] | None = None,
        timeout_ms: int | None = None,
    ) -> Future[None]:
        """Runs the tasks again, on the arrays as they are by then, with no dependency analysis.

        The launch is ordered like one task that uses all their bytes. Its future has the first
        exception; the tasks' return values are dropped.
        """
        return self._launch_in(self._worker, {"after": after, "timeout_ms": timeout_ms})

    def _launch_in(self, submitter: _native.Submitter, options: dict[str, Any]) -> Future[None]:
        if self._captured is None:
            raise RuntimeError("the capture has not ended, or has failed")
        return submitter._launch(self._captured, options)
