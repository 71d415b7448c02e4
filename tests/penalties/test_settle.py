"""Several structures on one weight, settled together."""

import itertools

import pytest
import torch

import torchortho as to
from torchortho.constraints import NonNegative, Orthonormal, Rank, Sparse, SpectralBound, UnitRows
from torchortho.penalties._settle import settle

L1, TRACE = to.L1Norm(), to.TraceNorm()
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def sparse_and_orthonormal(dtype):
    """Return five orthonormal rows, half of whose entries are zero, with noise on the others."""
    W = torch.block_diag(*[Orthonormal().prox(torch.randn(T, 16, dtype=dtype)) for T in (2, 3)])
    W[0, 20] = W[3, 4] = 1e-3
    return W + 1e-3 * torch.randn_like(W) * (W != 0)


@dtypes
@pytest.mark.parametrize("last", ["lasso", "constraint"])
def test_orthonormal_rows_keep_the_lassos_zeros(dtype, last, device):
    point = sparse_and_orthonormal(dtype).to(device)
    W = point if last == "lasso" else Orthonormal().prox(point)
    before = W.clone()
    rows, given_up = settle(W, [Orthonormal()], [(L1, point)])
    assert given_up == [] and torch.equal(W, before) and not rows[point == 0].any()
    assert (rows @ rows.T - torch.eye(5, device=device)).abs().max() < 32 * torch.finfo(dtype).eps
    assert (rows - W).norm() < 0.02


@dtypes
def test_a_rank_constraint_comes_before_scattered_zeros(dtype):
    point = L1.prox(torch.randn(24, 4, dtype=dtype) @ torch.randn(4, 32, dtype=dtype), 1.0)
    rows, given_up = settle(point, [Rank(4)], [(L1, point)])
    assert given_up == ["the zeros of L1Norm()"]
    torch.testing.assert_close(rows, Rank(4).prox(point))


@dtypes
@pytest.mark.parametrize(
    "constraints",
    [
        [Rank(4), SpectralBound(0.8)],
        [Sparse(4), UnitRows(), NonNegative()],
        [NonNegative(), SpectralBound(0.5)],
        [Rank(3), UnitRows()],
        [Rank(4), NonNegative()],
        [Orthonormal(), Sparse(keep=0.75)],
    ],
    ids=str,
)
def test_every_constraint_holds_in_any_order(constraints, dtype):
    W = torch.randn(2, 8, 16, dtype=dtype) / 2
    first, second = (settle(W, order).rows for order in (constraints, constraints[::-1]))
    assert torch.equal(first, second)
    assert [constraint(first) for constraint in constraints] == [0] * len(constraints)


@pytest.mark.parametrize(
    "constraints",
    [[Orthonormal(), Rank(2)], [UnitRows(), SpectralBound(0.5)], [UnitRows(1), UnitRows(2)]],
    ids=str,
)
def test_constraints_that_cannot_meet_raise(constraints):
    with pytest.raises(ValueError, match="no point in common"):
        settle(torch.randn(4, 6), constraints)


def test_a_rank_and_zeros_that_agree_are_both_kept():
    truth = torch.block_diag(*[torch.randn(5, 1) @ torch.randn(1, 6) for _ in range(2)])
    sparse, low = (
        truth + 1e-3 * torch.randn(10, 12) * (truth != 0),
        truth + 1e-3 * torch.randn(10, 12),
    )
    for kept in itertools.permutations([(L1, sparse), (TRACE, TRACE.prox(low, 0.02))]):
        rows, given_up = settle(kept[-1][1], [], kept)
        assert given_up == [] and not rows[truth == 0].any()
        assert torch.linalg.matrix_rank(rows) == 2 and (rows - truth).norm() < 0.05


def test_only_the_structure_that_a_constraint_forbids_is_given_up():
    point = L1.prox(torch.randn(4, 12), 0.5)
    point[1] = 0
    rows, given_up = settle(point + 1e-4, [UnitRows()], [(L1, point)])
    assert given_up == ["the zero rows of L1Norm()"] and UnitRows()(rows) == 0
    assert torch.equal(rows[[0, 2, 3]] == 0, point[[0, 2, 3]] == 0)
    low = TRACE.prox(torch.eye(4, 12) * torch.tensor([[3.0], [3], [3], [1]]), 2.0)
    assert settle(low, [Orthonormal()], [(TRACE, low)]).given_up == ["the rank of TraceNorm()"]


def test_a_vector_half_precision_and_an_item_that_is_not_finite():
    w = torch.tensor([3.0, 0.0, -1.0, 4.0])
    rows = settle(w + 1e-3, [NonNegative(), UnitRows()], [(L1, w)]).rows
    torch.testing.assert_close(rows, torch.tensor([0.6, 0, 0, 0.8]), atol=1e-3, rtol=0)
    W = torch.stack([sparse_and_orthonormal(torch.float32)] * 2).bfloat16()
    W[0, 0, 0] = torch.nan
    rows = settle(W, [Orthonormal()], [(L1, W)]).rows
    torch.testing.assert_close(rows[0], W[0], equal_nan=True, atol=0, rtol=0)
    assert Orthonormal()(rows[1]) == 0 and torch.equal(rows[1] == 0, W[1] == 0)
