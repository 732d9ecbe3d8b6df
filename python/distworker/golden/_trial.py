"""Running the cases of a golden file on chips."""

import math
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from .. import pypto
from .._errors import Error, TaskTimeout
from .._worker import Worker
from ..pypto.task_interface import (
    CallConfig,
    ChipCallable,
    ChipStorageTaskArgs,
    ContinuousTensor,
)
from ._check import Report
from ._compare import compare
from ._config import Config
from ._golden import Case, Golden
from ._results import CaseResult, Problem, log
from ._tensors import Placement, Tensor

_profiling = threading.Lock()
# The check of a graph runs it many times on one thread: it has so many times a round's timeout,
# and at least so many seconds.
_CHECK_FACTOR, _CHECK_SECONDS = 10, 600


@contextmanager
def _own_second() -> Iterator[None]:
    """A PTO runtime names a profile after the second, and would overwrite another case's."""
    with _profiling:
        yield
        time.sleep(1.01 - time.time() % 1)


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3f} ms" if seconds < 1 else f"{seconds:.3f} s"


def _arguments(placement: Placement, case: Case) -> ChipStorageTaskArgs:
    args = ChipStorageTaskArgs()
    for it in placement.tensors.values():
        args.add_tensor(ContinuousTensor.make(it.array.ctypes.data, it.array.shape, it.dtype))
    for scalar in case.scalars:
        args.add_scalar(scalar)
    return args


