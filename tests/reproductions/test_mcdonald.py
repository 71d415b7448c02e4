import json

import numpy as np
import pytest
import torch

import torchortho
from benchmarks.completion_data import split, synthetic

pytest.importorskip("matplotlib")

from reproductions import mcdonald
from reproductions._mcdonald_protocol import Task, best, simulate


@pytest.fixture
def task():
    return Task(split(synthetic((14, 20), 250, 2), 0.6, seed=0), ratings=True)


def test_one_fit_gives_the_box_solution_for_every_a(task):
    task.model.keywords["tol"] = 1e-8
    Y = torch.from_numpy(task.train.toarray())
    for a, alpha, W in task.box_solutions(2, 0.1, (0, 0.3, 0.99)):
        # A solution is a fixed point of the proximal gradient step.
        W = torch.from_numpy(W)
        moved = torchortho.SpectralBoxNorm(a, 1, 2, squared=True).prox(Y.where(Y != 0, W), alpha)
        torch.testing.assert_close(moved, W, atol=1e-3, rtol=0)


def test_cutting_the_whole_matrix_matches_the_estimator_at_a_of_zero(task):
    ours, theirs = best(task.boxes(2, 0.05, (0,))), task.support(2, 2, 0.05)
    pairs = task.data.test.pairs
    assert ours.rank == theirs.rank
    assert ours.error == pytest.approx(theirs.error, abs=0.01)
    np.testing.assert_allclose(ours.predict(pairs), theirs.predict(pairs), atol=0.05)


def test_simulated_entries_are_split_without_overlap():
    data, signal = simulate(5, 0.0, 0.2, seed=0)
    assert [len(part.values) for part in data] == [2000, 1000, 7000]
    assert len(np.unique(np.concatenate([part.pairs for part in data]), axis=0)) == signal.size
    np.testing.assert_array_equal(data.test.values, signal[tuple(data.test.pairs.T)])


@pytest.mark.slow
def test_quick_mode_and_resuming(tmp_path, monkeypatch):
    arguments = ["--quick", "--output", str(tmp_path)]
    mcdonald.main(arguments)
    figures = {"mcdonald-unit-balls.png", "mcdonald-parameters.png"}
    assert {path.name for path in tmp_path.glob("*.png")} == figures
    report = (tmp_path / "mcdonald.md").read_text(encoding="utf-8")
    assert "nan" not in report

    def saved(name):
        return json.loads((tmp_path / "mcdonald-quick" / f"{name}, 0.json").read_text("utf-8"))

    errors, spectra = saved("synthetic test"), saved("spectra")
    assert errors["box"]["test"] < errors["trace"]["test"] < 0.7
    assert spectra["p = 1"][4] / spectra["p = 1"][0] < spectra["p = 4"][4] / spectra["p = 4"][0]

    monkeypatch.setattr("reproductions._mcdonald_protocol.Task", None)
    mcdonald.main([*arguments, "--resume"])
    assert (tmp_path / "mcdonald.md").read_text(encoding="utf-8") == report
