"""The dual of the atomic norm as the 6 × 6 semidefinite program of Vervier et al."""

import functools
import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchortho._core.numerics import accumulator
from torchortho.penalties._atomic import check_rows, sum_and_difference

_SOLVER = {
    "solve_method": "Clarabel",
    "tol_gap_abs": 1e-10,
    "tol_gap_rel": 1e-10,
    "tol_feas": 1e-10,
    "n_jobs_forward": 1,
}


class AtomicDualSDP(nn.Module):
    """The dual of ``AtomicNorm`` as a semidefinite program, in a cvxpylayers layer.

    It is ``Ω*(X) = max ⟨X, Y⟩`` over the atoms Y: two orthogonal rows with ``‖Y‖_F = 1`` (Vervier
    et al., 2014, Theorem 3). X is ``(..., 2, d)`` on any device, but is solved on the host.
    ``AtomicNorm.dual`` is the same function in closed form, and is the one to train with.

    The gradient is the atom, and 0 at X = 0. A non-finite item gives NaN for that item alone.

    >>> layer = AtomicDualSDP()
    >>> round(layer(torch.tensor([[3.0, 0.0], [0.0, 4.0]])).item(), 5)
    5.0
    """

    def forward(self, X: Tensor) -> Tensor:
        """Return ``Ω*(X)``, one value per batch item; half-precision input gives float32."""
        check_rows("X", X)
        dtype = accumulator(X.dtype)
        if X.is_meta:
            return X.sum((-2, -1), dtype=dtype)
        host = X.cpu().double()
        atom = _atom(host)
        nonzero = host.detach().ne(0).flatten(-2).any(-1)
        return ((host * atom).sum((-2, -1)) * nonzero).to(dtype).to(X.device)

    def atom(self, X: Tensor) -> Tensor:
        """Return an atom Y with ``⟨X, Y⟩ = Ω*(X)``, with the shape, dtype and device of X.

        If the rows of X are equal or opposite, several atoms tie and none is differentiable.
        """
        check_rows("X", X)
        return X.clone() if X.is_meta else _atom(X.cpu().double()).to(X.dtype).to(X.device)


def _atom(X: Tensor) -> Tensor:
    """Return the maximising atoms of float64 matrices on the host."""
    largest = X.detach().abs().amax((-2, -1), keepdim=True)
    finite = largest.isfinite()
    # The solver's tolerances are absolute: it is wrong at small scales, and stalls at large ones.
    unit = X.where(finite, 0.0) / largest.where(finite & (largest > 0), 1.0)
    mixed = sum_and_difference(unit)
    directions = _solve(mixed.detach().flatten(end_dim=-3) if X.ndim > 2 else mixed.detach()[None])

    # The layer's own backward is wrong for this cone, and QR's fails at rank 1. The derivatives
    # come from the optimality conditions instead, by which each direction follows its row.
    moving = mixed.detach().square().sum(-1, keepdim=True) > 0
    safe = mixed.where(moving, 1.0)
    follower = safe / torch.linalg.vector_norm(safe, dim=-1, keepdim=True)
    directions = directions.reshape(X.shape) + (follower - follower.detach())
    return sum_and_difference(directions) / 2 * torch.ones_like(largest).where(finite, math.nan)


@torch.no_grad()
def _solve(mixed: Tensor) -> Tensor:
    """Return the optimal atom's sum and difference of rows, given those of X as ``(n, 2, d)``."""
    if len(mixed) == 0:
        return mixed
    Q, R = torch.linalg.qr(mixed.mT)
    rank = R.shape[-2]  # 1 when d = 1.
    b = mixed.new_zeros(len(mixed), 3, 2)
    b[:, :2, :rank] = R.mT
    b = nn.functional.normalize(b.flatten(1), dim=-1)
    with warnings.catch_warnings():
        # cvxpylayers hands tensors to np.array, which NumPy 2 objects to on every call.
        warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)
        (lifted,) = _layer()(b[:, :, None] * b[:, None, :], solver_args=dict(_SOLVER))

    # At ties the solution has rank 2 and its leading eigenvector is no atom, so each direction is
    # read from its own diagonal block. Lifting loses the signs, which X restores.
    blocks = torch.stack([lifted[:, i : i + rank, i : i + rank] for i in (0, 2)], dim=1)
    leading = torch.linalg.eigh(blocks).eigenvectors[..., -1]
    leading = leading.where((leading * R.mT).sum(-1, keepdim=True) >= 0, -leading)
    return leading @ Q.mT


@functools.cache
def _layer() -> Any:
    """Build equation 11 once, with 1 in place of d − 2, which leaves it unbounded at d = 1."""
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    cost = cp.Parameter((6, 6))
    lifted = cp.Variable((6, 6), symmetric=True)
    # Not `diag(lifted) @ signs`, whose dimensions cvxpy 1.10 gets wrong.
    balance = cp.sum(cp.multiply(np.diag([-1, -1, 1, 1, -1, 1]), lifted))
    constraints = [lifted >> 0, cp.trace(lifted) == 1, balance == 0]
    problem = cp.Problem(cp.Maximize(cp.sum(cp.multiply(cost, lifted))), constraints)
    # The layer outlives this call, so it must not hold tensors of the caller's mode or device.
    with torch.inference_mode(False), torch.device("cpu"):
        # cvxpylayers' other back end, Moreau, mishandles semidefinite cones.
        return CvxpyLayer(problem, parameters=[cost], variables=[lifted], solver="DIFFCP")
