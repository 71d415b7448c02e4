"""Frank–Wolfe over the ball of a norm."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchortho._core import checks
from torchortho._core.layouts import LayoutName, as_matrix, from_matrix
from torchortho._core.numerics import working
from torchortho.optim._base import Closure, Group, PenalizedOptimizer
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of


class FrankWolfe(PenalizedOptimizer):
    """Frank–Wolfe steps over a norm's ball, ``W ← W + γ·(S − W)``, which have no learning rate.

    S is the point of the ball that minimises ``⟨S, ∇loss⟩``, and γ = 2/(t + 2) with t counted from
    0. A start outside the ball is scaled onto it when its group is added. So is a weight that a new
    norm, layout or lower radius leaves outside, at its next step.

    ``params`` and ``layout`` are as in ``ProxSGD``. Every group needs a ``norm`` with an ``lmo``,
    such as ``TraceNorm()``. ``radius`` bounds it, unsquared, for each parameter and batch item.
    """

    _object = "norm"

    def __init__(
        self,
        params: ParamsT,
        *,
        norm: Penalty | None = None,
        radius: float | None = None,
        layout: LayoutName = None,
    ) -> None:
        # No weight moves until every group has been accepted.
        self._constructing = True
        super().__init__(params, {"norm": norm, "radius": radius, "layout": layout})
        del self._constructing
        for group in self.param_groups:
            _enter_balls(group)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, and scale its parameters into the ball."""
        super().add_param_group(param_group)
        if not hasattr(self, "_constructing"):
            _enter_balls(self.param_groups[-1])

    def _check_settings(self, group: Group) -> None:
        if group["norm"] is None:
            raise ValueError(
                "FrankWolfe moves within the ball of a norm, so every group needs norm= and "
                "radius=; give unconstrained parameters to a second optimizer."
            )
        checks.number("radius", group["radius"])

    def _check_rows(self, group: Group, rows: Tensor) -> None:
        traits = traits_of(group["norm"])
        lmo, _ = traits.operator("lmo"), traits.operator("norm")
        if not rows.is_meta:
            lmo(working(torch.zeros_like(rows)), group["radius"])

    def _forget(self, state: dict[str, Any]) -> None:
        state.pop("radius", None)

    @torch.no_grad()
    def step(
        self,
        closure: Closure = None,
        *,
        line_search: Callable[[list[Tensor]], float] | None = None,
    ) -> Any:
        """Take one step on the loss's gradient, and return the closure's loss if there is one.

        ``line_search`` chooses γ in [0, 1] in place of 2/(t + 2). It is given the list of
        directions S − W, one for each parameter that has a gradient.
        """
        loss, active = self._begin(closure)
        moves = []
        for group, params in active:
            layout, radius = group["layout"], float(group["radius"])
            for param in params:
                weight, gradient = self._read(param)
                vertex = group["norm"].lmo(as_matrix(gradient, layout), radius)
                vertex = from_matrix(vertex, weight.shape, layout)
                # The gap belongs to the weight at which the gradient was taken.
                gap = (gradient * (weight - vertex)).sum()
                if radius < self.state[param].get("radius", math.inf):
                    _enter_ball(group, weight)
                    self._write(param, weight)
                self.state[param]["radius"] = radius
                moves.append((param, weight, gap, vertex - weight))

        chosen = None
        if line_search is not None and moves:
            chosen = float(line_search([direction for *_, direction in moves]))
            if not 0 <= chosen <= 1:
                raise ValueError(f"line_search must return a fraction in [0, 1]; got {chosen}.")
        for state in self.state.values():
            state.pop("gap", None)
        for param, weight, gap, direction in moves:
            state = self.state[param]
            count = state.get("step", 0)
            state.update(step=count + 1, gap=gap)
            weight.add_(direction, alpha=2 / (count + 2) if chosen is None else chosen)
            self._write(param, weight)
        return loss

    def gap(self) -> float | None:
        """Return ⟨∇loss, W − S⟩ at the weights that the last step started from, or ``None``.

        A convex loss was at most this far above its optimum there.
        """
        gaps = [float(state["gap"]) for state in self.state.values() if "gap" in state]
        return sum(gaps) if gaps else None


def _enter_balls(group: Group) -> None:
    for param in group["params"]:
        if param.requires_grad and not param.is_meta:
            _enter_ball(group, param)


@torch.no_grad()
def _enter_ball(group: Group, param: Tensor) -> None:
    """Scale each batch item that lies outside the ball onto it."""
    rows = working(as_matrix(param, group["layout"]))
    size = group["norm"].norm(rows)
    size = size.reshape(size.shape + (1,) * (rows.ndim - size.ndim))
    # Weights from a checkpoint can be outside by rounding alone, and must resume untouched.
    slack = max(4 * torch.finfo(param.dtype).eps, 256 * torch.finfo(rows.dtype).eps)
    outside = size > group["radius"] * (1 + slack)
    rows = rows * (group["radius"] / size).where(outside, 1.0)
    param.copy_(from_matrix(rows, param.shape, group["layout"]))
