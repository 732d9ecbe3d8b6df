"""What a profiled run leaves: the chip's times, a swimlane chart, and the device's log."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._results import log

_LOG_WAIT_SECONDS = 15


def _log_directory(device: int) -> Path:
    work = os.environ.get("ASCEND_WORK_PATH")
    is_used = work and os.path.isdir(os.path.expanduser(f"{work}/log/debug"))
    return Path(os.path.expanduser(f"{work if is_used else '~/ascend'}/log/debug/device-{device}"))


def _events(tasks: list[dict[str, Any]], names: Mapping[int, str]) -> list[dict[str, Any]]:
    """In Chrome's trace format."""

    def core(task: dict[str, Any]) -> tuple[str, int]:
        return task["core_type"].upper(), task["core_id"]

    def at(task: dict[str, Any], time: float, **fields: object) -> dict[str, Any]:
        return {"pid": 1, "tid": lanes[core(task)], "ts": time, **fields}

    lanes = {it: lane for lane, it in enumerate(sorted(set(map(core, tasks))), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "tid": lane, "name": "thread_name", "args": {"name": f"{kind}_{id}"}}
        for (kind, id), lane in lanes.items()
    ]
    # A task of several blocks has a record for each.
    earliest = {it["task_id"]: it for it in sorted(tasks, key=lambda it: -it["start_time_us"])}
    for task in tasks:
        name = names.get(task["func_id"], f"func_{task['func_id']}")
        start, duration = task["start_time_us"], task["duration_us"]
        title = f"{name}(t{task['task_id']})"
        events.append(at(task, start, ph="X", cat="kernel", name=title, dur=duration, args=task))
        for later in filter(None, map(earliest.get, task["fanout"])):
            flow = {"cat": "flow", "name": "dependency", "id": len(events)}
            # An arrow belongs to the slice that holds its time.
            events.append(at(task, start + max(duration - 0.001, 0), ph="s", **flow))
            events.append(at(later, later["start_time_us"], ph="f", bp="e", **flow))
    return events


class Profile:
    """Notes the files that exist, to know those of the run."""

    def __init__(self, hardware_devices: Iterable[int]) -> None:
        self._outputs = Path("outputs").absolute()
        self._before = self._swimlanes()
        self._logs = {it: set(it.glob("*.log")) for it in map(_log_directory, hardware_devices)}

    def _swimlanes(self) -> set[tuple[Path, int]]:
        return {(it, it.stat().st_mtime_ns) for it in self._outputs.glob("perf_swimlane_*.json")}

    def _device_logs(self) -> list[str]:
        """CANN writes them some time after the run."""
        found, deadline = [], time.monotonic() + _LOG_WAIT_SECONDS
        for directory, before in self._logs.items():
            while (
                not (new := set(directory.glob("*.log")) - before) and time.monotonic() < deadline
            ):
                time.sleep(0.1)
            if new:
                found.append(str(max(new, key=os.path.getmtime)))
                log.info("device log: %s", found[-1])
            else:
                log.warning("no new device log has appeared in %s", directory)
        return found

    def finish(self, names: Mapping[int, str]) -> None:
        """Charts each new file. `names` are the kernels', by `func_id`. A failure only warns."""
        other = {"device_logs": self._device_logs()}
        new = sorted(path for path, _ in self._swimlanes() - self._before)
        if not new:
            log.warning("the chip has written no profile in %s", self._outputs)
        for path in new:
            merged = path.with_name(path.name.replace("perf_", "merged_", 1))
            try:
                events = _events(json.loads(path.read_bytes())["tasks"], names)
                merged.write_text(json.dumps({"traceEvents": events, "otherData": other}))
                log.info("swimlanes, for Perfetto: %s", merged)
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                log.warning("%s could not be converted: %r", path, error)
