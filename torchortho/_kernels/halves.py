"""Penalties on pairs of half-precision rows in plain torch, with the products on tensor cores.

The Gram matrix is walked by tiles, as in ``tiles.py``. Its factors are never rounded, so a tile
is as accurate as in float32. Only the slopes are, on their way into the gradient's product.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchortho._core.numerics import NOISE, nonzero, power_of_two_below
from torchortho._core.products import add_product, add_rounded_product, wide_product
from torchortho._kernels import tiles
from torchortho._kernels.pairs import Pairs, Results

_NOISE = NOISE * torch.finfo(torch.float32).eps


class _Rows(NamedTuple):
    """One input, ready for both products."""

    #: The rows, which for cosines are each divided by ``scales``, a power of two.
    factors: Tensor
    scales: Tensor | float
    #: One over the length of each of ``factors``, in float32.
    reciprocals: Tensor
    #: What the slopes multiply: the rows, or for cosines the unit rows.
    terms: Tensor


def _measure(x: Tensor, normalize: bool) -> _Rows:
    if not normalize:
        return _Rows(x, 1.0, tiles.reciprocal_lengths(x), x)
    scales = power_of_two_below(x, 1)
    x = x / scales
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    reciprocals = nonzero(lengths).reciprocal_()
    return _Rows(x, scales, reciprocals, torch.mul(x, reciprocals, out=torch.empty_like(x)))


def pair_penalty(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    """Return the values and the needed gradients for one or two ``(batch, rows, d)`` tensors."""
    sides = [_measure(x, pairs.normalize) for x in inputs]
    A, B, cross = sides[0], sides[-1], len(inputs) == 2
    gradients = [
        torch.zeros_like(x, dtype=torch.float32) if need else None
        for x, need in zip(inputs, needs, strict=True)
    ]
    # Plain signs make the gradient exact, and the value is then read off it: ⟨W, ∇f⟩ = n·f for a
    # function of degree n. That spares every pass over a tile but those that find its signs.
    exact = pairs.power == 1 and pairs.uniform and pairs.within == 1 and any(needs)
    exact = exact and not pairs.normalize
    value = A.reciprocals.new_zeros(len(A.factors))
    for rows, columns in tiles.tiles_of(inputs):
        left, right = A.reciprocals[:, rows], B.reciprocals[:, columns].mT
        G = wide_product(A.factors[:, rows], B.factors[:, columns].mT)
        mirrored = cross or rows != columns
        if not mirrored:
            G.diagonal(0, 1, 2).zero_()
        if pairs.normalize:
            G.mul_(left).mul_(right)
            S = G if pairs.power == 2 else _signs(G)
        elif pairs.power == 1:
            # bfloat16 has float32's range, and halves the traffic of the passes that follow.
            cosines = torch.mul(G, left, out=torch.empty_like(G, dtype=torch.bfloat16))
            S = _signs(cosines.mul_(right.bfloat16()))
        else:
            S = G
        if exact:
            S = S.to(A.terms.dtype)
        else:
            share, S = _weighed(G, S, pairs, rows, columns)
            value.add_(share, alpha=1 if mirrored else 0.5)
        multiply = add_product if exact else add_rounded_product
        if gradients[0] is not None:
            multiply(gradients[0][:, rows], S, B.terms[:, columns], alpha=pairs.power)
        if gradients[-1] is not None and mirrored:
            multiply(gradients[-1][:, columns], S.mT, A.terms[:, rows], alpha=pairs.power)
    for x, gradient in zip(inputs, gradients, strict=True):
        if exact and gradient is not None:
            value.add_((gradient * x).sum((1, 2)), alpha=1 if cross else 0.5)
            break
    if pairs.normalize:
        for side, total in zip(sides, gradients, strict=True):
            if total is not None:
                units = side.factors * side.reciprocals
                tiles.through_unit_rows(total, units, side.scales / side.reciprocals)
        # A row that is not finite must spoil the value even if it is in no pair.
        value.add_(A.reciprocals.sum((1, 2)), alpha=0)
    elif not cross:
        _add_diagonal(value, gradients[0], inputs[0], pairs)
    return value, *gradients


def _signs(cosines: Tensor) -> Tensor:
    """Return the signs in bfloat16, with 0 for a cosine that is only rounding error."""
    narrow = cosines.bfloat16()
    return torch.hardshrink(narrow, _NOISE, out=narrow).sign_()


def _weighed(
    G: Tensor, S: Tensor, pairs: Pairs, rows: slice, columns: slice
) -> tuple[Tensor, Tensor]:
    """Return a tile's value ⟨K ∘ S, G⟩, and K ∘ S."""
    if not pairs.uniform or pairs.within != 1:
        S = tiles.weigh(S.to(G.dtype, copy=True), pairs, rows, columns)
    elif pairs.power == 2:
        return torch.linalg.vector_norm(G, dim=(1, 2)).square_(), S
    return G.mul_(S).sum((1, 2)), S


def _add_diagonal(value: Tensor, gradient: Tensor | None, W: Tensor, pairs: Pairs) -> None:
    """Add the terms of the rows' own lengths, whose slopes would not survive rounding."""
    squares = torch.linalg.vector_norm(W, dim=-1, dtype=torch.float32).square_()
    excess = slopes = squares - pairs.target
    if pairs.power == 1:
        slopes = excess.sign().masked_fill_(excess.abs() <= _NOISE * squares.clamp_max(3e38), 0)
    slopes = slopes * (pairs.gamma if pairs.matrix is None else pairs.matrix.diagonal())
    value.add_((slopes * excess).sum(1), alpha=0.5)
    if gradient is not None:
        gradient.addcmul_(W, slopes.unsqueeze(-1), value=pairs.power)
