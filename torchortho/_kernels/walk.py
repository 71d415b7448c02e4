"""Penalties on pairs of rows in plain torch, from many tiles of the Gram matrix.

Each tile of the upper triangle gives its share of the value and of two row blocks of the gradient.
That is 1.5 full matrix products where autograd does 3, and no T × T array. Half-precision factors
go to the tensor cores as they are, so a tile is as accurate as in float32. Only the slopes are
rounded, on their way into the gradient's product.
"""

from itertools import combinations_with_replacement, product
from typing import NamedTuple

import torch
from torch import Tensor

from torchortho._core.numerics import NOISE, accumulator, nonzero, power_of_two_below, widest
from torchortho._core.products import add_product, add_rounded_product, wide_product
from torchortho._kernels import tiles
from torchortho._kernels.pairs import Pairs, Results


class _Rows(NamedTuple):
    """One input, ready for both products."""

    #: The rows, which for cosines are each divided by ``scales``, a power of two.
    factors: Tensor
    scales: Tensor | float
    #: One over the length of each of ``factors``.
    reciprocals: Tensor
    #: What the slopes multiply: the rows, or for cosines the unit rows.
    terms: Tensor


def _measure(x: Tensor, normalize: bool) -> _Rows:
    if not normalize:
        return _Rows(x, 1.0, tiles.reciprocal_lengths(x), x)
    scales = power_of_two_below(x, 1)
    x = x / scales
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=accumulator(x.dtype))
    reciprocals = nonzero(lengths).reciprocal_()
    return _Rows(x, scales, reciprocals, torch.mul(x, reciprocals, out=torch.empty_like(x)))


def pair_penalty(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    W, sides = inputs[0], [_measure(x, pairs.normalize) for x in inputs]
    dtype, cross = accumulator(W.dtype), len(inputs) == 2
    wanted = zip(inputs, needs, strict=True)
    gradients = [torch.zeros_like(x, dtype=dtype) if need else None for x, need in wanted]
    # Slopes that need no rounding make the gradient exact, and the value is then read off it:
    # ⟨W, ∇f⟩ = n·f for a function of degree n. That spares a tile most passes over it.
    unweighted = pairs.uniform and pairs.within == 1
    exact = W.dtype == dtype or (pairs.power == 1 and unweighted)
    exact = exact and any(needs) and not pairs.normalize
    # Only signs are then wanted, and one threshold serves a whole tile if its rows have length 1.
    unit = exact and pairs.power == 1 and W.dtype == dtype
    if unit:
        sides = [side._replace(factors=side.factors * side.reciprocals) for side in sides]
    A, B, value = sides[0], sides[-1], W.new_zeros(len(W), dtype=widest(W.device))
    size = tiles.tile_side(W.device)
    bands = [[slice(top, top + size) for top in range(0, x.shape[1], size)] for x in inputs]
    for rows, columns in product(*bands) if cross else combinations_with_replacement(bands[0], 2):
        left, right = A.reciprocals[:, rows], B.reciprocals[:, columns].mT
        S = G = wide_product(A.factors[:, rows], B.factors[:, columns].mT)
        mirrored = cross or rows != columns
        if not mirrored:
            G.diagonal(0, 1, 2).zero_()
        if pairs.normalize:
            G.mul_(left).mul_(right)
        if pairs.power == 1:
            S = tiles.signs(G if unit else G.clone() if pairs.normalize else (G * left).mul_(right))
        if not unweighted:
            S = tiles.weigh(S.clone() if S is G and not exact else S, pairs, rows, columns)
        if not exact:
            value.add_((G * S).sum((1, 2)), alpha=1 if mirrored else 0.5)
        S, multiply = (S.to(W.dtype), add_product) if exact else (S, add_rounded_product)
        if gradients[0] is not None:
            multiply(gradients[0][:, rows], S, B.terms[:, columns], alpha=pairs.power)
        if gradients[-1] is not None and mirrored:
            multiply(gradients[-1][:, columns], S.mT, A.terms[:, rows], alpha=pairs.power)
    for x, side, gradient in zip(inputs, sides, gradients, strict=True):
        if exact and gradient is not None:
            # The unit rows are a copy that is no longer needed, so its memory is reused.
            terms = torch.mul(gradient, x, out=side.factors if unit else None)
            value.add_(terms.sum((1, 2)), alpha=(1 if cross else 0.5) / pairs.power)
            break
    if pairs.normalize:
        for side, total in zip(sides, gradients, strict=True):
            if total is not None:
                units = side.factors * side.reciprocals
                tiles.through_unit_rows(total, units, side.scales / side.reciprocals)
        # A row that is not finite must spoil the value even if it is in no pair.
        value.add_(A.reciprocals.sum((1, 2)), alpha=0)
    elif not cross:
        _add_diagonal(value, gradients[0], W, pairs)
    return value.to(dtype), *gradients


def _add_diagonal(value: Tensor, gradient: Tensor | None, W: Tensor, pairs: Pairs) -> None:
    """Add the terms of the rows' own lengths, whose slopes would not survive rounding."""
    squares = torch.linalg.vector_norm(W, dim=-1, dtype=accumulator(W.dtype)).square_()
    excess = slopes = squares - pairs.target
    if pairs.power == 1:
        limits = torch.finfo(squares.dtype)
        noise = NOISE * limits.eps * squares.clamp_max(limits.max)
        slopes = excess.sign().masked_fill_(excess.abs() <= noise, 0)
    slopes = slopes * (pairs.gamma if pairs.matrix is None else pairs.matrix.diagonal())
    value.add_((slopes * excess).sum(1), alpha=0.5)
    if gradient is not None:
        gradient.addcmul_(W, slopes.unsqueeze(-1), value=pairs.power)
