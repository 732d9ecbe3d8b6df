"""Runs the programs in turn and takes medians."""

import math
import os
import signal
import statistics
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

Key = TypeVar("Key")
TIME_LIMIT_S = 120
# These would change what is measured. OpenBLAS's variables are left alone, and recorded.
CLEARED_VARIABLES = ("OMP_", "GOMP_", "KMP_", "STARPU_", "DISTWORKER_")


class BenchError(Exception):
    """A program is missing, hung, failed or gave a wrong result."""


@dataclass(frozen=True)
class Command:
    """One run of a program. Of two equal options, the later counts."""

    program: str
    words: tuple[str, ...]
    environment: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()

    def plus(self, **options: float) -> "Command":
        words = tuple(f"{key}={value}" for key, value in options.items())
        return replace(self, words=self.words + words)

    def __str__(self) -> str:
        return " ".join((*self.environment, *self.launcher, f"{self.program}_bench", *self.words))


def command(program: str, *words: str, **options: float) -> Command:
    return Command(program, words).plus(**options)


@dataclass
class Result:
    """The figures that each round of one command printed."""

    command: Command
    rounds: list[dict[str, float]] = field(default_factory=list)

    def all(self, figure: str) -> list[float]:
        return [figures[figure] for figures in self.rounds]

    def __getitem__(self, figure: str) -> float:
        return statistics.median(self.all(figure))

    @property
    def ns(self) -> float:
        return self["ns_per_task"]


class Race(Generic[Key]):
    """Entries to compare, each with one command or several to choose from.

    A command of one of the `rivals` sits out while its best time is `hopeless` times their best
    median, since no target will be set against it. On one round's evidence, it takes the square.
    """

    def __init__(
        self,
        entries: Mapping[Key, Sequence[Command]],
        rivals: Collection[Key] = (),
        hopeless: float = math.inf,
    ) -> None:
        self._results = {key: [Result(each) for each in some] for key, some in entries.items()}
        self._order = [(key in rivals, r) for key, some in self._results.items() for r in some]
        self._hopeless = hopeless

    def next_round(self) -> list[Result]:
        best = min((r.ns for rival, r in self._order if rival and r.rounds), default=math.inf)

        def has_a_chance(result: Result) -> bool:
            factor = self._hopeless ** (2 if len(result.rounds) == 1 else 1)
            return min(result.all("ns_per_task"), default=0) <= factor * best

        # Nobody always runs in the wake of the same neighbour.
        self._order.reverse()
        return [result for rival, result in self._order if not rival or has_a_chance(result)]

    def best(self) -> dict[Key, Result]:
        """Each entry's command with the best median."""
        return {
            key: min(found, key=lambda result: result.ns) if len(found) > 1 else found[0]
            for key, found in self._results.items()
        }


class Runner:
    def __init__(self, programs: Path, *, quick: bool, verbose: bool) -> None:
        self.programs = programs
        self.quick = quick
        self.verbose = verbose
        self.all_cpus = sorted(os.sched_getaffinity(0))
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(CLEARED_VARIABLES)
        }
        # StarPU measures the bus at its first start, and keeps the figures here.
        self._environment["STARPU_HOME"] = str(programs)
        if (programs / "lib").is_dir():
            self._environment["LD_LIBRARY_PATH"] = str(programs / "lib")
        self._trials: dict[Command, float] = {}

    @property
    def cores(self) -> int:
        return len(os.sched_getaffinity(0))

    @contextmanager
    def on_cores(self, count: int) -> Iterator[None]:
        """Every program that starts meanwhile has the same `count` CPUs."""
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.all_cpus[:count])
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)

    def run(self, command: Command) -> dict[str, float]:
        program = self.programs / f"{command.program}_bench"
        if not program.exists():
            raise BenchError(f"{program} was not built: its runtime is not installed")
        settings = dict(setting.split("=", 1) for setting in command.environment)
        with subprocess.Popen(
            [*command.launcher, program, *command.words],
            env=self._environment | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                out, errors = process.communicate(timeout=TIME_LIMIT_S)
            except subprocess.TimeoutExpired:
                # A launcher that is killed cannot end its ranks.
                process.send_signal(signal.SIGTERM if command.launcher else signal.SIGKILL)
                raise BenchError(f"{command}: no result after {TIME_LIMIT_S} s") from None
        if process.returncode < 0:
            errors += f" {signal.Signals(-process.returncode).name}"
        if process.returncode:
            raise BenchError(f"{command}: {errors.strip()}\n{out}")
        if self.verbose:
            print(f"{command}: {' '.join(out.split())}", flush=True)
        return {name: float(value) for name, value in map(str.split, out.splitlines())}

    def shortlist(
        self, candidates: Sequence[Command], keep: int, passes: int, trial: Mapping[str, float]
    ) -> list[Command]:
        """The `keep` fastest, each judged by its best time with the options `trial`."""
        trials = {candidate: candidate.plus(**trial) for candidate in candidates}
        untried = [trial for trial in trials.values() if trial not in self._trials]
        for each in untried * (1 if self.quick else passes):
            time = self.run(each)["ns_per_task"]
            self._trials[each] = min(time, self._trials.get(each, math.inf))
        ranked = sorted(candidates, key=lambda candidate: self._trials[trials[candidate]])
        return ranked[: 1 if self.quick else keep]

    def interleave_all(self, races: Sequence[Race[Key]], rounds: int) -> list[dict[Key, Result]]:
        """Each round goes through all the races, so a passing disturbance spoils no one median."""
        for _ in range(min(rounds, 2) if self.quick else rounds):
            for race in races:
                for result in race.next_round():
                    result.rounds.append(self.run(result.command))
        return [race.best() for race in races]

    def interleave(
        self, entries: Mapping[Key, Sequence[Command]], rounds: int
    ) -> dict[Key, Result]:
        return self.interleave_all([Race(entries)], rounds)[0]

    def repeat(self, command: Command, rounds: int) -> Result:
        return self.interleave({command: [command]}, rounds)[command]
