"""Least squares in the singular vectors of its designs."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchortho._core.numerics import nonzero
from torchortho.losses._data import Design

_EPS = torch.finfo(torch.float64).eps
_MAX_ENTRIES = 3e7
_MAX_OPERATIONS = 5e10
#: A design is *graded* if its columns' lengths differ by more than this factor.
_GRADED = 1e3


class Spectrum(NamedTuple):
    """loss(W) = ½ Σ_t ‖σ_t ∘ (V_t w_t) − c_t‖² + rest, the rows of V_t being orthonormal or 0."""

    basis: Tensor  # V, (r, d) for a shared design and otherwise (T, r, d)
    sigma: Tensor  # (1, r) or (T, r)
    target: Tensor  # c, (T, r)
    rest: float
    graded: bool

    def inward(self, W: Tensor) -> Tensor:
        V = self.basis
        return W @ V.T if V.ndim == 2 else torch.bmm(W.unsqueeze(1), V.mT)[:, 0]

    def outward(self, C: Tensor) -> Tensor:
        V = self.basis
        return C @ V if V.ndim == 2 else torch.bmm(C.unsqueeze(1), V)[:, 0]

    def residual(self, W: Tensor) -> Tensor:
        return self.inward(W).mul_(self.sigma).sub_(self.target)

    def prox(self, W: Tensor, step: float) -> Tensor:
        """Return argmin ½‖X − W‖² + step·loss(X)."""
        curvature = self.sigma.square() + 1 / step
        X = W - self.outward(self.residual(W) * self.sigma / curvature)
        # A huge column's tiny weight is lost in that difference; iterative refinement finds it.
        for _ in range(2 if self.graded else 0):
            gradient = self.residual(X) * self.sigma + self.inward(X - W) / step
            X = X - self.outward(gradient / curvature)
        return X


def affordable(design: Design) -> bool:
    """Say whether the decomposition costs little beside the iterations that it saves."""
    (T, d), n = design.shape, len(design.X)
    if design.shared:
        rows, rank, stored = n, min(n, d), 0
    else:
        rows, rank = int(design.observed.sum()), min(int(design.observed.max()), d)
        stored = max(T * rank, rows) * d
    if design.X.is_sparse:
        stored = max(stored, 10 * n * d)
    return stored <= _MAX_ENTRIES and rows * d * rank <= _MAX_OPERATIONS


def _is_graded(lengths: Tensor) -> bool:
    shortest = lengths.masked_fill(lengths == 0, torch.inf).amin(-1)
    return bool((lengths.amax(-1) > _GRADED * shortest).any())


def _jacobi_svd(R: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Decompose a wide R of full rank, with each column's error relative to its own length.

    The usual SVD errs by eps times the longest column. This is the preconditioned Jacobi method of
    Drmač and Veselić (2008), with full pivoting and no truncation.
    """
    from scipy.linalg.lapack import dgejsv

    sigma, V, U, (over, under, *_), _, _ = dgejsv(R.T.cpu().numpy(), 2, 0, 0, 0, 0, 0)
    return R.new_tensor(U), R.new_tensor(sigma * (over / under)), R.new_tensor(V.T)


def _by_svd(X: Tensor, Y: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return V, σ and Yᵀ U of each design, with zeros for directions that are rounding error.

    That error is relative to ``lengths``, which are those of the columns before centring.
    """
    graded = _is_graded(lengths)
    units = nonzero(lengths) if graded else torch.ones_like(lengths)
    U, sigma, V = torch.linalg.svd(X / units.unsqueeze(-2), full_matrices=False)
    real = sigma > 4 * _EPS * (lengths / units).norm(dim=-1, keepdim=True)
    V, sigma, target = V * real.unsqueeze(-1), sigma * real, (Y.mT @ U) * real.unsqueeze(-2)
    for i, rank in enumerate(real.sum(-1).tolist() if graded else []):
        if rank:
            R = sigma[i, :rank, None] * V[i, :rank] * lengths[i]
            rotation, sigma[i, :rank], V[i, :rank] = _jacobi_svd(R)
            target[i, :, :rank] = target[i, :, :rank] @ rotation
    return V, sigma, target


def _rooted(X: Tensor, weights: Tensor, centre: bool) -> Tensor:
    """Return the rows, centred if asked, times √weights."""
    means = weights.mT @ X / weights.sum(-2, keepdim=True) if centre else 0.0
    return (X - means).mul_(weights.sqrt())


def _shared(design: Design, Y: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    X = _rooted(design.X.to_dense(), design.weights[:, :1], design.intercept)
    lengths = design.sizes * design.counts[0].sqrt()
    # The small side's Gram matrix is several times quicker than the SVD, and as good unless X is
    # ill-conditioned. Centring costs a wide X one rank.
    tall, graded = len(X) > X.shape[1], _is_graded(lengths)
    squares, vectors = torch.linalg.eigh(X.T @ X if tall else X @ X.T)
    if design.intercept and not tall and len(X) > 1:
        squares, vectors = squares[1:], vectors[:, 1:]
    if not graded and squares[0] > 1e-3 * squares[-1] + _EPS * lengths.square().sum():
        sigma = squares.sqrt()
        if tall:
            return vectors.T, sigma[None], (Y.T @ X @ vectors) / sigma, False
        return (vectors / sigma).T @ X, sigma[None], Y.T @ vectors, False
    V, sigma, target = _by_svd(X[None], Y[None], lengths[None])
    rank = max(int(sigma.count_nonzero()), 1)
    return V[0, :rank], sigma[:, :rank], target[0, :, :rank].contiguous(), graded


def _per_task(design: Design, Y: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    X, graded = design.X.to_dense(), False
    tasks, rows = design.weights.T.nonzero().T
    y, weights = Y[rows, tasks], design.weights[rows, tasks]
    if design.tasks is not None:
        tasks, order = design.tasks[rows].sort(stable=True)
        rows, y, weights = rows[order], y[order], weights[order]
    (T, d), counts = design.shape, design.observed.long()
    starts, rank = counts.cumsum(0) - counts, min(int(counts.max()), d)
    basis, sigma, target = X.new_zeros(T, rank, d), X.new_zeros(T, rank), X.new_zeros(T, rank)
    # Tasks of similar size are padded to one length and decomposed together.
    octave = counts.double().log2().ceil()
    for level in octave[counts > 0].unique():
        members = (octave == level).nonzero()[:, 0]
        slots = torch.arange(int(counts[members].max()), device=X.device)
        used = (slots < counts[members, None]).unsqueeze(-1)
        index = (starts[members, None] + slots).clamp_max(len(rows) - 1)
        block, each = X[rows[index]], weights[index, None] * used
        lengths = (each * block.square()).sum(1).sqrt()
        V, s, c = _by_svd(_rooted(block, each, design.intercept), y[index, None] * used, lengths)
        r, graded = s.shape[-1], graded or _is_graded(lengths)
        basis[members, :r], sigma[members, :r], target[members, :r] = V, s, c[:, 0]
    return basis, sigma, target, graded


def decompose(design: Design, Y: Tensor) -> Spectrum:
    """Return the spectrum of the weighted ‖Y − X Wᵀ‖²/(2n), with any intercepts minimised out."""
    if design.intercept:
        Y = Y - design.expand(design.mean(Y))
    Y = Y * design.weights.sqrt()
    basis, sigma, target, graded = (_shared if design.shared else _per_task)(design, Y)
    rest = max((Y.square().sum() - target.square().sum()).item(), 0.0) / (2 * design.n)
    return Spectrum(basis, sigma / design.n**0.5, target / design.n**0.5, rest, graded)
