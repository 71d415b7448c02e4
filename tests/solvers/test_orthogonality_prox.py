import json
import math

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear

from tests.solvers.make_prox_optima import PATH
from torchortho.penalties._prox import gram_dual
from torchortho.penalties._prox.orthogonality import orthogonality_prox

CASES = json.loads(PATH.read_text())


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def uniform(T, gamma):
    return torch.ones(T, T, dtype=torch.float64).fill_diagonal_(gamma)


def prox(Z, K, step, state=None):
    step = torch.as_tensor(step, dtype=torch.float64, device=Z.device).expand(Z.shape[:-2])
    return orthogonality_prox(Z, K.to(Z.device), step, state)


def objective(X, Z, K, step):
    return ((X - Z).square().sum((-2, -1)) + step * (K * (X @ X.mT).abs()).sum((-2, -1))) / 2


def largest_cosine(X):
    unit = torch.nn.functional.normalize(X.double(), dim=-1, eps=1e-300)
    return (unit @ unit.mT).triu(1).abs().max().item()


def stationarity(X, Z, K, step):
    """Return the distance from 0 to the subdifferential at X, by bounded least squares."""
    G = X @ X.T
    free = (G.abs() <= 1e-9 * Z.square().max()) & (K > 0)
    fixed = X - Z + step * (K * G.sign() * ~free.fill_diagonal_(False)) @ X
    pairs = free.triu(1).nonzero().tolist()
    if not pairs:
        return fixed.norm().item()
    columns = torch.zeros(len(pairs), *X.shape, dtype=X.dtype)
    for column, (i, j) in zip(columns, pairs, strict=True):
        column[i], column[j] = X[j], X[i]
    limit = np.array([min(step * K[i, j].item(), 1e4) for i, j in pairs])
    A, b = columns.flatten(1).T.numpy(), -fixed.flatten().numpy()
    return np.linalg.norm(lsq_linear(A, b, (-limit, limit), method="bvls", tol=1e-14).fun)


@pytest.fixture
def evaluations(monkeypatch):
    calls, evaluate = [], gram_dual.evaluate
    monkeypatch.setattr(gram_dual, "evaluate", lambda *a: calls.append(1) or evaluate(*a))
    return calls


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_matches_cvxpy(case, device):
    Z, K, expected = (torch.tensor(case[key], dtype=torch.float64) for key in "ZKX")
    X = prox(Z.to(device), K, case["step"]).cpu()
    torch.testing.assert_close(X, expected, atol=1e-4, rtol=0)
    assert objective(X, Z, K, case["step"]) <= objective(expected, Z, K, case["step"]) + 1e-12


@pytest.mark.parametrize("shape", [(2, 1), (3, 1), (2, 2), (3, 3)])
@pytest.mark.parametrize(("gamma", "step"), [(0, 0.3), (0, 3.0), (0.4, 8.0)])
def test_no_worse_than_brute_force(shape, gamma, step):
    Z, K = randn(*shape), uniform(shape[0], gamma)
    best = Z * torch.rand(100, *shape) + 0.3 * randn(100, *shape)
    for spread in np.geomspace(1, 1e-4, 60):
        trials = torch.cat([best[None], best + spread * randn(20, *best.shape)])
        best = trials[objective(trials, Z, K, step).argmin(0), torch.arange(len(best))]
    assert objective(prox(Z, K, step), Z, K, step) <= objective(best, Z, K, step).min() + 1e-12


@pytest.mark.parametrize("shape", [(5, 1), (8, 4), (6, 6), (4, 11)])
@pytest.mark.parametrize(("gamma", "step"), [(0, 0.2), (0, 1.0), (0.5, 30.0)])
def test_stationary_and_better_than_the_input(shape, gamma, step, device):
    Z, K = randn(*shape), uniform(shape[0], gamma)
    X = prox(Z.to(device), K, step).cpu()
    assert stationarity(X, Z, K, step) < 1e-7
    assert objective(X, Z, K, step) < objective(Z, Z, K, step)


@pytest.mark.parametrize("gamma", [0, 0.5])
def test_identical_rows_part_the_same_way_every_time(gamma):
    Z, K, step = randn(1, 5).repeat(2, 1), uniform(2, gamma), 10.0
    seed = torch.get_rng_state()
    X = prox(Z, K, step)
    assert torch.equal(seed, torch.get_rng_state())
    assert torch.equal(X, prox(Z, K, step))
    # Orthogonal rows capture one row's energy between them, whichever way they split it.
    optimum = Z[0].square().sum() * (1 - 0.5 / (1 + step * gamma))
    torch.testing.assert_close(objective(X, Z, K, step), optimum)


