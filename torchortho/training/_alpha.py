"""A regularizer's strength: a number, a tensor, or a schedule that gives either."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchortho._core import checks

Alpha = float | Tensor | Callable[[int], float | Tensor]


def strength(alpha: Alpha, steps: int) -> float | Tensor:
    """Return alpha after ``steps``, checked. A tensor keeps its graph, even under ``no_grad``."""
    if type(alpha) is float:
        return checks.number("alpha", alpha)
    name = f"alpha({steps})" if callable(alpha) else "alpha"
    with torch.enable_grad():
        value = alpha(steps) if callable(alpha) else alpha
    if not (isinstance(value, Tensor) and value.numel() == 1):
        return checks.number(name, value)
    checks.number(name, value.item())
    return value


def requires_grad(value: object) -> bool:
    """Say whether this strength is learned."""
    return isinstance(value, Tensor) and value.requires_grad


def fixed(value: float | Tensor) -> float:
    """Return a strength for an attached step, which could not give it a gradient."""
    if requires_grad(value):
        raise ValueError(
            "alpha requires a gradient, which an attached Regularizer cannot give it. Add reg() "
            "to the loss in place of attaching, or pass alpha.detach()."
        )
    return float(value)
