"""What the tests of the golden runner share: a project whose kernel does as it is told."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from distworker import golden

SOURCES = Path(__file__).with_name("golden_sources")
COMMAND = [sys.executable, "-m", "distworker"]

CONFIG = f"""
ORCHESTRATION = {{"source": {str(SOURCES / "orchestration.cpp")!r}, "function_name": "main_graph"}}
KERNELS = [{{"func_id": 3, "name": "obey", "source": {str(SOURCES / "kernel.cpp")!r}, "core_type": "aiv"}}]
"""
# The kernel copies `given` to `total`, unless a case has another order.
GOLDEN = """
import ctypes, sys
import numpy as np
(COPY, HALF, NOTHING, CRASH, LOOP, OVERRUN, OVERRUN_FAR, OVERRUN_HOST, REFUSE, FORGET, INCREMENT,
 ENVIRONMENT) = map(ctypes.c_int64, range(1000, 1012))
__outputs__ = ["total"]
given, wanted = np.arange(1, 31, dtype="float32"), None
def generate_inputs(params):
    return [("given", given), ("total", given * 0), ("order", params.get("order", COPY))]
def compute_golden(tensors, params):
    tensors["total"][...] = tensors["given"] if wanted is None else wanted
"""


class Project:
    """The lines that a test gives are added to the files above."""

    def __init__(self, directory):
        self.kernels, self.golden = directory / "kernels", directory / "golden.py"
        self.kernels.mkdir(parents=True)
        self.write()

    def write(self, lines="", config=""):
        self.golden.write_text(GOLDEN + textwrap.dedent(lines))
        (self.kernels / "kernel_config.py").write_text(CONFIG + textwrap.dedent(config))

    def run(self, lines="", config="", **options):
        self.write(lines, config)
        return golden.run(self.kernels, self.golden, **{"platform": "cpu", **options})

    def fail(self, lines="", config="", **options):
        with pytest.raises(golden.RunFailed) as caught:
            self.run(lines, config, **options)
        assert "\n" not in caught.value.why
        return caught.value

    def arguments(self, *more):
        return ["run", "-k", self.kernels, "-g", self.golden, *more]


def command(*arguments, status=0):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path, tmp_path_factory):
    for name in "ASCEND_HOME_PATH", "DISTWORKER_PTO_ROOT", "PTO_ISA_ROOT", "PTO_LOG_LEVEL":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DISTWORKER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "mon été")
