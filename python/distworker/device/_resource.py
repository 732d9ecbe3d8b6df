"""What buffers, kernels, streams and contexts have in common: how they end."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from ._device import Device


class Resource(ABC):
    """It lives until `close`, the end of its `with`, or its device's reset or close."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self._era: object = device._era

    @property
    def _is_live(self) -> bool:
        return self._era is self.device._era

    def _end(self, release: Callable[..., None], *arguments: Any) -> None:
        """Only once, since the runtime may give the same handle to something else."""
        if self._is_live:
            self._era = None
            release(*arguments)

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close()
