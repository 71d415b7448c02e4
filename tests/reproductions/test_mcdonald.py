import json
from types import SimpleNamespace

import numpy as np
import pytest

from reproductions.ratings import Ratings, split, synthetic
from torchortho import SpectralKSupportNorm, TraceNorm
from torchortho.estimators import MatrixCompletion

pytest.importorskip("matplotlib")

from reproductions import mcdonald
from reproductions._common import options
from reproductions._mcdonald_protocol import error, ratings_table, simulate, tie, walk


def test_a_walk_ends_one_step_past_its_best():
    def fit(step):
        return SimpleNamespace(path_=[{"error": abs(step - 3)}, {"error": 99}])

    assert [error(model) for model in walk(fit, range(1, 9), fit(0))] == [2, 1, 0, 1]
    assert len(walk(fit, range(1, 9), fit(3))) == 1


def test_k_ties_with_the_trace_norm_up_to_the_spread_and_no_further():
    data = synthetic((14, 20), 200, 3)

    def fit(penalty, alpha):
        return MatrixCompletion(penalty, alpha, tol=1e-7).fit(*data)

    trace = fit(TraceNorm(squared=True), 0.02)
    tied, beyond = (
        fit(SpectralKSupportNorm(k, squared=True), 0.02 * k).singular_values_[0]
        for k in (0.99 * tie(trace), 1.3 * tie(trace))
    )
    assert tied == pytest.approx(trace.singular_values_[0], rel=1e-3)
    assert beyond < 0.99 * tied


@pytest.mark.slow
def test_the_test_ratings_sway_no_choice():
    data = split(synthetic((20, 15), 250, 2), 0.5, seed=0)
    scrambled = data._replace(test=Ratings(data.test.pairs, data.test.values[::-1]))
    first, second = (ratings_table(part, 4.0) for part in (data, scrambled))
    assert first["tried"] == second["tried"]
    for norm, record in first["chosen"].items():
        assert record.pop("test") < second["chosen"][norm].pop("test")
    assert first["chosen"] == second["chosen"]


def test_simulated_entries_are_split_without_overlap():
    data, signal = simulate(5, 0.0, 0.2, seed=0)
    assert [len(part.values) for part in data] == [2000, 1000, 7000]
    assert len(np.unique(np.concatenate([part.pairs for part in data]), axis=0)) == signal.size
    np.testing.assert_array_equal(data.test.values, signal[tuple(data.test.pairs.T)])


@pytest.mark.slow
def test_quick_mode_and_resuming(tmp_path, monkeypatch):
    arguments = ["--quick", "--output", str(tmp_path)]
    mcdonald.reproduce(options(None, data=True).parse_args(arguments))
    figures = {"mcdonald-unit-balls.png", "mcdonald-parameters.png"}
    assert {path.name for path in tmp_path.glob("*.png")} == figures
    report = (tmp_path / "mcdonald.md").read_text(encoding="utf-8")
    assert "nan" not in report

    def saved(name):
        return json.loads((tmp_path / "mcdonald-quick" / f"{name}, 0.json").read_text("utf-8"))

    errors, spectra = saved("synthetic test")["chosen"], saved("spectra")
    assert errors["box"]["test"] < errors["trace"]["test"] < errors["trace, uncut"]["test"] < 0.7
    assert spectra["p = 1"][4] / spectra["p = 1"][0] < spectra["p = 4"][4] / spectra["p = 4"][0]

    monkeypatch.setattr("reproductions._mcdonald_protocol.MatrixCompletion", None)
    mcdonald.reproduce(options(None, data=True).parse_args([*arguments, "--resume"]))
    assert (tmp_path / "mcdonald.md").read_text(encoding="utf-8") == report
