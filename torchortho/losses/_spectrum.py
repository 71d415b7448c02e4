"""Least squares in the singular vectors of its designs."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchortho.losses._data import Design

_EPS = torch.finfo(torch.float64).eps
_MAX_ENTRIES = 3e7
_MAX_OPERATIONS = 5e10


class Spectrum(NamedTuple):
    """loss(W) = ½ Σ_t ‖σ_t ∘ (V_t w_t) − c_t‖² + rest, the rows of V_t being orthonormal or 0."""

    basis: Tensor  # V, (r, d) for a shared design and otherwise (T, r, d)
    sigma: Tensor  # (1, r) or (T, r)
    target: Tensor  # c, (T, r)
    rest: float

    def inward(self, W: Tensor) -> Tensor:
        if self.basis.ndim == 2:
            return W @ self.basis.T
        return torch.bmm(W.unsqueeze(1), self.basis.mT)[:, 0]

    def outward(self, C: Tensor) -> Tensor:
        return (
            C @ self.basis if self.basis.ndim == 2 else torch.bmm(C.unsqueeze(1), self.basis)[:, 0]
        )

    def residual(self, W: Tensor) -> Tensor:
        return self.inward(W).mul_(self.sigma).sub_(self.target)

    def prox(self, W: Tensor, step: float) -> Tensor:
        """Return argmin ½‖X − W‖² + step·loss(X)."""
        return W - self.outward(self.residual(W) * self.sigma / (self.sigma.square() + 1 / step))


def is_shared(design: Design) -> bool:
    """Say whether every task has the same rows."""
    return design.observed is None and (design.tasks is None or design.shape[0] == 1)


def affordable(design: Design) -> bool:
    """Say whether the decomposition costs little beside the iterations that it saves."""
    (T, d), n = design.shape, design.n
    if is_shared(design):
        rows, rank, stored = n, min(n, d), 0
    else:
        rows, rank = int(design.counts.sum()), min(int(design.counts.max()), d)
        stored = max(T * rank, rows) * d
    if design.X.is_sparse:
        stored = max(stored, 10 * n * d)
    return stored <= _MAX_ENTRIES and rows * d * rank <= _MAX_OPERATIONS


def _by_svd(X: Tensor, Y: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return V, σ and Yᵀ U, with zeros for directions that are rounding error beside ``size``."""
    U, sigma, V = torch.linalg.svd(X, full_matrices=False)
    real = sigma > 4 * _EPS * size
    return V * real.unsqueeze(-1), sigma * real, (Y.mT @ U) * real.unsqueeze(-2)


def _shared(X: Tensor, Y: Tensor, centre: bool) -> tuple[Tensor, Tensor, Tensor]:
    size = torch.linalg.matrix_norm(X)
    X = X - X.mean(0) if centre else X
    # The small side's Gram matrix is several times quicker than the SVD, and as good unless X is
    # ill-conditioned. Centring costs a wide X one rank.
    tall = len(X) > X.shape[1]
    squares, vectors = torch.linalg.eigh(X.T @ X if tall else X @ X.T)
    if centre and not tall and len(X) > 1:
        squares, vectors = squares[1:], vectors[:, 1:]
    if squares[0] > 1e-3 * squares[-1] + _EPS * size**2:
        sigma = squares.sqrt()
        if tall:
            return vectors.T, sigma[None], (Y.T @ X @ vectors) / sigma
        return (vectors / sigma).T @ X, sigma[None], Y.T @ vectors
    V, sigma, target = _by_svd(X, Y, size)
    rank = max(int(sigma.count_nonzero()), 1)
    return V[:rank], sigma[None, :rank], target[:, :rank].contiguous()


def _per_task(design: Design, X: Tensor, Y: Tensor, centre: bool) -> tuple[Tensor, Tensor, Tensor]:
    tasks, rows = design.masked(torch.ones_like(Y)).T.nonzero().T
    y = Y[rows, tasks]
    if design.tasks is not None:
        tasks, order = design.tasks[rows].sort(stable=True)
        rows, y = rows[order], y[order]
    (T, d), counts = design.shape, design.counts.long()
    starts, rank = counts.cumsum(0) - counts, min(int(counts.max()), d)
    basis, sigma, target = X.new_zeros(T, rank, d), X.new_zeros(T, rank), X.new_zeros(T, rank)
    # Tasks of similar size are padded to one length and decomposed together.
    octave = design.counts.log2().ceil()
    for level in octave[counts > 0].unique():
        members = (octave == level).nonzero()[:, 0]
        slots = torch.arange(int(counts[members].max()), device=X.device)
        used = (slots < counts[members, None]).unsqueeze(-1)
        index = (starts[members, None] + slots).clamp_max(len(rows) - 1)
        block = X[rows[index]] * used
        size = torch.linalg.matrix_norm(block).unsqueeze(-1)
        if centre:
            block = (block - block.sum(1, keepdim=True) / counts[members, None, None]) * used
        V, s, c = _by_svd(block, y[index].unsqueeze(-1) * used, size)
        r = s.shape[-1]
        basis[members, :r], sigma[members, :r], target[members, :r] = V, s, c[:, 0]
    return basis, sigma, target


def decompose(design: Design, centre: bool) -> Spectrum:
    """Return the spectrum of ‖Y − X Wᵀ‖²/(2n), after centring each task if asked."""
    X, Y = design.X.to_dense(), design.targets
    if centre:
        Y = design.masked(Y - design.spread(design.mean(Y)))
    parts = _shared(X, Y, centre) if is_shared(design) else _per_task(design, X, Y, centre)
    basis, sigma, target = parts
    rest = max((Y.square().sum() - target.square().sum()).item(), 0.0) / (2 * design.n)
    return Spectrum(basis, sigma / design.n**0.5, target / design.n**0.5, rest)
