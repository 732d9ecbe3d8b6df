"""PyPTO's Python interface on this engine: the modules `worker` and `task_interface`."""

from ._chips import probe, submit
from ._install import install
from ._root import find_root

__all__ = ["find_root", "install", "probe", "submit"]
