"""Lets go of the arrays that a failed task should have written, before its failure is reported.

The engine cancels whoever reads their bytes, and cannot see `free`. So the native module is told
when such an array has gone, and ends its poison before another array can be submitted in its place.
"""

import weakref
from typing import Any

import numpy as np

from ._arrays import bounds_of


def hold_weakly(array: Any, freed: list[tuple[int, int]]) -> object:
    """What to hold in the place of `array`. Its bounds are added to `freed` once it has gone."""
    owner = array
    while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
        owner = owner.base
    # The memory of another library's object may outlast the array that stands for it.
    if not (isinstance(owner, np.ndarray) and owner.flags.owndata and array.size):
        return array
    bounds = bounds_of(array)
    return weakref.ref(owner, lambda _: freed.append(bounds))
