"""A call on a thread of this process: what orders it, and what it is given for marks and futures."""

import copy
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import _arrays, _claims, _code, _native, _ordering, _states
from ._arrays import Array
from ._context import rank_and_size
from ._freezing import Freezer
from ._isolation import Constant, ThreadClaim
from ._native import In, InOut, Mark, Out, PerRank, Task, Token
from ._search import Pending, Search


def _memory_of(value: Any) -> Array:
    array = (
        np.ndarray.view(value, np.ndarray)
        if isinstance(value, np.ndarray)
        else _arrays.as_array(value, False)
    )
    assert array is not None
    return array


def _map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    found = Search(enters_code=False)
    try:
        found.visit(value)
    except TypeError:  # It holds marks, which mean nothing here.
        return value
    changed = ((array, change(array)) for array, _ in found.arrays)
    return found.replace(value, {id(old): new for old, new in changed if new is not old})


def own_result(value: Any, arguments: list[Any]) -> Any:
    """`value` with copies in the place of its views of `arguments`, which later tasks may write."""
    arrays = [it for it in arguments if isinstance(it, np.ndarray)]

    def detach(array: Any) -> Any:
        memory = _memory_of(array)
        if not any(np.may_share_memory(memory, it) for it in arrays):
            return array
        return array.copy("K") if isinstance(array, np.ndarray) else array.clone()

    return detach(value) if type(value) is np.ndarray else _map_arrays(value, detach)


def _for_reading(value: Any) -> Any:
    """The value of a future, which other tasks may be reading."""
    return _map_arrays(
        value, lambda it: _arrays.read_only(it) if isinstance(it, np.ndarray) else it
    )


def _needs_no_copy(value: Any) -> bool:
    """Spares each launch the search, for the commonest arguments."""
    kind = type(value)
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return _code.IMMUTABLE.issuperset(map(type, _states.state_of(value).attributes.values()))
    return kind in _code.IMMUTABLE or kind is np.ndarray


def _snapshot(value: Any) -> Any:
    """A deep copy that shares the arrays. What cannot be copied, such as a lock, is shared too."""
    if _needs_no_copy(value):
        return value
    found = Search(enters_code=False).visit(value)
    shared = [array for array, _ in found.arrays] + found.tokens + found.replaceable
    try:
        return copy.deepcopy(value, {id(it): it for it in shared})
    except Exception:  # noqa: BLE001 - copying runs any code
        return value


