"""The routes that test_optima.py leaves out, on each device."""

import pickle

import pytest
import torch

import torchortho as to
from tests.solvers.problems import LOSSES, PENALTIES, arguments, build
from tests.solvers.test_optima import OPTIMA
from torchortho.losses import LeastSquares, _spectrum
from torchortho.solvers import alpha_grid, path, solve


def on(device, name, dtype=torch.float64):
    return build(name, lambda X: torch.tensor(X, dtype=dtype, device=device))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("name", ["shared", "long", "logistic missing", "hinge"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_design_that_is_never_made_dense(name, layout, device, monkeypatch):
    monkeypatch.setattr(_spectrum, "_MAX_ENTRIES", 0)
    loss = build(name, lambda X: torch.tensor(X, device=device).to_sparse(layout=layout))
    fit = solve(loss, PENALTIES["strict"][0], 0.2, tol=1e-2)
    assert fit.weight.device.type == device.type
    assert fit.objective == pytest.approx(OPTIMA[name]["strict"], rel=1e-2)


def test_a_design_for_each_task(device):
    _, data, options = arguments("long")
    rows = [options["tasks"] == t for t in range(4)]
    X, Y = ([torch.tensor(part[own], device=device) for own in rows] for part in data)
    fit = solve(LeastSquares(X, Y, intercept=True), to.TraceNorm(), 0.15)
    assert fit.intercept.device == fit.weight.device == X[0].device
    assert fit.objective == pytest.approx(OPTIMA["long"]["trace"], rel=2e-6)


routes = pytest.mark.parametrize(
    ("name", "penalty", "alpha", "solver"),
    [
        ("shared", to.Orthogonality(gamma=0.1), 5.0, "gram"),
        ("wide", to.Orthogonality(gamma=0.1), 0.2, "gram"),
        ("shared", to.TraceNorm(), 0.0, "gram"),
        ("missing", to.DisjointSupport(gamma=0.1), 0.5, "fista"),
        ("logistic shared", to.Orthogonality(gamma=2.5), 0.1, "fista"),
        ("missing", to.Orthogonality(power=2, target=1.0), 0.02, "lbfgs"),
    ],
)


@routes
def test_non_convex_and_unpenalised_fits_converge(name, penalty, alpha, solver, device):
    fit = solve(on(device, name), penalty, alpha, tol=1e-3, restarts=1)
    assert fit.solver == solver and fit.converged and fit.weight.device.type == device.type


@pytest.mark.slow
@routes
def test_non_convex_and_unpenalised_fits_agree_with_the_cpu(name, penalty, alpha, solver, gpu):
    fit, host = (solve(on(d, name), penalty, alpha, tol=1e-3, restarts=1) for d in (gpu, "cpu"))
    assert fit.solver == host.solver == solver
    assert fit.objective == pytest.approx(host.objective, rel=1e-2)


@pytest.mark.parametrize("name", LOSSES)
def test_a_path_in_float32_and_a_warm_start_from_the_cpu(name, device):
    loss, penalty = on(device, name, torch.float32), PENALTIES["strict"][0]
    grid = alpha_grid(loss, penalty, 2, ratio=0.3)
    assert grid == pytest.approx(alpha_grid(build(name), penalty, 2, ratio=0.3), rel=1e-4)
    host = pickle.loads(pickle.dumps(solve(build(name), penalty, grid[0], tol=1e-2)))
    fits = path(loss, penalty, grid, init=host, tol=1e-2)
    assert fits[0].objective == pytest.approx(host.objective, rel=1e-2)
    assert all(fit.converged and fit.weight.device.type == device.type for fit in fits)
