"""Writes sections into docs/performance.md. Every other section keeps its targets and its machine."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .measure import BenchError
from .report import TARGET_HEADER, Section, figure, table

MACHINE_HEADER = ["", "measured with"]


def block(page: str, name: str) -> re.Match[str]:
    """What lies between the markers of `name`, as the first group."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    found = list(re.finditer(f"{begin}(.*?){end}", page, re.DOTALL))
    if len(found) != 1:
        raise BenchError(f"the page needs {begin} and {end}, once")
    return found[0]


def rows_of(text: str) -> list[list[str]]:
    """The cells of a table, without its header."""
    lines = text.strip().splitlines()[2:]
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]


def merged_targets(page: str, sections: Mapping[str, Section]) -> str:
    rows = [row for row in rows_of(block(page, "targets")[1]) if row[0] not in sections]
    for name, section in sections.items():
        for target in section.targets:
            rows.append([name, *(it if isinstance(it, str) else figure(it) for it in target.row())])
    rows.sort(key=lambda row: block(page, row[0]).start())
    return table(["section", *TARGET_HEADER], rows, right=[3])


def merged_machines(page: str, names: Sequence[str], machine: Sequence[Sequence[str]]) -> str:
    """A table for each run of which the page still has a section. Its first row names those."""
    runs: list[Sequence[Sequence[str]]] = [[["sections", ", ".join(names)], *machine]]
    for text in filter(str.strip, block(page, "machine")[1].split("\n\n")):
        (_, earlier), *rest = rows_of(text)
        if left := [name for name in earlier.split(", ") if name not in names]:
            runs.append([["sections", ", ".join(left)], *rest])
    return "\n\n".join(table(MACHINE_HEADER, rows, padded=False) for rows in runs)


def write(sections: Mapping[str, Section], machine: Sequence[Sequence[str]], path: Path) -> None:
    page = path.read_text(encoding="utf-8")
    blocks = {name: section.markdown(name) for name, section in sections.items()}
    blocks["targets"] = merged_targets(page, sections)
    blocks["machine"] = merged_machines(page, list(sections), machine)
    for name, text in blocks.items():
        start, end = block(page, name).span(1)
        page = f"{page[:start]}\n\n{text}\n\n{page[end:]}"
    path.with_suffix("").mkdir(exist_ok=True)
    for name, section in sections.items():
        if section.plot:
            (path.with_suffix("") / f"{name}.svg").write_text(section.plot, encoding="utf-8")
    path.write_text(page, encoding="utf-8")
