"""Squared products of many short rows, through d × d matrices: ‖W Wᵀ‖_F = ‖WᵀW‖_F."""

import torch
from torch import Tensor

from torchortho._core.numerics import accumulator
from torchortho._core.products import add_rounded_product, has_mixed_products, wide_product
from torchortho._kernels import tiles, tuning
from torchortho._kernels.pairs import Pairs, Results


def applies(inputs: list[Tensor], pairs: Pairs) -> bool:
    """Say whether this route, which costs O(T·d²), serves the penalty and is the cheaper."""
    if pairs.power == 1 or len(inputs) == 2 or not pairs.uniform:
        return False
    W, (_, rows, width) = inputs[0], inputs[0].shape
    fewest = width if _is_whole(pairs) else max(2 * width, 256)
    # Unit rows are float32, so on this route the cosines of a half type leave the tensor cores.
    if rows > fewest and pairs.normalize and has_mixed_products(W.dtype, W.device):
        return rows > tuning.TALL_COSINES_FROM * width
    return rows > fewest


def _is_whole(pairs: Pairs) -> bool:
    """Say whether the diagonal is weighed like every other entry."""
    return pairs.gamma == pairs.within and not pairs.normalize


def pair_penalty(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    """Return the values, and the gradient if it is needed, for one ``(batch, T, d)`` tensor."""
    W, need = inputs[0], needs[0]
    if not _is_whole(pairs):
        return _with_own_diagonal(W, pairs, need)
    # Use ‖W Wᵀ − tI‖² = ‖WᵀW − tI‖² + (T − d)t², in which nothing cancels.
    (_, rows, width), excess = W.shape, wide_product(W.mT, W)
    if pairs.target:
        excess.diagonal(0, 1, 2).sub_(pairs.target)
    value = excess.square().sum((1, 2))
    if pairs.target:
        value.add_((rows - width) * pairs.target**2)
    gradient = _times(W, excess, 2 * pairs.within) if need else None
    return value.mul_(pairs.within / 2), gradient


def _times(W: Tensor, M: Tensor, alpha: float) -> Tensor:
    """Return alpha·W M for a symmetric M, in M's dtype and W's order of strides."""
    gradient = torch.empty_like(W, dtype=M.dtype)
    add_rounded_product(gradient.mT, M, W.mT, 0.0, alpha)
    return gradient


def _with_own_diagonal(W: Tensor, pairs: Pairs, need: bool) -> Results:
    """Take the diagonal's Σ‖w‖⁴ out of ‖WᵀW‖², and put its own terms in.

    That cancels every digit when a few long rows dominate, so the d longest go through tiles. Each
    other row then has d rows at least as long beside it in d dimensions, and its products with
    them are as large as what is taken out.
    """
    d = W.shape[2]
    squares = torch.linalg.vector_norm(W, dim=-1, dtype=accumulator(W.dtype)).square_()
    longest = squares.topk(d, sorted=False).indices
    index = longest.unsqueeze(-1).expand(-1, -1, d)
    heavy, light = W.gather(1, index), W.scatter(1, index, 0.0)
    value, S = tiles.slopes([heavy], pairs)
    heavy_gram, light_gram = wide_product(heavy.mT, heavy), wide_product(light.mT, light)
    excess = (squares - pairs.target).scatter_(1, longest, 0.0)
    squares.scatter_(1, longest, 0.0)
    products = (light_gram * light_gram.add(heavy_gram, alpha=2)).sum((1, 2))
    products = (products - squares.square().sum(1)).clamp_min(0)
    value = value + (pairs.within * products + pairs.gamma * excess.square().sum(1)) / 2
    if not need:
        return value, None
    gradient = _times(light, heavy_gram.add_(light_gram), 2 * pairs.within)
    own = pairs.gamma * excess - pairs.within * squares
    gradient.addcmul_(light, own.unsqueeze(-1), value=2)
    heavy_gradient = add_rounded_product(_times(heavy, light_gram, 2 * pairs.within), S, heavy)
    return value, gradient.scatter_(1, index, heavy_gradient)
