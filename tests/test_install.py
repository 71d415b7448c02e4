"""The constraints file, ``./run``'s use of it, and CI's rule on skipped tests."""

import os
import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_every_requirement_is_pinned_to_a_public_release_that_it_admits():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    versions = [(pin.name, str(pin.specifier).removeprefix("==")) for pin in pins]
    assert all(version[:1].isdigit() and "+" not in version for _, version in versions)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = chain(project["dependencies"], *project["optional-dependencies"].values())
    for wanted in map(Requirement, declared):
        pinned = [version for name, version in versions if name == canonicalize_name(wanted.name)]
        assert pinned and all(v in wanted.specifier for v in pinned), f"{wanted}: run ./run lock"


def test_run_installs_again_only_when_something_changed(tmp_path):
    for file in ("run", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / file, tmp_path)
    tools, constraints = tmp_path / ".venv/bin", tmp_path / "constraints.txt"
    tools.mkdir(parents=True)
    for tool in ("pip", "python"):
        (tools / tool).write_text('#!/bin/sh\necho "$@"\n')
        (tools / tool).chmod(0o755)

    def installs(extras):
        command, environment = [tmp_path / "run", "setup", extras], {"PATH": os.environ["PATH"]}
        output = subprocess.check_output(command, env=environment, text=True)
        return f"--constraint {constraints}" in output

    assert installs("plot") and installs("test") and not installs("plot,test")
    original = constraints.read_text()
    for text in (original + "six==1.17.0\n", original):
        constraints.write_text(text)
        assert installs("test") and not installs("test")


@pytest.mark.slow
def test_ci_fails_a_skip_unless_it_is_for_a_gpu(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_package(): pytest.importorskip('absent')\n"
        "@pytest.mark.skipif(True, reason='needs Triton')\n"
        "def test_marked(): pass\n"
        "def test_gpu(): pytest.skip('needs a GPU')\n"
        "@pytest.mark.xfail\n"
        "def test_known(): assert False\n"
    )

    def summary(*options):
        command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *options]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).stdout

    assert b" 4 skipped, 1 xfailed in " in summary()
    assert b" 1 failed, 1 skipped, 1 xfailed, 2 errors in " in summary("-p", "tests.forbid_skips")