def test_one_row_only_shrinks(device):
    Z = randn(3, 1, 7).to(device)
    torch.testing.assert_close(prox(Z, uniform(1, 2.0), 0.5), Z / 2)


@pytest.mark.parametrize("scale", [1e-200, 1e-12, 1e12, 1e200])
@pytest.mark.parametrize("shape", [(4, 9), (5, 2)])
def test_scale_does_not_matter(scale, shape):
    Z, K = randn(*shape), uniform(shape[0], 0.1)
    torch.testing.assert_close(prox(scale * Z, K, 2.0) / scale, prox(Z, K, 2.0))


def test_rows_of_very_different_length_are_each_accurate():
    Z = randn(6, 8) * torch.logspace(0, -20, 6, dtype=torch.float64)[:, None]
    X = prox(Z, uniform(6, 0), 5.0)
    assert largest_cosine(X) < 1e-13
    # Each row is so much longer than the next that the answer is Gram–Schmidt's.
    expected = torch.linalg.qr(Z.T).R.diagonal().abs()
    torch.testing.assert_close(X.norm(dim=1), expected, rtol=1e-6, atol=0)


def test_extreme_steps():
    Z = randn(4, 6)
    torch.testing.assert_close(prox(Z, uniform(4, 1), 1e-300), Z, rtol=1e-15, atol=0)
    nearest = prox(Z, uniform(4, 0), 1e3)
    for step in (1e12, 1e300):
        torch.testing.assert_close(prox(Z, uniform(4, 0), step), nearest)
        torch.testing.assert_close(
            step * prox(Z, uniform(4, 5), step), prox(Z, uniform(4, 5), 1e9) * 1e9
        )


def test_a_huge_step_leaves_d_orthogonal_rows_and_exact_zeros():
    X = prox(randn(9, 4), uniform(9, 0), 1e12)
    assert X.any(1).sum() == 4
    assert largest_cosine(X) < 1e-12


def test_batch_items_are_independent(device):
    Z, K = randn(2, 4, 5, 3).to(device), uniform(5, 0.2)
    Z[0, 1], Z[0, 2, 1], Z[1, 0, 0, 0], Z[1, 1, 2, 1] = 0, 0, math.nan, math.inf
    steps = torch.tensor([[0.1, 1, 0.3, 0], [1, 0, 20, 0.01]], dtype=torch.float64)
    given, state = Z.clone(), {}
    for _ in range(2):
        X = prox(Z, K, steps, state)
        assert X[1, :2].isnan().all()
        assert torch.equal(X[0, 3], Z[0, 3]) and not X[0, 1].any() and not X[0, 2, 1].any()
        for index in [(0, 0), (0, 2), (1, 2), (1, 3)]:
            torch.testing.assert_close(X[index], prox(Z[index], K, steps[index]))
        assert all(value.isfinite().all() for value in state.values())
    torch.testing.assert_close(Z, given, equal_nan=True, rtol=0, atol=0)
    assert prox(Z[:0], K, 1.0).shape == (0, 4, 5, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_low_precision_is_the_rounded_answer(dtype, device):
    Z, K = torch.randn(6, 20).to(device, dtype), uniform(6, 0)
    torch.testing.assert_close(prox(Z, K, 0.1), prox(Z.double(), K, 0.1).to(dtype))


def test_warm_steps_are_few_and_exact(device, evaluations):
    K, state = uniform(16, 0), {}
    W = prox(torch.randn(16, 40).to(device), K, 1.0, state)
    evaluations.clear()
    for _ in range(10):
        W = prox(W + 0.01 * torch.randn_like(W), K, 1.0, state)
        assert largest_cosine(W) < 2e-7
    assert len(evaluations) <= 70


def test_tall_warm_steps_are_bounded_and_catch_up(evaluations):
    Z, K, state = torch.randn(12, 5), uniform(12, 0), {}
    prox(Z, K, 2.0, state)
    Z = Z + 0.02 * torch.randn_like(Z)
    for _ in range(40):
        evaluations.clear()
        X = prox(Z, K, 2.0, state)
        assert len(evaluations) <= 12
    torch.testing.assert_close(X, prox(Z.double(), K, 2.0).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(5, 8), (6, 3)])
def test_a_stale_state_changes_nothing(shape):
    K, state = uniform(shape[0], 0.3), {}
    prox(randn(3, 3), uniform(3, 0), 1.0, state)
    for step in (5.0, 0.1, 0.4):
        Z = randn(*shape)
        torch.testing.assert_close(prox(Z, K, step, state), prox(Z, K, step))
