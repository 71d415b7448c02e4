"""The one place that chooses how a penalty on pairs of rows is computed."""

import functools

import torch
from torch import Tensor

from torchortho._core.numerics import accumulator, full_precision, is_plain
from torchortho._kernels import tiles, tuning
from torchortho._kernels.pairs import Pairs, Results

BACKENDS = ("auto", "torch", "triton")


def pair_penalty(
    W: Tensor, V: Tensor | None, pairs: Pairs, backend: str, needs: tuple[bool, ...]
) -> Results:
    """Return the value of each item of W ``(..., T, d)``, then the gradient of W and of V.

    V, if given, has W's batch shape and dtype. ``needs`` has an entry for each of the two; a
    gradient that is not needed is None. All results have the accumulator's dtype.
    """
    run = _traced if torch.compiler.is_compiling() else dispatch
    inputs = [W] if V is None else [W, V]
    value, *gradients = run([x.reshape(-1, *x.shape[-2:]) for x in inputs], pairs, backend, needs)
    return value.reshape(W.shape[:-2]), *[
        g if g is None else g.reshape(x.shape) for g, x in zip(gradients, inputs, strict=True)
    ]


def dispatch(inputs: list[Tensor], pairs: Pairs, backend: str, needs: tuple[bool, ...]) -> Results:
    """Run a back end on one or two tensors of shape ``(batch, rows, d)``."""
    if backend == "torch" or (backend == "auto" and not _suits_kernels(inputs, pairs)):
        return tiles.pair_penalty(inputs, pairs, needs)
    try:
        from torchortho._kernels import fused
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ImportError(
            'backend="triton" needs Triton 3.6 or later, which is not installed; install it, or '
            'use backend="auto".'
        ) from error
    fused.check(inputs[0])
    return fused.pair_penalty(inputs, pairs, needs)


def _suits_kernels(inputs: list[Tensor], pairs: Pairs) -> bool:
    W = inputs[0]
    if not W.is_cuda or W.dtype == torch.float64:
        return False
    kind, (_, rows, width) = tuning.kind(W.dtype), W.shape
    if W.numel() * inputs[-1].shape[1] < tuning.AUTO_FROM[kind]:
        return False
    if tiles.has_tall_squares(inputs, pairs) and (
        kind != "half" or rows > tuning.TALL_SQUARES_FROM * width
    ):
        return False
    return all(map(is_plain, inputs)) and _is_proven(W.device)


@functools.cache
def _is_proven(device: torch.device) -> bool:
    """Say whether the kernels are known to win on this card, and can be built for it."""
    if torch.version.hip or torch.cuda.get_device_capability(device) not in tuning.PROVEN_CARDS:
        return False
    try:
        from torchortho._kernels import fused
    except (ImportError, AttributeError):  # Triton is absent, or too old to define the kernels.
        return False
    return fused.can_compile()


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
    """``dispatch`` as one operator, so that ``torch.compile`` does not unroll its loops."""
    pairs = Pairs(power, normalize, target, gamma, within, between, labels, matrix)
    with full_precision(inputs[0].device):
        results = dispatch(inputs, pairs, backend, tuple(needs))
    return [result.contiguous() for result in results if result is not None]


@_pair_penalty.register_fake
def _(inputs: list[Tensor], needs: list[bool], *_: object) -> list[Tensor]:
    W = inputs[0]
    shapes = [W.shape[:1], *(x.shape for x, need in zip(inputs, needs, strict=True) if need)]
    return [W.new_empty(shape, dtype=accumulator(W.dtype)) for shape in shapes]


def _traced(inputs: list[Tensor], pairs: Pairs, backend: str, needs: tuple[bool, ...]) -> Results:
    results = iter(_pair_penalty(inputs, list(needs), backend, *pairs))
    return next(results), *[next(results) if need else None for need in needs]