def split_keywords(
    values: Sequence[Any], names: Sequence[str]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call whose last `values` are the keywords with these `names`."""
    count = len(values) - len(names)
    return tuple(values[:count]), dict(zip(names, values[count:], strict=True))


def _call_later(
    names: tuple[str, ...],
    dealt: set[int],
    is_captured: bool,
    function: Any,
    values: list[Any],
) -> Any:
    """Makes a call whose arguments are known only now."""
    values = [it[rank_and_size()[0]] if at in dealt else it for at, it in enumerate(values)]
    values = _native.with_device_addresses(values)
    args, keywords = split_keywords(list(map(_snapshot, values)) if is_captured else values, names)
    return function(*args, **keywords)


def _call_with_results(
    claim: ThreadClaim, make_call: Callable[..., Any], function: Any, values: list[Any]
) -> Any:
    """Puts the results of futures in their places, and notices a change to one."""
    found = Search(enters_code=False).visit(values)
    results = {it: _for_reading(it.value()) for it in found.replaceable if type(it) is Pending}
    watches = {
        it.future._lend(): _states.Watch(_states.walk([results[it]]).values()) for it in results
    }
    result = make_call(function, found.replace(values, {id(it): results[it] for it in results}))
    for lending, watch in watches.items():
        if any(not change.is_cache for change in watch.changes()):
            with _claims.locked():
                claim.check_write([lending])
                if claim.held[id(lending)].num_claims > 1:
                    raise _claims.conflict(
                        "the task has changed the result of a future, which an earlier task reads"
                    )
                lending.note_change()
    return result


def _coalesce(marks: list[Any], room: int) -> list[Any]:
    """No more than `room` tokens that cover all of `marks`, and as little else as they can."""
    spans = sorted(
        (*_arrays.bounds_of(it.target), type(it) is not In) for it in marks if it.target.size
    )
    gaps = sorted(range(1, len(spans)), key=lambda at: spans[at - 1][1] - spans[at][0])
    cuts = [0, *sorted(gaps[: max(room - 1, 0)]), len(spans)]
    groups = [spans[start:end] for start, end in itertools.pairwise(cuts) if start < end]
    hulls = [
        (group[0][0], max(it[1] for it in group), any(it[2] for it in group)) for group in groups
    ]
    return [
        (InOut if is_written else In)(Token(low, high - low)) for low, high, is_written in hulls
    ]


def _replacements(found: Search, core: _native.Core, is_captured: bool) -> dict[int, Any]:
    """By their ids, what the task is given for each future and each mark."""
    replacements: dict[int, Any] = {}
    futures: list[Any] = [it for it in found.replaceable if isinstance(it, Task)]
    for future in futures:
        if not (is_captured or future._is_revealed() or not future._belongs_to(core)):
            replacements[id(future)] = Pending(future)
            continue
        replacements[id(future)] = _for_reading(future.result())
        # The caller has these arrays too, and may give them to a task that writes them.
        value = Search(enters_code=False).visit(future.result())
        found.arrays += ((array, In) for array, _ in value.arrays)
    # The innermost first, since a marked object may hold other marks.
    for mark in reversed([it for it in found.replaceable if isinstance(it, Mark)]):
        target = mark.target
        if isinstance(target, np.ndarray):
            target = _arrays.read_only(target) if type(mark) is In else target
        elif type(target) is not Token and _arrays.as_array(target, is_marked=True) is None:
            target = found.replace(target, replacements)
        replacements[id(mark)] = target
    return replacements


def _mark(value: Any, access: type[Mark] | None) -> Mark:
    array = _memory_of(value)
    if access is Out:
        return Out(array)
    return In(array) if access is In or not array.flags.writeable else InOut(array)


class LocalCall(NamedTuple):
    """What a thread calls."""

    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    # The marks and futures that order the task.
    order: list[Any]
    claim: _claims.Claim | None = None


def prepare(
    core: _native.Core,
    registered: set[int],
    function: Any,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    is_captured: bool,
    has_priority: bool,
) -> LocalCall:
    """`function` may be a `Constant`."""
    constant = function if type(function) is Constant else None
    if constant is not None:
        function, registered = constant.frozen, registered | {id(constant.frozen)}
    given = [*args, *keywords.values()]
    dealt = {at for at, value in enumerate(given) if type(value) is PerRank}
    values = [value.target if at in dealt else value for at, value in enumerate(given)]
    found = Search(registered).visit(values).visit(function)
    replacements, names = _replacements(found, core, is_captured), tuple(keywords)
    values = found.replace(values, replacements)

    # Each member of a group needs an argument for its result.
    marks, room = (
        [_mark(*it) for it in found.arrays],
        _native.MAX_ARGS // 2 - len(found.tokens) - _ordering.MAX_MARKS,
    )
    order = (marks if len(marks) <= room else _coalesce(marks, room)) + found.tokens
    pending = [it.future for it in replacements.values() if type(it) is Pending]
    make_call = partial(_call_later, names, dealt, is_captured)
    if is_captured:
        function, values = Freezer(registered).freeze_call(function, values)
        return LocalCall(make_call, (function, list(map(_snapshot, values))), {}, order)

    def take(claim: ThreadClaim) -> tuple[ThreadClaim, dict[int, Any]]:
        call = function, values, names
        return claim, claim.take(*call, registered, pending, found, constant, has_priority)

    claim, held = _claims.opened(ThreadClaim, take)
    order = [*order, *claim.order]
    if pending:
        make_call = partial(_call_with_results, claim, make_call)
    if claim.is_needed:
        return LocalCall(claim.run, (make_call, core.settle), {}, order + pending, held)
    return LocalCall(make_call, claim.call, {}, order + pending, held)
