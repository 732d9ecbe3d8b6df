"""Runs the same graphs on distworker and its peers, and checks every result.

A full run writes docs/performance.md. With --only, --quick or --library it only prints.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from . import build, launches, loops, promises, serving, speed, tensors
from .measure import BenchError, Runner
from .report import Section, replace_between_markers, table, target_table

SECTIONS: dict[str, Callable[[Runner], Section]] = {
    section.__name__: section
    for section in (
        speed.limits,
        speed.threads,
        speed.children,
        speed.roundtrip,
        speed.metg,
        speed.replay,
        launches.launches,
        speed.cholesky,
        loops.loops,
        loops.reductions,
        speed.startup,
        promises.oversubscription,
        promises.tracing,
        promises.idle,
        promises.allocations,
        promises.death,
        promises.memory,
        promises.growth,
        tensors.boxes,
        tensors.strides,
        promises.clients,
        serving.serve,
    )
}
DOCS = build.ROOT / "docs"


def section_names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in SECTIONS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SECTIONS)}")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", type=section_names, metavar="SECTION[,...]", help=", ".join(SECTIONS))
    add("--quick", action="store_true", help="fewer rounds and smaller problems")
    add("--cores", type=int, default=2, help="how many CPUs to use (default: 2)")
    add("--library", type=Path, help="measure this libdistworker.so, and build none")
    add("-v", "--verbose", action="store_true", help="print each command and its figures")
    arguments = parser.parse_args()
    available = len(os.sched_getaffinity(0))
    if not 1 <= arguments.cores <= available:
        parser.error(f"--cores must be from 1 to the {available} that this process may use")
    return arguments


def write_docs(sections: dict[str, Section], docs: Path) -> None:
    blocks = {name: section.markdown(name) for name, section in sections.items()}
    blocks["targets"] = target_table(t for section in sections.values() for t in section.targets)
    blocks["machine"] = table(["", "measured with"], build.describe_machine())
    path = docs / "performance.md"
    page = path.read_text(encoding="utf-8")
    for name, text in blocks.items():
        page = replace_between_markers(page, name, text)
    (docs / "performance").mkdir(exist_ok=True)
    for name, section in sections.items():
        if section.plot:
            (docs / f"performance/{name}.svg").write_text(section.plot, encoding="utf-8")
    path.write_text(page, encoding="utf-8")
    print(f"\nWrote {path}")


def run(arguments: argparse.Namespace) -> None:
    build.install_missing()
    build.build(arguments.library)
    # Every program inherits this, so all run on the same cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    runner = Runner(build.PROGRAMS, quick=arguments.quick, verbose=arguments.verbose)
    sections, failed = {}, []
    for name in arguments.only or SECTIONS:
        start = time.monotonic()
        try:
            sections[name] = SECTIONS[name](runner)
        except BenchError as error:
            print(f"\n{name} failed: {error}", file=sys.stderr)
            failed.append(name)
        else:
            print(f"\n{name} ({time.monotonic() - start:.0f} s)\n{sections[name].text}", flush=True)
    if targets := [target for section in sections.values() for target in section.targets]:
        print(f"\n{target_table(targets)}")
    if failed:
        raise BenchError(f"these sections failed: {', '.join(failed)}")
    if not (arguments.only or arguments.quick or arguments.library):
        write_docs(sections, DOCS)


def main() -> int:
    """A missed target is a finding; only a failed or wrong run gives a non-zero status."""
    try:
        run(parse_arguments())
    except BenchError as error:
        print(f"benches/run: {error}", file=sys.stderr)
        return 1
    return 0
