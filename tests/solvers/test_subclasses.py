"""Users' penalties and subclasses, on every route: a right answer, or a clear refusal."""

import functools

import numpy as np
import pytest
import torch

import torchortho as to
from tests.solvers.problems import D, T, arguments, build
from tests.solvers.test_optima import OPTIMA
from torchortho.estimators import MatrixCompletion, MultiTaskRegressor, SpectralImputer
from torchortho.estimators._completion.problem import Shrinkage
from torchortho.losses import Custom
from torchortho.solvers import alpha_grid, path, solve

X, Y = arguments("shared")[1]
PAIRS = np.argwhere(np.ones_like(Y))


class Ten(to.TraceNorm):
    def forward(self, W):
        return 10 * super().forward(W)


class TenWithProx(Ten):
    def prox(self, W, step, *, state=None):
        return to.TraceNorm().prox(W, 10 * step)


class TenWithDual(TenWithProx):
    def dual(self, G):
        return to.TraceNorm().dual(G) / 10


class Tenth(to.Orthogonality):
    def forward(self, W):
        return super().forward(W) / 10


class Lasso(to.Penalty):
    def forward(self, w):
        return w.abs().sum()

    def prox(self, w, step):
        return w.sign() * (w.abs() - step).clamp_min(0)

    def dual(self, g):
        return g.abs().amax(-1)


class Ridge(to.Penalty):
    def forward(self, w):
        return w.square().sum() / 2

    def prox(self, w, step):
        return w / (1 + step)

    def dual(self, g):
        return g.norm(dim=-1)


def variant(kind, **methods):
    return type("Mine", (kind,), methods)


@pytest.mark.filterwarnings("ignore::torchortho.solvers.ConvergenceWarning")
@pytest.mark.parametrize("penalty", [Ten(), TenWithProx(), TenWithDual()], ids=str)
def test_a_new_forward_is_what_solve_path_and_the_estimators_minimise(penalty):
    best = OPTIMA["shared"]["trace"]
    model = MultiTaskRegressor(penalty, 0.015, fit_intercept=False, max_iter=200)
    fits = path(build("shared"), penalty, [0.1, 0.015], max_iter=200)
    assert (fits[1].gap is not None) == isinstance(penalty, TenWithDual)
    assert fits[1].objective == pytest.approx(best, rel=1e-5 if fits[1].converged else 1e-2)
    if isinstance(penalty, TenWithProx):
        assert model.fit(X, Y).objective_ == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize(
    "route",
    [
        lambda: solve(build("shared"), Ten(), radius=1.0),
        lambda: solve(build("shared"), TenWithDual(), radius=1.0, init=torch.ones(T, D)),
        lambda: solve(build("shared"), Ten(), 0.1, solver="admm"),
        lambda: solve(build("shared"), Tenth(gamma=6), 0.1, solver="gram"),
        lambda: solve(build("shared"), Tenth(gamma=6), 0.1, solver="rda"),
        lambda: solve(build("shared"), Tenth(gamma="convex"), 0.1, pairwise="closed"),
        lambda: MatrixCompletion(TenWithProx(), 1.0).fit(PAIRS, Y.ravel()),
        lambda: MatrixCompletion([to.TraceNorm(), Ten()]).fit(PAIRS, Y.ravel()),
        lambda: SpectralImputer(to.Spectral(Lasso())).fit(Y),
    ],
)
def test_a_route_that_needs_the_parents_closed_forms_refuses(route):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=r"forward|needs"):
        route()


