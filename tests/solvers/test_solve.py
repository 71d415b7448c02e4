import itertools
import pickle
import sys

import pytest
import scipy.sparse
import torch

import torchortho as to
from tests.solvers.problems import PENALTIES, D, T, arguments, build
from tests.solvers.test_optima import OPTIMA
from torchortho.losses import Custom, LeastSquares, _spectrum
from torchortho.losses._base import datafit_of
from torchortho.solvers import ConvergenceWarning, _stopping, alpha_grid, path, solve


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


class Ridge(to.Penalty):
    def forward(self, W):
        return W.square().sum() / 2


class ProximalRidge(Ridge):
    def prox(self, W, step):
        return W / (1 + step)


class Unsummed(to.Penalty):
    def forward(self, W):
        return W.square().sum(1)


class Doubled(to.TraceNorm):
    def forward(self, W):
        return 2 * super().forward(W)

    def prox(self, W, step, *, state=None):
        return super().prox(W, 2 * step)


@pytest.mark.parametrize(("penalty", "solver"), [(Ridge(), "lbfgs"), (ProximalRidge(), "fista")])
def test_a_users_penalty_converges_without_a_gap(penalty, solver):
    X, Y = randn(20, 4), randn(20, 3)
    fit = solve(LeastSquares(X, Y), penalty, 0.3)
    assert (fit.solver, fit.converged, fit.gap) == (solver, True, None)
    expected = torch.linalg.solve(X.T @ X + 6 * torch.eye(4), X.T @ Y).T
    torch.testing.assert_close(fit.weight, expected, atol=1e-4, rtol=0)


