"""Compiles a directory of kernels, runs it, and compares with a golden file."""

import argparse
import logging
import os
import re

from .. import _native, golden
from ..golden._config import MOST_ROUNDS
from ..golden._machine import PLATFORMS
from ..golden._results import log
from ..golden._runner import DEFAULT_TIMEOUT, MOST_SECONDS
from .console import Console

_LEVELS = ("error", "warn", "info", "debug")


def _devices(text: str) -> list[int]:
    found: dict[int, None] = {}
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        ids = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not ids:
            raise argparse.ArgumentTypeError(f"{text!r} is not like 0, 0-3 or 0,2")
        if len(found) + len(ids) > _native.MAX_WORKERS:
            raise argparse.ArgumentTypeError(f"the limit is {_native.MAX_WORKERS} devices")
        found |= dict.fromkeys(ids)
    return list(found)


def _rounds(text: str) -> int:
    if not (re.fullmatch(r"\d{1,9}", text) and 1 <= int(text) <= MOST_ROUNDS):
        raise argparse.ArgumentTypeError(f"{text!r} is not from 1 to {MOST_ROUNDS:,}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) <= MOST_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def describe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", "--kernels", required=True, metavar="DIR", help="the directory with kernel_config.py")
    add("-g", "--golden", required=True, metavar="FILE", help="makes inputs and expected outputs")
    add("-p", "--platform", choices=PLATFORMS, help="default: a2a3 where CANN is, otherwise cpu")
    add("-d", "--device", type=_devices, default=[0], help="0, the default; 0-3 or 0,2 share cases")
    cases = parser.add_mutually_exclusive_group().add_argument
    cases("--all", action="store_true", help="every case, not only DEFAULT_CASE")
    cases("--case", action="append", default=[], metavar="NAME", help="this case; may be repeated")
    add("-n", "--rounds", type=_rounds, metavar="N", help="runs and times each case so often")
    limit = f"for each round; default {DEFAULT_TIMEOUT:g}, and 0 is none"
    add("--timeout", type=_seconds, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=limit)
    add("--skip-golden", action="store_true", help="computes and compares nothing")
    add("--skip-race-check", action="store_true", help="on cpu, does not look for missing edges")
    add("--enable-profiling", action="store_true", help="writes swimlane files to ./outputs")
    add("--junit", metavar="FILE", help="writes a report for CI")
    add("--log-level", choices=_LEVELS, help="default: info; it beats -v, which beats --silent")
    add("-v", "--verbose", action="store_true", help="--log-level debug")
    add("--silent", action="store_true", help="--log-level error")

    add = parser.add_argument_group("your own PyPTO and PTO-ISA").add_argument
    add("--pto-root", metavar="DIR", help="default: DISTWORKER_PTO_ROOT, or the one around -k")
    add("-c", "--pto-isa-commit", metavar="COMMIT", help="fails unless PTO-ISA is at this commit")
    add("--build", action="store_true", help="has PyPTO build its runtime first")
    add("--clone-protocol", choices=("ssh", "https"), help="has PyPTO clone a missing PTO-ISA")


def main(options: argparse.Namespace) -> int:
    level = options.log_level or (
        "debug" if options.verbose else "error" if options.silent else "info"
    )
    os.environ["PTO_LOG_LEVEL"] = level
    console = Console()
    logging.basicConfig(level=level.upper(), handlers=[console], force=True)
    if not options.silent or level != "error":
        console.start_progress()
    try:
        golden.run(
            options.kernels,
            options.golden,
            platform=options.platform,
            device_ids=options.device,
            case=options.case,
            all_cases=options.all,
            rounds=options.rounds,
            timeout=options.timeout,
            skip_golden=options.skip_golden,
            skip_race_check=options.skip_race_check,
            enable_profiling=options.enable_profiling,
            junit=options.junit,
            pto_root=options.pto_root,
            pto_isa_commit=options.pto_isa_commit,
            build_runtime=options.build,
            clone_protocol=options.clone_protocol,
            progress=console.show,
        )
        why = None
    except golden.RunFailed as failure:
        why = failure.why
    finally:
        console.end_progress()
    if why is None:
        log.info("TEST PASSED")
        return 0
    log.error("TEST FAILED: %s", why)
    return 1
