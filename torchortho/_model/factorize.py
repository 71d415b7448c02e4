"""A weight as the product of two thin factors, and a layer as two thin layers."""

from typing import Any

import torch
from torch import Tensor, nn

from torchortho._core import checks
from torchortho._core.numerics import accumulator, fixed_noise, full_precision, nonzero
from torchortho._core.warn import warn_caller
from torchortho._linalg import Decomposition
from torchortho._linalg.rank import numerical_rank
from torchortho._model.shards import whole
from torchortho._model.thin import check_values, obstacle, thin_layer
from torchortho._model.weight import Weight


class Basis:
    """The left singular vectors U and the singular values of a weight that is read as rows."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows = rows.detach()
        rows = rows.cpu() if rows.is_mps else rows
        tall = rows.shape[-2] > rows.shape[-1]
        exact = rows.dtype == torch.float64
        parts = Decomposition(rows.mT if tall else rows, "svd" if exact else "gram")
        self.sigma, self.resolved = parts.sigma, parts.resolved().bool()
        vectors = parts.right.mT if tall else parts.left
        if tall and parts.implicit:
            vectors = vectors @ (parts.left * (self.resolved / nonzero(self.sigma)).unsqueeze(-2))
        self.vectors = vectors.to(accumulator(rows.dtype))

    def rank(self, tol: float | None = None, noise: Tensor | None = None) -> int:
        """Return the numerical rank, but at least 1. Of a stack of matrices, return the largest."""
        ranks = numerical_rank(self.sigma, tuple(self.rows.shape), self.rows.dtype, tol, noise)
        return max(1, int(ranks.max()))

    def factors(
        self, rank: int, outward: Tensor | None = None, inward: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return two factors of U P Uᵀ W, with lengths as balanced as those of U√Σ and √Σ Vᵀ.

        P is ``outward[..., :rank] @ inward[..., :rank, :]``, and by default truncates the SVD.
        """
        # On a GPU a float32 product may be rounded to TF32, which would spoil a lossless cut.
        U = self.vectors if self.vectors.is_cpu else self.vectors.double()
        with full_precision(U.device):
            left = U[..., :rank] if outward is None else U @ outward[..., :rank].to(U)
            reader = left.mT if inward is None else inward[..., :rank, :].to(U) @ U.mT
            right = reader @ self.rows.to(U)
        right_norms, left_norms = (
            nonzero(x.norm(dim=-1, keepdim=True, dtype=torch.float64)) for x in (right, left.mT)
        )
        balance = (right_norms / left_norms).sqrt().to(U)
        left, right = left * balance.mT, right / balance
        # A direction that is zero in both factors would never get a gradient. So where a matrix has
        # fewer directions than the rank, the others start as LoRA's do: zero on one side only.
        empty = ~self.resolved[..., :rank, None]
        start = fixed_noise(right.shape[-2:], right) / right.shape[-1] ** 0.5
        return left.masked_fill(empty.mT, 0), start.where(empty, right)


def factorize(
    layer: nn.Module, *, rank: int | None = None, tol: float | None = None
) -> nn.Sequential:
    """Return two thin layers that compute `U√Σ (√Σ Vᵀ x) + b`, for a layer of weight `U Σ Vᵀ`.

    By default they keep the rank that ``Regularizer.report`` shows, so the output is the same to
    rounding. ``layer`` is left as it is; assign the result in its place. For a whole model, and for
    one that transformers will save, use ``torchortho.compression.compress``. The pair has the
    layer's dtype, device, mode, ``requires_grad``, ``bias`` and settings, but not its hooks.

    Args:
        layer: A linear layer, GPT-2's ``Conv1D``, a convolution of any kind, or an embedding.
        rank: Keep this many singular values (in each group): the best approximation of that rank.
        tol: Or drop the singular values up to ``tol`` times the largest.

    >>> layer = nn.Linear(64, 32)
    >>> layer.weight = nn.Parameter(torch.randn(32, 3) @ torch.randn(3, 64))
    >>> [tuple(part.weight.shape) for part in factorize(layer)]
    [(3, 64), (32, 3)]
    """
    if reason := obstacle(layer):
        raise TypeError(
            f"{type(layer).__module__}.{type(layer).__name__} {reason}, so two plain layers would "
            "not reproduce it. Pass plain layers one at a time, or a whole model to "
            "torchortho.compression.compress; merge a PEFT model's adapters first."
        )
    check_values(layer)
    if rank is not None and tol is not None:
        raise ValueError(f"Got both rank={rank} and tol={tol}; pass one of them, or neither.")
    tol = None if tol is None else checks.number("tol", tol)
    weight = Weight("The layer's weight", layer, "weight")
    full = min(weight.shape[-2:])
    if rank is not None and checks.integer("rank", rank) > full:
        raise ValueError(f"rank must be at most {full} for rows {weight.shape}; got {rank}.")
    basis = Basis(weight.rows())
    if rank is None:
        rank = basis.rank(tol)
        if rank * sum(weight.shape[-2:]) >= weight.shape[-2] * weight.shape[-1]:
            warn_caller(
                f"The weight, of shape {weight.shape}, has rank {rank}, so two layers are no "
                "smaller than one. Train with mode='prox' and a larger alpha, or pass tol= or "
                "rank= to approximate."
            )
    thin: Any = thin_layer(weight, rank)
    thin.fill("weight", *basis.factors(rank))
    bias = getattr(thin, "bias", None)
    if bias is not None:
        thin[1].bias = nn.Parameter(whole(bias).detach().clone(), bias.requires_grad)
    return thin