@dataclass
class Trial:
    """A compiled directory of kernels, and the chips to try it on."""

    worker: Worker
    checker: Worker | None
    """It has a chip for each of `worker`'s, which checks graphs: see `_check.py`."""
    devices: Sequence[int]
    platform: str
    config: Config
    golden: Golden
    program: ChipCallable
    rounds: int
    timeout: float | None
    compares: bool
    profiles: bool
    show: Callable[[str], None]

    def run(self, names: Sequence[str]) -> list[CaseResult]:
        """Each case goes to the next free chip. The golden file's code runs on this thread only."""
        results = [CaseResult(name) for name in names]
        busy: dict[futures.Future[None], int] = {}
        free = list(range(len(self.devices)))[::-1]
        with futures.ThreadPoolExecutor(len(free)) as threads:
            try:
                for number, result in enumerate(results, 1):
                    if not free:
                        for job in futures.wait(busy, return_when=futures.FIRST_COMPLETED).done:
                            job.result()
                            free.append(busy.pop(job))
                    title = f"case {result.name} ({number}/{len(names)})"
                    self.show(f"{title}: making the inputs and the golden")
                    try:
                        case = self.golden.prepare(result.name, compute=self.compares)
                    except Problem as problem:
                        self._fail(result, problem)
                        continue
                    chip = free.pop()
                    busy[threads.submit(self._try, case, chip, result, title)] = chip
                    del case
                for job in busy:
                    job.result()
            except BaseException:
                # The threads are waiting for the chips.
                for worker in filter(None, [self.worker, self.checker]):
                    worker.close(cancel=True)
                raise
        return results

    def _fail(self, result: CaseResult, problem: Problem) -> None:
        result.failure, result.details = problem.why, problem.details
        log.error("%s", f"case {result.name} failed: {problem.why}\n{problem.details}".rstrip())

    def _try(self, case: Case, chip: int, result: CaseResult, title: str) -> None:
        result.device_id = self.devices[chip]
        try:
            self._run_rounds(case, chip, result, title)
        except Problem as problem:
            self._fail(result, problem)
            return
        except MemoryError as error:
            self._fail(result, Problem(f"{self.golden.path}: the tensors are too large: {error}"))
            return
        times = result.seconds
        took = _duration(times[0])
        if len(times) > 1:
            figures = map(_duration, (min(times), statistics.median(times), max(times)))
            took = "{} rounds, minimum {}, median {}, maximum {}".format(len(times), *figures)
        verdict = "passed" if self.compares else "ran, and was not compared,"
        log.info("case %s %s on device %d: %s", result.name, verdict, result.device_id, took)

    def _run_rounds(self, case: Case, chip: int, result: CaseResult, title: str) -> None:
        placement = Placement(self.worker, case.tensors)
        placed, args = placement.tensors, _arguments(placement, case)
        outputs = [it for it in case.tensors if it.name in case.expected]
        report = None
        for round_ in range(1, self.rounds + 1):
            self.show(f"{title}: round {round_}/{self.rounds}")
            for it in outputs:
                placed[it.name].array[...] = it.array
            profile = self.profiles and round_ == 1
            with _own_second() if profile and self.platform != "cpu" else nullcontext():
                started = time.perf_counter()
                error = self._run_once(self.worker, args, chip, self.timeout, profile)
                if error is None:
                    result.seconds.append(time.perf_counter() - started)
            # Before the verdict: whether a race shows in this round is a matter of chance.
            if self.checker and round_ == 1 and not isinstance(error, TaskTimeout):
                self.show(f"{title}: looking for races")
                report = self._check(self.checker, case, chip, result.name, bool(error))
            try:
                if error:
                    raise Problem(self._in_users_words(error, case.tensors))
                if name := placement.overrun():
                    raise Problem(f"there was a write past the end of tensor {name!r}")
                if self.compares:
                    self._compare(case, outputs, placed, report)
            except Problem as problem:
                where = f"in round {round_}, " if round_ > 1 else ""
                raise Problem(where + problem.why, problem.details) from None

    def _run_once(
        self,
        worker: Worker,
        args: ChipStorageTaskArgs,
        chip: int,
        timeout: float | None,
        profile: bool = False,
    ) -> Error | None:
        """Gives the task's failure."""
        config = CallConfig(self.config.block_dim, self.config.aicpu_thread_num, profile)
        limit = math.ceil(timeout * 1000) if timeout else None
        try:
            future = pypto.submit(
                worker, self.program, args, config, worker_index=chip, timeout_ms=limit
            )
        except ValueError as error:
            raise Problem(f"{self.config.path}: {error}") from None
        try:
            future.result()
        except Error as error:
            # Its traceback would keep the tensors in the arena.
            return error.with_traceback(None)
        return None

    def _check(
        self, checker: Worker, case: Case, chip: int, name: str, has_failed: bool
    ) -> Report | None:
        """Raises a race. If the round `has_failed`, its own cause is better than any other."""
        placement = Placement(checker, case.tensors)
        timeout = self.timeout and max(self.timeout * _CHECK_FACTOR, _CHECK_SECONDS)
        error = self._run_once(checker, _arguments(placement, case), chip, timeout)
        report = Report.parse(str(error), self.config.kernels, list(placement.tensors))
        if report and (race := report.race()):
            raise race
        if has_failed:
            return None
        if report is None:
            why = self._in_users_words(error, case.tensors)
            raise Problem(f"the search for races failed: {why}; --skip-race-check leaves it out")
        for warning in report.warnings():
            log.warning("case %s: %s", name, warning)
        return report

    def _in_users_words(self, error: Error | None, tensors: Sequence[Tensor]) -> str:
        """The engine knows kernels and buffers only by their numbers."""

        def kernel(match: re.Match[str]) -> str:
            known = self.config.kernels.get(int(match[1]))
            return (
                f"kernel {known.name!r} ({match[0][7:]}, {known.unit.source})"
                if known
                else match[0]
            )

        def buffer(match: re.Match[str]) -> str:
            names = [repr(it.name) for it in tensors if it.array.nbytes == int(match[1])]
            return f"{match[0]}, the size of {' and '.join(names)}" if names else match[0]

        text = re.sub(r"^task \d+ 'PTO callable' (was lost: )?| \(it returned 1\)$", "", str(error))
        text = re.sub(r"from device_malloc, of (\d+) bytes", buffer, text)
        text = text.replace(
            "the orchestration", f"the orchestration ({self.config.orchestration.source})"
        )
        if "the PTO host runtime" in text:
            text += f"; its kernels are {', '.join(it.name for it in self.config.kernels.values())}"
        return re.sub(r"kernel func_id (\d+)", kernel, text)

    def _compare(
        self, case: Case, outputs: list[Tensor], placed: dict[str, Tensor], report: Report | None
    ) -> None:
        problems = []
        for it in outputs:
            problem = compare(
                placed[it.name],
                case.expected[it.name],
                it,
                rtol=self.golden.rtol,
                atol=self.golden.atol,
                fills_memory=self.platform == "cpu",
                unwritten=report.unwritten(it.name) if report else None,
            )
            problems += [problem] if problem else []
        if problems:
            why = "; and ".join(it.why for it in problems)
            raise Problem(why, "\n".join(it.details for it in problems))
