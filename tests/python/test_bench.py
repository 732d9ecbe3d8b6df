"""The benchmark runs, and its checks of the results hold. No time is looked at."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
CHECKOUT = Path(__file__).parents[2]


def test_it_prints_the_rows_of_the_docs():
    peers = "joblib", "dask[distributed]"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *peers], check=True)
    quickly = "--rounds=1", "--repeats=1", "--seconds=0", "--no-model"
    command = [sys.executable, CHECKOUT / "benches/python/table.py", *quickly]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    published = (CHECKOUT / "docs/python.md").read_text().partition("## Speed")[2]
    ours, theirs = (
        [line.split("|")[1] for line in text.splitlines() if line.startswith("|")]
        for text in (table, published)
    )
    assert ours == theirs
