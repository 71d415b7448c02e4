"""Penalties on pairs of rows in plain torch, from tiles of the Gram matrix.

Each tile of the upper triangle gives its share of the value and of two row blocks of the gradient.
That is 1.5 full matrix products where autograd does 3, and no T × T array.
"""

import torch
from torch import Tensor

from torchortho._kernels.pairs import Pairs, Results
from torchortho._numerics import NOISE, accumulator, nonzero, peak


def tile_side(device: torch.device) -> int:
    """Return the rows in a tile: a CPU wants it in cache, a GPU wants few launches."""
    return 512 if device.type == "cpu" else 4096


def pair_penalty(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    """Return the values and the needed gradients for one or two ``(batch, rows, d)`` tensors."""
    dtype = accumulator(inputs[0].dtype)
    inputs = [x.to(dtype) for x in inputs]
    if pairs.normalize:
        return _cosines(inputs, pairs, needs)
    return _products(inputs, pairs, needs)


def _cosines(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    units, lengths = [], []
    for x in inputs:
        scale = peak(x, 1)
        unit = x / scale
        length = nonzero(torch.linalg.vector_norm(unit, dim=-1, keepdim=True))
        units.append(unit.div_(length))
        lengths.append(length * scale)
    value, *gradients = _products(units, pairs._replace(gamma=0.0), needs)
    for gradient, unit, length in zip(gradients, units, lengths, strict=True):
        if gradient is not None:
            along = torch.linalg.vecdot(gradient, unit).unsqueeze(-1)
            gradient.addcmul_(unit, along, value=-1).div_(length)
    return value, *gradients


def _products(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    W, V = inputs[0], inputs[-1]
    uniform = len(inputs) == 1 and pairs.labels is None and pairs.matrix is None
    if pairs.power == 2 and uniform and W.shape[1] > max(2 * W.shape[2], 256):
        return _tall_squares(W, pairs, needs[0])
    side = tile_side(W.device)
    if max(W.shape[1], V.shape[1]) <= side:
        items = 16 * side * side // (W.shape[1] * V.shape[1])
        if W.shape[0] <= items:
            return _single_tile(inputs, pairs, needs)
    else:
        items = max(1, side * side // (min(W.shape[1], side) * min(V.shape[1], side)))
    value = W.new_empty(W.shape[0])
    gradients = [x.new_zeros(x.shape) if n else None for x, n in zip(inputs, needs, strict=True)]
    for start in range(0, W.shape[0], items):
        chunk = slice(start, start + items)
        outputs = [g if g is None else g[chunk] for g in gradients]
        value[chunk] = _walk([x[chunk] for x in inputs], pairs, outputs, side)
    return value, *gradients


def _single_tile(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    """Handle rows that fit one tile, where each extra pass over them would show in the time."""
    W, V, cross = inputs[0], inputs[-1], len(inputs) == 2
    G = torch.bmm(W, V.mT)
    scales = None
    if pairs.power == 1 and cross:
        scales = _reciprocal_lengths(W), _reciprocal_lengths(V)
    elif pairs.power == 1:
        scales = (_reciprocal(G.diagonal(dim1=1, dim2=2).sqrt()),) * 2
    everything = slice(None)
    value, S = _slopes(G, scales, pairs, everything, everything, diagonal=not cross)
    if pairs.power == 2:
        S.mul_(2)
    own = torch.bmm(S, V) if needs[0] else None
    if cross:
        return value, own, torch.bmm(S.mT, W) if needs[1] else None
    return value.mul_(0.5), own


def _walk(inputs: list[Tensor], pairs: Pairs, gradients: list[Tensor | None], side: int) -> Tensor:
    """Add every tile's share to ``gradients``, and return the value."""
    W, V, cross = inputs[0], inputs[-1], len(inputs) == 2
    lengths = [_reciprocal_lengths(x) for x in inputs] if pairs.power == 1 else None
    of_rows, of_columns = gradients[0], gradients[-1]
    strips = []
    for i in range(0, W.shape[1], side):
        shares = []
        for j in range(0 if cross else i, V.shape[1], side):
            rows, columns = slice(i, i + side), slice(j, j + side)
            diagonal = not cross and i == j
            A, B = W[:, rows], V[:, columns]
            scales = (lengths[0][:, rows], lengths[-1][:, columns]) if lengths else None
            share, S = _slopes(torch.bmm(A, B.mT), scales, pairs, rows, columns, diagonal)
            shares.append(share / 2 if diagonal else share)
            if of_rows is not None:
                of_rows[:, rows].baddbmm_(S, B, alpha=pairs.power)
            if of_columns is not None and not diagonal:
                of_columns[:, columns].baddbmm_(S.mT, A, alpha=pairs.power)
        strips.append(torch.stack(shares).sum(0))
    return torch.stack(strips).sum(0)


def _reciprocal(lengths: Tensor) -> Tensor:
    limits = torch.finfo(lengths.dtype)
    return lengths.clamp(limits.tiny, limits.max**0.5).reciprocal_()


def _reciprocal_lengths(x: Tensor) -> Tensor:
    return _reciprocal(torch.linalg.vector_norm(x, dim=-1))


def _slopes(
    G: Tensor,
    scales: tuple[Tensor, ...] | None,
    pairs: Pairs,
    rows: slice,
    columns: slice,
    diagonal: bool,
) -> tuple[Tensor, Tensor]:
    """Return Σ K |G|^power and K ∘ sign(G) |G|^(power − 1) for one tile, which is overwritten."""
    if diagonal and pairs.target:
        G.diagonal(dim1=1, dim2=2).sub_(pairs.target)
    if scales is None:
        S = G.clone()
    else:
        cosines = (G * scales[0].unsqueeze(2)).mul_(scales[1].unsqueeze(1))
        S = torch.hardshrink(cosines, NOISE * torch.finfo(G.dtype).eps).sign_()
    if pairs.matrix is not None:
        S.mul_(pairs.matrix[rows, columns])
        if diagonal and pairs.normalize:
            S.diagonal(dim1=1, dim2=2).zero_()
    elif pairs.labels is None and pairs.within == 1:
        if diagonal and pairs.gamma != 1:
            S.diagonal(dim1=1, dim2=2).mul_(pairs.gamma)
    else:
        K = G.new_full(G.shape[1:], pairs.within)
        if pairs.labels is not None:
            K.masked_fill_(pairs.labels[rows, None] != pairs.labels[columns], pairs.between)
        if diagonal:
            K.diagonal().fill_(pairs.gamma)
        S.mul_(K)
    return G.mul_(S).sum((1, 2)), S


def _tall_squares(W: Tensor, pairs: Pairs, need: bool) -> Results:
    """Handle ``power=2`` with T > 2d through d × d matrices, as ‖W Wᵀ‖_F = ‖WᵀW‖_F.

    Taking the diagonal's Σ‖w‖⁴ out of that total cancels every digit when a few long rows
    dominate, so the d longest go through tiles. Each other row then has d rows at least as long
    beside it in d dimensions, and its products with them are as large as what is taken out.
    """
    d = W.shape[2]
    squares = torch.linalg.vector_norm(W, dim=-1).square_()
    longest = squares.topk(d, sorted=False).indices
    index = longest.unsqueeze(-1).expand(-1, -1, d)
    heavy, light = W.gather(1, index), W.scatter(1, index, 0.0)
    value, heavy_gradient, *_ = _products([heavy], pairs, (need,))
    heavy_gram, light_gram = heavy.mT @ heavy, light.mT @ light
    excess = (squares - pairs.target).scatter_(1, longest, 0.0)
    squares.scatter_(1, longest, 0.0)
    products = (light_gram * light_gram.add(heavy_gram, alpha=2)).sum((1, 2))
    products = (products - squares.square().sum(1)).clamp_min(0)
    value = value + (pairs.within * products + pairs.gamma * excess.square().sum(1)) / 2
    if heavy_gradient is None:
        return value, None
    gradient = light @ (heavy_gram + light_gram).mul_(2 * pairs.within)
    own = 2 * (pairs.gamma * excess - pairs.within * squares)
    gradient.addcmul_(light, own.unsqueeze(-1))
    heavy_gradient.baddbmm_(heavy, light_gram, alpha=2 * pairs.within)
    return value, gradient.scatter_(1, index, heavy_gradient)
