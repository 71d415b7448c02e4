"""A proximal step that minimises loss + alpha·penalty behind any optimizer.

A plain prox after Adam or momentum has the wrong fixed points. Here U, a subgradient of
alpha·penalty, joins the gradient before the optimizer's step, and afterwards

    Z = W + sU,    W = prox(Z, s·alpha),    U = (Z − W)/s.

At a fixed point ∇loss + U = 0, whatever the preconditioner and whatever s > 0. Across a kink of
the penalty U is a running mean of −∇loss over s/rate steps, where the rate is the length of the
optimizer's step over that of its gradient. A long window therefore holds zeros, rank and
orthogonality against gradient noise, while too long a one slows the movement along them. The
window grows from one step, as the mean of all gradients so far would: at full length from the
start, it would hold a zero-initialised layer at zero while the rest of the network shrinks away.

The functions take rows ``(..., T, d)`` and a flat dict of tensors, which starts empty and belongs
to the caller. Batch items are independent, and only the penalty's own prox may wait for a device.
"""

import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchortho._core.numerics import certainly
from torchortho.optim._penalty import item_axes, value_and_gradient, working
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of

Entries = dict[str, Tensor]

_WINDOW = 100.0  # s is at most this many times the optimizer's rate.
_DECAY = 0.9  # Of the two running means whose ratio is that rate.
_REACH = 0.1  # sU is at most this share of W's length, or of the distance covered in a window.
WARM = "warm_start."  # Marks the entries that belong to the penalty's own prox.


def adapted(name: str, value: Any, weight: Tensor) -> Any:
    """Return an entry of a state on the device, and in the precision, that ``weight`` needs."""
    if not isinstance(value, Tensor):
        return value
    dtype = value.dtype if WARM in name else torch.promote_types(weight.dtype, torch.float32)
    return value.to(weight.device, dtype)


def check(penalty: Penalty, rows: Tensor) -> None:
    """Raise now, before any weight has moved, if ``penalty`` has no prox for such rows."""
    shape = rows.shape[rows.ndim - item_axes(penalty, rows) :]
    if not rows.is_meta:
        probe = torch.zeros(shape, dtype=rows.dtype, device=rows.device)
        with torch.no_grad():
            traits_of(penalty).prox(working(probe), 1.0)
    if traits_of(penalty).pairs == "products" and shape[-2] > shape[-1]:
        warnings.warn(
            f"{shape[-2]} rows of length {shape[-1]} cannot all be orthogonal, so the prox of "
            "Orthogonality may shrink some of them to zero. To penalise the columns instead, add "
            "'.T' to the layout, as in layout='linear.T' or layout='conv.T'.",
            stacklevel=_callers_level(),
        )


def _callers_level() -> int:
    """Return the ``stacklevel`` of the first frame outside this library and torch."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        if not frame.f_globals.get("__name__", "").startswith(("torchortho.", "torch.")):
            return level
    return 1


def length(penalty: Penalty, rows: Tensor) -> Tensor:
    """Return the Euclidean length of each batch item, keeping the item's axes."""
    axes = tuple(range(-item_axes(penalty, rows), 0))
    return torch.linalg.vector_norm(working(rows), dim=axes, keepdim=True)


@torch.no_grad()
def subgradient(
    penalty: Penalty, rows: Callable[[], Tensor], alpha: float, state: Entries
) -> Tensor:
    """Return U, to be added to the gradient before the step; calling it twice does no harm.

    The state holds U/alpha, so U stays a subgradient when alpha changes. It starts as the
    penalty's own gradient at ``rows()``, which is not called again: from 0 it would never move a
    weight whose loss is already flat, and the first prox would apply a whole window's shrinkage
    at once.
    """
    if alpha == 0:
        return torch.zeros_like(working(rows()))
    if "subgradient" not in state:
        gradient = value_and_gradient(penalty, working(rows()), flat=True)[1]
        state["subgradient"] = gradient.nan_to_num(0.0, 0.0, 0.0)
    return alpha * state["subgradient"]


