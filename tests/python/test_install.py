"""The first Python example of the docs runs, however the package was installed."""

import re
import subprocess
import sys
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
