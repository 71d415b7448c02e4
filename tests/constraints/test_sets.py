"""The constraints as sets: projections against NumPy and cvxpy, values, arguments and `solve`."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn

from torchortho import (
    AtomicNorm,
    Grouped,
    KSupportNorm,
    Orthogonality,
    Regularizer,
    Spectral,
    TraceNorm,
    optim,
    solve,
)
from torchortho.constraints import (
    Ball,
    Constraint,
    NonNegative,
    Orthonormal,
    Rank,
    Sparse,
    SpectralBound,
    UnitRows,
)
from torchortho.losses import LeastSquares

#: Each set, and what its projection makes of the singular values.
SPECTRAL = [
    (Orthonormal(2.0), lambda s: 2 + 0 * s),
    (SpectralBound(1.5), lambda s: s.clip(max=1.5)),
    (Rank(2), lambda s: s * (np.arange(len(s)) < 2)),
    (Rank(keep=0.5), lambda s: s * (np.arange(len(s)) < 1)),
    (Ball(TraceNorm(), 0.0), lambda s: 0 * s),
]
SETS = [
    Orthonormal(),
    SpectralBound(0.5),
    Rank(2),
    Ball(TraceNorm(), 1.0),
    Ball(KSupportNorm(2), 1),
    Sparse(2),
    UnitRows(2.0),
    NonNegative(),
]
each = pytest.mark.parametrize("constraint", SETS, ids=repr)


@pytest.mark.parametrize(("constraint", "spectrum"), SPECTRAL, ids=lambda x: repr(x)[:12])
@pytest.mark.parametrize("shape", [(4, 7), (7, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_projection_is_that_of_the_singular_values(constraint, spectrum, shape, dtype, device):
    W = torch.randn(3, *shape, dtype=dtype)
    for item, found in zip(W, constraint.prox(W.to(device), 0.0).cpu(), strict=True):
        U, sigma, Vh = np.linalg.svd(item.double().numpy(), full_matrices=False)
        atol = 200 * torch.finfo(dtype).eps
        np.testing.assert_allclose(found, U * spectrum(sigma) @ Vh, atol=atol)


@each
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_value_is_zero_on_the_set_and_infinite_off_it(constraint, dtype, device):
    W = (3 * torch.randn(5, 8, device=device)).to(dtype)
    for start in (W, 0 * W, W[:1].expand(5, -1)):
        assert constraint(constraint.prox(start, 1.0)) == 0
    assert constraint(W) == torch.inf
    W[0, 0] = torch.nan
    both = constraint.prox(torch.stack([W, torch.ones_like(W)]), 1.0)
    assert constraint(W).isnan() and both[0].isnan().any() and both[1].isfinite().all()


@pytest.mark.parametrize(
    ("shape", "keep", "rank"), [((768, 3072), 0.5, 307), ((200, 200), 0.29, 29), ((4, 4), 0.01, 1)]
)
def test_keep_is_the_share_that_two_factors_hold(shape, keep, rank):
    W = torch.zeros(shape).fill_diagonal_(1) * torch.linspace(2, 1, shape[1])
    assert (Rank(keep=keep).prox(W, 1.0).diagonal() > 0.5).sum() == rank


@each
def test_a_use_by_gradient_names_the_prox_and_a_soft_penalty(constraint):
    layer = nn.Linear(6, 4)
    reg, message = Regularizer(layer, constraint), r'mode="prox".*penalty [A-Z]'
    if isinstance(constraint, (UnitRows, NonNegative)):  # No penalty of the library suits these.
        message = r'mode="prox".*ProxAdam\.$'
    for mode in ("grad", "decoupled"):
        with pytest.raises(ValueError, match=message):
            reg.attach(torch.optim.Adam(layer.parameters()), mode)
    with pytest.raises(ValueError, match=message):
        optim.Subgradient([layer.weight], 0.1, penalty=constraint, alpha=1.0)
    with pytest.raises(NotImplementedError, match=message):
        reg().backward()
    with pytest.raises(ValueError, match="nothing to calibrate"):
        reg.calibrate(layer.weight.sum())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (Rank, ValueError, "neither"),
        (lambda: Rank(2, keep=0.5), ValueError, "both"),
        (lambda: Rank(0.5), TypeError, r"keep=0\.5"),
        (Sparse, ValueError, r"Sparse\(keep=0\.5\); got neither"),
        (lambda: Sparse(keep=0), ValueError, "above 0"),
        (lambda: UnitRows(0), ValueError, "above 0"),
        (lambda: Constraint().prox(torch.ones(2, 2)), NotImplementedError, "must define nearest"),
        (lambda: Rank(0), ValueError, "at least 1"),
        (lambda: Rank(keep=50), ValueError, "share"),
        (lambda: Orthonormal(0), ValueError, "above 0"),
        (lambda: SpectralBound(float("nan")), ValueError, "bound"),
        (lambda: Ball(Orthogonality(), 1), TypeError, "projection"),
        (lambda: Ball(TraceNorm, 1), TypeError, "projection"),
        (lambda: Ball(AtomicNorm(), 1)(torch.ones(3, 3)), ValueError, "two rows"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@each
def test_it_is_cloned_and_pickled_and_adds_no_state(constraint):
    W = torch.randn(4, 6)
    for copied in (clone(constraint), pickle.loads(pickle.dumps(constraint))):
        assert torch.equal(copied.prox(W, 1.0), constraint.prox(W, 1.0)) and not copied.state_dict()


def test_the_report_shows_the_distance():
    layer = nn.Linear(3, 3)
    layer.weight.data = torch.diag(torch.tensor([5.0, 4, 3]))
    assert Regularizer(layer, Rank(1)).report()[0]["value"] == pytest.approx(5)


def regression(dtype=torch.float64):
    """Features whose variances span a factor of 100, along no axis."""
    rotation = torch.linalg.qr(torch.randn(8, 8, dtype=dtype)).Q
    X = torch.randn(60, 8, dtype=dtype) * torch.logspace(0, -1, 8) @ rotation
    return X, X @ torch.randn(8, 5, dtype=dtype) * 0.6 + 0.1 * torch.randn(60, 5, dtype=dtype)


def reduced_rank(X, Y, k):
    """Project the fitted values of least squares onto their k leading directions."""
    W = torch.linalg.lstsq(X, Y).solution
    Vh = torch.linalg.svd(X @ W).Vh[:k]
    return (W @ Vh.T @ Vh).T


def by_cvxpy(X, Y, norm, bound):
    cp = pytest.importorskip("cvxpy")
    W = cp.Variable((Y.shape[1], X.shape[1]))
    fit = cp.Minimize(cp.sum_squares(X.numpy() @ W.T - Y.numpy()))
    cp.Problem(fit, [cp.norm(W, norm) <= bound]).solve("CLARABEL")
    return torch.from_numpy(W.value)


def problem(name):
    """Return a constraint, its data, and the optimum by a closed form or by cvxpy."""
    X, Y = regression()
    if name == "rank":
        return Rank(2), X, Y, reduced_rank(X, Y, 2)
    if name == "procrustes":  # With T ≥ d, ‖X Wᵀ‖ is the same all over the set.
        X = X[:, :5]
        U, _, Vh = torch.linalg.svd(Y.T @ X)
        return Orthonormal(), X, Y, U @ Vh
    if name == "bound":
        return SpectralBound(), X, Y, by_cvxpy(X, Y, 2, 1.0)
    return Ball(TraceNorm(), 2.0), X, Y, by_cvxpy(X, Y, "nuc", 2.0)


NAMES = ["rank", "procrustes", "bound", "ball"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_solve_needs_no_alpha(name, dtype):
    constraint, X, Y, best = problem(name)
    fit = solve(LeastSquares(X.to(dtype), Y.to(dtype)), constraint, restarts=3)
    optimum = LeastSquares(X, Y)(best).item()
    assert fit.converged and constraint(fit.weight) == 0
    assert fit.objective == pytest.approx(optimum, rel=1e-4)
    assert (fit.gap is not None) == constraint.is_convex(5)
    with pytest.raises(ValueError, match="no radius"):
        solve(LeastSquares(X, Y), constraint, radius=1.0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("way", ["attach", pytest.param("ProxAdam", marks=pytest.mark.slow)])
def test_adam_reaches_the_optimum(name, way):
    constraint, X, Y, best = problem(name)
    layer = nn.Linear(X.shape[1], 5, bias=False)
    # The orthogonal group has two parts, and no path leads from one to the other.
    layer.weight.data = (
        best.float() + 0.3 * torch.randn(best.shape) if name == "procrustes" else layer.weight.data
    )
    if way == "attach":
        optimizer, owner = (
            torch.optim.Adam(layer.parameters(), 0.02),
            Regularizer(layer, constraint),
        )
        owner.attach(optimizer, "prox")
    else:
        optimizer = owner = optim.ProxAdam(layer.parameters(), 0.02, penalty=constraint)
    for _ in range(700):
        layer.weight.grad = ((layer.weight.detach().double() @ X.T - Y.T) @ X / len(X)).float()
        optimizer.step()
    owner.finish()
    loss = LeastSquares(X, Y)
    assert constraint(layer.weight) == 0
    assert loss(layer.weight.detach().double()) <= 1.01 * loss(best)


def test_a_ball_takes_its_norm_along_to_another_dtype():
    norm = TraceNorm()
    norm.register_buffer("weights", torch.ones(2))
    Ball(norm, 1.0).double()
    assert norm.weights.dtype == torch.float64


def test_a_constraint_is_no_base_for_spectral():
    with pytest.raises(TypeError, match=r"use Ball\(Spectral"):
        Spectral(Ball(KSupportNorm(2), 1.0))


@each
@pytest.mark.parametrize("operator", ["project", "dual", "lmo"])
def test_a_norms_operator_points_to_prox(constraint, operator):
    with pytest.raises(NotImplementedError, match=r"prox\(W\): the projection"):
        getattr(constraint, operator)(torch.randn(3, 4))


def largest(row, k):
    return np.where(np.abs(row) >= np.sort(np.abs(row))[-k], row, 0)


@pytest.mark.parametrize(
    ("constraint", "reference"),
    [
        (Sparse(3), lambda row: largest(row, 3)),
        (Sparse(30), lambda row: row),
        (Sparse(keep=0.29), lambda row: largest(row, 2)),
        (Sparse(keep=0.01), lambda row: largest(row, 1)),
        (UnitRows(2.0), lambda row: 2 * row / np.linalg.norm(row)),
        (NonNegative(), lambda row: np.maximum(row, 0)),
    ],
)
@pytest.mark.parametrize("shape", [(7,), (2, 3, 7)])
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_a_constraint_on_rows_projects_each(constraint, reference, shape, scale, device):
    W = scale * torch.randn(shape)
    expected = np.apply_along_axis(reference, -1, W.double().numpy())
    np.testing.assert_allclose(constraint.prox(W.to(device)).cpu(), expected, rtol=1e-6)


def test_a_grouped_constraint_keeps_the_longest_rows():
    constraint, W = Grouped(Sparse(2)), torch.tensor([[3.0, 4], [0, 1], [-2, 0]])
    assert constraint.prox(W, 1.0).tolist() == [[3, 4], [0, 0], [-2, 0]]
    assert (constraint(W), constraint(constraint.prox(W, 1.0))) == (torch.inf, 0)
    X, Y = regression()
    assert solve(LeastSquares(X, Y), constraint).weight.any(1).sum() == 2


class Centred(Constraint):
    """Written for one matrix, and in place."""

    def __init__(self, mean=0.0):
        super().__init__()
        self.mean = mean

    def nearest(self, W):
        return W.sub_(W.mean() - self.mean)

    def is_convex(self, T):
        return True


def test_a_users_constraint_needs_only_nearest(device):
    constraint, W = clone(Centred()).set_params(mean=2.0), torch.randn(3, 4, 5, device=device)
    before, found = W.clone(), pickle.loads(pickle.dumps(constraint)).prox(W)
    torch.testing.assert_close(found, W - W.mean((1, 2), keepdim=True) + 2)
    assert torch.equal(W, before) and (constraint(found), constraint(W)) == (0, torch.inf)
    assert constraint(constraint.prox(W[0, 0])) == 0


def test_a_users_constraint_is_solved_and_trained():
    target = torch.randn(3, 4, dtype=torch.float64)
    best = target - target.mean() + 1
    fit = solve(LeastSquares(torch.eye(4).double(), target.T), Centred(1.0), tol=1e-12)
    torch.testing.assert_close(fit.weight, best, rtol=0, atol=1e-5)
    W = torch.zeros_like(target)
    optimizer = optim.ProxSGD([W], 0.5, penalty=Centred(1.0))
    for _ in range(100):
        W.grad = W - target
        optimizer.step()
    torch.testing.assert_close(W, best)


def test_a_new_nearest_replaces_all_that_the_parent_knew_of_its_set():
    class Shifted(Orthonormal):
        def nearest(self, W):
            return super().nearest(W - 1) + 1

    W = torch.randn(3, 5)
    optimizer, W.grad = optim.ProxSGD([W], 0.1, penalty=Shifted()), torch.ones(3, 5)
    optimizer.step()
    torch.testing.assert_close((W - 1) @ (W - 1).T, torch.eye(3))


def test_a_nearest_of_another_shape_is_named():
    wrong = type("Wrong", (Constraint,), {"nearest": lambda self, W: W.sum()})
    with pytest.raises(ValueError, match=r"Wrong.nearest must return .* \(2, 3\)"):
        wrong().prox(torch.ones(2, 3))
