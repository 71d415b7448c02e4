"""The fit is the optimum of the stated objective, and the gap bounds its distance from it."""

import math

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

from tests.completion.reference import cells, optimum, problem
from torchortho import (
    BoxNorm,
    KSupportNorm,
    Spectral,
    SpectralBoxNorm,
    SpectralKSupportNorm,
    TraceNorm,
)
from torchortho.estimators import MatrixCompletion

NORMS = {
    "trace": lambda squared: TraceNorm(squared=squared),
    "k": lambda squared: SpectralKSupportNorm(2.5, squared=squared),
    "p=1.5": lambda squared: Spectral(KSupportNorm(3, 1.5, squared=squared)),
    "p=5": lambda squared: SpectralKSupportNorm(3, 5, squared=squared),
    "p=inf": lambda squared: SpectralKSupportNorm(3, math.inf, squared=squared),
    "large k": lambda squared: SpectralKSupportNorm(50, squared=squared),
    "box": lambda squared: SpectralBoxNorm(0.2, 1.5, 2, squared=squared),
    "box a=0": lambda squared: Spectral(BoxNorm(0, 2, 2, squared=squared)),
}
FORMS = {"squared": {"alpha": 0.2}, "plain": {"alpha": 1.0}, "ball": {"radius": 3.0}}
# The quick suite takes a third of the cases, which cover every norm and every form.
CASES = [
    pytest.param(
        norm, form, biases, marks=[pytest.mark.slow] if (i + j + 3 * biases) % 6 > 1 else []
    )
    for i, norm in enumerate(NORMS)
    for j, form in enumerate(FORMS)
    for biases in (False, True)
]


def objective(model, pairs, y, shape):
    """The stated objective and W's norm, from the predictions and the library's dense penalty."""
    full = model.predict(cells(shape)).reshape(shape)
    b, c = model.row_biases_, model.column_biases_
    W = torch.tensor(full - model.mean_ - b[:, None] - c)
    value = np.square(full[tuple(pairs.T)] - y).sum() / 2
    value += (model.bias_alpha_ or 0) * (b @ b + c @ c) / 2
    return value + (model.alpha_ or 0) * model.penalty_(W).item(), model.penalty_.norm(W).item()


@pytest.mark.parametrize(("norm", "form", "biases"), CASES)
def test_objective_matches_cvxpy(norm, form, biases, device):
    pytest.importorskip("cvxpy")
    pairs, y, truth = problem((7, 5))
    penalty = NORMS[norm](form == "squared")
    model = MatrixCompletion(
        penalty, **FORMS[form], biases=biases, bias_alpha=2, clip=False, tol=1e-5, device=device
    ).fit(pairs, y)
    best = optimum(pairs, y, truth.shape, penalty.base, **FORMS[form], bias_alpha=2 * biases)
    value, size = objective(model, pairs, y, truth.shape)
    assert model.converged_
    assert value == pytest.approx(best, rel=1.1e-5, abs=1e-6)
    assert model.objective_ == pytest.approx(value, rel=1e-5, abs=1e-6)
    assert model.objective_ - model.gap_ <= best + 1e-6 * max(best, 1)
    assert model.norm_ == pytest.approx(size, rel=1e-4)
    assert size <= FORMS[form].get("radius", math.inf) * (1 + 1e-9)


@pytest.mark.parametrize("penalty", [TraceNorm(), SpectralKSupportNorm(4, squared=True)], ids=str)
def test_gap_bounds_an_unfinished_fit_where_the_dual_norm_is_estimated(penalty, device):
    pairs, y, truth = problem((260, 200), 0.1, rank=3)
    alpha = 0.02 if penalty.squared else 4.0
    model = MatrixCompletion(penalty, alpha, clip=False, device=device)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model.set_params(max_iter=4).fit(pairs, y)
    early, gap = model.objective_, model.gap_
    assert not model.converged_
    assert early == pytest.approx(objective(model, pairs, y, truth.shape)[0], rel=1e-4)
    model.set_params(max_iter=500, tol=1e-3).fit(pairs, y)
    assert 0 < early - model.objective_ <= gap

    # The lower bound is no higher than a dense SVD of the residual allows.
    R = np.zeros(truth.shape)
    R[tuple(pairs.T)] = residual = y - model.predict(pairs)
    dual = penalty.dual(torch.tensor(R)).item()
    t = np.linspace(0.9, 1.1 if penalty.squared else alpha / dual, 2001)
    sums = np.square(R.sum(0)).sum() + np.square(R.sum(1)).sum()
    quadratic = residual @ residual + sums / model.bias_alpha_ + penalty.squared * dual**2 / alpha
    bound = (t * (residual @ (y - model.mean_)) - t * t * quadratic / 2).max()
    assert model.objective_ - model.gap_ <= bound * (1 + 2e-5)


def test_rank_grows_as_needed_and_stops_at_the_limit(device):
    pairs, y, _ = problem((90, 70), 0.9, rank=50)
    model = MatrixCompletion(TraceNorm(), 2.0, device=device).fit(pairs, y)
    assert model.converged_ and model.rank_ >= 48
    best = model.objective_
    model.set_params(max_rank=5).fit(pairs, y)
    assert model.rank_ == 5 and model.converged_
    assert 0 < model.objective_ - best <= model.gap_
    stalled = model.objective_
    assert stalled <= 1.01 * model.set_params(tol=1e-7).fit(pairs, y).objective_
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not model.set_params(max_iter=2).fit(pairs, y).converged_


def test_strong_trace_penalty_leaves_the_biases_alone():
    pairs, y, truth = problem()
    model = MatrixCompletion(TraceNorm(), 1e3, bias_alpha=2, tol=1e-10).fit(pairs, y)
    design = np.hstack([np.eye(n)[ids] for n, ids in zip(truth.shape, pairs.T, strict=True)])
    exact = np.linalg.solve(design.T @ design + 2 * np.eye(16), design.T @ (y - y.mean()))
    assert model.rank_ == 0
    np.testing.assert_allclose(np.append(model.row_biases_, model.column_biases_), exact, atol=1e-4)


@pytest.mark.parametrize("penalty", [TraceNorm(), SpectralBoxNorm(0.1, 1, 2)], ids=str)
def test_slack_constraint_interpolates(penalty):
    pairs, y, _ = problem()
    model = MatrixCompletion(penalty, radius=1e3).fit(pairs, y)
    np.testing.assert_allclose(model.predict(pairs), y, atol=0.02)


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e30, 0), (1, 1e9)])
def test_units_do_not_matter(scale, shift):
    pairs, y, truth = problem((30, 20))
    plain, moved = (MatrixCompletion().fit(pairs, v) for v in (y, scale * y + shift))
    grid = cells(truth.shape)
    np.testing.assert_allclose(
        (moved.predict(grid) - shift) / scale, plain.predict(grid), atol=0.01
    )


def test_a_fit_converges_where_tf32_is_allowed(gpu, tf32):
    rng = np.random.default_rng(0)
    M = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 15))
    pairs = np.argwhere(rng.random(M.shape) < 0.7)
    model = MatrixCompletion(TraceNorm(), 0.3, tol=1e-4, max_iter=100, device=gpu)
    assert model.fit(pairs, M[tuple(pairs.T)].astype("float32")).converged_
