"""Two thin layers in place of one whose weight has low rank."""

import warnings
from typing import Any

import torch
from torch import nn

from torchortho._core import checks
from torchortho._linalg.rank import numerical_rank
from torchortho._model.shards import whole
from torchortho._model.thin import obstacle, thin_layer
from torchortho._model.weight import Weight


def factorize(
    layer: nn.Module, *, rank: int | None = None, tol: float | None = None
) -> nn.Sequential:
    """Return two thin layers that compute `U√Σ (√Σ Vᵀ x) + b`, for a layer of weight `U Σ Vᵀ`.

    By default they keep the rank that ``Regularizer.report`` shows, so the output is the same to
    rounding. ``layer`` is left as it is; assign the result in its place. For a whole model, and for
    one that transformers will save, use ``torchortho.compression.compress``.

    Args:
        layer: ``nn.Linear`` or GPT-2's ``Conv1D``, which give two ``nn.Linear``; a convolution,
            grouped or transposed too, which gives a narrow one and then a 1 × 1 convolution; or an
            embedding, which gives a narrow one and then a projection.
        rank: Keep this many singular values (in each group): the best approximation of that rank.
        tol: Or drop the singular values up to ``tol`` times the largest.

    Returns:
        The pair, with the layer's dtype, device, mode and ``requires_grad`` but not its hooks. It
            has the layer's ``bias`` and settings, and its ``weight`` is the factors' product.

    >>> layer = nn.Linear(64, 32)
    >>> layer.weight = nn.Parameter(torch.randn(32, 3) @ torch.randn(3, 64))
    >>> [tuple(part.weight.shape) for part in factorize(layer)]
    [(3, 64), (32, 3)]
    """
    _check(layer)
    if rank is not None and tol is not None:
        raise ValueError(f"Got both rank={rank} and tol={tol}; pass one of them, or neither.")
    tol = None if tol is None else checks.number("tol", tol)
    weight = Weight("The layer's weight", layer, "weight")
    full = min(weight.shape[-2:])
    if rank is not None and checks.integer("rank", rank) > full:
        raise ValueError(f"rank must be at most {full} for rows {weight.shape}; got {rank}.")
    with torch.no_grad():
        rows = weight.rows()
    if rows.is_meta or not rows.isfinite().all():
        raise ValueError("The layer's weight must hold finite values; load or repair it first.")

    exact = (rows.cpu() if rows.is_mps else rows).detach().double()
    U, sigma, Vh = torch.linalg.svd(exact, full_matrices=False)
    if rank is None:
        rank = max(1, int(numerical_rank(sigma, weight.shape, rows.dtype, tol).max()))
        if rank * sum(weight.shape[-2:]) >= weight.shape[-2] * weight.shape[-1]:
            warnings.warn(
                f"The weight, of shape {weight.shape}, has rank {rank}, so two layers are no "
                "smaller than one. Train with mode='prox' and a larger alpha, or pass tol= or "
                "rank= to approximate.",
                stacklevel=2,
            )
    halves = sigma[..., :rank].sqrt()

    thin: Any = thin_layer(weight, rank)
    thin.fill(
        "weight", U[..., :rank] * halves.unsqueeze(-2), halves.unsqueeze(-1) * Vh[..., :rank, :]
    )
    bias = getattr(thin, "bias", None)
    if bias is not None:
        thin[1].bias = nn.Parameter(whole(bias).detach().clone(), bias.requires_grad)
    return thin


def _check(layer: object) -> None:
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin) and layer.has_uninitialized_params():  # type: ignore[misc]
        raise ValueError("The layer is lazy and has no weight yet; run one forward pass first.")
    reason = obstacle(layer) if isinstance(layer, nn.Module) else "is not a module"
    if reason is not None:
        raise TypeError(
            f"{type(layer).__module__}.{type(layer).__name__} {reason}, so two plain layers would "
            "not reproduce it. Pass plain layers one at a time, or a whole model to "
            "torchortho.compression.compress; merge a PEFT model's adapters first."
        )
