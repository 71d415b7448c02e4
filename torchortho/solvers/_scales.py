"""How large weights can be: by the penalty, and by the scale of the column that each multiplies."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

#: Scales within this factor of each other share one step.
SPREAD = 30.0


class Reach:
    """The length of a random weight whose ``cost`` is a given level, by a fitted power law."""

    def __init__(self, cost: Callable[[Tensor], float], like: Tensor) -> None:
        noise = torch.randn(like.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        noise = (noise / torch.linalg.vector_norm(noise)).to(like)
        self.cost, further = cost(1e3 * noise), cost(1e4 * noise)
        self.finite = math.isfinite(self.cost + further)
        self.degree = math.log10(further / self.cost) if 0 < self.cost < further < math.inf else 0.0

    def __call__(self, level: float) -> float:
        """Return that length; infinity if the cost does not grow."""
        return 1e3 * (level / self.cost) ** (1 / self.degree) if self.degree > 0.5 else math.inf


def probed_scales(
    gradient: Callable[[Tensor], Tensor], W: Tensor, G: Tensor, value: float, curvature: float
) -> Tensor:
    """Estimate the root of a function's curvature in each entry, as a row's times a column's.

    This is Ruiz's (2001) equilibration of the Hessian at W, whose rows are measured by random
    finite differences. It starts from the largest ``curvature``, so the first probes are short.
    """
    generator, size = torch.Generator().manual_seed(0), math.sqrt(2 * abs(value)) or 1.0
    scales, step = torch.full_like(W, math.sqrt(curvature)), 1e-2 * size
    for _ in range(10):
        signs = torch.randn(2, *W.shape, generator=generator, device="cpu").sign().to(W)
        change = torch.hypot(*(gradient(W + step * sign / scales) - G for sign in signs))
        # A function that is not negative has a curvature of at least G²/(2·value).
        found = (change * scales / (2**0.5 * step)).sqrt().maximum(G.abs() / size)
        if not found.isfinite().all():
            break
        logs = torch.where(found > 0, found, scales).log().view(-1, W.shape[-1])
        before, scales = scales, (logs.mean(0) + logs.mean(1, True) - logs.mean()).exp().view_as(W)
        if (scales / before).log().abs().max() < 0.7:
            break
    return scales


def levels(scales: Tensor) -> list[float]:
    """Return the scales that differ by more than `SPREAD`, as falling shares of the largest."""
    shares = (scales[scales > 0] / scales.max()).unique().flip(0).tolist()
    found = [1.0]
    for share in shares:
        if share < found[-1] / SPREAD:
            found.append(share)
    return found if shares and shares[-1] < SPREAD**-2 else [1.0]
