"""Seeded random programs give what they would with plain calls."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("mode", ["fork", "spawn", "thread"])
@pytest.mark.parametrize("seeds", [(0, 5), pytest.param((6, 200), marks=pytest.mark.full)])
def test_random_programs_match_plain_calls(mode, seeds):
    command = [
        sys.executable,
        Path(__file__).with_name("random_programs.py"),
        mode,
        *map(str, seeds),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert (done.stdout, done.stderr) == ("passed\n", "")
