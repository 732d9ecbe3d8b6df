"""The package holds the whole installed tree, and loads the engine from it."""

import ctypes
import subprocess
from pathlib import Path

import distworker
from distworker import _tree

CHECKOUT = Path(__file__).parents[2]


def test_the_version_is_the_crates():
    assert f'version = "{distworker.__version__}"' in (CHECKOUT / "Cargo.toml").read_text()


def test_one_engine_is_loaded():
    ctypes.CDLL(_tree.LIBRARY)
    lines = Path("/proc/self/maps").read_text().splitlines()
    engines = {line.split(maxsplit=5)[-1] for line in lines if "libdistworker.so" in line}
    assert engines == {str(_tree.LIBRARY.resolve())}


def test_a_c_program_builds_against_the_package(tmp_path):
    lib, program = _tree.PREFIX / "lib", tmp_path / "hello"
    flags = [f"-I{_tree.PREFIX}/include", f"-L{lib}", f"-Wl,-rpath,{lib}", "-ldistworker"]
    subprocess.run(["cc", CHECKOUT / "c_examples/hello.c", "-o", program, *flags], check=True)
    assert subprocess.run([program], check=True, capture_output=True).stdout


def test_the_c_api_takes_a_workers_handle():
    with distworker.Worker(num_sub_workers=1) as w:
        pid = ctypes.c_int32()
        handle = ctypes.c_void_p(w._handle)
        assert (
            ctypes.CDLL(_tree.LIBRARY).dist_worker_child_pid(handle, 1, 0, ctypes.byref(pid)) == 0
        )
        assert Path(f"/proc/{pid.value}/comm").read_text() == "dw-sub-0\n"
