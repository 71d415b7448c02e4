"""Penalties on pairs of rows in plain torch, from tiles of the Gram matrix.

Each tile of the upper triangle gives its share of the value and of two row blocks of the gradient.
That is 1.5 full matrix products where autograd does 3, and no T × T array.
"""

import torch
from torch import Tensor

from torchortho._core.numerics import NOISE, accumulator, nonzero, peak
from torchortho._kernels.pairs import Pairs, Results


def tile_side(device: torch.device) -> int:
    """Return the rows in a tile: a CPU wants it in cache, a GPU wants few launches."""
    return 512 if device.type == "cpu" else 4096


def defers(W: Tensor, pairs: Pairs, backend: str) -> bool:
    """Say whether to keep only :func:`slopes`, and leave S W to the backward pass.

    With a few long rows on a CPU, S is the smaller, and scaling it spares a pass over W. Up to a
    tile and a half, the passes that tiling adds also cost more than the products that it saves.
    """
    return (
        backend != "triton"
        and W.is_cpu
        and W.dtype == accumulator(W.dtype)
        and W.shape[-2] <= min(W.shape[-1], 1.5 * tile_side(W.device))
        and not pairs.normalize
    )


def has_tall_squares(inputs: list[Tensor], pairs: Pairs) -> bool:
    """Say whether d × d matrices will stand in for the Gram matrix, at a cost of O(T·d²)."""
    uniform = len(inputs) == 1 and pairs.labels is None and pairs.matrix is None
    return pairs.power == 2 and uniform and inputs[0].shape[1] > max(2 * inputs[0].shape[2], 256)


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
    if has_tall_squares(inputs, pairs):
        return _tall_squares(W, pairs, needs[0])
    side = tile_side(W.device)
    single = max(W.shape[1], V.shape[1]) <= side
    items = 4 * side * side // (min(W.shape[1], side) * min(V.shape[1], side))
    run = _single_tile if single else _walk
    if W.shape[0] <= items:
        return run(inputs, pairs, needs)
    value = W.new_empty(W.shape[0])
    gradients = [x.new_empty(x.shape) if n else None for x, n in zip(inputs, needs, strict=True)]
    for start in range(0, W.shape[0], items):
        chunk = slice(start, start + items)
        results = run([x[chunk] for x in inputs], pairs, needs)
        for whole, part in zip([value, *gradients], results, strict=True):
            if whole is not None and part is not None:
                whole[chunk] = part
    return value, *gradients


def slopes(inputs: list[Tensor], pairs: Pairs, rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
    """Return the value of rows that fit one tile, and the S that makes their gradient S V.

    V is the last input, and ``rows`` is the inputs' place in K. Any batch shape will do.
    """
    W, V, cross = inputs[0], inputs[-1], len(inputs) == 2
    G = W @ V.mT
    if pairs.power == 1:
        # A zero row gives 0 × ∞ below, and the sign of NaN is 0.
        left = _reciprocal_lengths(W) if cross else G.diagonal(0, -2, -1).rsqrt().unsqueeze(-1)
        right = _reciprocal_lengths(V) if cross else left
    if pairs.target:
        G.diagonal(0, -2, -1).sub_(pairs.target)
    S = _denoise((G * left).mul_(right.mT)).sign_() if pairs.power == 1 else G.clone()
    value = G.mul_(_weigh(S, pairs, rows, rows, diagonal=not cross)).sum((-2, -1))
    return value if cross else value.mul_(0.5), S if pairs.power == 1 else S.mul_(2)


def product(S: Tensor, V: Tensor) -> Tensor:
    """Return S V in V's order of strides, so that a transposed weight's gradient is not copied."""
    return S @ V if V.stride(-1) == 1 else (V.mT @ S.mT).mT


def _single_tile(
    inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...], rows: slice = slice(None)
) -> Results:
    value, S = slopes(inputs, pairs, rows)
    own = product(S, inputs[-1]) if needs[0] else None
    if len(inputs) == 1:
        return value, own
    return value, own, product(S.mT, inputs[0]) if needs[1] else None


def _walk(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    """Handle more rows than fit one tile.

    Off the diagonal a tile is touched as little as can be. It is made from unit rows, so that
    one threshold serves all of it, and its value is read off the finished gradient, since
    ⟨W, ∇f⟩ = n·f for a function of degree n.
    """
    W, V, cross = inputs[0], inputs[-1], len(inputs) == 2
    side, signs = tile_side(W.device), pairs.power == 1
    scales = [_reciprocal_lengths(x) for x in inputs] if signs else []
    factors = [x * scale for x, scale in zip(inputs, scales, strict=True)] if signs else inputs
    gradients = [torch.zeros_like(x) if n else None for x, n in zip(inputs, needs, strict=True)]
    of_rows, of_columns = gradients[0], gradients[-1]
    shares = [W.new_zeros(W.shape[0])]
    strips = [slice(start, start + side) for start in range(0, W.shape[1], side)]
    for rows in strips:
        for start in range(0 if cross else rows.stop, V.shape[1], side):
            columns = slice(start, start + side)
            S = torch.bmm(factors[0][:, rows], factors[-1][:, columns].mT)
            if not any(needs):
                S = _denoise(S).abs_() if signs else S.square_()
                if signs:
                    S.div_(scales[0][:, rows]).div_(scales[-1][:, columns].mT)
                shares.append(_weigh(S, pairs, rows, columns).sum((1, 2)))
                continue
            S = _weigh(_denoise(S).sign_() if signs else S, pairs, rows, columns)
            if of_rows is not None:
                of_rows[:, rows].baddbmm_(S, V[:, columns], alpha=pairs.power)
            if of_columns is not None:
                of_columns[:, columns].baddbmm_(S.mT, W[:, rows], alpha=pairs.power)
    del factors
    for x, gradient in zip(inputs, gradients, strict=True):
        if gradient is not None:
            shares.append((x * gradient).sum((1, 2)) / (pairs.power * (1 if cross else 2)))
            break
    for rows in [] if cross else strips:
        share, slope = _single_tile([W[:, rows]], pairs, needs, rows)
        shares.append(share)
        if of_rows is not None and slope is not None:
            of_rows[:, rows].add_(slope)
    return torch.stack(shares, 1).sum(1), *gradients


def _reciprocal_lengths(x: Tensor) -> Tensor:
    limits = torch.finfo(x.dtype)
    # Along a strided axis, `vector_norm` is several times slower than its definition.
    if x.stride(-1) == 1:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    else:
        lengths = x.square().sum(-1, keepdim=True).sqrt_()
    # Where the squares leave the range, the nearest length whose square does not stands in.
    return lengths.clamp_(limits.tiny**0.5, limits.max**0.5).reciprocal_()


def _denoise(cosines: Tensor) -> Tensor:
    """Zero, in place, the cosines that are only rounding error."""
    return torch.hardshrink(cosines, NOISE * torch.finfo(cosines.dtype).eps, out=cosines)


def _weigh(S: Tensor, pairs: Pairs, rows: slice, columns: slice, diagonal: bool = False) -> Tensor:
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
    value, heavy_gradient = _products([heavy], pairs, (need,))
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
