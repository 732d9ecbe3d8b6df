"""Captured tasks."""

from collections.abc import Iterable
from typing import Any

from . import _native
from ._future import Future


class Graph:
    """Tasks that `Worker.capture` has recorded. It keeps their arrays and their worker alive."""

    def __init__(self, worker: _native.Door) -> None:
        self._worker = worker
        self._plan: _native.Plan | None = None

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
        if self._plan is None:
            raise RuntimeError("the capture has not ended, or has failed")
        return self._plan.launch(after, timeout_ms)
