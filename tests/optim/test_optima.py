"""Every optimizer reaches cvxpy's optimum, read from the file that make_optima.py writes."""

import json

import pytest
import torch

from tests.optim import make_optima
from torchortho import DisjointSupport, KSupportNorm, Orthogonality, TraceNorm, optim

OPTIMA = json.loads(make_optima.PATH.read_text())
PENALTIES = {
    "trace": (TraceNorm(), 0.5),
    "lasso": (KSupportNorm(1), 0.3),
    "k-support": (KSupportNorm(2, squared=True), 0.3),
    "orthogonality": (Orthogonality(gamma=2), 0.3),
    "disjoint": (DisjointSupport(gamma=1), 0.5),
    "hinge orthogonality": (Orthogonality(gamma=3), 0.2),
    "hinge disjoint": (DisjointSupport(gamma=2), 0.2),
}


class Problem:
    def __init__(self, name, device):
        self.X, self.Y, self.best = (
            torch.tensor(value, dtype=torch.float64, device=device)
            for value in (OPTIMA["X"], OPTIMA["Y"], OPTIMA[name]["W"])
        )
        self.optimum = OPTIMA[name]["objective"]
        self.hinge = name.startswith("hinge")
        self.penalty, self.alpha = PENALTIES.get(name, (None, None))
        self.W = (0.3 * torch.randn(3, 5, dtype=torch.float64)).to(device).requires_grad_()

    def build(self, kind, **options):
        return kind([self.W], penalty=self.penalty, alpha=self.alpha, **options)

    def loss(self):
        scores = self.X @ self.W.T
        if self.hinge:
            return (1 - self.Y.sign() * scores).relu().sum() / len(self.X)
        return (self.Y - scores).square().sum() / (2 * len(self.X))

    def closure(self):
        self.W.grad = None
        loss = self.loss()
        loss.backward()
        return loss

    def excess(self):
        objective = self.loss() + (self.alpha * self.penalty(self.W) if self.penalty else 0)
        return objective.item() / self.optimum - 1


PROXIMAL = {
    "sgd": (optim.ProxSGD, {"lr": 0.1}),
    "momentum": (optim.ProxSGD, {"lr": 0.05, "momentum": 0.9}),
    "adam": (optim.ProxAdam, {"lr": 0.05}),
}


@pytest.mark.parametrize("name", ["trace", "lasso", "k-support", "orthogonality", "disjoint"])
@pytest.mark.parametrize(
    "method", ["adam", "momentum", pytest.param("sgd", marks=pytest.mark.slow)]
)
def test_proximal(name, method, device):
    problem = Problem(name, device)
    kind, options = PROXIMAL[method]
    optimizer = problem.build(kind, **options)
    for _ in range(3000):
        optimizer.step(problem.closure)
        if (problem.W - problem.best).abs().max() < 3e-4:
            break
    assert abs(problem.excess()) < 1e-6
    if name == "trace":
        assert torch.linalg.svdvals(problem.W)[2] < 1e-14
    elif name == "orthogonality":
        exact = (problem.best @ problem.best.T).abs() < 1e-5
        assert exact.any() and (problem.W @ problem.W.T)[exact].abs().max() < 1e-8
    else:
        assert torch.equal(problem.W == 0, problem.best.abs() < 1e-4)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (optim.Subgradient, "orthogonality"),
        (optim.Subgradient, "k-support"),
        (optim.ProjectedSubgradient, "disjoint"),
    ],
)
def test_subgradient(kind, name, device):
    problem = Problem(name, device)
    optimizer = problem.build(kind, lr=0.25)
    for _ in range(1000):
        optimizer.step(problem.closure)
    assert -1e-7 < problem.excess() < (2e-3 if kind is optim.Subgradient else 1e-6)
    if kind is optim.ProjectedSubgradient:
        assert torch.equal(problem.W == 0, problem.best.abs() < 1e-4)
        assert (problem.W.abs() <= optimizer.state[problem.W]["bound"]).all()


@pytest.mark.parametrize(
    "name", ["hinge orthogonality", pytest.param("hinge disjoint", marks=pytest.mark.slow)]
)
def test_rda_closes_in_from_both_sides(name, device):
    problem = Problem(name, device)
    optimizer = problem.build(optim.RDA)
    for _ in range(1500):
        optimizer.step(problem.closure)
        assert optimizer.lower_bound() <= problem.optimum + 1e-8
    assert -1e-7 < problem.excess() < 2e-3
    assert optimizer.lower_bound() > 0.9 * problem.optimum


@pytest.mark.parametrize(
    ("name", "norm", "radius"),
    [("trace ball", TraceNorm(), 1.5), ("lasso balls", KSupportNorm(1, squared=True), 0.8)],
)
@pytest.mark.parametrize("search", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_frank_wolfe(name, norm, radius, search, device):
    problem = Problem(name, device)
    optimizer = optim.FrankWolfe([problem.W], norm=norm, radius=radius)

    def exact(directions):
        curvature = (problem.X @ directions[0].T).square().sum() / len(problem.X)
        return (-(problem.W.grad * directions[0]).sum() / curvature).clamp(0, 1)

    for _ in range(600):
        loss = optimizer.step(problem.closure, line_search=exact if search else None)
        assert loss.item() - optimizer.gap() <= problem.optimum + 1e-7
    assert (norm.norm(problem.W) <= radius + 1e-12).all()
    assert -1e-7 < problem.excess() < (1e-2 if search else 1e-4)


@pytest.mark.slow
def test_the_saved_optima_are_cvxpys():
    pytest.importorskip("cvxpy")
    for name, fresh in make_optima.make().items():
        if name in ("X", "Y"):
            assert fresh == OPTIMA[name]
        else:
            assert fresh["objective"] == pytest.approx(OPTIMA[name]["objective"], rel=1e-6)
