"""The check of a graph on platform `cpu`: for races, and for reads of memory that nothing wrote.

A chip that is started with `variables()` checks each callable in place of running it, and fails the
task with its report as the text. `src/chip/cpu/check` has the method. This module reads the report
and puts it in the user's words.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._compare import Unwritten
from ._config import Kernel
from ._results import Problem

_INCOMPLETE = {
    "crashes": "the kernels crash when they run one by one",
    "unrepeatable": "the kernels do not give the same result twice",
    "suspects": "many unordered tasks use the same bytes, and only some of the pairs were tried",
}


def variables(rtol: float, atol: float) -> dict[str, str]:
    return {"DISTWORKER_GOLDEN_CHECK": f"{rtol!r} {atol!r}"}


@dataclass(frozen=True)
class Report:
    fields: Mapping[str, Any]
    kernels: Mapping[int, Kernel]
    tensors: Sequence[str]
    """Their names, in the order of the arguments."""

    @classmethod
    def parse(
        cls, failure: str, kernels: Mapping[int, Kernel], tensors: Sequence[str]
    ) -> "Report | None":
        """None if the task has failed for another cause."""
        found = re.search(r"graph check: (\{.*\})", failure)
        return cls(json.loads(found[1]), kernels, tensors) if found else None

    def _task(self, task: Mapping[str, Any]) -> str:
        return f"task {task['id']} (kernel {self.kernels[task['func_id']].name!r})"

    def _buffer(self, buffer: Mapping[str, Any]) -> str:
        copy = "" if buffer["tensor"] is None else f", for {self.tensors[buffer['tensor']]!r}"
        return f"device buffer number {buffer['number']} ({buffer['bytes']} bytes{copy})"

    def _place(self, conflict: Mapping[str, Any]) -> str:
        if conflict["buffer"]:
            return self._buffer(conflict["buffer"])
        if conflict["tensor"] is not None:
            return f"tensor {self.tensors[conflict['tensor']]!r}"
        return "memory outside the device buffers"

    def race(self) -> Problem | None:
        if not (race := self.fields.get("race")):
            return None
        (first, second), conflict = race["tasks"], race["conflict"]
        effect = (
            f"a kernel crashes or hangs if task {second['id']} runs first"
            if race["tensor"] is None
            else f"their order changes {self.tensors[race['tensor']]!r}"
        )
        where = f" on {self._place(conflict)}" if conflict else ""
        why = (
            f"a race{where}: {self._task(first)} and {self._task(second)} have no path between "
            f"them, and {effect}"
        )
        lines = []
        if conflict:
            for task, verb in [
                (conflict["writer"], "writes"),
                (conflict["other"], "writes" if conflict["both_write"] else "reads"),
            ]:
                how = "" if task["argument"] is None else f", through args[{task['argument']}]"
                lines.append(f"{self._task(task)} {verb} byte {conflict['byte']} of it{how}")
        else:
            lines.append("they share no device buffer, so look for a static or global variable")
        lines.append(
            "order them with add_successor; tasks count from 0 in the order of add_task, and "
            "buffers in that of device_malloc"
        )
        return Problem(why, "\n".join(f"  {line}" for line in lines))

    def warnings(self) -> list[str]:
        found = []
        if conflict := self.fields.get("updates"):
            found.append(
                f"{self._task(conflict['writer'])} and {self._task(conflict['other'])} have no path "
                f"between them, and both update {self._place(conflict)}; either order gives the "
                "same result, but they may run at once, which is right only if the updates are atomic"
            )
        if cause := self.fields.get("incomplete"):
            found.append(f"the search for races is incomplete: {_INCOMPLETE[cause]}")
        return found

    def unwritten(self, name: str) -> Unwritten | None:
        for it in self.fields.get("unwritten", ()):
            if self.tensors[it["tensor"]] == name:
                source = it.get("depends_on")
                return Unwritten(it["count"], source and self._buffer(source))
        return None
