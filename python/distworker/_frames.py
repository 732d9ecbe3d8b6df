"""pandas' copy-on-write, carried over to a child. No public call reaches the blocks of a frame."""

import sys
import weakref
from typing import Any


def _blocks_of(value: Any) -> tuple[Any, ...]:
    """It has none unless it is a frame or a series under copy-on-write."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame | pandas.Series):
        return ()
    is_new = int(pandas.__version__.partition(".")[0]) >= 3
    is_on = is_new or getattr(pandas.options.mode, "copy_on_write", False) is True
    return tuple(value._mgr.blocks) if is_on else ()


def lazy_blocks(value: Any) -> tuple[int, ...]:
    """The places of the blocks that pandas would copy before a write."""
    return tuple(at for at, block in enumerate(_blocks_of(value)) if block.refs.has_reference())


def copy_on_write(value: Any, places: tuple[int, ...] | None = None) -> Any:
    """Has pandas copy these blocks, or all, before a write, as it does while a view of one lives."""
    blocks = enumerate(_blocks_of(value))
    if views := [it.copy(deep=False) for at, it in blocks if places is None or at in places]:
        weakref.finalize(value, views.clear)
    return value


def reduce_lazy(value: Any, places: tuple[int, ...]) -> tuple[Any, ...]:
    """Its own reduction, followed by `copy_on_write`."""
    make, args, state = (*value.__reduce_ex__(5), None)[:3]
    return make, args, (state, places), None, None, _set_state


def _set_state(value: Any, packed: tuple[Any, tuple[int, ...]]) -> None:
    state, places = packed
    if state is not None:
        value.__setstate__(state)
    copy_on_write(value, places)