@torch.no_grad()
def prox(
    penalty: Penalty,
    before: Tensor,
    after: Tensor,
    gradient_length: Tensor,
    alpha: float,
    state: Entries,
    every: int = 1,
) -> Tensor:
    """Return the rows that replace ``after``, to which the optimizer has just moved ``before``.

    ``gradient_length`` is the :func:`length` of the unscaled gradient, U included. An item that
    the step left alone, or made non-finite, keeps its value and its state. For half-precision rows
    the state also keeps what rounding the result lost. ``every`` counts the steps since the last
    prox, all with U in their gradient; s grows with it, or their drift would make U diverge.
    """
    if alpha == 0:
        state.clear()
        return after
    carried = subgradient(penalty, lambda: before, alpha, state)
    weight = working(after)
    moved = length(penalty, weight - before)
    if "remainder" in state:
        weight = weight + state["remainder"]

    zero = torch.zeros_like(moved)
    old_step, old_gradient = state.get("mean_step", zero), state.get("mean_gradient", zero)
    mean_step = old_step.lerp(moved, 1 - _DECAY)
    mean_gradient = old_gradient.lerp(gradient_length, 1 - _DECAY)
    size, force = length(penalty, weight), length(penalty, carried)
    old_window = state.get("window", zero)
    window = (old_window + 1).clamp_max(_WINDOW)
    s = window * mean_step / mean_gradient
    s = every * torch.fmin(s, _reach(penalty, before, size, moved * window) / force)
    step = s * alpha
    usable = (moved > 0) & (step > 0) & (step + moved + mean_gradient).isfinite()

    step = step.where(usable, 1.0)
    shifted = _select(usable, carried.mul_(s).add_(weight), zero)
    result, warm = _apply(penalty, shifted, step, state)
    shrinkage = shifted - result
    shrunk = length(penalty, shrinkage)
    usable &= shrunk.isfinite()
    # At a minute alpha the shrinkage is rounding noise, which a later, larger alpha would magnify.
    resolved = torch.maximum(shrunk, s * force) > 8 * torch.finfo(size.dtype).eps * size

    state["subgradient"] = _select(usable & resolved, shrinkage.div_(step), state["subgradient"])
    state["window"] = window.where(usable, old_window)
    state["mean_step"] = mean_step.where(usable, old_step)
    state["mean_gradient"] = mean_gradient.where(usable, old_gradient)
    _keep_warm_start(state, warm, usable.reshape(after.shape[: -item_axes(penalty, after)]))
    rounded = result.to(after.dtype)
    if rounded.dtype != result.dtype:
        state["remainder"] = _select(usable, result - rounded, state.get("remainder", zero))
    else:  # One from a half-precision run has now been added, and must not be added again.
        state.pop("remainder", None)
    return _select(usable, rounded, after)


def _select(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Return ``new.where(mask, old)``, skipping the slow pass where a look at the mask is free."""
    on_host = mask.device.type == "cpu" and not torch.compiler.is_compiling()
    return new if on_host and certainly(mask) else new.where(mask, old)


def _reach(penalty: Penalty, before: Tensor, size: Tensor, travel: Tensor) -> Tensor:
    """Return the greatest length that sU may have, when W has the length ``size``."""
    if traits_of(penalty).pairs == "magnitudes":
        # Any limit makes it lose its zeros as the learning rate decays.
        return torch.full_like(size, torch.inf)
    reach = _REACH * size
    if traits_of(penalty).pairs == "products":
        return reach
    # A norm's optimum can be 0 itself, where a share of W's length vanishes and would leave W
    # hovering. The limit in steps lets W land there, and once it has there is nothing to protect.
    reach = torch.maximum(reach, _REACH * travel)
    return reach.where(length(penalty, before) > 0, torch.inf)


def _apply(penalty: Penalty, rows: Tensor, step: Tensor, state: Entries) -> tuple[Tensor, Entries]:
    """Return the prox, with one step per batch item, and the warm start that it left."""
    batch = rows.shape[: -item_axes(penalty, rows)]
    step = step.reshape(batch)
    warm = {
        key.removeprefix(WARM): value.clone() if isinstance(value, Tensor) else value
        for key, value in state.items()
        if key.startswith(WARM)
    }
    return traits_of(penalty).prox(rows, step, warm), warm


def _keep_warm_start(state: Entries, warm: Entries, usable: Tensor) -> None:
    """Store ``warm``, except for the batch items whose step was not ``usable``."""
    for key, new in warm.items():
        old = state.get(WARM + key)
        alike = isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape
        if old is not None and alike and new.shape[: usable.ndim] == usable.shape:
            new = new.where(usable.reshape(usable.shape + (1,) * (new.ndim - usable.ndim)), old)
        state[WARM + key] = new
