"""The trial that each compiled form of the kernels must pass before ``backend="auto"`` uses it.

Triton compiles them anew for every card, release, row length and set of options, and few of those
combinations have ever been tested. So each is compared with the torch back end on a small input.
"""

import warnings
from collections.abc import Hashable

import torch
from torch import Tensor

from torchortho._core.capture import is_capturing
from torchortho._kernels import fused, tiles
from torchortho._kernels.pairs import Pairs

#: The largest relative error of a value or a gradient. Half-precision slopes round by 4e-3.
_TOLERANCE = 1e-2

_passed: set[Hashable] = set()
_failed: set[torch.device] = set()


def passes(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> bool:
    """Say whether the kernels may serve this call. One failure rules them out on its device."""
    W, plan = inputs[0], fused.plan_for(inputs, pairs)
    if W.device in _failed:
        return False
    # The small input keeps all that selects the code: Triton also asks whether 16 divides a size.
    tile = plan.tile.columns
    counts = tuple([min(x.shape[1], 3 * tile + (x.shape[1] - 1) % 16 + 1) for x in inputs])
    panel = 2 * tile if max([x.shape[1] for x in inputs]) > plan.panel else plan.panel
    gamma = 1.0 if pairs.gamma == pairs.within else 2.0 * bool(pairs.gamma)
    options = Pairs(pairs.power, pairs.normalize, float(bool(pairs.target)), gamma, 1.0, 0.5)
    small = plan._replace(pairs=options, weight=1.0, panel=panel)
    form = W.device, W.dtype, W.shape[2], counts, needs, small, pairs.labels is None, pairs.uniform
    if form in _passed:
        return True
    if is_capturing(W.device):  # A trial waits for the device, which would break the capture.
        return False
    try:
        _compare(W, counts, pairs, small, needs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _failed.add(W.device)
        warnings.warn(
            f"torchortho's Triton kernels failed their first trial on {W.device} "
            f'({type(error).__name__}: {str(error)[-300:]}), so backend="auto" will use torch '
            'there. The results are right, but slower. Pass backend="torch" to silence this.',
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    _passed.add(form)
    return True


def _compare(
    like: Tensor, counts: tuple[int, ...], real: Pairs, plan: fused.Plan, needs: tuple[bool, ...]
) -> None:
    """Raise unless the kernels agree with torch on rows whose products every precision holds."""
    generator, pairs = torch.Generator().manual_seed(0), plan.pairs

    def draw(*shape: int) -> Tensor:
        return torch.randint(2, shape, generator=generator, device="cpu").to(like.device)

    inputs = [(draw(2, n, like.shape[2]) - 0.5) / (1 + draw(2, n, 1)) for n in counts]
    if real.labels is not None:
        pairs = pairs._replace(labels=draw(counts[0]))
    if real.matrix is not None:
        K = draw(counts[0], counts[0]).float()
        pairs = pairs._replace(matrix=K + K.T)
    actual = fused.run([x.to(like.dtype) for x in inputs], plan._replace(pairs=pairs), needs)
    expected = tiles.pair_penalty([x.float() for x in inputs], pairs, needs)
    for ours, right in zip(actual, expected, strict=True):
        if right is not None:
            error, size = (ours - right).norm().item(), right.norm().item()
            # With one column, a cosine's gradient is zero but for rounding.
            if not error <= _TOLERANCE * max(size, 1.0):
                raise ArithmeticError(f"a result of size {size:.3g} is off by {error:.3g}")
