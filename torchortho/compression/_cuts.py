"""The best cut of a weight to each rank, by the weight alone or by what passes through it.

With W = U Σ Vᵀ, every cut worth making is U P Uᵀ W for a projection P. So all the work is on
k × k matrices in the basis U, where k is W's shorter side, however large a vocabulary is.

An error ΔW costs about tr(F ΔW C ΔWᵀ), where C is the second moment of the inputs and F that of
the loss's gradients at the outputs. Let S = Uᵀ W C Wᵀ U and Uᵀ F U = L Lᵀ. The cheapest P of rank
r is L⁻ᵀ E Eᵀ Lᵀ, where E holds the r leading eigenvectors of Lᵀ S L. With F = I this is the cut of
SVD-LLM (Wang et al., 2024), reached without inverting C.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchortho._core.numerics import nonzero
from torchortho._model.factorize import Basis

#: The share of Σ² that is added to S. It orders the directions that no input reached by their σ.
_RIDGE = 1e-6
#: What is added to an embedding's token frequencies, so that tokens which did not occur count too.
_TOKEN_DAMPING = 0.1


class Moments(NamedTuple):
    """Sums over the positions at which a weight was used in one way, in the basis U.

    A layer's ``signal`` sums y yᵀ over its outputs, and its ``importance`` g gᵀ over the loss's
    gradients. A lookup reads W from the other side, so there ``importance`` sums over the rows
    that were read, and ``signal`` over W g. The sums over gradients are zero without a loss.
    """

    signal: Tensor
    importance: Tensor
    positions: Tensor
    lookup: bool


class Cut(NamedTuple):
    """P at rank r is ``outward[..., :r] @ inward[..., :r, :]``; by default it truncates the SVD."""

    #: The error that dropping each direction would add, largest first: ``(..., k)``.
    gains: Tensor
    outward: Tensor | None = None
    inward: Tensor | None = None

    def summed_gains(self) -> np.ndarray:
        """Return what each rank saves in all the matrices of a stack, which share one rank."""
        return self.gains.reshape(-1, self.gains.shape[-1]).sum(0).cpu().numpy()


def weighted_cut(basis: Basis, uses: Sequence[Moments], damping: float | None) -> Cut:
    """Return the cut that is best for the outputs or, given a ``damping``, for the loss.

    A few batches estimate F poorly, so ``damping`` times its mean eigenvalue is added to it. A
    weight that is used in two ways, as a tied embedding is, gets the mean of their metrics.
    """
    if not uses:
        return Cut(basis.sigma.square() if damping is None else torch.zeros_like(basis.sigma))
    metrics = [_metrics(basis, use, damping) for use in uses]
    signal, importance = (sum(side[1:], side[0]) for side in zip(*metrics, strict=True))
    lower = torch.linalg.cholesky(importance)
    values, vectors = torch.linalg.eigh(lower.mT @ signal @ lower)
    vectors = vectors.flip(-1)
    outward = torch.linalg.solve_triangular(lower.mT, vectors, upper=True)
    inward = vectors.mT @ lower.mT
    gains = values.flip(-1).clamp_min(0)
    if damping is not None:
        shares = [gains]
        if len(uses) > 1:
            shares = [_diagonal(inward, S) * _diagonal(outward.mT, F) for S, F in metrics]
        scaled = [share * _scale(use, share) for share, use in zip(shares, uses, strict=True)]
        gains = torch.stack(scaled).sum(0)
    return Cut(gains, outward.to(basis.vectors.dtype), inward.to(basis.vectors.dtype))


def _metrics(basis: Basis, use: Moments, damping: float | None) -> tuple[Tensor, Tensor]:
    """Return S and Uᵀ F U for one use, each of trace 1. Where nothing was seen, C and F are I."""
    signal, importance = (_unit_trace(m.to(basis.sigma.device).double()) for m in use[:2])
    own = _unit_trace(torch.diag_embed(basis.sigma.square()))
    uniform = torch.eye(own.shape[-1], dtype=own.dtype, device=own.device) / own.shape[-1]
    if use.lookup:
        signal = own if damping is None else signal + damping * own
        importance = importance + (damping or _TOKEN_DAMPING) * uniform
    else:
        signal = signal + _RIDGE * own
        importance = uniform if damping is None else importance + damping * uniform
    return _unit_trace(signal), _unit_trace(importance)


def _scale(use: Moments, like: Tensor) -> Tensor:
    """Return the factor that turns one use's gains at trace 1 into units of the loss."""
    signal, importance, positions = (x.to(like.device) for x in use[:3])
    return (_trace(signal).double() * _trace(importance) / nonzero(positions)).unsqueeze(-1)


def _trace(M: Tensor) -> Tensor:
    return M.diagonal(dim1=-2, dim2=-1).sum(-1)


def _unit_trace(M: Tensor) -> Tensor:
    return M / nonzero(_trace(M))[..., None, None]


def _diagonal(X: Tensor, M: Tensor) -> Tensor:
    """Return the diagonal of X M Xᵀ."""
    return ((X @ M) * X).sum(-1)
