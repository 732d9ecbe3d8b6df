"""Runs the same graphs on distworker and its peers, and checks every result.

A full run writes docs/performance.md. With --only, --quick or --library it only prints, unless
--write is given too.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from . import (
    build,
    cluster,
    cores,
    features,
    launches,
    loops,
    metg,
    page,
    promises,
    serving,
    speed,
    tensors,
)
from .measure import BenchError, Runner
from .report import Section, target_table

SECTIONS: dict[str, Callable[[Runner], Section]] = {
    section.__name__: section
    for section in (
        speed.limits,
        speed.threads,
        speed.children,
        speed.roundtrip,
        metg.metg,
        metg.patterns,
        metg.untuned,
        features.recursion,
        features.options,
        features.groups,
        features.scopes,
        features.temporaries,
        speed.replay,
        launches.launches,
        speed.cholesky,
        loops.loops,
        loops.reductions,
        cluster.ranks,
        speed.startup,
        cores.submitters,
        cores.workers,
        cores.scaling,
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
PAGE = build.ROOT / "docs/performance.md"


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
    add("--write", action="store_true", help="put the sections of --only into the page")
    add("--pack", type=Path, metavar="DIR", help="build, copy the programs there, and run nothing")
    add("--programs", type=Path, metavar="DIR", help="run the programs there, and build nothing")
    add("-v", "--verbose", action="store_true", help="print each command and its figures")
    arguments = parser.parse_args()
    available = len(os.sched_getaffinity(0))
    if not 1 <= arguments.cores <= available:
        parser.error(f"--cores must be from 1 to the {available} that this process may use")
    if arguments.programs and (arguments.library or arguments.pack):
        parser.error("--programs builds nothing, so it takes neither --library nor --pack")
    if arguments.programs and not (arguments.programs / build.VERSIONS).exists():
        parser.error(f"{arguments.programs} has no programs: make them with --pack")
    if arguments.write and arguments.quick:
        parser.error("the figures of --quick are too rough for the page")
    return arguments


def measure(runner: Runner, names: list[str]) -> dict[str, Section]:
    """Prints each section as it ends. One that fails is left out, and does not stop the others."""
    sections = {}
    for name in names:
        start = time.monotonic()
        try:
            sections[name] = SECTIONS[name](runner)
        except BenchError as error:
            print(f"\n{name} failed: {error}", file=sys.stderr)
        else:
            print(f"\n{name} ({time.monotonic() - start:.0f} s)\n{sections[name].text}", flush=True)
    if targets := [target for section in sections.values() for target in section.targets]:
        print(f"\n{target_table(targets)}")
    return sections


def run(arguments: argparse.Namespace) -> None:
    if not arguments.programs:
        build.install_missing()
        build.build(arguments.library)
    if arguments.pack:
        build.pack(arguments.pack.resolve())
        return
    programs = (arguments.programs or build.PROGRAMS).resolve()
    runner = Runner(programs, quick=arguments.quick, verbose=arguments.verbose)
    # With no cores to spare, the page keeps the scaling of a larger machine.
    available = len(runner.all_cpus)
    names = arguments.only or [n for n in SECTIONS if n != "scaling" or available > arguments.cores]
    with runner.on_cores(arguments.cores):
        sections = measure(runner, names)
    if sections and (arguments.write or not (arguments.only or arguments.quick or arguments.library)):
        cpus = f"{available if [*sections] == ['scaling'] else arguments.cores} of {os.cpu_count()} CPUs"
        if "scaling" in sections and len(sections) > 1:
            cpus += f", and {available} for scaling"
        page.write(sections, build.describe_machine(programs, cpus), PAGE)
        print(f"\nWrote {PAGE}")
    if failed := [name for name in names if name not in sections]:
        raise BenchError(f"these sections failed: {', '.join(failed)}")


def main() -> int:
    """A missed target is a finding; only a failed or wrong run gives a non-zero status."""
    try:
        run(parse_arguments())
    except BenchError as error:
        print(f"benches/run: {error}", file=sys.stderr)
        return 1
    return 0
