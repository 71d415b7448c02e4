"""Sums of penalties in ``solve`` and the estimators, against cvxpy's stored optima."""

import json
import pickle

import numpy as np
import pytest
import scipy.optimize
import torch
from sklearn.model_selection import GridSearchCV

import torchortho as to
from tests.solvers.problems import LOSSES, SUM_ALPHA, SUMS, SUMS_PATH, arguments, build
from tests.solvers.test_optima import OPTIMA as SINGLE
from tests.solvers.test_optima import assert_honest
from torchortho.constraints import NonNegative, Orthonormal, Rank, Sparse, UnitRows
from torchortho.estimators import MultiTaskRegressor
from torchortho.losses import LeastSquares
from torchortho.solvers import ConvergenceWarning, alpha_grid, path, solve

OPTIMA = json.loads(SUMS_PATH.read_text())
X, Y = arguments("shared")[1]
L1, TRACE = to.L1Norm(), to.TraceNorm()
QUICK = ("shared", "logistic missing")


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize(
    "loss", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in LOSSES[:-1]]
)
def test_a_convex_sum_proves_cvxpys_optimum(loss, name, device):
    fit = solve(build(loss, lambda X: torch.tensor(X, device=device)), SUMS[name], SUM_ALPHA)
    assert fit.converged and fit.gap <= 1.001e-6 * fit.objective
    assert_honest(fit, OPTIMA[loss][name])
    fitted = (
        (fit.weight.cpu(),) if fit.intercept is None else (fit.weight.cpu(), fit.intercept.cpu())
    )
    value = build(loss)(*fitted) + SUM_ALPHA * SUMS[name](fit.weight.cpu())
    assert fit.objective == pytest.approx(value.item(), rel=1e-12)


@pytest.mark.parametrize(
    ("loss", "name", "solver"),
    [("hinge", "low rank and sparse", "auto"), ("shared", "sparse groups", "lbfgs")],
)
def test_the_other_methods_prove_it_too(loss, name, solver):
    fit = solve(build(loss), SUMS[name], SUM_ALPHA, tol=1e-3, solver=solver)
    assert fit.converged and fit.gap <= 1.001e-3 * fit.objective
    assert_honest(fit, OPTIMA[loss][name])


def test_a_multiple_is_solved_as_the_penalty_itself():
    fit = solve(build("shared"), 0.5 * to.Orthogonality(gamma="convex") + 0 * L1, 0.1)
    assert (fit.solver, fit.alpha) == ("gram", 0.1)
    assert fit.objective == pytest.approx(SINGLE["shared"]["limit"], rel=2e-6)
    expected = alpha_grid(build("shared"), TRACE)
    assert alpha_grid(build("shared"), 4 * TRACE) == pytest.approx(np.divide(expected, 4))


@pytest.mark.parametrize("rows", [24, 3])
@pytest.mark.parametrize("scales", [1, np.logspace(-2, 3, 5)])
def test_a_constraint_holds_at_alpha_zero_and_gives_scipys_nnls(rows, scales):
    A, B = X[:rows] * scales, Y[:rows]
    best = sum(scipy.optimize.nnls(A, y)[1] ** 2 for y in B.T) / (2 * rows)
    fit = solve(LeastSquares(A, B), L1 + NonNegative(), 0.0)
    assert fit.weight.min() == 0 and fit.converged
    assert -1e-12 <= fit.objective - best <= fit.gap <= 1e-6 * best


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_answer_has_the_zeros_and_the_rank_together(dtype):
    target = torch.block_diag(torch.full((3, 4), 2.0), torch.full((3, 4), 1.0))
    target = (target + 0.02 * torch.randn(6, 8)).to(dtype)
    for penalty in TRACE + 0.3 * L1, 0.3 * L1 + TRACE:
        W = solve(LeastSquares(torch.eye(8, dtype=dtype), target.T), penalty, 0.05).weight
        assert torch.linalg.matrix_rank(W) == 2 and torch.equal(W != 0, target > 0.5)


def test_sparse_principal_components_find_their_blocks():
    S = torch.block_diag(torch.full((4, 4), 2.0), torch.ones(4, 4)).double() + 0.01
    start = torch.eye(8).double()[[0, 4]] + 0.1
    W = solve(lambda W: -(W @ S * W).sum(), Orthonormal() + L1, 0.5, init=start).weight
    torch.testing.assert_close(
        W, torch.block_diag(*[torch.full((1, 4), 0.5)] * 2).double(), atol=1e-3, rtol=0
    )
    assert (W == 0).sum() == 8 and Orthonormal()(W) == 0


def test_two_sets_that_are_not_convex_both_hold():
    W = solve(build("shared"), Sparse(2) + UnitRows()).weight
    assert (W != 0).sum(1).tolist() == [2] * 4 and UnitRows()(W) == 0


@pytest.mark.parametrize(
    ("loss", "penalty", "options", "message"),
    [
        ("shared", Rank(2) + Orthonormal(), {}, "no point in common"),
        ("shared", TRACE + L1, {"radius": 1.0}, r"constraints\.Ball"),
        ("shared", L1 + NonNegative(), {"alpha": 1.0, "solver": "lbfgs"}, "a constraint lacks"),
        ("hinge", to.Coherence() + UnitRows(), {"alpha": 1.0}, "No solver takes"),
    ],
)
def test_what_cannot_be_solved_is_refused(loss, penalty, options, message):
    with pytest.raises(ValueError, match=message):
        solve(build(loss), penalty, **options)


def test_a_path_and_an_estimator_take_a_sum():
    name = "non-negative lasso"
    fits = path(build("shared"), SUMS[name], [1.0, SUM_ALPHA])
    assert fits[1].objective == pytest.approx(OPTIMA["shared"][name], rel=2e-6)
    start = pickle.loads(pickle.dumps(fits[0]))
    assert solve(build("shared"), SUMS["three"], SUM_ALPHA, init=start).converged
    grid = {"penalty__weights": [(1, 2), (1, 3)]}
    model = MultiTaskRegressor(SUMS[name], SUM_ALPHA, fit_intercept=False)
    best = pickle.loads(pickle.dumps(GridSearchCV(model, grid, cv=2).fit(X, Y).best_estimator_))
    expected = solve(build("shared"), NonNegative() + best.penalty.weights[1] * L1, SUM_ALPHA)
    assert best.objective_ == pytest.approx(expected.objective, rel=2e-6)
    searched = MultiTaskRegressor(SUMS[name], cv=2).fit(X, Y)
    assert searched.coef_.min() == 0 and searched.converged_ and len(searched.alphas_) > 3


@pytest.mark.parametrize("smooth", [False, True])
def test_a_stall_is_blamed_on_the_loss_only_at_a_kink(smooth):
    target = torch.randn(6, 6, dtype=torch.float64)

    def loss(W):
        return (W - target).pow(4).sum() if smooth else (W - target).abs().sum()

    with pytest.warns(ConvergenceWarning) as caught:
        solve(loss, TRACE, 1.5, init=0 * target, max_iter=3 if smooth else 100)
    assert ("not smooth" in str(caught[0].message)) != smooth
