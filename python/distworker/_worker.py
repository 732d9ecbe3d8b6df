"""`Worker`."""

from typing import Any, Self

from . import _native


class Worker:
    """A task graph, with the threads, processes and memory that run it."""

    def __init__(self, **config: Any) -> None:
        self._core = _native.Core(config)

    @property
    def _handle(self) -> int:
        """The `DistWorker *`, valid while this object lives."""
        return self._core.handle()

    def start(self) -> None:
        self._core.init()

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
