"""Regularised dual averaging, as Zhou, Xiao and Wu use it for orthogonal transfer."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchortho._core import checks
from torchortho._core.layouts import LayoutName, as_matrix, from_matrix
from torchortho.optim._base import Closure, Group, PenalizedOptimizer
from torchortho.penalties._base import Penalty, value_and_subgradient
from torchortho.penalties._traits import Traits, traits_of


class RDA(PenalizedOptimizer):
    """Regularised dual averaging, ``W = −ḡ/σ``, which has no learning rate.

    σ is the strong convexity of alpha·penalty, and ḡ the mean of all the subgradients so far of the
    objective less ``(σ/2)‖W‖²``. The method is made for losses with bounded gradients, such as the
    hinge: with a squared loss whose curvature is far above σ, the iterates grow enormously before
    they settle.

    ``params`` and ``layout`` are as in ``ProxSGD``. Every group needs an ``alpha`` above 0 and a
    strictly convex ``penalty``: ``Orthogonality`` with gamma > T − 1, ``DisjointSupport`` with
    gamma > 1, or either with such a K.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        penalty: Penalty | None = None,
        alpha: float | None = None,
        layout: LayoutName = None,
    ) -> None:
        super().__init__(params, {"penalty": penalty, "alpha": alpha, "layout": layout})

    def _check_settings(self, group: Group) -> None:
        if group["penalty"] is None:
            raise ValueError(
                "RDA takes its step from the penalty's strong convexity, so every group needs a "
                "penalty; give unpenalised parameters to a second optimizer."
            )
        super()._check_settings(group)
        checks.number("RDA's alpha", group["alpha"], strict=True)

    def _check_rows(self, group: Group, rows: Tensor) -> None:
        self._convexity(group["penalty"], rows)

    def _forget(self, state: dict[str, Any]) -> None:
        if "sound" in state:
            state["sound"] = False

    @functools.cached_property
    def _moduli(self) -> dict[tuple[Penalty, int], tuple[Traits, float]]:
        """Cache σ by penalty and number of rows. The traits show whether an entry is current."""
        return {}

    def _convexity(self, penalty: Penalty, rows: Tensor) -> float:
        """Return the largest σ for which penalty − (σ/2)‖W‖² is known to be convex."""
        traits = traits_of(penalty)
        if traits.strong_convexity is None:
            # An Orthogonality is the right type of penalty, with the wrong settings.
            raise (ValueError if traits.takes_other else TypeError)(
                "RDA needs a strictly convex DisjointSupport, or Orthogonality with power=1, no "
                f"target, no normalize and no overridden forward; got {penalty!r}. Use ProxSGD "
                "or Subgradient for that."
            )
        key = penalty, rows.shape[-2]
        if key not in self._moduli or self._moduli[key][0] is not traits:
            self._moduli[key] = traits, traits.strong_convexity(rows.shape[-2])
        return self._moduli[key][1]

    @torch.no_grad()
    def step(self, closure: Closure = None, *, loss: float | Tensor | None = None) -> Any:
        """Take one step on the loss's gradient, and return the closure's loss if there is one.

        ``loss`` is the loss at the present weights, without the penalty. Only ``lower_bound`` needs
        it, and a closure's result serves as well.
        """
        returned, active = self._begin(closure)
        loss = returned if loss is None else loss
        pairs = [(group, param) for group, params in active for param in params]
        stepped = {param for _, param in pairs}
        # The bound needs the same parameters, and the same objective, in every step.
        counts = {self.state[param].get("step", 0) for param in stepped}
        sound = loss is not None and len(counts) == 1
        sound = sound and all(param in stepped for param, state in self.state.items() if state)
        for index, (group, param) in enumerate(pairs):
            # The loss belongs to all the parameters together, so only the first one counts it.
            self._step(group, param, loss if index == 0 and loss is not None else 0.0, sound)
        return returned

    def _step(self, group: Group, param: Tensor, loss: float | Tensor, sound: bool) -> None:
        penalty, alpha, layout = group["penalty"], float(group["alpha"]), group["layout"]
        weight, gradient = self._read(param)
        rows = as_matrix(weight, layout)
        sigma = alpha * self._convexity(penalty, rows)
        value, pull = value_and_subgradient(penalty, rows)
        slope = gradient.add(from_matrix(pull, weight.shape, layout), alpha=alpha)
        slope.sub_(weight, alpha=sigma)
        intercept = alpha * value - (slope.add(weight, alpha=sigma / 2) * weight).sum()
        intercept = (intercept + loss).to(weight.dtype)

        state = self.state[param]
        if "step" not in state:
            state.update(step=0, sigma=sigma, sound=True, slope=slope, intercept=intercept)
        state["step"] += 1
        state["sound"] = state["sound"] and sound and state["sigma"] == sigma
        state["slope"].lerp_(slope, 1 / state["step"])
        state["intercept"] = state["intercept"] + (intercept - state["intercept"]) / state["step"]
        weight.copy_(state["slope"] / -sigma)
        self._write(param, weight)

    def lower_bound(self) -> float | None:
        """Return a lower bound on the optimum, if the loss is convex and the same in every step.

        It is the minimum of (σ/2)‖W‖² plus the mean of the tangent planes so far, and holds up to
        the rounding of the weights' dtype. It is ``None`` before the first step, and once a step
        has lacked its loss, had another alpha or penalty, or had gradients for other parameters.
        """
        states = [state for state in self.state.values() if "step" in state]
        if not states or not all(state["sound"] for state in states):
            return None
        return sum(
            float(state["intercept"] - state["slope"].square().sum() / (2 * state["sigma"]))
            for state in states
        )
