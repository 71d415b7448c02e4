"""The two examples run in their quick modes, with no download."""

import importlib
import re

import pytest

pytestmark = pytest.mark.slow


def run(module, capsys):
    importlib.import_module(module).main(["--quick"])
    return capsys.readouterr().out


def test_continual_example(capsys):
    pytest.importorskip("peft")
    output = run("examples.continual_lora", capsys)
    assert re.search(r"\| orthogonality .*\d ± \d", output)
    assert "nan" not in output


def test_low_rank_example(capsys):
    changes = re.findall(r"a logit by at most (\S+);", run("examples.low_rank", capsys))
    assert len(changes) == 2 and max(map(float, changes)) < 1e-3