def test_a_subclass_does_not_inherit_its_parents_gap():
    fit = solve(build("shared"), Doubled(), 0.075)
    assert fit.gap is None and fit.objective == pytest.approx(OPTIMA["shared"]["trace"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_function_is_a_loss_and_only_a_convex_one_has_a_gap(dtype, device):
    X, Y = (torch.tensor(data, dtype=dtype, device=device) for data in arguments("shared")[1])
    X.requires_grad_()

    def function(W):
        return (X @ W.T - Y).square().sum() / (2 * len(X))

    start = torch.zeros(T, D, dtype=dtype, device=device)
    loss = Custom(function, (T, D), convex=True, dtype=dtype, device=device)
    penalty, options = PENALTIES["k-support"][0], {"init": start, "max_iter": 300}
    bare, promised = (solve(each, penalty, 0.1, **options) for each in (function, loss))
    assert bare.gap is None and promised.gap < 1e-4 * promised.objective
    trace = solve(loss, to.TraceNorm(), 0.15, **options)
    for fit, name in [(bare, "k-support"), (promised, "k-support"), (trace, "trace")]:
        assert fit.objective == pytest.approx(OPTIMA["shared"][name], rel=1e-5)
        assert fit.weight.dtype == dtype and not fit.weight.requires_grad
    assert X.grad is None and not start.any()


@pytest.mark.parametrize("convex", [False, True])
@pytest.mark.parametrize("start", ["distant", "warm"])
def test_a_functions_start_does_not_set_its_tolerance(start, convex):
    X = torch.randn(40, 6)
    Y = 3 * X @ torch.randn(6, 3) + 0.1 * torch.randn(40, 3)
    exact, penalty = LeastSquares(X.double(), Y.double()), to.TraceNorm(squared=True)
    best = solve(exact, penalty, 1e-4, tol=1e-12)
    loss = Custom(lambda W: (X @ W.T - Y).square().sum() / 80, (3, 6), convex=convex)
    init = 1e4 * torch.randn(3, 6) if start == "distant" else solve(exact, penalty, 2e-4).weight
    fit = solve(loss, penalty, 1e-4, init=init, max_iter=200)
    W = fit.weight.double()
    excess = (exact(W) + 1e-4 * penalty(W)).item() - best.objective
    assert fit.converged and excess <= 64 * torch.finfo().eps * exact(0 * W).item()
    assert not convex or excess <= fit.gap


def test_one_task_with_a_zero_coupling_is_unpenalised():
    loss = to.losses.Logistic(randn(40, 3), torch.arange(40) % 2)
    fit = solve(loss, to.DisjointSupport(gamma=0), 0.1, max_iter=100)
    assert fit.objective == pytest.approx(solve(loss, to.TraceNorm(), 0.0).objective, rel=1e-6)


def test_a_vector_and_a_function_with_a_domain():
    fit = solve(lambda w: -w.log().sum(), to.KSupportNorm(1), 4.0, init=torch.ones(3).double())
    torch.testing.assert_close(fit.weight, torch.full((3,), 0.25).double(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["limit", "trace", "exclusive", "cluster"])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_datas_scale_does_not_matter(name, scale):
    (X, Y), (penalty, setting) = arguments("shared")[1], PENALTIES[name]
    alpha = setting["alpha"] * scale ** (1 if name == "trace" else 2)
    for loss, strength, factor in [
        (LeastSquares(scale * X, Y), alpha, 1),
        (LeastSquares(scale * X, scale * Y), setting["alpha"] * scale**2, scale**2),
    ]:
        fit = solve(loss, penalty, strength)
        assert fit.objective / factor == pytest.approx(OPTIMA["shared"][name], rel=2e-6)


def test_a_feature_of_enormous_scale_does_not_hide_the_others():
    X, Y = randn(30, 3) * torch.tensor([1e9, 1, 1]), randn(30, 2)
    fit = solve(LeastSquares(X, Y), to.Orthogonality(torch.eye(2)), 0.1)
    expected = torch.linalg.solve(X.T @ X + 3 * torch.eye(3), X.T @ Y).T
    torch.testing.assert_close(fit.weight, expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["limit", "trace", "trace ball", "exclusive", "cluster", "quartic"]
)
def test_nothing_to_learn_gives_zero(name):
    penalty, setting = PENALTIES[name]
    for X, Y in [(randn(5, 3), torch.zeros(5, 2)), (torch.zeros(5, 3), randn(5, 2))]:
        fit = solve(LeastSquares(X, Y), penalty, **setting)
        assert fit.converged and not fit.weight.any()


@pytest.mark.parametrize("solver", ["gram", "admm", "fista"])
def test_a_diagonal_coupling_is_a_ridge_for_each_task(solver):
    X, Y, ridges = randn(9, 3), randn(9, 2), torch.tensor([0.5, 4.0]).double()
    fit = solve(LeastSquares(X, Y), to.Orthogonality(ridges.diag()), 1, solver=solver, tol=1e-12)
    expected = torch.linalg.solve(X.T @ X + 9 * ridges[:, None, None] * torch.eye(3), Y.T @ X)
    torch.testing.assert_close(fit.weight, expected, atol=1e-5, rtol=0)


def test_no_penalty_is_plain_regression():
    X, Y = randn(4, 7), randn(4, 2)
    fit = solve(LeastSquares(X, Y), to.Orthogonality(), 0)
    torch.testing.assert_close(fit.weight, (torch.linalg.pinv(X) @ Y).T)
    fit = solve(build("logistic shared"), to.TraceNorm(), 0)
    assert fit.gap <= 1e-6 * fit.objective


@pytest.mark.parametrize("name", ["limit", "cluster"])
def test_a_sparse_design_too_large_to_factor(name, monkeypatch):
    monkeypatch.setattr(_spectrum, "_MAX_ENTRIES", 0)
    fit = solve(build("missing", scipy.sparse.csr_array), PENALTIES[name][0], 0.05)
    assert fit.solver == "fista" and fit.gap <= 1e-6 * fit.objective
    assert fit.objective == pytest.approx(OPTIMA["missing"][name], rel=2e-6)


def test_the_structure_is_exact():
    loss = build("shared")
    assert torch.linalg.matrix_rank(solve(loss, to.TraceNorm(), 2.0).weight) < T
    assert (solve(loss, to.DisjointSupport(gamma=0.1), 50.0).weight != 0).sum(0).max() == 1
    W = solve(loss, to.Orthogonality(gamma=0.1), 5.0, tol=1e-12).weight
    assert (W @ W.T).triu(1).abs().max() < 1e-9


def test_a_non_convex_gap_closes_where_the_loss_is_curved_enough():
    loss, penalty = LeastSquares(randn(60, 8), randn(60, 4)), to.Orthogonality(gamma=0)
    fits = [solve(loss, penalty, 0.1, solver=name, restarts=3) for name in ("gram", "fista")]
    assert all(fit.gap <= 1e-6 * fit.objective and fit.n_iter < 40 for fit in fits)
    assert fits[0].objective == pytest.approx(fits[1].objective, rel=2e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [to.Orthogonality, to.DisjointSupport])
def test_non_convex_gaps_hold_against_brute_force(kind, seed):
    torch.manual_seed(seed)
    X, Y, penalty = randn(3, 2), randn(3, 2), kind(gamma=0.1)
    Y[:, 1] = Y[:, 0] + 0.1 * Y[:, 1]
    fit = solve(LeastSquares(X, Y), penalty, 2.0, restarts=6)
    best, each = randn(100, 2, 2), kind(gamma=0.1, reduction="none")
    for spread in torch.logspace(0, -4, 50):
        trials = torch.cat([best[None], best + spread * randn(20, *best.shape)])
        values = (X @ trials.mT - Y).square().sum((-2, -1)) / 6 + 2 * each(trials)
        best = trials[values.argmin(0), torch.arange(len(best))]
    assert fit.converged
    assert fit.objective - fit.gap <= values.min() and fit.objective <= values.min() * (1 + 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.3, 5.0])
def test_fista_stops_at_a_stationary_point_with_more_rows_than_columns(alpha):
    X, Y, penalty = randn(12, 2), randn(12, 5), to.Orthogonality(gamma=0.1)
    loss = LeastSquares(X, Y)
    # A gap that closes ends the run, and pins the weight only to the square root of tol.
    fit = solve(loss, penalty, alpha, solver="fista", tol=1e-10, max_iter=300)
    moved = penalty.prox(
        fit.weight - 0.01 * datafit_of(loss).value_and_gradient(fit.weight)[1], 0.01 * alpha
    )
    assert (moved - fit.weight).norm() / 0.01 < 1e-4
    assert fit.gap <= fit.objective


def test_wide_rows_turn_orthogonal_in_the_directions_that_the_data_cannot_see():
    X, Y = randn(2, 9), randn(2, 4)
    fit = solve(LeastSquares(X, Y), to.Orthogonality(gamma=0), 0.5)
    assert fit.converged and fit.objective < 1e-9


@pytest.mark.slow
def test_restarts_are_seeded_and_never_worse():
    loss, penalty = build("wide"), to.DisjointSupport(gamma=0.1)
    before = torch.get_rng_state()
    plain, first, second = (solve(loss, penalty, 1.0, tol=1e-3, restarts=r) for r in (0, 3, 3))
    assert torch.equal(first.weight, second.weight) and torch.equal(before, torch.get_rng_state())
    assert first.objective <= plain.objective and first.n_iter > plain.n_iter
    assert first.objective == pytest.approx(min(record.objective for record in first.history))


@pytest.mark.parametrize(
    ("loss", "name"), [("shared", "strict"), ("long", "trace"), ("logistic shared", "exclusive")]
)
def test_a_solution_is_a_warm_start_and_survives_pickling(loss, name):
    loss, (penalty, setting) = build(loss), PENALTIES[name]
    cold = pickle.loads(pickle.dumps(solve(loss, penalty, **setting)))
    warm, again = (solve(loss, penalty, **setting, init=cold) for _ in range(2))
    assert warm.n_iter <= 3 < cold.n_iter and torch.equal(warm.weight, again.weight)


def test_a_path_matches_cold_solves_in_the_order_given():
    loss, alphas = build("missing"), [0.1, 1.0, 0.3, 0.1]
    for fit, alpha in zip(path(loss, to.TraceNorm(), alphas), alphas, strict=True):
        assert fit.alpha == alpha
        assert fit.objective == pytest.approx(solve(loss, to.TraceNorm(), alpha).objective, 2e-6)


def test_the_grid_starts_where_the_fit_does():
    loss = build("missing")
    grid = alpha_grid(loss, to.TraceNorm(), 5, ratio=0.01)
    assert len(grid) == 5 and grid[-1] == pytest.approx(grid[0] / 100)
    assert not solve(loss, to.TraceNorm(), 1.001 * grid[0]).weight.any()
    assert solve(loss, to.TraceNorm(), 0.99 * grid[0]).weight.any()
    free = solve(loss, to.TraceNorm(), 0).weight
    for name in ("limit", "k-support", "exclusive"):
        penalty = PENALTIES[name][0]
        first, last = path(loss, penalty, alpha_grid(loss, penalty, 2))
        assert first.weight.norm() < 0.2 * free.norm()
        assert (last.weight - free).norm() < 0.05 * free.norm()


def test_it_works_inside_inference_mode_and_autocast():
    with torch.inference_mode(), torch.autocast("cpu"):
        fit = solve(build("shared"), to.Orthogonality(power=2), 0.1)
    assert fit.objective == pytest.approx(OPTIMA["shared"]["quartic"], rel=2e-6)


def test_the_weight_can_go_on_to_be_trained():
    weight = solve(build("shared"), to.Orthogonality(), 0.01).weight.requires_grad_()
    weight.square().sum().backward()
    assert torch.equal(weight.grad, 2 * weight)


def test_only_a_long_run_in_a_terminal_shows_progress(capsys, monkeypatch):
    for delay, progress, terminal in itertools.product((1e9, 0.0), (False, True), (False, True)):
        monkeypatch.setattr(_stopping, "_PROGRESS_DELAY", delay)
        monkeypatch.setattr(sys.stderr, "isatty", lambda terminal=terminal: terminal)
        solve(build("shared"), to.Orthogonality(), 0.01, progress=progress)
        assert ("solve" in capsys.readouterr().err) == (progress and terminal and delay == 0)


def test_an_array_is_a_start():
    fit = solve(build("shared"), to.TraceNorm(), 0.15, solver="fista", tol=1e-12)
    warm = solve(build("shared"), to.TraceNorm(), 0.15, solver="fista", init=fit.weight.numpy())
    assert warm.n_iter == 1


def test_a_diverging_run_warns_and_returns_its_best_point():
    with pytest.warns(ConvergenceWarning, match="non-finite"):
        fit = solve(build("shared"), to.Orthogonality(), 0.1, solver="subgradient", lr=1e9)
    assert not fit.converged and fit.weight.isfinite().all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"alpha": None}, ValueError, "neither"),
        ({"radius": 1.0}, ValueError, "both"),
        ({"alpha": -1}, ValueError, "alpha must be"),
        ({"alpha": "auto"}, TypeError, "solvers.path"),
        ({"penalty": Unsummed()}, ValueError, r"gave shape \(4,\)"),
        ({"loss": torch.ones(9, 2), "penalty": torch.ones(9)}, TypeError, r"LeastSquares\(X, Y"),
        ({"tol": float("nan")}, ValueError, "tol must be"),
        ({"max_iter": 0}, ValueError, "max_iter must be"),
        ({"solver": "newton"}, ValueError, "solver must be one of"),
        ({"solver": "gram"}, ValueError, 'needs Orthogonality.*takes "admm"'),
        ({"solver": "frank-wolfe"}, ValueError, "needs radius="),
        ({"solver": "primal-dual"}, ValueError, "HierarchicalHinge"),
        ({"solver": "rda", "penalty": to.Orthogonality()}, ValueError, "strictly convex"),
        ({"lr": 0.1}, ValueError, "lr is for"),
        ({"pairwise": "closed"}, ValueError, "sum of the rest of each row"),
        ({"penalty": to.TraceNorm}, TypeError, "instance of torchortho.Penalty"),
        ({"penalty": to.TraceNorm(reduction="mean")}, ValueError, "reduction='sum'"),
        ({"penalty": to.Orthogonality(torch.eye(3))}, ValueError, "3 × 3"),
        ({"penalty": to.AtomicNorm()}, ValueError, "atomic norm needs"),
        ({"penalty": Ridge(), "alpha": None, "radius": 1}, NotImplementedError, "has no"),
        (
            {"penalty": to.Orthogonality(), "alpha": None, "radius": 1},
            NotImplementedError,
            "has no",
        ),
        ({"init": torch.zeros(D, T)}, ValueError, "init has shape"),
        ({"init": torch.full((T, D), torch.nan)}, ValueError, "init holds NaN"),
        ({"loss": torch.zeros(3)}, TypeError, "torchortho.losses"),
        ({"loss": torch.sum}, ValueError, "needs init="),
        ({"loss": lambda W: W.detach().sum(), "init": torch.ones(2, 2)}, ValueError, "no gradient"),
        ({"loss": lambda W: W.log().sum(), "init": torch.zeros(2, 2)}, ValueError, "at the start"),
    ],
)
def test_bad_arguments_name_their_cause(changes, error, message):
    with pytest.raises(error, match=message):
        solve(**{"loss": build("shared"), "penalty": to.TraceNorm(), "alpha": 0.1, **changes})
