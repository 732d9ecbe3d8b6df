"""Runs a scenario of traced.c and checks the trace that it writes: check.py PROGRAM CASE."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

SKIPPED = 77
# A nap sleeps for 2000 microseconds. The rest is room for the calibration of the clock.
NAP = 1900
LANES = {"thread 0", "thread 1", "sub worker 0", "sub worker 1", "chip 0 (device 5)"}
PRINTABLE_NAMES = [
    'say "hi"',
    "back\\slash \\N\\",
    "</script>&amp;",
    "naïve 計算",
    '"]; a -> b; {%s}',
]
OTHER_NAMES = ["two\nlines\t\x1b[31m", "x" * 1024]


class Trace:
    """The three files of a trace. Times are exact, in microseconds."""

    def __init__(self, prefix="trace"):
        self.dot = Path(f"{prefix}.dot").read_text("utf-8")
        self.summary = Path(f"{prefix}.txt").read_text("utf-8")
        document = json.loads(Path(f"{prefix}.json").read_text("utf-8"), parse_float=Decimal)
        self.counts = document["otherData"]
        assert self.counts["clamped_runs"] == 0, self.counts
        events = document["traceEvents"]
        rows = (e for e in events if e["ph"] == "M" and e["name"] == "thread_name")
        self.lanes = {row["tid"]: row["args"]["name"] for row in rows}

        self.slices = defaultdict(list)
        starting = defaultdict(set)
        for event in (e for e in events if e["ph"] == "X"):
            event["end"] = event["ts"] + event["dur"]
            event["lane"] = self.lanes[event["tid"]]
            self.slices[event["args"]["task"]].append(event)
            starting[event["tid"], event["ts"]].add(event["args"]["task"])

        tails, heads = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
        assert tails.keys() == heads.keys()
        self.arrows = defaultdict(set)
        for key, tail in tails.items():
            sources, targets = (starting[e["tid"], e["ts"]] for e in (tail, heads[key]))
            assert sources and targets, f"an arrow touches no slice: {tail}"
            self.arrows[tail["cat"]] |= {(a, b) for a in sources for b in targets}

    def only(self, task):
        (event,) = self.slices[task]
        return event

    def children(self, parent):
        found = [
            e for runs in self.slices.values() for e in runs if e["args"].get("parent") == parent
        ]
        return [e["args"]["task"] for e in sorted(found, key=lambda e: e["ts"])]

    def check_chain(self, tasks):
        for before, after in pairwise(tasks):
            assert (before, after) in self.arrows["dep"], (before, after, self.arrows)
            assert f"t{before} -> t{after} " in self.dot, self.dot
            first, second = self.only(before), self.only(after)
            assert first["end"] <= second["ts"], (first, second)

    def check_summary(self, pattern):
        assert re.search(pattern, self.summary, re.MULTILINE), self.summary

    def critical_path(self):
        number, unit = re.search(r"critical path +([\d.]+) (\w+)", self.summary).groups()
        return float(number) * {"ns": 1e-3, "us": 1, "ms": 1e3, "s": 1e6}[unit]


def run(*arguments, **environment):
    """Gives the ids that the scenario printed."""
    inherited = {k: v for k, v in os.environ.items() if k != "DISTWORKER_TRACE"}
    command = [PROGRAM, *arguments]
    return subprocess.check_output(
        command, env=inherited | environment, text=True, timeout=45
    ).split()


def by_call():
    tasks = run("by_call")
    trace = Trace()
    assert set(trace.slices) == set(tasks), trace.slices
    assert LANES <= set(trace.lanes.values()), trace.lanes
    trace.check_chain(tasks)
    assert all(trace.only(task)["args"]["critical"] for task in tasks)
    assert trace.critical_path() >= 3 * NAP, trace.summary
    trace.check_summary(r"^nap +3 ")
    trace.check_summary(r"^sub worker 1 +0 +0 ns +100.0%$")
    trace.check_summary(r" 0 dropped$")


def by_environment():
    os.mkdir("elsewhere")
    run("by_environment")
    run("by_environment", DISTWORKER_TRACE="")
    assert os.listdir() == ["elsewhere"], os.listdir()
    run("by_environment", DISTWORKER_TRACE="my run.1")
    assert not os.listdir("elsewhere")
    for prefix, expected in ("my run.1", ["nap"]), ("my run.1-2", ["empty", "empty"]):
        trace = Trace(prefix)
        assert [trace.only(task)["name"] for task in trace.slices] == expected, trace.slices


def in_a_child():
    run("in_a_child", DISTWORKER_TRACE="run")
    host, second, child = sorted(sorted(n for n in os.listdir() if n.endswith(".json")), key=len)
    assert (host, second) == ("run.json", "run-2.json") and child.startswith("run-dw-sub-0-"), child


def one_clock():
    began = time.monotonic()
    tasks = run("one_clock")
    elapsed = (time.monotonic() - began) * 1e6
    trace = Trace()
    assert len(tasks) == len(trace.slices) == 120
    trace.check_chain(tasks)
    for index, event in enumerate(map(trace.only, tasks)):
        assert event["lane"].startswith(["thread", "sub", "sub", "chip"][index % 4]), event
        assert index % 5 or event["dur"] >= NAP, event
        assert event["end"] <= elapsed, event


def names():
    tasks = run("names", *PRINTABLE_NAMES, *OTHER_NAMES)
    trace = Trace()
    assert [trace.only(task)["name"] for task in tasks] == PRINTABLE_NAMES + OTHER_NAMES
    assert all(name in trace.summary for name in PRINTABLE_NAMES), trace.summary
    assert not re.search("[\t\x1b]|two\n|x{100}", trace.summary + trace.dot)


def rendering():
    if not shutil.which("dot"):
        print("skipped: Graphviz's dot is not installed")
        sys.exit(SKIPPED)
    tasks = run("names", *PRINTABLE_NAMES, *OTHER_NAMES)
    picture = ElementTree.fromstring(
        subprocess.check_output(["dot", "-Tsvg", "trace.dot"], timeout=45)
    )
    assert len(picture.findall(".//*[@class='node']")) == len(tasks)
    assert len(picture.findall(".//*[@class='edge']")) == len(tasks) - 1
    texts = {text.text for text in picture.findall(".//{*}text")}
    assert set(PRINTABLE_NAMES) <= texts, texts


def failures():
    tasks = run("failures")
    trace = Trace()
    statuses = [[e["args"].get("status") for e in trace.slices[task]] for task in tasks]
    assert statuses == [["failed"], ["cancelled"], ["lost"], ["failed"] * 3], statuses
    trace.check_chain(tasks[:2])
    trace.check_summary(r"^tasks +4 \(2 failed, 1 lost, 1 cancelled\)")
    assert all(f"\\n{word}" in trace.dot for word in ("failed", "cancelled", "lost")), trace.dot


def dropped():
    run("dropped")
    trace = Trace()
    kept, lost = trace.counts["events"], trace.counts["dropped_events"]
    assert 94 <= kept == len(trace.slices) <= 100 and kept + lost == 1000, trace.counts
    assert f"{lost} events dropped" in trace.dot
    trace.check_summary(f"{kept} kept, {lost} dropped")


def replay():
    *launches, last = run("replay")
    trace = Trace()
    trace.check_chain([*launches, last])
    for launch in launches:
        assert trace.only(launch)["cat"] == "launch"
        tasks = trace.children(launch)
        assert [trace.only(task)["name"] for task in tasks] == ["nap", "empty"], tasks
        trace.check_chain(tasks)
        assert trace.only(tasks[-1])["end"] <= trace.only(launch)["end"]
    assert trace.critical_path() >= 3 * NAP, trace.summary


def nested():
    parent, successor = run("nested")
    trace = Trace()
    first, second = trace.children(parent)
    assert trace.arrows["nest"] == {(parent, first), (parent, second)}, trace.arrows
    trace.check_chain([first, second])
    trace.check_chain([parent, successor])
    assert trace.only(second)["end"] <= trace.only(successor)["ts"]
    assert trace.critical_path() >= 3 * NAP, trace.summary


def group():
    event, task = run("group")
    trace = Trace()
    assert trace.only(event)["cat"] == "event"
    assert sorted(e["lane"] for e in trace.slices[task]) == ["sub worker 0", "sub worker 1"]
    assert (event, task) in trace.arrows["dep"], trace.arrows
    trace.check_summary(r"^tasks +1 ")
    trace.check_summary(r"^nap +2 ")


def refusals():
    run("refusals")
    assert sorted(os.listdir()) == ["trace.dot", "trace.json", "trace.txt"], os.listdir()
    assert not Trace().slices


if __name__ == "__main__":
    PROGRAM = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        globals()[sys.argv[2]]()
