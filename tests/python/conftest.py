"""Fixtures for the tests of Worker and Executor."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest
from distworker import Worker


@pytest.fixture
def w():
    with Worker(num_sub_workers=2, num_threads=2) as worker:
        yield worker


@pytest.fixture
def with_torch(monkeypatch):
    """The programs that the test starts can import torch, which is a large download."""
    installer = Path(__file__).with_name("torch-environment")
    packages = subprocess.run([installer], stdout=subprocess.PIPE, text=True, check=True).stdout
    monkeypatch.setenv("PYTHONPATH", packages.strip())


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def processes_of(session):
    """The living processes of a session."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session = path.read_text().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                found.append(int(path.parent.name))
    return found


class Script:
    """A Python program in a session of its own."""

    def __init__(self, directory, text, python):
        path = directory / "script.py"
        path.write_text(textwrap.dedent(text))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
        self.process = subprocess.Popen(
            [python, path],
            cwd=directory,
            env=environment,
            start_new_session=True,
            # A shell starts its background jobs with this ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
            **pipes,
        )

    def finish(self, status=0, seconds=50):
        """Its output, once it has ended with `status` and left no process."""
        output, self.errors = self.process.communicate(timeout=seconds)
        assert self.process.returncode == status, self.errors
        assert status != 0 or self.errors == ""
        eventually(lambda: not processes_of(self.process.pid))
        return output

    def interrupt(self):
        """Presses Ctrl-C once it has printed a line."""
        assert self.process.stdout.readline() == "ready\n", self.process.stderr.read()
        time.sleep(0.1)
        os.killpg(self.process.pid, signal.SIGINT)


@pytest.fixture
def script(tmp_path):
    started = []

    def start(text, python=sys.executable):
        started.append(Script(tmp_path, text, python))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()
