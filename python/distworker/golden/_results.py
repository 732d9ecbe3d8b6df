"""What a run comes to, and its report for CI."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

log = logging.getLogger("distworker.golden")


class Problem(Exception):
    """A cause in one line, and perhaps more lines about it."""

    def __init__(self, why: str, details: str = "") -> None:
        super().__init__(why)
        self.why, self.details = why, details


@dataclass
class CaseResult:
    """One case of a golden file."""

    name: str
    device_id: int | None = None
    seconds: list[float] = field(default_factory=list)
    """The time of each round that ran: the orchestration, the kernels and the copies."""
    failure: str | None = None
    """The cause, in one line. None if the case has passed."""
    details: str = ""


class RunFailed(AssertionError):
    """A run has failed. Its text is the cause in one line, and then the details."""

    __module__ = "distworker.golden"

    def __init__(self, why: str, details: str = "", results: Sequence[CaseResult] = ()) -> None:
        super().__init__(f"{why}\n{details}".rstrip())
        self.why = why
        self.results = list(results)
        """Every case, those that have passed too. Empty if the run failed before the first."""


def _printable(text: str) -> str:
    """Without the characters that XML cannot hold."""
    return re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def write_junit(path: Path, suite: str, results: Sequence[CaseResult], kind: str) -> None:
    """`kind` is what a failed case counts as: "failure" or "error"."""
    from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

    def add(parent: Element, tag: str, **values: object) -> Element:
        return SubElement(parent, tag, {key: _printable(str(it)) for key, it in values.items()})

    counts = {"failures": 0, "errors": 0, f"{kind}s": sum(bool(it.failure) for it in results)}
    root, seconds = Element("testsuites"), sum(sum(it.seconds) for it in results)
    tests = add(root, "testsuite", name=suite, tests=len(results), time=f"{seconds:.6f}", **counts)
    for it in results:
        test = add(tests, "testcase", classname=suite, name=it.name, time=f"{sum(it.seconds):.6f}")
        if it.failure:
            add(test, kind, message=it.failure).text = _printable(it.details)
    indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
