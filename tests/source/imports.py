"""imports.py CHECKOUT: imports point down the table of modules in docs/architecture.md.

Every directory of src/ has a row. The single files of src/ lie below the last. A name that lib.rs
re-exports counts as the module that it comes from. Each drop-in library has a table in its lib.rs,
with every module in it, and the files of one of its directories import each other in no circle.

Nor do the modules of the Python package. An import inside a function counts there, but one under
`if TYPE_CHECKING` does not, since it never runs.
"""

import ast
import graphlib
import re
import sys
from pathlib import Path

# Comments, strings and the character '"', whichever starts first.
NOT_CODE = re.compile(r"""//.*|/\*(?s:.*?)\*/|\bb?r(#*)"(?s:.*?)"\1|"(?s:\\.|[^"\\])*"|'\\?"'""")


def code_of(text):
    return NOT_CODE.sub(lambda found: "\n" * found[0].count("\n"), text)


def heads(tree):
    """The first name of each path in the `use` tree that the text starts with."""
    depth, is_first = 0, True
    for token in (found[0] for found in re.finditer(r"\w+|\S", tree)):
        depth += (token == "{") - (token == "}")
        if is_first and token not in "{}":
            yield token
        if depth == 0:
            return
        is_first = depth == 1 and token in "{,"


def from_the_root(code, depth):
    """Each line and name that a module, `depth` below the crate's root, takes from there."""
    for found in re.finditer(r"\b(crate::|(?:super::)+)", code):
        if found[1] == "crate::" or found[1].count("super") >= depth:
            for name in heads(code[found.end() :]):
                yield code.count("\n", 0, found.start()) + 1, name


def complaints(order, sources, ranks_files=False):
    """`sources` has the text of each file, by its path under src/."""
    owners = {}
    for module, names in re.findall(r"\buse (\w+)::([^;]+);", code_of(sources[Path("lib.rs")])):
        owners |= dict.fromkeys(re.findall(r"\w+", names), module)
    directories = {path.parts[0] for path in sources if len(path.parts) > 1} - {"bin"}
    if ranks_files:
        directories |= {path.stem for path in sources if len(path.parts) == 1} - {"lib"}
    for name in sorted(directories ^ set(order)):
        yield f"the table and src/ disagree on whether there is a module `{name}`"

    def rank(module):
        return order.index(module) if module in order else len(order)

    for path, text in sources.items():
        if path.parts[0] in ("lib.rs", "bin"):
            continue
        here = path.parts[0].removesuffix(".rs")
        for line, name in from_the_root(code_of(text), len(path.parts) - (path.name == "mod.rs")):
            there = name if name in directories else owners.get(name)
            if rank(there) < rank(here):
                yield f"src/{path}:{line}: `{name}` comes from `{there}`, which is above `{here}`"


def circles(imports):
    """A complaint if there is a circle in `imports`, which has the modules that each one imports."""
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return ["an import circle: " + " -> ".join(map(str, reversed(error.args[1])))]
    return []


def sibling_imports(sources):
    """For each Rust file but a mod.rs, the files of its own directory that it imports."""
    imports = {}
    for path, text in sources.items():
        if len(path.parts) > 1 and path.name != "mod.rs":
            code, parent = code_of(text), "::".join(path.parent.parts)
            starts = re.finditer(rf"\b(?:super|crate::{parent})::", code)
            names = {name for start in starts for name in heads(code[start.end() :])}
            imports[path] = {path.with_stem(name) for name in names - {path.stem}}
    return imports


