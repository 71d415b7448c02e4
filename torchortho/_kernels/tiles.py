"""Penalties on pairs of rows in plain torch, from a single tile; and what all routes share."""

import torch
from torch import Tensor

from torchortho._core.numerics import NOISE, accumulator, peak
from torchortho._core.products import add_rounded_product, product, wide_product
from torchortho._kernels.pairs import Pairs, Results, Route


def tile_side(device: torch.device) -> int:
    """Return the rows in a tile: a CPU wants it in cache, a GPU wants few launches."""
    return 512 if device.type == "cpu" else 4096


def pair_penalty(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    return on_rows(_single_tile, inputs, pairs, needs)


def on_rows(route: Route, inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    """Run ``route``; for cosines on the unit rows, whose gradients are then carried back."""
    if not pairs.normalize:
        return route(inputs, pairs, needs)
    units, lengths = [], []
    for x in inputs:
        scale = peak(x, 1).to(accumulator(x.dtype))
        unit = x / scale
        # The largest entry is now 1, so only a row of zeros is shorter than that.
        length = torch.linalg.vector_norm(unit, dim=-1, keepdim=True).clamp_min_(1)
        units.append(unit.div_(length))
        lengths.append(length.mul_(scale))
    value, *gradients = route(units, pairs._replace(gamma=0.0), needs)
    for gradient, unit, length in zip(gradients, units, lengths, strict=True):
        if gradient is not None:
            through_unit_rows(gradient, unit, length)
    return value, *gradients


def through_unit_rows(gradient: Tensor, units: Tensor, lengths: Tensor) -> None:
    """Turn a gradient with respect to unit rows into that for rows of ``lengths``, in place."""
    along = (gradient * units).sum(-1, keepdim=True)
    gradient.addcmul_(units, along, value=-1).div_(lengths)


def in_chunks(route: Route, inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    """Run ``route`` on as many items at a time as make four full tiles."""
    W, V, side = inputs[0], inputs[-1], tile_side(inputs[0].device)
    items = 4 * side * side // (min(W.shape[1], side) * min(V.shape[1], side))
    if W.shape[0] <= items:
        return route(inputs, pairs, needs)
    chunks = zip(*[x.split(items) for x in inputs], strict=True)
    results = zip(*[route(list(chunk), pairs, needs) for chunk in chunks], strict=True)
    return tuple(None if parts[0] is None else torch.cat(parts) for parts in results)


def slopes(inputs: list[Tensor], pairs: Pairs) -> tuple[Tensor, Tensor]:
    """Return the value, and the S that makes the gradient S V, where V is the last input."""
    W, V, cross = inputs[0], inputs[-1], len(inputs) == 2
    # The product takes in the ½ before the sum, or with power=2 the 2 that the slopes have.
    factor = 2.0 if pairs.power == 2 else 1.0 if cross else 0.5
    G = wide_product(W, V.mT, factor)
    if pairs.power == 1 and cross:
        S = signs((G * reciprocal_lengths(W)).mul_(reciprocal_lengths(V).mT))
    elif pairs.power == 1:
        squares = G.diagonal(0, 1, 2).unsqueeze(2)
        if pairs.target:
            squares = squares.clone()
            G.diagonal(0, 1, 2).sub_(factor * pairs.target)
        # (G_ij/G_ii)(G_ji/G_jj) is the squared cosine. A zero row's is NaN, and so not above.
        # A GPU is spared a launch by the transpose, whose reading is slow on a CPU.
        S = G / squares
        S = S.mul_(G / squares.mT) if G.is_cpu else S * S.mT
        S.gt_((NOISE * torch.finfo(G.dtype).eps) ** 2).copysign_(G)
    else:
        if pairs.target:
            G.diagonal(0, 1, 2).sub_(factor * pairs.target)
        S = G.clone()
    weigh(S, pairs, slice(None), slice(None), diagonal=not cross)
    if pairs.power == 1:
        return G.mul_(S).sum((1, 2)), S
    return G.mul_(0.25 if cross else 0.125).mul_(S).sum((1, 2)), S


def _single_tile(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    value, S = slopes(inputs, pairs)
    if len(inputs) == 2:
        W, V = inputs
        return value, _times(S, V) if needs[0] else None, _times(S.mT, W) if needs[1] else None
    return value, _times(S, inputs[0]) if needs[0] else None


def _times(S: Tensor, V: Tensor) -> Tensor:
    if S.dtype == V.dtype:
        return product(S, V)
    return add_rounded_product(S.new_empty(*S.shape[:2], V.shape[2]), S, V, 0.0)


def reciprocal_lengths(x: Tensor) -> Tensor:
    """Return one over each row's length, in the accumulator's dtype. It is never infinite."""
    dtype = accumulator(x.dtype)
    # Along a strided axis, a CPU's `vector_norm` is several times slower than its definition.
    if x.stride(-1) == 1 or not x.is_cpu:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=dtype)
    else:
        lengths = x.to(dtype).square().sum(-1, keepdim=True).sqrt_()
    # If a row's square underflows or overflows, use the nearest length whose square fits.
    limits = torch.finfo(dtype)
    return lengths.clamp(limits.tiny**0.5, limits.max**0.5).reciprocal_()


def signs(cosines: Tensor) -> Tensor:
    """Turn cosines into their signs, in place, with 0 for those that are only rounding error."""
    return torch.hardshrink(cosines, NOISE * torch.finfo(cosines.dtype).eps, out=cosines).sign_()


def weigh(S: Tensor, pairs: Pairs, rows: slice, columns: slice, diagonal: bool = False) -> Tensor:
    """Multiply a tile, in place, by its part of K."""
    if pairs.matrix is not None:
        S.mul_(pairs.matrix[rows, columns])
        if diagonal and pairs.normalize:
            S.diagonal(0, -2, -1).zero_()
    elif pairs.labels is None and pairs.within == 1:
        if diagonal and pairs.gamma != 1:
            S.diagonal(0, -2, -1).mul_(pairs.gamma)
    else:
        K = S.new_full(S.shape[-2:], pairs.within)
        if pairs.labels is not None:
            K.masked_fill_(pairs.labels[rows, None] != pairs.labels[columns], pairs.between)
        if diagonal:
            K.diagonal().fill_(pairs.gamma)
        S.mul_(K)
    return S