@pytest.mark.parametrize("style", ["bare", "wraps", "no wraps", "no state"])
@pytest.mark.parametrize("kind", [to.TraceNorm, to.Orthogonality])
def test_a_subclass_that_keeps_forward_keeps_its_gap_and_warm_start(kind, style):
    warm = []

    def prox(self, *args, **kwargs):
        warm.append(bool(kwargs.get("state")))
        return kind.prox(self, *args, **kwargs)

    methods = {
        "bare": {},
        "wraps": {"prox": functools.wraps(kind.prox)(lambda *a, **k: prox(*a, **k))},
        "no wraps": {"prox": prox},
        "no state": {"prox": lambda self, W, step: prox(self, W, step)},
    }[style]
    name, options = ("trace", {}) if kind is to.TraceNorm else ("limit", {"gamma": "convex"})
    penalty = variant(kind, **methods)(**options)
    fit = solve(build("missing"), penalty, 0.15 if name == "trace" else 0.05)
    assert fit.objective == pytest.approx(OPTIMA["missing"][name], rel=2e-6)
    assert fit.gap <= 1e-6 * fit.objective and bool(warm) == (style != "bare")
    assert any(warm) == (name == "limit" and "wraps" in style)
    if name == "trace":
        assert MatrixCompletion(penalty, 1.0).fit(PAIRS, Y.ravel()).converged_


@pytest.mark.parametrize(
    ("mine", "ours"),
    [
        (Lasso(), to.KSupportNorm(1)),
        (to.Spectral(Lasso()), to.TraceNorm()),
        (Ridge(), to.KSupportNorm(D, squared=True)),
        (to.Spectral(Ridge()), to.KSupportNorm(D, squared=True)),
    ],
    ids=str,
)
def test_a_users_norm_gets_the_gap_and_grid_of_a_built_in_one(mine, ours):
    loss = build("missing")
    assert alpha_grid(loss, mine) == pytest.approx(alpha_grid(loss, ours))
    fit, best = solve(loss, mine, 0.1), solve(loss, ours, 0.1, tol=1e-12)
    assert fit.objective - best.objective <= fit.gap <= 1e-6 * fit.objective


@pytest.mark.parametrize(
    "methods",
    [
        {"dual": lambda self, g: g.abs().mean(-1)},
        {"dual": lambda self, g: g.abs().amax(-1) / 2},
        {"dual": lambda self, g: g @ g},
        {"forward": lambda self, w: w.abs().clamp_max(50).sum()},
        {"forward": lambda self, w: w.detach().abs().sum()},
    ],
)
def test_a_dual_that_disagrees_with_the_value_gives_no_gap(methods):
    penalty = variant(Lasso, prox=Lasso.prox, **{"dual": Lasso.dual, **methods})()
    assert solve(build("shared"), penalty, 0.1).gap is None


def test_a_bound_above_the_objective_is_reported_and_dropped():
    def wavy(W):
        return (W - 3).square().sum() / 20 + W.cos().sum()

    loss = Custom(wavy, (1, 1), convex=True, dtype=torch.float64)
    with pytest.warns(RuntimeWarning, match="above the objective"):
        fit = solve(loss, to.TraceNorm(squared=True), 0.1, init=torch.full((1, 1), -0.5))
    assert fit.gap is None and all(record.gap is None for record in fit.history)


def test_completion_reports_a_bound_above_its_objective(monkeypatch):
    monkeypatch.setattr(Shrinkage, "lower_bound", lambda *arguments: 1e3)
    with pytest.warns(RuntimeWarning, match="above the objective"):
        model = MatrixCompletion(alpha=1.0).fit(PAIRS, Y.ravel())
    assert model.gap_ is None and not model.converged_


def test_a_forward_with_no_gradient_is_refused_where_one_is_needed():
    class Detached(to.Penalty):
        def forward(self, W):
            return W.detach().abs().sum()

    with pytest.raises(ValueError, match="has no gradient with respect to W"):
        solve(to.losses.LeastSquares(X, Y), Detached(), 0.1)
    W = torch.ones(2, 3)
    optimizer, W.grad = to.optim.Subgradient([W], 0.1, penalty=Detached(), alpha=1.0), W.clone()
    with pytest.raises(ValueError, match="has no gradient with respect to W"):
        optimizer.step()
    assert (W == 1).all()
