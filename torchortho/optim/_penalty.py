"""What the optimizers ask of a penalty, whether it is built in or a user's subclass."""

from typing import Any

import torch
from torch import Tensor


def working(tensor: Tensor) -> Tensor:
    """Return ``tensor`` in float32 if it is in half precision, and otherwise itself."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def item_axes(penalty: Any, rows: Tensor) -> int:
    """Return how many trailing axes of ``rows`` make one batch item."""
    return min(getattr(penalty, "_item_axes", 2), rows.ndim)


def is_a(penalty: Any, name: str) -> bool:
    """Say whether ``penalty`` derives from the library's class called ``name``."""
    return any(
        kind.__name__ == name and kind.__module__.startswith("torchortho.")
        for kind in type(penalty).__mro__
    )


def value_and_gradient(penalty: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``penalty(rows)`` and a subgradient, both detached, whatever the grad mode."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = (rows.clone() if rows.is_inference() else rows).detach().requires_grad_()
        value = penalty(leaf)
        (gradient,) = torch.autograd.grad(value, leaf)
    return value.detach(), gradient
