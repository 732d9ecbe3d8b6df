"""A run from start to end."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

from .._errors import Error
from .._worker import Worker
from . import _check, _machine
from ._compilers import Compiler, CpuCompiler, PyptoCompiler, build
from ._config import MOST_ROUNDS, Config
from ._golden import Golden
from ._profile import Profile
from ._results import CaseResult, Problem, RunFailed, log, write_junit
from ._trial import Trial
from ._user_code import pypto_imports

StrPath: TypeAlias = str | os.PathLike[str]

DEFAULT_TIMEOUT, MOST_SECONDS = 600.0, 10**9
_PTO_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING}
_SIMULATORS = {"tensormap_and_ringbuffer": "a2a3sim or a5sim", "aicpu_build_graph": "a2a3sim"}


def case_names(golden: StrPath, *, pto_root: StrPath | None = None) -> list[str]:
    """The cases of a golden file, such as for `pytest.mark.parametrize`."""
    path = Path(os.path.abspath(golden))
    try:
        with pypto_imports(_machine.pypto_root(pto_root, path)):
            return list(Golden(path).cases)
    except Problem as problem:
        raise RunFailed(problem.why, problem.details) from problem.__cause__


def run(
    kernels: StrPath,
    golden: StrPath,
    *,
    platform: str | None = None,
    device_ids: Iterable[int] = (0,),
    case: str | Iterable[str] = (),
    all_cases: bool = False,
    rounds: int | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    skip_golden: bool = False,
    skip_race_check: bool = False,
    enable_profiling: bool = False,
    junit: StrPath | None = None,
    pto_root: StrPath | None = None,
    pto_isa_commit: str | None = None,
    build_runtime: bool = False,
    clone_protocol: Literal["ssh", "https"] | None = None,
    progress: Callable[[str], None] | None = None,
) -> list[CaseResult]:
    """Does what `distworker run` does with the same options, and raises `RunFailed` unless all pass.

    It logs to `distworker.golden`. Any thread may call `progress`, with a line about the present.
    """
    __tracebackhide__ = True
    progress = progress or (lambda _: None)
    names, devices = [case] if isinstance(case, str) else list(case), list(device_ids)
    _check_options(platform, devices, rounds, timeout, bool(names and all_cases))
    directory, path = Path(os.path.abspath(kernels)), Path(os.path.abspath(golden))
    root = _machine.pypto_root(pto_root, directory)
    report = Path(junit).absolute() if junit else None
    platform, reason = (platform, "as asked") if platform else _machine.default_platform()
    log.info("platform %s: %s", platform, reason)
    try:
        with pypto_imports(root):
            config, oracle = Config(directory), Golden(path)
            if not skip_golden:
                oracle.check_computable()
            names = list(oracle.cases) if all_cases else oracle.select(names)
            devices = devices[: len(names)]
            progress("preparing the platform")
            compiler = _compiler(
                config, platform, root, build_runtime, clone_protocol, pto_isa_commit
            )
            isa = _machine.pto_isa(root)
            if pto_isa_commit:
                _machine.check_commit(isa, pto_isa_commit)
            hardware = devices if platform in _machine.HARDWARE else []
            profile = Profile(hardware) if enable_profiling else None
            start = partial(_start_chips, config, platform, root, devices, enable_profiling)
            checks = platform == "cpu" and not (skip_golden or skip_race_check)
            checking = _check.variables(oracle.rtol, oracle.atol)
            with start({}) as worker, start(checking) if checks else nullcontext() as checker:
                results = Trial(
                    worker,
                    checker,
                    devices,
                    platform,
                    config,
                    oracle,
                    build(config, compiler, isa, progress),
                    rounds=rounds or config.rounds,
                    timeout=timeout,
                    compares=not skip_golden,
                    profiles=enable_profiling,
                    show=progress,
                ).run(names)
        if profile and any(result.seconds for result in results):
            progress("collecting the profile")
            profile.finish({func_id: it.name for func_id, it in config.kernels.items()})
    except (Problem, OSError) as error:
        problem = error if isinstance(error, Problem) else Problem(str(error))
        if problem.details:
            log.error("%s", problem.details)
        _report(
            report, path, [CaseResult("setup", None, [], problem.why, problem.details)], "error"
        )
        raise RunFailed(problem.why, problem.details) from error.__cause__
    _report(report, path, results, "failure")
    if failed := [result for result in results if result.failure]:
        why = f"case {failed[0].name}: {failed[0].failure}"
        if len(results) > 1:
            listed = ", ".join(it.name for it in failed)
            why = f"{len(failed)} of {len(results)} cases failed ({listed}); {why}"
        others = [f"case {it.name}: {it.failure}\n{it.details}" for it in failed[1:]]
        raise RunFailed(why, "\n".join([failed[0].details, *others]), results)
    return results


def _check_options(
    platform: str | None, devices: list[int], rounds: int | None, timeout: float | None, both: bool
) -> None:
    if platform is not None and platform not in _machine.PLATFORMS:
        raise ValueError(
            f"`platform` is {platform!r}; it is one of {', '.join(_machine.PLATFORMS)}"
        )
    if not devices or len(set(devices)) < len(devices):
        raise ValueError(f"`device_ids` is {devices}; it needs at least one, and none twice")
    if rounds is not None and not 1 <= rounds <= MOST_ROUNDS:
        raise ValueError(f"`rounds` is {rounds}; it must be from 1 to {MOST_ROUNDS:,}")
    if timeout is not None and not 0 <= timeout <= MOST_SECONDS:
        raise ValueError(f"`timeout` is {timeout}; it must be a number of seconds, or 0 for none")
    if both:
        raise ValueError("`case` and `all_cases` exclude each other")


def _compiler(
    config: Config,
    platform: str,
    root: Path | None,
    build_runtime: bool,
    clone_protocol: str | None,
    commit: str | None,
) -> Compiler:
    """It also has the user's PyPTO do what `build_runtime` and `clone_protocol` ask."""
    isa = _machine.pto_isa(root)
    if platform == "cpu":
        if config.runtime != "host_build_graph":
            other = _SIMULATORS.get(config.runtime, "a PTO platform, such as a2a3sim")
            raise Problem(
                f"{config.path}: platform cpu runs host_build_graph only; for the runtime "
                f"{config.runtime!r} use {other}"
            )
        if build_runtime or clone_protocol:
            log.info("--build and --clone-protocol are for PyPTO, which platform cpu does not use")
        return CpuCompiler(isa)
    if root is None:
        raise Problem(
            f"platform {platform} needs your own PyPTO: set --pto-root or DISTWORKER_PTO_ROOT to "
            "the root of a built simpler, or use platform cpu"
        )
    compiler = PyptoCompiler(root, platform, config.runtime, isa)
    if clone_protocol and isa is None:
        log.info("asking the PyPTO in %s to clone PTO-ISA", root)
        compiler.provide_isa(clone_protocol, commit)
    if build_runtime:
        log.info("asking the PyPTO in %s to build %s", root, config.runtime)
        compiler.build_runtime()
    return compiler


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    former = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(former)


