"""Every script runs at its tiny size with no data, and prints results only. No time is asserted."""

import importlib
import pkgutil
import re

import pytest

import benchmarks

#: Each command, the optional packages that it needs, and how many times it prints some texts.
RUNS = [
    ("coherence", [], {"×": 5, "peaks at": 1}),
    ("completion", ["cmfrec", "surprise"], {"ridge=": 6, "rank": 2}),
    ("completion_scale", [], {"| 40,000": 1}),
    ("completion_speed", ["cmfrec"], {"| synthetic": 3}),
    ("compression", ["transformers"], {"| svd": 3, "| whitening": 3, "| compress ": 3, "× ": 3}),
    ("fitting", [], {"| collinear": 1}),
    ("gpu.polar_accuracy", [], {"| rank 4": 1}),
    ("lora", ["peft"], {"| torchortho": 2}),
    ("multitask", [], {"| cluster norm": 2}),
    ("multitask_faces", [], {"| DisjointSupport": 2}),
    ("multitask_newsgroups", [], {"| orthogonal transfer": 1}),
    ("narrow", ["transformers"], {"| narrow ": 3, "| most active": 6, "| compress": 6}),
    ("operators", ["modopt", "lripy"], {"| modopt": 1, "| lripy": 1}),
    ("penalties --no-compile", [], {"| disjoint supports": 2}),
    ("solvers", ["cvxpy"], {"cvxpy with SCS": 1, "| growth": 1, "proved global": 1}),
    ("spectral", ["torchao"], {"| torchao": 2, "| TraceNorm": 2}),
    ("structure", ["geotorch", "torchao"], {"geotorch": 5}),
    ("training --rounds 1", ["transformers"], {"×": 4}),
    ("training --rounds 1 --mode prox", ["transformers"], {"%": 10}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "needs", "counts"), RUNS, ids=[run[0] for run in RUNS])
def test_quick_mode(command, needs, counts, capsys):
    for package in needs:
        pytest.importorskip(package)
    name, *arguments = command.split()
    importlib.import_module(f"benchmarks.{name}").main([*arguments, "--quick"])
    printed = capsys.readouterr().out
    assert {text: printed.count(text) for text in counts} == counts
    assert not re.search(r"\bnan\b|Floor", printed)


def test_every_script_is_run():
    modules = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    scripts = {name for name in modules if not name.startswith("_")}
    assert scripts == {re.split("[ .]", run[0])[0] for run in RUNS}
