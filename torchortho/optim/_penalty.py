"""A penalty's value and gradient, and the precision in which the optimizers work."""

import torch
from torch import Tensor

from torchortho.penalties._base import Penalty


def working(tensor: Tensor) -> Tensor:
    """Return ``tensor`` in float32 if it is in half precision, and otherwise itself."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def value_and_gradient(
    penalty: Penalty, rows: Tensor, *, flat: bool = False
) -> tuple[Tensor, Tensor]:
    """Return ``penalty(rows)`` and a subgradient, both detached, whatever the grad mode.

    ``flat`` accepts a value that autograd cannot follow, such as a constraint's 0, and gives it 0.
    """
    with torch.inference_mode(False), torch.enable_grad():
        leaf = (rows.clone() if rows.is_inference() else rows).detach().requires_grad_()
        value = penalty(leaf)
        if flat and not getattr(value, "requires_grad", False):
            return torch.as_tensor(value), torch.zeros_like(rows)
        (gradient,) = torch.autograd.grad(value, leaf)
    return value.detach(), gradient
