"""Comparing an output with what it should be, and saying how it differs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..pypto.task_interface import DataType
from ._results import Problem
from ._tensors import Tensor

# So many elements are compared at a time, to bound the memory.
_CHUNK = 1 << 18
_LISTED = 5


@dataclass(frozen=True)
class Unwritten:
    """What the check of the graph has found out about an output that holds 0xFF bytes or NaN."""

    count: int
    """The elements that no kernel wrote."""
    source: str | None
    """A buffer that other elements depend on, though nothing was put there."""


def _numbers(tensor: Tensor, where: slice) -> NDArray[Any]:
    flat = tensor.array.reshape(-1)[where]
    if tensor.dtype == DataType.BFLOAT16:
        return (flat.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return flat


def _bits(tensor: Tensor, where: slice) -> NDArray[Any]:
    return tensor.array.reshape(-1)[where].view(f"u{tensor.array.itemsize}")


def _distance(got: NDArray[Any], want: NDArray[Any]) -> NDArray[Any]:
    if got.dtype.kind == "f":
        # Equal infinities match.
        return np.where(got == want, 0, np.abs(got.astype(np.float64) - want))
    # Exact, though neither a float64 nor the type itself can hold every difference.
    return np.maximum(got, want).astype(np.uint64) - np.minimum(got, want).astype(np.uint64)


@dataclass
class _Tally:
    """Of the elements that differ."""

    count: int = 0
    first: list[int] = field(default_factory=list)
    # The largest error that is a number, and its place.
    worst: tuple[float, int] | None = None
    got_nan: int = 0
    want_nan: int = 0
    # Those that hold what they did before the run, and those with the bits of new device memory.
    untouched: int = 0
    fresh: int = 0


def _tally(got: Tensor, want: Tensor, before: Tensor, rtol: float, atol: float) -> _Tally:
    tally = _Tally()
    for start in range(0, got.array.size, _CHUNK):
        where = slice(start, start + _CHUNK)
        ours, theirs = _numbers(got, where), _numbers(want, where)
        distance = _distance(ours, theirs)
        allowed = atol + rtol * np.abs(theirs.astype(np.float64))
        wrong = np.flatnonzero(~((distance == 0) | (distance <= allowed) & np.isfinite(distance)))
        if not wrong.size:
            continue
        tally.count += wrong.size
        tally.first += (start + wrong[: _LISTED - len(tally.first)]).tolist()
        bits = _bits(got, where)[wrong]
        tally.fresh += int((~bits == 0).sum())
        tally.untouched += int((bits == _bits(before, where)[wrong]).sum())
        tally.got_nan += int(np.isnan(ours[wrong]).sum())
        tally.want_nan += int(np.isnan(theirs[wrong]).sum())
        if (measurable := wrong[~np.isnan(distance[wrong])]).size:
            at = int(measurable[distance[measurable].argmax()])
            if tally.worst is None or distance[at].item() > tally.worst[0]:
                tally.worst = distance[at].item(), start + at
    return tally


def _element(tensor: Tensor, at: int) -> str:
    index = np.unravel_index(at, tensor.array.shape)
    return f"{tensor.name}[{', '.join(map(str, index))}]" if index else tensor.name


def _findings(
    got: Tensor, before: Tensor, tally: _Tally, fills_memory: bool, unwritten: Unwritten | None
) -> list[str]:
    found = []
    # A NaN keeps its bits through arithmetic, so 0xFF bytes alone do not show who wrote them.
    fresh = min(tally.fresh, unwritten.count if unwritten else tally.fresh) if fills_memory else 0
    if got.has_bytes_of(before):
        found.append(
            "it holds its initial values, so it was probably never written, or not copied back"
        )
    elif fresh and not unwritten:
        found.append(
            f"{fresh} of them hold the 0xFF bytes of new device memory, from this buffer or from "
            "one that a kernel read"
        )
    elif fresh == got.array.size:
        found.append("it was never written: it holds the 0xFF bytes of new device memory")
    elif fresh:
        found.append(
            f"{fresh} of them seem never written: they hold the 0xFF bytes of new device memory"
        )
    elif tally.untouched:
        found.append(f"it holds its initial values in {tally.untouched} of them")
    # Those bytes are a NaN too.
    if tally.got_nan > fresh:
        found.append(f"it holds NaN in {tally.got_nan - fresh} of them")
    if unwritten and unwritten.source:
        found.append(
            f"it is computed from bytes of {unwritten.source} that nothing had written: is a "
            "copy_to_device or a task missing?"
        )
    if tally.want_nan:
        found.append(f"the golden has NaN in {tally.want_nan} of them, which never matches")
    return found


def compare(
    got: Tensor,
    want: Tensor,
    before: Tensor,
    *,
    rtol: float,
    atol: float,
    fills_memory: bool,
    unwritten: Unwritten | None,
) -> Problem | None:
    """`before` is the output as it was given. `fills_memory` is for a chip that sets it to 0xFF."""
    with np.errstate(all="ignore"):
        tally = _tally(got, want, before, rtol, atol)
    if not tally.count:
        return None
    parts = [
        f"output {got.name!r} does not match: {tally.count} of {got.array.size} elements differ"
    ]
    places = tally.first
    if tally.worst is not None:
        error, at = tally.worst
        amount = error if isinstance(error, int) else f"{error:.6g}"
        parts.append(f"the worst error is {amount}, at {_element(got, at)}")
        places = list(dict.fromkeys([*places, at]))
    parts += _findings(got, before, tally, fills_memory, unwritten)
    if want.has_bytes_of(before):
        parts.append("compute_golden left it as generate_inputs made it")
    kind = f"{got.dtype.name.lower()}, shape {got.array.shape}"
    lines = [f"  {got.name}: {kind}, RTOL {rtol:g}, ATOL {atol:g}"]
    for at in places:
        ours, theirs = (_numbers(it, slice(at, at + 1))[0] for it in (got, want))
        lines.append(f"  {_element(got, at)}: got {ours!s}, expected {theirs!s}")
    return Problem("; ".join(parts), "\n".join(lines))
