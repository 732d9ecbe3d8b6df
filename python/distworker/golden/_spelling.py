"""Settings whose names are nearly right, and would otherwise be ignored in silence."""

import ast
import difflib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from types import ModuleType

from ._results import Problem


def _plain(name: object) -> str:
    return "".join(filter(str.isalnum, str(name))).lower()


def nearest(name: object, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` seems to mean. Case and punctuation do not count."""
    by_plain, plain = {_plain(it): it for it in known}, _plain(name)
    # Swapped letters make a short name look unlike itself.
    same_letters = [it for it in by_plain if sorted(it) == sorted(plain)]
    found = same_letters or difflib.get_close_matches(plain, by_plain, n=1, cutoff=0.8)
    return by_plain[found[0]] if found else None


def check_names(
    path: Path, names: Mapping[str, object], known: Collection[str], elsewhere: Mapping[str, str]
) -> None:
    """Refuses a global of a file that seems to mean a setting which the file does not have.

    `known` are the file's own settings, and `elsewhere` says where others belong. A global that the
    file itself reads has a purpose, so it is left alone unless only its case is wrong.
    """
    nodes = ast.walk(ast.parse(path.read_bytes()))
    used = {it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Load)}
    for name, value in names.items():
        is_private = name.startswith("_") and not name.endswith("_")
        if name in known or is_private or isinstance(value, ModuleType):
            continue
        meant = nearest(name, [*known, *elsewhere])
        if meant is None or (name in used and name.upper() not in known):
            continue
        if meant in elsewhere:
            raise Problem(f"{path}: {name} has no effect here; set {elsewhere[meant]}")
        if meant not in names:
            raise Problem(f"{path}: {name} is no setting; did you mean {meant}?")
