"""What is particular to ``DisjointSupport``: near-disjoint values, and global non-convex proxes."""

import itertools

import pytest
import torch

import torchortho as to
from tests.penalties import reference as ref
from tests.penalties.cases import assert_near, value_and_gradient
from torchortho.functional import project_abs_bound


def brute_force_prox(z, K, step):
    """Try every support of one column, and keep the best non-negative stationary point."""
    system, best = torch.eye(len(z), dtype=z.dtype) + step * K, torch.zeros_like(z)
    for size in range(1, len(z) + 1):
        for support in map(list, itertools.combinations(range(len(z)), size)):
            x = torch.zeros_like(z)
            x[support] = torch.linalg.solve(system[support][:, support], z[support])
            if (x >= 0).all() and x @ z > best @ z:
                best = x
    return best


@pytest.mark.parametrize("gamma", [0, 0.1, 0.7, 1, 3])
@pytest.mark.parametrize("step", [0.2, 0.9, 5.0])
def test_the_uniform_prox_is_the_global_minimum(gamma, step, device):
    Z = torch.randn(4, 6, dtype=torch.float64)
    columns = [brute_force_prox(z.abs(), ref.uniform(4, gamma), step) for z in Z.T]
    expected = torch.stack(columns, 1) * Z.sign()
    X = to.DisjointSupport(gamma=gamma).prox(Z.to(device), step).cpu()
    assert_near(X, expected, 1e-12)
    assert torch.equal(X == 0, expected == 0)


def test_the_prox_at_the_edge_of_convexity_keeps_the_largest(device):
    Z = torch.tensor([[3.0], [-2.0], [1.0]], dtype=torch.float64, device=device)
    for step in (1 / 0.9, 1 / 0.9 - 1e-15, 1 / 0.9 + 1e-15):
        X = to.DisjointSupport(gamma=0.1).prox(Z, step)
        assert X[:, 0].tolist() == pytest.approx([2.7, 0, 0], abs=1e-12)


@pytest.mark.parametrize("gamma", [0, 0.3, 1, 2])
@pytest.mark.parametrize("step", [0.5, 30.0, 1e6])
def test_the_iterative_prox_is_stationary_and_parts_ties(gamma, step, device):
    Z = torch.cat([torch.randn(6, 20), torch.ones(6, 1), torch.zeros(6, 1)], 1).double().to(device)
    K, state = ref.uniform(6, gamma).to(device), {}
    penalty = to.DisjointSupport(K)
    X = penalty.prox(Z, step, state=state)
    slope = X.abs() + step * K @ X.abs() - Z.abs()
    assert torch.where(X != 0, slope.abs(), -slope).max() < 1e-10
    assert_near(penalty.prox(Z, step, state=state), X, 1e-9)
    closed = to.DisjointSupport(gamma=gamma).prox(Z, step)
    assert (X[:, -2] != 0).sum() == (closed[:, -2] != 0).sum()


@pytest.mark.parametrize("K", [None, to.couplings.groups([0, 0, 1], between=1, gamma=0)])
def test_a_dominant_entry_cancels_nothing(K, device):
    W = torch.tensor([[1.0, 0.0], [1e-9, 0.0], [-2e-9, 7.0]], device=device)
    penalty = to.DisjointSupport(gamma=0) if K is None else to.DisjointSupport(K)
    value, gradient = value_and_gradient(penalty, W)
    assert value.item() == pytest.approx(3e-9, rel=1e-6, abs=0)
    assert gradient[:, 0].tolist() == pytest.approx([3e-9, 1, -1], rel=1e-6, abs=0)
    assert not gradient[:, 1].any()


def test_the_projection_onto_the_bound_is_nearest(device):
    W = torch.cat([torch.randn(200), torch.tensor([0.0, 0.0, 1.0])]).double().to(device)
    V = torch.cat([torch.randn(200), torch.tensor([1.0, -1.0, 1.0])]).double().to(device)
    w, v = project_abs_bound(W, V)
    # Onto a self-dual cone: the result and the move are both in it, and are orthogonal.
    assert (w.abs() <= v).all() and ((w - W).abs() <= v - V + 1e-15).all()
    assert ((w - W) * w + (v - V) * v).abs().max() < 1e-14
    assert torch.autograd.gradcheck(
        project_abs_bound, (W[:9].requires_grad_(), V[:9].requires_grad_())
    )
    with pytest.raises(ValueError, match="agree in shape"):
        project_abs_bound(W, V[:3])
