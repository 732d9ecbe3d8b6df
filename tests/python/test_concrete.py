"""distworker.concrete, and real circuits on libdistworker_dfr.so. tests/dfr tests its ABI."""

import json
import os
import subprocess
import sys
from pathlib import Path

import distworker.concrete
import pytest

HERE = Path(__file__).parent


def python(code, **environment):
    command = [sys.executable, "-c", f"import ctypes, os, distworker.concrete as dc\n{code}"]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )


@pytest.fixture
def impostor(tmp_path):
    """A library with the name and one symbol of Concrete's runtime, and a circuit that needs it."""
    runtime, circuit = tmp_path / "libConcretelangRuntime-0123.so", tmp_path / "circuit.so"
    sources = {
        runtime: "void _dfr_start(void) {} long _dfr_debug_get_node_id(void) { return 9; }",
        circuit: "long _dfr_debug_get_node_id(void); long run(void) { return _dfr_debug_get_node_id(); }",
    }
    for library, source in sources.items():
        needs = [runtime] if library == circuit else []
        command = ["cc", "-shared", "-fPIC", "-o", library, "-xc", "-", "-xnone", *needs]
        subprocess.run(command, input=source, text=True, check=True)
    return f"ctypes.CDLL({str(circuit)!r})"


def test_install_goes_in_front_of_concrete(impostor):
    assert python(f"print({impostor}.run())").stdout == "9\n"
    code = f"dc.install(); circuit = {impostor}; dc.install(); print(circuit.run())"
    assert python(code).stdout == "0\n"


def test_install_agrees_with_a_preload(impostor):
    code = f"circuit = {impostor}; dc.install(); print(circuit.run())"
    assert python(code, LD_PRELOAD=str(distworker.concrete.LIBRARY)).stdout == "0\n"


def test_a_late_install_says_so(impostor):
    done = python(f"{impostor}; dc.install()")
    assert "RuntimeError: too late" in done.stderr
    assert "before importing concrete" in done.stderr


@pytest.fixture(scope="module")
def concrete(tmp_path_factory):
    """Runs the Python of Concrete's environment, with the installed distworker on its path."""
    if os.uname().machine != "x86_64" or sys.version_info >= (3, 13):
        pytest.skip("concrete-python 2.11.0 has Linux wheels for x86-64, up to Python 3.12")
    installer = HERE.parent / "dfr" / "concrete-environment"
    program = subprocess.run([installer], stdout=subprocess.PIPE, text=True, check=True).stdout
    path = tmp_path_factory.mktemp("path")
    (path / "distworker").symlink_to(Path(distworker.__file__).parent)

    def run(*arguments, **environment):
        environment = os.environ | {"PYTHONPATH": str(path)} | environment
        command = [program.strip(), "-Wignore", *arguments]
        return subprocess.run(
            command, env=environment, cwd=path, capture_output=True, text=True, check=False
        )

    return run


@pytest.mark.full
@pytest.mark.parametrize("circuit", ["scalar", "tensor", "wide"])
def test_real_circuits(concrete, circuit, tmp_path):
    environment = {"DISTWORKER_TRACE": str(tmp_path / "trace")}
    if circuit == "wide":
        environment["LD_PRELOAD"] = str(distworker.concrete.LIBRARY)
    done = concrete(HERE / "concrete_circuits.py", circuit, **environment)
    assert done.returncode == 7, done.stdout + done.stderr
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["name"] for event in events if event["ph"] == "X"}
    assert len(names) > 1
    assert all("_dfr_DFT_work_function" in name for name in names)


@pytest.mark.full
def test_install_after_the_real_import(concrete):
    done = concrete("-c", "import concrete.fhe, distworker.concrete as dc; dc.install()")
    assert done.returncode == 1
    assert "RuntimeError: too late" in done.stderr
