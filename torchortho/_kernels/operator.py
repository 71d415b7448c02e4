"""The back ends as one custom operator, so that ``torch.compile`` does not unroll their loops."""

import torch
from torch import Tensor

from torchortho._core.numerics import accumulator, full_precision
from torchortho._kernels import dispatch
from torchortho._kernels.pairs import Pairs, Results


@torch.library.custom_op("torchortho::pair_penalty", mutates_args=())
def _pair_penalty(
    inputs: list[Tensor],
    needs: list[bool],
    backend: str,
    power: int,
    normalize: bool,
    target: float,
    gamma: float,
    within: float,
    between: float,
    labels: Tensor | None,
    matrix: Tensor | None,
) -> list[Tensor]:
    pairs = Pairs(power, normalize, target, gamma, within, between, labels, matrix)
    with full_precision(inputs[0].device):
        results = dispatch(inputs, pairs, backend, tuple(needs))
    return [result.contiguous() for result in results if result is not None]


@_pair_penalty.register_fake
def _(inputs: list[Tensor], needs: list[bool], *_: object) -> list[Tensor]:
    W = inputs[0]
    shapes = [W.shape[:1], *(x.shape for x, need in zip(inputs, needs, strict=True) if need)]
    return [W.new_empty(shape, dtype=accumulator(W.dtype)) for shape in shapes]


def opaque(inputs: list[Tensor], pairs: Pairs, backend: str, needs: tuple[bool, ...]) -> Results:
    """Do what ``dispatch`` does, as a single node of a traced graph."""
    results = iter(_pair_penalty(inputs, list(needs), backend, *pairs))
    return next(results), *[next(results) if need else None for need in needs]