def imports_that_run(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from imports_that_run(child)


def python_imports(sources):
    """For each Python file, the files that its imports run. Its own packages have run already, so
    they count only if it takes a name from their __init__.py."""

    def file_of(module):
        found = [it for it in (module.with_suffix(".py"), module / "__init__.py") if it in sources]
        return found[0] if found else None

    imports = {path: set() for path in sources}
    for path, text in sources.items():
        for node in imports_that_run(ast.parse(text)):
            for alias in node.names:
                base = path.parents[node.level - 1] if getattr(node, "level", 0) else Path()
                base /= (getattr(node, "module", None) or "").replace(".", "/")
                named = base / alias.name.replace(".", "/")
                if alias.name == "_native":
                    continue
                module = named if file_of(named) else base
                packages = [it for it in module.parents if it not in path.parents]
                imports[path] |= {file_of(it) for it in [module, *packages] if it.name} - {None}
    return imports


def check_the_check():
    def count(text, path="low/file.rs"):
        sources = {"lib.rs": "pub use top::{Name};", "top/mod.rs": "", "low/mod.rs": "", path: text}
        return len(list(complaints(["top", "low"], {Path(k): v for k, v in sources.items()})))

    for text in "crate::top::f()", "use crate::{low::{a, b},\nName};", "use super::super::top;":
        assert count(text) == 1, text
    for text in "// crate::top", '"crate::top"', "use crate::{low::{a, top}};", "use super::top;":
        assert count(text) == 0, text
    assert count("use crate::low;", "single.rs") == count("", "new/mod.rs") == 1
    assert count("use crate::low;", "top/file.rs") == 0
    files = {Path("lib.rs"): "", Path("a.rs"): "use crate::b;", Path("b.rs"): "use crate::a;"}
    assert len(list(complaints(["a", "b"], files, ranks_files=True))) == 1
    siblings = {Path("d/a.rs"): "use super::{b::X, Y};", Path("d/b.rs"): "crate::d::a::f()"}
    assert circles(sibling_imports(siblings))

    def has_circle(text):
        files = {"__init__": "from .a import x", "a": "from .q import b", "q/__init__": "", "q/b": text}
        return circles(python_imports({Path(f"p/{k}.py"): v for k, v in files.items()})) != []

    for text in "from .. import a", "def f(): from ..a import x", "import p.a", "from .. import x":
        assert has_circle(text), text
    for text in "if TYPE_CHECKING: from ..a import x", "import os", "from .. import _native":
        assert not has_circle(text), text


def sources_in(directory, pattern="**/*.rs"):
    return {file.relative_to(directory): file.read_text() for file in sorted(directory.glob(pattern))}


def lift(sources, parent):
    """The sources with each directory of `parent` as a module of its own, named `parent_child`."""
    children = {path.parts[1] for path in sources if path.parts[0] == parent and len(path.parts) > 2}
    nested = re.compile(rf"\b{parent}::({'|'.join(children)})\b")
    lifted = {}
    for path, text in sources.items():
        if path.parts[0] == parent and len(path.parts) > 2:
            path = Path(f"{parent}_{path.parts[1]}", *path.parts[2:])
        lifted[path] = nested.sub(rf"{parent}_\1", text)
    return lifted


if __name__ == "__main__":
    check_the_check()
    checkout = Path(sys.argv[1])
    table = (checkout / "docs/architecture.md").read_text().partition("| `src/` |")[2]
    rows = re.findall(r"(?m)^\| `([\w/]+)` \|", table.partition("\n\n")[0])
    order = [row.replace("/", "_") for row in rows]
    found = list(complaints(order, lift(sources_in(checkout / "src"), "exec")))
    for dropin in "dropins/runtime", "dropins/dfr", "dropins/hccl":
        sources = sources_in(checkout / dropin / "src")
        layers = re.findall(r"(?m)^//! \|.*", sources[Path("lib.rs")])
        order = re.findall(r"`(\w+)`", "".join(layers))
        found += [f"{dropin}: {it}" for it in complaints(order, sources, ranks_files=True)]
        found += [f"{dropin}: {it}" for it in circles(sibling_imports(sources))]
    found += circles(python_imports(sources_in(checkout / "python", "distworker/**/*.py")))
    sys.exit("\n".join(found) or None)
