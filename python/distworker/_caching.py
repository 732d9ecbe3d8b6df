"""Which variables a function uses as caches, so that each child may have its own.

A function *fills* a cache if it first asks whether something is missing, and then puts it there, as
in `if MODEL is None: MODEL = load()` or `CACHE.setdefault(key, value)`. What it assigns besides goes
with that, unless the new value builds on the old one, as in `COUNTS[key] += 1` or `SEEN.add(key)`.
A table whose values the task never reads is no cache either, but its output.

A name here is that of a variable, or of the last attribute in a chain such as `self.cache`.
"""

import dis
from collections import Counter
from collections.abc import Iterable
from types import CodeType, FunctionType

from . import _code, _effects

# Besides an assignment, these keep a cache up.
_UPKEEP = frozenset(("clear", "move_to_end", "pop", "popitem", "setdefault", "update"))
_FILLERS = ("__setitem__", "setdefault", "update")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_NO_OPERATIONS = ("COPY", "EXTENDED_ARG", "NOT_TAKEN", "TO_BOOL")


def _is_test(following: list[dis.Instruction]) -> bool:
    """Whether these instructions ask if the value before them is empty, or lacks a key."""
    first, second = following
    return (
        first.opname == "CONTAINS_OP"
        or "_IF_" in first.opname
        or (first.argval is None and second.opname == "IS_OP")
        or (first.opname in _ATTRIBUTES and first.argval in ("get", "setdefault"))
    )


@_code.by_code
def _filled_and_used(code: CodeType) -> tuple[set[str], set[str]]:
    """The names that it fills, and those that are no mere output."""
    steps = [it for it in dis.get_instructions(code) if it.opname not in _NO_OPERATIONS]
    tested, built_on, used = set[str](), set[str](), set[str]()
    # By lines and names, the assignments, and the reads that are neither tests nor their targets.
    stored, reads = set[tuple[int, str]](), Counter[tuple[int, str]]()
    # By its start, the last name in each expression.
    subjects: dict[tuple[int, int], str] = {}
    for at, step in enumerate(steps[:-1]):
        start, following = _effects.span_of(step)[0], (steps[at + 1 : at + 3] * 2)[:2]
        line, subject, name = start[0], subjects.get(start, ""), step.argval
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            stored.add((line, name))
            used.add(name)
        elif step.opname == "STORE_SUBSCR" or (step.opname in _ATTRIBUTES and name in _FILLERS):
            stored.add((line, subject))
            reads[line, subject] -= name != "setdefault"
            used.update([subject] * (name == "setdefault"))
        elif step.opname in _ATTRIBUTES and _effects.is_mutator(name):
            built_on |= {subject} if name not in _UPKEEP else set()
        elif step.opname == "BINARY_OP" and step.argrepr.endswith("="):
            built_on.add(subject)
        elif names := (name,) if step.opname in _ATTRIBUTES else _effects.loaded_by(step):
            if name != "get":
                subjects[start] = names[-1]
            is_test = _is_test(following)
            tested.update(names[-1:] if is_test else ())
            reads[line, names[-1]] += not is_test or following[0].argval == "get"
            # A record such as `BEST` is replaced by a better one.
            if any(it.opname == "COMPARE_OP" and it.argval[0] in "<>" for it in following):
                built_on.add(names[-1])

    built_on.update(name for line, name in stored if reads[line, name] > 0)
    filled = {name for _, name in stored} - built_on
    looked_up = {name for (_, name), count in reads.items() if count > 0}
    is_filler = not filled.isdisjoint(tested | looked_up if "KeyError" in code.co_names else tested)
    return filled if is_filler else set(), used | looked_up


def caches_of(functions: Iterable[FunctionType]) -> frozenset[str]:
    """The names of the caches that the functions of one task fill."""
    pairs = [_filled_and_used(it.__code__) for it in functions]
    used = set[str]().union(*(it for _, it in pairs))
    return frozenset(name for filled, _ in pairs for name in filled & used)
