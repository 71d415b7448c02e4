import json
import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LassoCV
from sklearn.model_selection import PredefinedSplit

import torchortho

pytest.importorskip("matplotlib")

from reproductions import vervier
from reproductions._common import estimate, options
from reproductions._vervier_protocol import deviation, recovery, supports
from reproductions._vervier_regression import LASSO, RIDGE, Sample, fit, simulate


def test_estimate():
    assert estimate([1.0, 2.0, 3.0, 6.0]) == f"3.000 ± {math.sqrt(14 / 3) / 2:.3f}"


def test_deviation_and_recovery():
    W = torch.tensor([[1.0, 0.0, 0.0], [-2.0, 2.0, 0.0], [0.0, 0.0, 0.0]])
    assert deviation(W).item() == pytest.approx(math.pi / 4 / 3)
    assert recovery(W).item() == pytest.approx(1 / 3)


def test_error_from_moments():
    sample, W = simulate(3, 20, 2.5, disjoint=False, seed=0)[0], torch.randn(2, 3, 10, 10).double()
    direct = (sample.Y - sample.X @ W.mT).square().mean((-2, -1))
    torch.testing.assert_close(sample.error(W), direct)


@pytest.mark.parametrize(
    "penalty",
    [RIDGE, LASSO, torchortho.Orthogonality(gamma=9), torchortho.DisjointSupport(gamma=1)],
    ids=repr,
)
def test_batched_fits_match_solve(penalty):
    train = simulate(2, 20, 1.0, disjoint=True, seed=0)[0]
    alphas = torch.tensor([[0.03], [0.3]], dtype=torch.float64)
    for alpha, weights in zip(alphas, fit(train, penalty, alphas, 1e-5), strict=True):
        for X, Y, W in zip(*train, weights, strict=True):
            best = torchortho.solve(torchortho.losses.LeastSquares(X, Y), penalty, alpha.item())
            torch.testing.assert_close(W, best.weight, atol=3e-3, rtol=0)


def test_cross_validation_matches_scikit_learn():
    n, grid = 20, np.logspace(-2, 1, 7)
    train, test = simulate(3, n, 1.0, disjoint=True, seed=n)
    result = supports(LASSO, n, 3, len(grid))
    for i, (X, Y) in enumerate(zip(*train, strict=True)):
        # As one regression, the ten tasks have ten times the rows, and so a tenth of the alpha.
        folds = PredefinedSplit(np.tile(np.arange(n) % 5, 10))
        model = LassoCV(alphas=grid / 10, cv=folds, fit_intercept=False, tol=1e-9, max_iter=10**5)
        model.fit(np.kron(np.eye(10), X.numpy()), Y.T.flatten().numpy())
        error = Sample(test.X[i], test.Y[i]).error(torch.tensor(model.coef_).view(10, 10))
        assert result["alpha"][i] == pytest.approx(10 * model.alpha_)
        assert result["error"][i] == pytest.approx(error.item(), abs=1e-4)


@pytest.mark.slow
def test_quick_mode_and_resuming(tmp_path, monkeypatch):
    arguments = ["--quick", "--output", str(tmp_path)]
    vervier.reproduce(options(None).parse_args(arguments))
    figures = {f"vervier-{name}.png" for name in ("level-sets", "convexity", "supports")}
    assert {path.name for path in tmp_path.glob("*.png")} == figures
    report = (tmp_path / "vervier.md").read_text(encoding="utf-8")
    assert "nan" not in report

    def error(method):
        path = tmp_path / "vervier-quick" / f"supports, {method}, 30.json"
        return np.mean(json.loads(path.read_text("utf-8"))["error"])

    assert 0.95 < error("disjoint 0.1") < error("lasso") < error("ridge")

    monkeypatch.setattr("reproductions._vervier_protocol.fit", None)
    vervier.reproduce(options(None).parse_args([*arguments, "--resume"]))
    assert (tmp_path / "vervier.md").read_text(encoding="utf-8") == report
