"""Columns of any scale and offset: no gap or ``converged`` is false, and the usual are solved."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.datasets import load_breast_cancer, load_wine

import torchortho as to
from torchortho.estimators import HierarchicalClassifier, MultiTaskClassifier, MultiTaskRegressor
from torchortho.losses import Custom, HierarchicalHinge, LeastSquares, Logistic, _spectrum
from torchortho.solvers import ConvergenceWarning, alpha_grid, solve

N, D, T = 30, 5, 3
TRACE, SUPPORT = to.TraceNorm(), to.SpectralKSupportNorm(2, squared=True)
STRICT, CLUSTER = to.Orthogonality(gamma=3), to.ClusterNorm(0.1, 1, 1, squared=True)
#: A loss, a penalty, and the options of ``solve``.
ROUTES = {
    "gram": ("squares", STRICT, {}),
    "gram, not convex": ("squares", to.Orthogonality(), {}),
    "gram, no penalty": ("squares", TRACE, {"alpha": 0.0}),
    "admm": ("squares", TRACE, {}),
    "admm, missing": ("missing", SUPPORT, {}),
    "admm, free mean": ("squares", CLUSTER, {}),
    "admm, ball": ("squares", TRACE, {"alpha": None, "radius": 2.0}),
    "fista, sparse": ("sparse", SUPPORT, {}),
    "fista, not convex": ("missing", to.DisjointSupport(gamma=0.5), {}),
    "fista, low rank": ("squares", to.LowRank(1), {}),
    "fista, constraint": ("squares", to.constraints.SpectralBound(5), {"solver": "fista"}),
    "fista, logistic": ("logistic", TRACE, {}),
    "fista, function": ("function", SUPPORT, {}),
    "fista, convex function": ("convex function", SUPPORT, {}),
    "lbfgs": ("squares", to.Orthogonality(power=2), {}),
    "lbfgs, function": ("function", to.Orthogonality(power=2), {}),
    "primal-dual": ("hinge", SUPPORT, {"tol": 1e-3}),
    "subgradient": ("logistic", SUPPORT, {"solver": "subgradient", "tol": 1e-2, "max_iter": 20}),
    "rda": ("hinge", to.DisjointSupport(gamma=2), {"solver": "rda", "tol": 1e-2, "max_iter": 20}),
    "frank-wolfe": (
        "squares",
        TRACE,
        {"alpha": None, "radius": 2.0, "solver": "frank-wolfe", "tol": 1e-2, "max_iter": 20},
    ),
}


def exact(X, W, b):
    """Return X Wᵀ + b with one rounding, however large the terms that cancel."""
    X, W, b = (np.vectorize(Fraction, [object])(np.asarray(A, float)) for A in (X, W, b))
    return torch.tensor((X @ W.T + b).astype(float))


def value(kind, Z, Y):
    Y = torch.tensor(Y, dtype=torch.float64)
    if kind == "hinge":
        own = Z.gather(1, Y.argmax(1, keepdim=True))
        return (1 + Z - own).scatter(1, Y.argmax(1, keepdim=True), 0).amax(1).mean()
    if kind == "logistic":
        return torch.logaddexp(torch.zeros(()), -Y.sign() * Z).sum() / len(Z)
    return (Z - Y).square().nansum() / (2 * len(Z))


def build(kind, X, Y, intercept, monkeypatch):
    if kind == "hinge":
        return HierarchicalHinge(X, Y.argmax(1), [-1] * T)
    if "function" in kind:
        A = torch.tensor(X)
        options = {"convex": "convex" in kind, "dtype": A.dtype}
        return Custom(lambda W: value(kind, A @ W.T, Y).to(A.dtype), (T, D), **options)
    if kind == "sparse":
        monkeypatch.setattr(_spectrum, "_MAX_ENTRIES", 0)
        X = scipy.sparse.csr_array(X)
    Y = Y > 0 if kind == "logistic" else Y
    return (Logistic if kind == "logistic" else LeastSquares)(X, Y, intercept=intercept)


def problem(rng, kind):
    F = rng.normal(size=(N, D))
    Y = F @ rng.normal(size=(D, T)) / 2 + rng.normal(size=(N, T))
    return F, np.where((rng.random(Y.shape) < 0.2) & (kind == "missing"), np.nan, Y)


@pytest.mark.filterwarnings("ignore::torchortho.solvers.ConvergenceWarning")
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 0)) for seed in range(8)],
)
@pytest.mark.parametrize("route", ROUTES)
def test_no_claim_is_refuted_by_a_feasible_point(route, seed, monkeypatch):
    rng, (kind, penalty, options) = np.random.default_rng([seed, len(route)]), ROUTES[route]
    F, Y = problem(rng, kind)
    dtype, top = (np.float32, 6) if seed % 4 == 3 else (np.float64, 15)
    scales, shifts = 10.0 ** rng.integers(0, top + 1, (2, D)) * (rng.random((2, D)) < 0.6)
    scales = scales.clip(1)
    X, Y = (F * scales + shifts).astype(dtype), Y.astype(dtype)
    intercept = seed % 3 < 2 and kind != "hinge" and "function" not in kind
    options = {"alpha": 0.05, "max_iter": 100, **options}
    fit = solve(build(kind, X, Y, intercept, monkeypatch), penalty, **options)

    def objective(X, W, b):
        W = torch.as_tensor(W).double()
        return float(value(kind, exact(X, W, b), Y) + (options["alpha"] or 0) * penalty(W))

    # The rival is a regression on the columns in their own units. Without an intercept, a column
    # takes its place, at whatever cost: the best of these is kept.
    centred = X.astype(float) - shifts
    B = np.column_stack([centred / scales, np.ones(N)])
    *W, b = np.linalg.lstsq(B, np.nan_to_num(Y).astype(float))[0] * (0.2 if kind == "hinge" else 1)
    W = np.array(W).T / scales
    rivals = [objective(centred, W, b)] if intercept else []
    for j in [] if intercept else np.flatnonzero(shifts):
        V = W.copy()
        V[:, j] += (b - W @ shifts) / shifts[j]
        rivals.append(objective(X, V, 0))
    rivals.append(objective(X, W * (shifts == 0), 0))
    if "radius" in options:
        W = W * (shifts == 0)
        rivals = [objective(X, W * min(1, 2 / (TRACE(torch.tensor(W)).item() or 1)), 0)]

    rivals.append(objective(X, 0 * W, 0))
    true = objective(X, fit.weight, fit.intercept if intercept else 0)
    # A function has no value but the one it computes.
    slack = 1e-12 + ("function" in kind) * abs(true - fit.objective)
    assert fit.gap is None or true - fit.gap <= min(rivals) + slack
    if fit.converged:
        assert true <= min(rivals) * 1.01 + slack
        assert true == pytest.approx(fit.objective, rel=options.get("tol", 1e-6), abs=slack)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 0)) for seed in range(3)]
)
@pytest.mark.parametrize("route", [name for name in ROUTES if "solver" not in ROUTES[name][2]])
def test_a_timestamp_a_price_and_a_constant_are_solved(route, seed, monkeypatch, device):
    rng, (kind, penalty, options) = np.random.default_rng(seed), ROUTES[route]
    F, Y = problem(rng, kind)
    intercept = kind != "hinge" and "function" not in kind
    X = F * [1, 1, 1e12, 10.0 ** (2 * seed + 2), 0] + [0, 0, 1.7e15 * intercept, 0, 0.3]
    X[::2, 4] = 0.1 + 0.2
    options = {"alpha": 0.05, "max_iter": 2000, **options}
    fit = solve(build(kind, X, Y, intercept, monkeypatch), penalty, **options)
    # The same columns at a scale of 1 pay more penalty for any fit, and at 0 they fit nothing.
    F[:, 4] = 0.3
    plain = solve(build(kind, F, Y, intercept, monkeypatch), penalty, **options)
    assert fit.converged and fit.objective <= plain.objective * (1 + 1e-9)


@pytest.mark.parametrize(
    "kind",
    [
        MultiTaskRegressor,
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in (MultiTaskClassifier, HierarchicalClassifier)
        ),
    ],
)
def test_the_search_for_alpha_reaches_the_small_columns(kind):
    rng = np.random.default_rng(0)
    F = rng.normal(size=(100, 3))
    y = F @ [1, -1, 0.5] + 0.1 * rng.normal(size=100)
    y = y if kind is MultiTaskRegressor else y > 0
    X = np.column_stack([F, 1.7e15 + 8.64e10 * rng.permutation(100)])
    assert kind(cv=2).fit(X[:60], y[:60]).score(X[60:], y[60:]) > 0.85
    grid = alpha_grid(LeastSquares(X, y, intercept=True), TRACE)
    assert grid[0] > 1e9 and grid[-1] < 0.01


@pytest.mark.parametrize(
    ("penalty", "alpha"), [(SUPPORT, 100), (SUPPORT, 0.01), (TRACE, 1)], ids=str
)
@pytest.mark.parametrize(
    "load", [load_wine, pytest.param(load_breast_cancer, marks=pytest.mark.slow)]
)
def test_a_public_table_needs_no_standardising(load, penalty, alpha):
    X, y = load(return_X_y=True)
    assert MultiTaskClassifier(penalty, alpha, max_iter=600).fit(X, y).converged_


def test_what_rounding_spoils_is_in_the_objective_and_named():
    F, Y = problem(np.random.default_rng(0), "squares")
    single = (F + 1e6).astype(np.float32), Y.astype(np.float32)
    with pytest.warns(ConvergenceWarning, match="rounding error"):
        fit = solve(LeastSquares(*single, intercept=True), TRACE, 0.01)
    true = value("squares", exact(single[0], fit.weight, fit.intercept), single[1])
    assert fit.objective == pytest.approx(true.item() + 0.01 * TRACE(fit.weight.double()).item())
    with pytest.warns(ConvergenceWarning, match="targets that lie far from 0"):
        solve(LeastSquares(np.column_stack([F, np.full(N, 1e9)]), Y + 1e9), TRACE, 0.01)


@pytest.mark.parametrize("penalty", [SUPPORT, TRACE], ids=str)
def test_collinear_columns_take_few_iterations_at_every_alpha(penalty):
    rng = np.random.default_rng(0)
    S = rng.normal(size=(60, 20))
    X = S * 0.5 ** np.arange(20) @ rng.normal(size=(20, 30))
    loss = LeastSquares(X, S[:, :8] @ rng.normal(size=(8, 3)) + rng.normal(size=(60, 3)))
    fits = to.solvers.path(loss, penalty, alpha_grid(loss, penalty, 9), tol=1e-4)
    assert sum(fit.n_iter for fit in fits) < 300
