"""The first Python example of the docs runs, however the package was installed."""

import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# tests/python/install leaves it beside this environment.
WHEELS = Path(sys.prefix).parent / "wheel"


def examples():
    pages = [CHECKOUT / "docs/python.md", *CHECKOUT.glob("README.md")]
    blocks = [re.search(r"(?ms)^```python\n(.*?)^```", page.read_text()) for page in pages]
    assert blocks[0]
    return [block[1] for block in blocks if block]


def install(directory, *requirements):
    """The interpreter of a new environment that has only these, and what they need."""
    python = directory / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "--quiet"]
    subprocess.run([*pip, "install", "--no-compile", *requirements], cwd=directory, check=True)
    return python


def check_examples(script, python):
    for example in examples():
        # The comment after a `print` is what it prints.
        expected = re.findall(r"print\(.*\) +# (.*)", example)
        assert expected
        assert script(example, python).finish().splitlines() == expected


@pytest.fixture
def wheel():
    return next(WHEELS.glob("*.whl"), None) or pytest.skip("tests/run builds the wheel")


@pytest.mark.timeout(200)
def test_from_the_wheel(wheel, script, tmp_path):
    python = install(tmp_path, wheel)
    check_examples(script, python)
    names = script(
        "from importlib.metadata import files; print(*{it.parts[0] for it in files('distworker')})",
        python,
    )
    assert all(name.startswith(("distworker", "..")) for name in names.finish().split())


def test_the_wheel_has_no_archive_and_needs_no_mpi(wheel):
    archive = zipfile.ZipFile(wheel)
    names = archive.namelist()
    assert "distworker/lib/libdistworker.so.0" in names
    assert not [name for name in names if name.endswith(".a")]
    # The plug-in is opened only when the hosts are ranks.
    linked = {it for it in names if ".so" in it and re.search(rb"\0libmpi\w*\.so", archive.read(it))}
    assert linked <= {"distworker/lib/distworker/libdistworker_mpi.so"}


@pytest.fixture
def sdist(tmp_path):
    build = "import sys, scikit_build_core.build as it; it.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=CHECKOUT, check=True)
    return next(tmp_path.glob("*.tar.gz"))


def test_the_sdist_is_source_that_cmake_and_cargo_accept(sdist, tmp_path):
    with tarfile.open(sdist) as archive:
        names = archive.getnames()
    assert not [name for name in names if re.search(r"/target/|\.(so|a|o|pyc)$", name)]
    subprocess.run(["tar", "-xf", sdist, "--strip-components=1"], cwd=tmp_path, check=True)
    python = "-DDISTWORKER_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"
    subprocess.run(["cmake", "-B", "build", *python], cwd=tmp_path, check=True)
    subprocess.run(["cargo", "tree", "--locked", "--workspace"], cwd=tmp_path, check=True)


@pytest.mark.full
def test_from_the_sdist(sdist, script, tmp_path):
    python = install(tmp_path, "--no-cache-dir", sdist)
    check_examples(script, python)
    command = python.with_name("distworker")
    subprocess.run([command, "new", "demo"], cwd=tmp_path, check=True)
    run = [command, "run", "-k", "demo/kernels", "-g", "demo/golden.py"]
    subprocess.run(run, cwd=tmp_path, check=True)


@pytest.mark.full
def test_from_a_git_url(script, tmp_path):
    check_examples(script, install(tmp_path, f"git+{CHECKOUT.as_uri()}"))


@pytest.mark.full
def test_the_types_are_seen_and_match_the_native_module(wheel, tmp_path):
    python = install(tmp_path, wheel, "mypy")
    (tmp_path / "user.py").write_text(
        "import distworker\n"
        "reveal_type(distworker.Worker().submit(len, distworker.In(b'')).result())\n"
        "distworker.Worker(num_sub_workers='two')\n"
    )

    def run(*arguments):
        command = [python, "-m", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert re.search(
        r'Revealed type is "(builtins\.)?int".*\n.*"str"', run("mypy", "user.py").stdout
    )
    lenient = "--ignore-disjoint-bases", "--ignore-missing-stub"
    stubs = run("mypy.stubtest", *lenient, "distworker._native")
    assert stubs.returncode == 0, stubs.stdout
