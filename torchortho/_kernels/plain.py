"""Penalties on pairs of rows as they are defined, for autograd to differentiate to any order.

This forms the whole Gram matrix, so it serves only the derivatives that the back ends lack.
"""

import torch
from torch import Tensor

from torchortho._core.numerics import NOISE, accumulator, peak, power
from torchortho._kernels import tiles
from torchortho._kernels.pairs import Pairs


def values(inputs: list[Tensor], pairs: Pairs) -> Tensor:
    """Return the value of each item of one or two tensors ``(..., rows, d)``."""
    inputs = [x.to(accumulator(x.dtype)) for x in inputs]
    if pairs.normalize:
        inputs = [x / peak(x, 1) for x in inputs]
        inputs = [x * power(x.square().sum(-1, keepdim=True), -0.5) for x in inputs]
    W, V, cross = inputs[0], inputs[-1], len(inputs) == 2
    G = W @ V.mT
    if not cross:
        diagonal = torch.eye(G.shape[-1], dtype=torch.bool, device=G.device)
        G = torch.where(diagonal, G - pairs.target, G)
    if pairs.power == 2:
        terms = G.square()
    else:
        left, right = (tiles.reciprocal_lengths(x.detach()) for x in (W, V))
        cosines = G.detach() * left * right.mT
        signs = cosines.sign() * (cosines.abs() > NOISE * torch.finfo(G.dtype).eps)
        # With no target a squared length has no kink, even at zero.
        terms = G * (signs if cross or pairs.target else signs.masked_fill(diagonal, 1))
    if cross:
        return terms.sum((-2, -1))
    K = pairs.matrix
    if K is None:
        ones = torch.ones(diagonal.shape, dtype=G.dtype, device=G.device)
        K = tiles.weigh(ones, pairs, slice(None), slice(None), diagonal=True)
    return (terms * (K.masked_fill(diagonal, 0) if pairs.normalize else K)).sum((-2, -1)) / 2
