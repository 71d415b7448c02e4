"""Two thin layers in place of one whose weight has low rank."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchortho._core import checks
from torchortho._core.layouts import from_matrix
from torchortho.training._report import numerical_rank
from torchortho.training._select import CONVOLUTIONS, TRANSPOSED, derives_from, known_layout
from torchortho.training._sharding import whole
from torchortho.training._weight import Weight


def factorize(
    layer: nn.Module, *, rank: int | None = None, tol: float | None = None
) -> nn.Sequential:
    """Return two thin layers that compute U√Σ (√Σ Vᵀ x) + b, where the layer's weight is U Σ Vᵀ.

    By default they keep the rank that ``Regularizer.report`` shows, so the output is the same to
    rounding. ``layer`` is left as it is; assign the result in its place. The new layers have its
    dtype, device, mode and ``requires_grad``, but not its hooks.

    Args:
        layer: ``nn.Linear`` or GPT-2's ``Conv1D``, which give two ``nn.Linear``; or a convolution,
            grouped or transposed too, which gives a narrow one and then a 1 × 1 convolution.
        rank: Keep this many singular values (in each group): the best approximation of that rank.
        tol: Or drop the singular values up to ``tol`` times the largest.

    >>> layer = nn.Linear(64, 32)
    >>> layer.weight = nn.Parameter(torch.randn(32, 3) @ torch.randn(3, 64))
    >>> [tuple(part.weight.shape) for part in factorize(layer)]
    [(3, 64), (32, 3)]
    """
    kind = _kind(layer)
    if rank is not None and tol is not None:
        raise ValueError(f"Got both rank={rank} and tol={tol}; pass one of them, or neither.")
    tol = None if tol is None else checks.number("tol", tol)
    weight = Weight("The layer's weight", layer, "weight", known_layout(layer, "weight")[0])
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
    factors = halves.unsqueeze(-1) * Vh[..., :rank, :], U[..., :rank] * halves.unsqueeze(-2)

    thin: Any = _empty_pair(layer, kind, weight.shape, rank)
    trainable = any(p.requires_grad for p in weight.parameters())
    for part, factor in zip(thin, factors, strict=True):
        stored = from_matrix(factor, part.weight.shape, known_layout(part, "weight")[0])
        part.weight = _parameter(stored.to(rows.dtype).to(rows.device), trainable)
    bias: Any = layer.bias
    if bias is not None:
        thin[1].bias = _parameter(whole(bias), bias.requires_grad)
    return thin.train(layer.training)


def _parameter(values: Tensor, trainable: bool) -> nn.Parameter:
    return nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format), trainable)


def _kind(layer: object) -> type[nn.Module]:
    """Return the class of torch whose computation the layer performs."""
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin) and layer.has_uninitialized_params():  # type: ignore[misc]
        raise ValueError("The layer is lazy and has no weight yet; run one forward pass first.")
    if isinstance(layer, nn.Module) and derives_from(layer, "Conv1D", "transformers"):
        return nn.Linear
    for kind in (nn.Linear, *CONVOLUTIONS, *TRANSPOSED):
        if not isinstance(layer, kind):
            continue
        methods = ("forward", "_conv_forward")
        if any(getattr(type(layer), m, None) is not getattr(kind, m, None) for m in methods):
            raise TypeError(
                f"{type(layer).__name__} has a forward pass of its own, which two plain layers "
                f"would not reproduce; copy its weight into an nn.{kind.__name__} first."
            )
        return kind
    raise TypeError(
        f"layer must be an nn.Linear, a convolution or GPT-2's Conv1D, but got "
        f"{type(layer).__module__}.{type(layer).__name__}. Pass a model's layers one at a time, "
        "and merge a PEFT model's adapters first."
    )


def _empty_pair(layer: Any, kind: Any, shape: tuple[int, ...], rank: int) -> nn.Sequential:
    """Build the two layers with no values, which leaves the random generator alone."""
    bare: dict[str, Any] = {"bias": False, "device": "meta"}
    if kind is nn.Linear:
        return nn.Sequential(nn.Linear(shape[1], rank, **bare), nn.Linear(rank, shape[0], **bare))
    names = ["kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"]
    names += ["output_padding"] if layer.transposed else []
    width, pointwise = rank * layer.groups, CONVOLUTIONS[len(layer.kernel_size) - 1]
    return nn.Sequential(
        kind(layer.in_channels, width, **{name: getattr(layer, name) for name in names}, **bare),
        pointwise(width, layer.out_channels, 1, groups=layer.groups, **bare),
    )
