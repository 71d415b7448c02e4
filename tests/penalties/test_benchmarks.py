"""The benchmarks still run. Their timings are never asserted."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "needs", "expected"),
    [
        (["benchmarks.penalties", "--no-compile"], [], "disjoint supports"),
        (["benchmarks.operators"], ["modopt", "lripy"], "lripy"),
    ],
)
def test_quick_mode(arguments, needs, expected):
    for package in needs:
        pytest.importorskip(package)
    command = [sys.executable, "-m", *arguments, "--quick"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout
