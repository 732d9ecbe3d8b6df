"""Compiling: the cache, the compiler's errors, PTO-ISA, and the PTO platforms on a stand-in PyPTO."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from distworker.golden import _cache
from golden_fixtures import SOURCES, command, plain_machine, project  # noqa: F401

# ruff: noqa: F811 - the fixtures

OWN_KERNEL = "KERNELS[0]['source'] = 'own.cpp'"


@pytest.fixture
def compiled(project, caplog):
    """Runs the project, and gives the number of sources that were compiled."""
    caplog.set_level(logging.INFO)

    def run(*arguments, **options):
        project.run(*arguments, **options)
        return int(re.findall(r"compiling (\d+) of", caplog.text)[-1])

    return run


def own_kernel(project, first_lines):
    (project.kernels / "own.cpp").write_text(f'{first_lines}\n#include "{SOURCES}/kernel.cpp"\n')


def test_the_cache_follows_the_content_of_headers(project, compiled):
    header = project.kernels / "a $#é" / "inner.h"
    header.parent.mkdir()
    header.write_text("#define A 1")
    own_kernel(project, '#include "a $#é/inner.h"\nstatic_assert(A == 1, "not one");')
    assert compiled(config=OWN_KERNEL) >= 1
    header.touch()
    assert compiled(config=OWN_KERNEL) == 0
    stamp = header.stat()
    header.write_text("#define A 2")
    os.utime(header, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    failure = project.fail(config=OWN_KERNEL)
    assert re.search("own.cpp did not compile: error: static.* not one", failure.why)
    assert "own.cpp:2:" in str(failure)
    header.write_text("#define A 1")
    assert compiled(config=OWN_KERNEL) == 0
    assert (
        "not the macros"
        in project.fail(config=f"{OWN_KERNEL}; KERNELS[0]['core_type'] = 'aic'").why
    )


def test_a_damaged_full_or_unwritable_cache_only_costs_time(
    compiled, monkeypatch, tmp_path, caplog
):
    cache = tmp_path / "cache"
    monkeypatch.setenv("DISTWORKER_CACHE", str(cache))
    assert compiled() == 2
    first, second = cache.iterdir()
    first.write_bytes(first.read_bytes()[:-1])
    monkeypatch.setattr(_cache, "MOST_BYTES", first.stat().st_size + 100)
    assert compiled() == 1 and not second.exists()
    monkeypatch.setenv("DISTWORKER_CACHE", str(first))
    assert compiled() == 2 and caplog.text.count("compiles are not cached") == 1


def program(path, text):
    path.write_text(textwrap.dedent(text).lstrip())
    path.chmod(0o755)
    return str(path)


def test_compiles_run_together(project, monkeypatch, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two CPUs")
    meet = f"""
        #!/bin/sh
        case "$*" in *-shared*)
            mktemp {tmp_path}/came.XXXXXX
            until [ "$(ls {tmp_path}/came.* | wc -l)" = 2 ]; do sleep 0.01; done
        esac
        exec c++ "$@"
    """
    monkeypatch.setenv("CXX", program(tmp_path / "my c++", meet))
    project.run()


def test_without_a_compiler(project, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    assert "CXX is 'absent++', which was not found" in project.fail().why


def test_pto_isa_is_the_users_and_its_commit_is_checked(project, monkeypatch, tmp_path):
    own_kernel(project, "#include <pto/pto-inst.hpp>")
    assert (
        "needs PTO-ISA, which was not found; set PTO_ISA_ROOT"
        in project.fail(config=OWN_KERNEL).why
    )
    assert "no PTO-ISA to check" in project.fail(pto_isa_commit="abc").why
    isa = tmp_path / "isa"
    (isa / "include/pto").mkdir(parents=True)
    (isa / "include/pto/pto-inst.hpp").touch()
    monkeypatch.setenv("PTO_ISA_ROOT", "isa")
    assert "git cannot tell" in project.fail(pto_isa_commit="abc").why
    git = ["git", "-C", isa, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in ["init"], *[["commit", "--allow-empty", "--no-gpg-sign", "-m", it] for it in "ab"]:
        subprocess.run([*git, *step], check=True, capture_output=True)
    head, former = subprocess.check_output([*git, "log", "--format=%h"], text=True).split()
    project.run(config=OWN_KERNEL, pto_isa_commit=head)
    assert re.search(
        f"is at commit {head}.*, not {former}", project.fail(pto_isa_commit=former).why
    )


# Written from the interface alone. Its "binary" is one byte, which the host runtime reports.
PYPTO = {
    "python/kernel_compiler.py": """
        import subprocess
        class KernelCompiler:
            def __init__(self, platform):
                self.platform = platform
            def compile_orchestration(self, runtime, source):
                subprocess.run(["c++", "-E", "-xc++", "/dev/null"], check=True)
                return b"main"
            def compile_incore(self, source, core_type, pto_isa_root, extra_include_dirs):
                assert [it.rpartition("/")[2] for it in extra_include_dirs] == ["own", "task_interface"]
                if core_type == "aic":
                    raise RuntimeError("own.cpp:1:1: error: no cube")
                subprocess.run(["c++", "-E", "-D__CPU_SIM", "-D__DAV_VEC__", "-DPTO_CPU_MAX_THREADS", source], check=True)
                return bytes([9])
    """,
    "python/elf_parser.py": "def extract_text_section(binary): return bytes([binary[0] + 1])",
    "examples/scripts/runtime_builder.py": """
        class RuntimeBuilder:
            def __init__(self, platform):
                self.platform = platform
            def get_binaries(self, runtime, build=False):
                print("build", self.platform, runtime, build, file=open("asked", "a"))
    """,
    "examples/scripts/code_runner.py": """
        import task_interface
        def _ensure_pto_isa_root(verbose, commit, clone_protocol):
            print("clone", clone_protocol, file=open("asked", "a"))
            return "somewhere"
    """,
    "golden/shared_golden.py": "BLOCKS = 6",
    "src/a2a3/runtime/host_build_graph/build_config.py": "BUILD_CONFIG = {'aicore': {'include_dirs': ['own']}}",
    "build/lib/a2a3/sim/host_build_graph/libaicpu_kernel.so": "aicpu",
    "build/lib/a2a3/sim/host_build_graph/libaicore_kernel.so": "aicore",
    "build/lib/a2a3/onboard/host_build_graph/libaicpu_kernel.so": "aicpu",
    "build/lib/a2a3/onboard/host_build_graph/aicore_kernel.o": "aicore",
}


@pytest.fixture
def root(tmp_path):
    """A PyPTO around the project, with the host runtime of tests/pto."""
    for name, text in PYPTO.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    source, built = (
        Path(__file__).parents[1] / "pto/fixtures/host_runtime.c",
        tmp_path / "build/lib/a2a3",
    )
    context, host = built / "sim/libcpu_sim_context.so", "host_build_graph/libhost_runtime.so"
    for output, extra in (context, "-DSIM_CONTEXT"), (built / "sim" / host, context):
        subprocess.run(["cc", "-shared", "-fPIC", source, extra, "-o", output], check=True)
    shutil.copy(built / "sim" / host, built / "onboard" / host)
    return tmp_path


def reports(device, is_profiled, binary):
    """A golden file for what that runtime says it was given, less its process id."""
    return f"""
        from shared_golden import BLOCKS
        RTOL = ATOL = 0
        def generate_inputs(params):
            report = np.zeros(8, "int64")
            return [("whole", report), ("total", report[:4]), ("binary", report[7:])]
        __outputs__ = ["total", "binary"]
        def compute_golden(tensors, params):
            tensors["total"][:], tensors["binary"][:] = [{device}, BLOCKS, 2, {is_profiled}], {binary}
    """


LAUNCH = "RUNTIME_CONFIG = {'block_dim': 6, 'aicpu_thread_num': 2}"


def test_a_simulator_goes_through_the_users_pypto(project, root, compiled):
    options = {"platform": "a2a3sim", "device_ids": [5]}
    assert compiled(reports(5, 0, 9), LAUNCH, **options) == 2 and not Path("asked").exists()
    assert compiled(reports(5, 0, 9), LAUNCH, **options) == 0
    (root / "python/elf_parser.py").write_text("")
    assert compiled(reports(5, 0, 9), LAUNCH, **options) == 2
    failure = project.fail(config="KERNELS[0]['core_type'] = 'aic'", **options)
    assert failure.why.endswith("kernel.cpp did not compile: error: no cube")
    assert (
        "kernel_config.py: `block_dim` is 4"
        in project.fail(config="RUNTIME_CONFIG = {'block_dim': 4}", **options).why
    )
    assert "107" in project.fail(platform="a2a3sim", device_ids=[13]).why
    assert "build/lib/a5/sim" in project.fail(platform="a5sim").why


def test_a_runtime_that_has_profiled_is_not_used_again(project, root):
    # The seventh word of its report counts its runs.
    lines = reports(0, 0, 9).replace("report[:4]", "report[6:7]").replace("[0, BLOCKS, 2, 0]", "1")
    assert "in round 2, output 'total'" in project.fail(lines, platform="a2a3sim", rounds=2).why
    project.run(lines, platform="a2a3sim", rounds=2, enable_profiling=True)


def test_a_pto_platform_without_pypto(project):
    assert "set --pto-root or DISTWORKER_PTO_ROOT" in project.fail(platform="a5sim").why


def test_build_and_clone_protocol_are_passed_on(project, root):
    project.write(reports(0, 0, 9), LAUNCH)
    command(*project.arguments("-p", "a2a3sim", "--build", "--clone-protocol", "https"))
    assert Path("asked").read_text() == "clone https\nbuild a2a3sim host_build_graph True\n"


def test_hardware_is_the_default_beside_cann_and_its_log_is_named(project, root, monkeypatch):
    logs = root / "work/log/debug/device-2"
    logs.mkdir(parents=True)
    (logs / "old.log").touch()
    (root / "outputs").mkdir()
    monkeypatch.setenv("ASCEND_HOME_PATH", str(root))
    monkeypatch.setenv("ASCEND_WORK_PATH", str(root / "work"))
    # The runtime writes neither file, so the golden file stands in.
    writes = f"""
        def compute_golden(*arguments, original=compute_golden):
            original(*arguments)
            open({str(logs / "new.log")!r}, "w").close()
            for stamp, text in ("1", '{{"tasks": []}}'), ("2", "damaged"):
                with open(f"outputs/perf_swimlane_{{stamp}}.json", "w") as file: file.write(text)
    """
    project.write(reports(2, 1, 10) + writes, LAUNCH)
    errors = command(*project.arguments("-d", "2", "--enable-profiling")).stderr
    assert "[INFO] platform a2a3: CANN is installed" in errors and f"log: {logs}/new.log" in errors
    assert re.search(r"\[WARNING\] .*_2.json could not be converted", errors)
    merged = json.loads(Path("outputs/merged_swimlane_1.json").read_text())
    assert merged["otherData"]["device_logs"] == [str(logs / "new.log")]


def test_info_knows_which_platforms_work(root, monkeypatch):
    program(root / "g++-15", f"#!{sys.executable}")
    monkeypatch.setenv("PATH", f"{root}:{os.environ['PATH']}")
    text = command("info", "--pto-root", root).stdout
    assert re.search(r"a2a3 +does not work: CANN is not installed", text)
    assert re.search(r"a2a3sim +works: host_build_graph\n", text)
    assert re.search(r"a5sim +does not work: .*a5/sim/host_build_graph/libhost_runtime.so", text)
