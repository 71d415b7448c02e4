"""The prox of the disjoint-support penalty: for each column, a small non-negative QP."""

import torch
from torch import Tensor

from torchortho._core.numerics import finished, nonzero
from torchortho._core.warn import warn_caller
from torchortho._coupling import DeviceCoupling
from torchortho.penalties._base import WarmStart
from torchortho.penalties._coupled import couple
from torchortho.penalties._prox.k_support import shrink_exclusive

_MAX_ITERATIONS = 20_000


def _uniform_prox(z: Tensor, decay: Tensor, step: Tensor) -> Tensor:
    """Minimise ½‖x − z‖² + ½·decay·‖x‖² + step·Σ_{i<j} xᵢxⱼ along the last axis, globally."""
    ridge = 1 + decay - step
    convex = ridge > 0
    ridge = torch.where(convex, ridge, 1.0)
    shared = (shrink_exclusive(z, ridge, step) / ridge).clamp_min(0)
    winner = torch.arange(z.shape[-1], device=z.device) == z.argmax(-1, keepdim=True)
    return torch.where(convex, shared, torch.where(winner, z / (1 + decay), 0.0))


def closed_prox(z: Tensor, step: Tensor, terms: DeviceCoupling) -> Tensor:
    """Return the prox of magnitudes z for a uniform K, or for groups that are not coupled."""
    if not terms.blocks:
        return _uniform_prox(z.mT.contiguous(), step * terms.gamma, step).mT
    columns, step = z.mT, step.unsqueeze(-1)
    result = torch.zeros_like(columns)
    for rows in terms.blocks:
        x = _uniform_prox(columns[..., rows], step * terms.gamma, step * terms.within)
        result = result.index_add(-1, rows.flatten(), x.flatten(-2))
    return result.mT


def iterative_prox(
    z: Tensor, step: Tensor, terms: DeviceCoupling, state: WarmStart | None
) -> Tensor:
    """Solve each column's non-negative QP by accelerated projected gradient, with restarts.

    An entry's step is the reciprocal of its row sum in I + step·K over the entries that can move.
    That never overshoots, and is Newton's step once the supports are disjoint.
    """
    scale = nonzero(z.amax(-2, keepdim=True))
    z = z / scale
    tolerance = torch.finfo(z.dtype).eps ** 0.75

    def objective(x: Tensor) -> Tensor:
        return (x * (x + step * couple(x, terms) - 2 * z)).sum(-2, keepdim=True)

    # A slight tilt parts tied entries, which would otherwise settle on a saddle together.
    tilt = torch.linspace(1, 0.999, z.shape[-2], dtype=z.dtype, device=z.device).unsqueeze(-1)
    x = tilt * z * z / nonzero(z + step * couple(z, terms))
    warm = None if state is None else state.get("shares")
    if warm is not None and warm.shape == z.shape:
        warm = warm.to(z) * z
        x = torch.where(objective(warm) < objective(x), warm, x)
    ahead, age = x, torch.zeros_like(scale)
    for iteration in range(_MAX_ITERATIONS):
        slope = ahead + step * couple(ahead, terms) - z
        movable = ((ahead > 0) | (slope < 0)).to(z.dtype)
        new = (ahead - slope / (1 + step * couple(movable, terms))).clamp_min(0)
        age = (age + 1) * ((slope * (new - x)).sum(-2, keepdim=True) <= 0)
        if iteration % 4 == 0:
            error = torch.where(ahead > 0, slope.abs(), -slope)
            if finished(error <= tolerance):
                x = ahead
                break
        x, ahead = new, (new + age / (age + 3) * (new - x)).clamp_min(0)
    else:
        warn_caller(
            f"DisjointSupport.prox did not converge in {_MAX_ITERATIONS} iterations. Use a smaller "
            "step, or call it again with state=."
        )
    if state is not None:
        state["shares"] = x / nonzero(z)
    return x * scale
