"""The one place that chooses how a penalty on pairs of rows is computed."""

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from torchortho._core.numerics import accumulator, full_precision, is_plain, working
from torchortho._core.products import has_mixed_products
from torchortho._kernels import squares, tiles, tuning, walk
from torchortho._kernels.pairs import Pairs, Results

BACKENDS = ("auto", "torch", "triton")


def pair_penalty(
    W: Tensor, V: Tensor | None, pairs: Pairs, backend: str, needs: tuple[bool, ...]
) -> Results:
    """Return the value of each item of W ``(..., T, d)``, then the gradient of W and of V.

    V, if given, has W's batch shape and dtype. ``needs`` has an entry for each of the two; a
    gradient that is not needed is None. All results have the accumulator's dtype.
    """
    run = _traced if torch.compiler.is_compiling() else _dispatch
    inputs = [W] if V is None else [W, V]
    if W.ndim == 3:
        return run(inputs, pairs, backend, needs)
    value, *gradients = run([x.reshape(-1, *x.shape[-2:]) for x in inputs], pairs, backend, needs)
    shaped = [g if g is None else g.reshape_as(x) for g, x in zip(gradients, inputs, strict=True)]
    return value.reshape(W.shape[:-2]), *shaped


def _dispatch(inputs: list[Tensor], pairs: Pairs, backend: str, needs: tuple[bool, ...]) -> Results:
    """Run a back end on one or two tensors of shape ``(batch, rows, d)``."""
    if backend == "torch" or (backend == "auto" and not _suits_kernels(inputs, pairs, needs)):
        return _in_torch(inputs, pairs, needs)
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


def _in_torch(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    W = inputs[0]
    if squares.applies(inputs, pairs):
        return tiles.on_rows(squares.pair_penalty, inputs, pairs, needs)
    narrow = has_mixed_products(W.dtype, W.device)
    if not narrow:
        inputs = [working(x) for x in inputs]
    single = max(W.shape[1], inputs[-1].shape[1]) <= tiles.tile_side(W.device)
    # A single tile takes cosines from unit rows, which a half type would round.
    route = tiles.pair_penalty if single and not (narrow and pairs.normalize) else walk.pair_penalty
    return tiles.in_chunks(route, inputs, pairs, needs)


def _suits_kernels(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> bool:
    W = inputs[0]
    if not W.is_cuda or W.dtype == torch.float64 or squares.applies(inputs, pairs):
        return False
    if W.numel() * inputs[-1].shape[1] < tuning.AUTO_FROM[tuning.kind(W.dtype)]:
        return False
    if not all(map(is_plain, inputs)) or not _runs_kernels(W.device):
        return False
    from torchortho._kernels import trial

    return trial.passes(inputs, pairs, needs)


def _runs_kernels(device: torch.device) -> bool:
    """Say whether the card has the tensor cores that the kernels use, and Triton is new enough."""
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    try:
        import triton
    except ImportError:
        return False
    return TorchVersion(triton.__version__) >= "3.6" and not triton.knobs.runtime.interpret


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
    """`_dispatch` as one operator, so that ``torch.compile`` does not unroll its loops."""
    pairs = Pairs(power, normalize, target, gamma, within, between, labels, matrix)
    with full_precision(inputs[0].device):
        results = _dispatch(inputs, pairs, backend, tuple(needs))
    return [result.contiguous() for result in results if result is not None]


@_pair_penalty.register_fake
def _(inputs: list[Tensor], needs: list[bool], *_: object) -> list[Tensor]:
    W = inputs[0]
    shapes = [W.shape[:1], *(x.shape for x, need in zip(inputs, needs, strict=True) if need)]
    return [W.new_empty(shape, dtype=accumulator(W.dtype)) for shape in shapes]


def _traced(inputs: list[Tensor], pairs: Pairs, backend: str, needs: tuple[bool, ...]) -> Results:
    results = iter(_pair_penalty(inputs, list(needs), backend, *pairs))
    return next(results), *[next(results) if need else None for need in needs]
