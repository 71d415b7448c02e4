"""The examples run from a copy outside the clone, in their quick modes, with no download."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield path.parent.name if node.level else node.module.split(".")[0]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("examples", {"benchmarks", "examples", "reproductions", "tests"}),
        ("reproductions", {"benchmarks", "examples", "tests"}),
    ],
)
def test_no_other_folder_of_the_clone_is_imported(folder, forbidden):
    imports = {(p.name, n) for p in (ROOT / folder).rglob("*.py") for n in imported_packages(p)}
    assert any(package == "torchortho" for _, package in imports)
    assert [(file, package) for file, package in imports if package in forbidden] == []


@pytest.fixture
def run_copy(tmp_path):
    """Run an example in a folder that holds only it and the package, and return its output."""
    (tmp_path / "torchortho").symlink_to(ROOT / "torchortho")

    def run(file):
        shutil.copy(ROOT / "examples" / file, tmp_path)
        command = [sys.executable, file, "--quick"]
        environment = {**os.environ, "PYTHONPATH": ""}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_continual_example(run_copy):
    pytest.importorskip("peft")
    output = run_copy("continual_lora.py")
    assert re.search(r"^orthogonality, .*\n.*\d ± \d", output, flags=re.M)
    assert "nan" not in output


@pytest.mark.slow
def test_low_rank_example(run_copy):
    changes = re.findall(r"a logit by at most (\S+);", run_copy("low_rank.py"))
    assert len(changes) == 2 and max(map(float, changes)) < 1e-3
