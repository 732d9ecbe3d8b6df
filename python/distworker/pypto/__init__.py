"""PyPTO's Python interface on this engine: the modules `worker` and `task_interface`."""

from ._chips import probe, submit
from ._install import find_root, install

__all__ = ["find_root", "install", "probe", "submit"]
