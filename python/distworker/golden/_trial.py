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
from .._errors import Error
from .._worker import Worker
from ..pypto.task_interface import (
    CallConfig,
    ChipCallable,
    ChipStorageTaskArgs,
    ContinuousTensor,
)
from ._compare import compare
from ._config import Config
from ._golden import Case, Golden
from ._results import CaseResult, Problem, log
from ._tensors import Placement, Tensor

_profiling = threading.Lock()


@contextmanager
def _own_second() -> Iterator[None]:
    """A PTO runtime names a profile after the second, and would overwrite another case's."""
    with _profiling:
        yield
        time.sleep(1.01 - time.time() % 1)


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3f} ms" if seconds < 1 else f"{seconds:.3f} s"


@dataclass
class Trial:
    """A compiled directory of kernels, and the chips to try it on."""

    worker: Worker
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
                self.worker.close(cancel=True)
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
        placement, args = Placement(self.worker, case.tensors), ChipStorageTaskArgs()
        placed = placement.tensors
        for it in placed.values():
            args.add_tensor(ContinuousTensor.make(it.array.ctypes.data, it.array.shape, it.dtype))
        for scalar in case.scalars:
            args.add_scalar(scalar)
        outputs = [it for it in case.tensors if it.name in case.expected]
        for round_ in range(1, self.rounds + 1):
            self.show(f"{title}: round {round_}/{self.rounds}")
            for it in outputs:
                placed[it.name].array[...] = it.array
            profile = self.profiles and round_ == 1
            try:
                with _own_second() if profile and self.platform != "cpu" else nullcontext():
                    started = time.perf_counter()
                    self._run_once(args, chip, profile, case.tensors)
                    result.seconds.append(time.perf_counter() - started)
                if name := placement.overrun():
                    raise Problem(f"there was a write past the end of tensor {name!r}")
                if self.compares:
                    self._compare(case, outputs, placed)
            except Problem as problem:
                where = f"in round {round_}, " if round_ > 1 else ""
                raise Problem(where + problem.why, problem.details) from None

    def _run_once(
        self, args: ChipStorageTaskArgs, chip: int, profile: bool, tensors: Sequence[Tensor]
    ) -> None:
        config = CallConfig(self.config.block_dim, self.config.aicpu_thread_num, profile)
        limit = math.ceil(self.timeout * 1000) if self.timeout else None
        try:
            future = pypto.submit(
                self.worker, self.program, args, config, worker_index=chip, timeout_ms=limit
            )
        except ValueError as error:
            raise Problem(f"{self.config.path}: {error}") from None
        try:
            future.result()
        except Error as error:
            raise Problem(self._in_users_words(error, tensors)) from None

    def _in_users_words(self, error: BaseException, tensors: Sequence[Tensor]) -> str:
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

    def _compare(self, case: Case, outputs: list[Tensor], placed: dict[str, Tensor]) -> None:
        problems = []
        for it in outputs:
            problem = compare(
                placed[it.name],
                case.expected[it.name],
                it,
                rtol=self.golden.rtol,
                atol=self.golden.atol,
                fills_memory=self.platform == "cpu",
            )
            problems += [problem] if problem else []
        if problems:
            why = "; and ".join(it.why for it in problems)
            raise Problem(why, "\n".join(it.details for it in problems))
