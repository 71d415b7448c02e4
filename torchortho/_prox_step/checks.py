"""The checks on a penalty before an optimizer takes its first step with it."""

import torch
from torch import Tensor

from torchortho._core.numerics import working
from torchortho._core.warn import warn_caller
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import parts_of, settings_of, traits_of


def check_fixed(penalty: Penalty) -> None:
    """Refuse a learned ``gamma`` or ``K``, as a step differentiates in the weights alone.

    A user's penalty may hold parameters that are trained some other way, so that only warns.
    """
    learned = [x for x in (*settings_of(penalty), *penalty.parameters()) if isinstance(x, Tensor)]
    if not any(tensor.requires_grad for tensor in learned):
        return
    message = (
        f"{type(penalty).__name__} holds a tensor that requires a gradient, and an optimizer's "
        "step gives it none. To learn it, add `reg()` or `penalty(W)` to the loss instead; to hold "
        "it fixed, detach it or call `requires_grad_(False)` on it."
    )
    if traits_of(penalty).is_builtin:
        raise ValueError(message)
    warn_caller(message)


def check_gradient(penalty: Penalty) -> None:
    """Refuse a constraint, alone or in a sum, where a gradient is needed."""
    for _, part in parts_of(penalty):
        if traits_of(part).is_constraint:
            raise ValueError(traits_of(part).no_gradient())


@torch.no_grad()
def check_prox(penalty: Penalty, rows: Tensor, name: str, has_layout: bool) -> None:
    """Raise now, before any weight has moved, if the penalty has no prox that suits such rows."""
    traits = traits_of(penalty)
    try:
        advice = traits.prox_advice and traits.prox_advice(tuple(rows.shape))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if traits.has("prox") and "prox" in traits.builtin_operators:
        # The library's own prox takes whatever its value takes, and this costs no arithmetic.
        penalty(torch.empty_like(rows, device="meta"))
    elif not rows.is_meta:
        traits.prox(working(rows.new_zeros(rows.shape[-traits.item_axes :])), 1.0)
    if advice and not has_layout:
        raise ValueError(f"{name}: {advice} To keep the rows, name their layout, such as 'linear'.")