def _start_chips(
    config: Config,
    platform: str,
    root: Path | None,
    devices: list[int],
    profiles: bool,
    more_variables: Mapping[str, str],
) -> Worker:
    """Only their processes, and those that replace them, have the config's environment."""
    level = next((name for name, it in _PTO_LEVELS.items() if log.isEnabledFor(it)), "error")
    variables = {"PTO_LOG_LEVEL": os.environ.get("PTO_LOG_LEVEL", level), **config.environment}
    try:
        with _environment({**variables, **more_variables}):
            worker = Worker(
                device_ids=devices,
                platform=platform,
                runtime=config.runtime,
                pto_root=root,
                # A PTO runtime fails the run that follows a profiled one.
                max_tasks_per_child=1 if profiles and platform != "cpu" else None,
            )
            return worker.__enter__()
    except (Error, NotImplementedError, MemoryError) as error:
        raise Problem(str(error)) from None


def _report(
    path: Path | None,
    golden: Path,
    results: Sequence[CaseResult],
    kind: Literal["failure", "error"],
) -> None:
    if path is None:
        return
    try:
        write_junit(path, f"{golden.parent.name}.{golden.stem}", results, kind)
    except OSError as error:
        why = f"{path}: the JUnit report could not be written: {error.strerror}"
        if not any(result.failure for result in results):
            raise RunFailed(why, results=results) from None
        log.error("%s", why)
