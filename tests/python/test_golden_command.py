"""The command `distworker`: the examples, the log, the exit codes and the files that it writes."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import distworker
import pytest
from conftest import eventually, processes_of
from golden_fixtures import COMMAND, command, plain_machine, project  # noqa: F401

# ruff: noqa: F811 - the fixtures


@pytest.mark.parametrize(("example", "cases"), [("vector", 2), ("matmul", 2), ("attention", 4)])
def test_each_example_passes_as_new_writes_it(example, cases):
    words = shlex.split(command("new", "l'été 1", "--example", example).stdout.splitlines()[-1])
    lines = command(*words[1:], "--all", "-d", "0-1").stderr.splitlines()
    assert (
        lines[0] == "[INFO] platform cpu: CANN is not installed"
        and lines[-1] == "[INFO] TEST PASSED"
    )
    assert sum(" passed on device " in line for line in lines) == cases


def test_new_overwrites_nothing():
    Path("golden.py").write_text("mine")
    assert "golden.py exists already" in command("new", ".", status=1).stderr
    assert os.listdir() == ["golden.py"] and Path("golden.py").read_text() == "mine"


def test_files_as_windows_saves_them_and_a_profile():
    command("new", "à b")
    for path in filter(Path.is_file, Path("à b").rglob("*")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    os.chdir("à b/kernels")
    errors = command("run", "-k", ".", "-g", "../golden.py", "--enable-profiling", "-n", "3").stderr
    times = re.search(r"3 rounds, minimum (\S+) m?s, median (\S+) m?s, maximum (\S+) m?s", errors)
    assert times and not list(Path("..").rglob("__pycache__"))

    merged, raw = sorted(Path("outputs").iterdir())
    assert re.fullmatch(r"perf_swimlane_\d{8}_\d{6}\.json", raw.name)
    assert merged.name == raw.name.replace("perf", "merged") and merged.name in errors
    events = json.loads(merged.read_text())["traceEvents"]
    kinds = {kind: [it for it in events if it["ph"] == kind] for kind in "MXsf"}
    assert [it["name"] for it in kinds["X"]] == [
        "add(t0)",
        "multiply(t1)",
        "multiply(t2)",
        "add(t3)",
    ]
    assert all(re.fullmatch(r"AIV_\d+", it["args"]["name"]) for it in kinds["M"])
    assert {it["tid"] for it in kinds["X"]} == {it["tid"] for it in kinds["M"]}
    assert [it["name"] for it in kinds["s"] + kinds["f"]] == ["dependency"] * 6


@pytest.mark.parametrize(
    ("flags", "level"),
    [
        (["--silent"], "error"),
        (["--silent", "-v"], "debug"),
        (["-v", "--log-level", "warn"], "warn"),
    ],
)
def test_log_levels(project, flags, level):
    project.write("import os; print(os.environ['PTO_LOG_LEVEL'], 'torch' in sys.modules)")
    done = command(*project.arguments(*flags))
    assert done.stdout == f"{level} False\n"
    assert ("[INFO] TEST PASSED" in done.stderr) if level == "debug" else done.stderr == ""


def test_a_failure_ends_the_log_and_is_in_the_junit_report(project):
    project.write("ALL_CASES = {'<good> & \\x1b': {}, 'bad': {'order': HALF}}")
    errors = command(*project.arguments("--all", "--junit", "ci/report.xml"), status=1).stderr
    assert errors.splitlines()[-1].startswith("[ERROR] TEST FAILED: 1 of 2 cases failed (bad)")
    suite = ElementTree.parse("ci/report.xml").find("testsuite")
    assert [suite.get(it) for it in ("tests", "failures", "errors")] == ["2", "1", "0"]
    good, bad = suite
    assert (good.get("name"), len(good)) == ("<good> & \ufffd", 0)
    assert "15 of 30" in bad.find("failure").get("message") and "total[15]" in bad[0].text

    project.golden.unlink()
    errors = command(*project.arguments("--silent", "--junit", "ci/report.xml"), status=1).stderr
    assert errors == f"[ERROR] TEST FAILED: {project.golden}: No such file or directory\n"
    assert "No such file" in ElementTree.parse("ci/report.xml").find(".//error").get("message")
    assert "could not be written" in project.fail(junit="ci").why


@pytest.mark.parametrize(
    "flags",
    ["--all --case x", "-p gpu", "-d 3-1", "-d 0-999999999", "-n 0", "--timeout nan", "--what"],
)
def test_bad_usage(flags, capsys):
    from distworker._cli import main

    with pytest.raises(SystemExit) as caught:
        main(["run", "-k", "k", "-g", "g", *flags.split()])
    assert caught.value.code == 2 and flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_terminal_shows_progress_and_ctrl_c_leaves_no_process(project):
    project.write("ALL_CASES = {'endless': {'order': LOOP}}")
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, *project.arguments()],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    )
    try:
        os.close(terminal)
        shown = b""
        while b" s: case endless (1/1): round 1/1" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT
        eventually(lambda: not processes_of(process.pid))
        assert os.read(screen, 4096).endswith(b"\r\x1b[K")
    finally:
        process.kill()
        os.close(screen)


def test_info_and_the_installed_command():
    installed = Path(sys.executable).with_name("distworker")
    text = subprocess.check_output([installed, "info"], text=True)
    assert re.match(rf"version +{distworker.__version__}\n", text) and re.search(
        r"cpu +works", text
    )
    assert re.search(r"a5sim +does not work: there is no PyPTO", text)
    directory = Path(command("info", "--cmake-dir").stdout.removesuffix("\n"))
    assert (directory / "DistWorkerConfig.cmake").is_file()


@pytest.mark.full
def test_cmake_finds_the_package_in_the_wheel():
    hello = Path(__file__).parents[2] / "c_examples/hello.cpp"
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(User CXX)\nset(CMAKE_CXX_STANDARD 17)\n"
        f'find_package(DistWorker REQUIRED)\nadd_executable(hello "{hello}")\n'
        "target_link_libraries(hello DistWorker::distworker)\n"
    )
    directory = command("info", "--cmake-dir").stdout.strip()
    subprocess.run(["cmake", "-B", "build", f"-DDistWorker_DIR={directory}"], check=True)
    subprocess.run(["cmake", "--build", "build"], check=True)
    assert subprocess.check_output(["build/hello"])
