"""The base of losses that sum over one linear prediction per target."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchortho._core import checks
from torchortho.losses._base import Datafit, Loss, as_weight
from torchortho.losses._data import Design, as_tensor


class Linear(Datafit):
    """A loss of the predictions x·w_t + b_t.

    The intercepts are minimised out at every evaluation. What is left is a smooth convex function
    of W alone, so no solver or duality gap needs to know about them.
    """

    #: What a subclass has subtracted from each task's targets.
    level: Tensor | float = 0.0

    def __init__(self, design: Design) -> None:
        self.design, self.shape, self.device = design, design.shape, design.X.device
        self.scales, self.blur = design.scales, design.blur
        #: The targets' weights, less those of any task whose best intercept is infinite.
        self.counted = design.weights
        (X, Y), layout = design.given, {"tasks": design.tasks, "n_tasks": self.shape[0]}
        self.arguments = {"X": X, "Y": Y, **layout, "intercept": design.intercept}

    def total(self, Z: Tensor, weights: Tensor) -> Tensor:
        """Return the loss of the predictions Z, given each target's weight."""
        raise NotImplementedError

    def _best_intercept(self, Z: Tensor) -> Tensor:
        raise NotImplementedError

    def _curvatures(self, W: Tensor) -> Tensor:
        """Return the loss's second derivative in each prediction."""
        raise NotImplementedError

    def hessian(self, W: Tensor) -> Callable[[Tensor], Tensor]:
        design, curvature = self.design, self._curvatures(W)
        totals = design.total(curvature).clamp_min(1e-300)

        def product(V: Tensor) -> Tensor:
            change = design.predict(V)
            if design.intercept:
                change = change - design.expand(design.total(curvature * change) / totals)
            return design.adjoint(curvature * change)

        return product

    def _predict(self, W: Tensor) -> Tensor:
        Z = self.design.predict(W)
        return Z + self.design.expand(self._best_intercept(Z)) if self.design.intercept else Z

    def __call__(self, W: Tensor) -> Tensor:
        return self.total(self._predict(W), self.counted)

    def _centred(self, W: Tensor, intercept: Tensor) -> Tensor:
        """Turn intercepts for the data as given into those for the centred data."""
        return intercept.to(W) - self.level + (self.design.centre * W).sum(1)

    def at(self, W: Tensor, intercept: Tensor | None) -> Tensor:
        """Return the value with these intercepts, in place of the best ones."""
        Z = self.design.predict(W)
        if intercept is not None:
            Z = Z + self.design.expand(self._centred(W, intercept))
        return self.total(Z, self.design.weights)

    def as_returned(self, W: Tensor) -> tuple[float, Tensor | None, float]:
        if not self.design.intercept:
            return super().as_returned(W)
        design, Z = self.design, self.design.predict(W)
        best, offsets = self._best_intercept(Z), design.centre * W
        intercept = ((best - offsets.sum(1) + self.level) * (design.counts > 0)).to(self.dtype)
        b = self._centred(W, intercept)
        error = (3 * torch.finfo(W.dtype).eps * offsets.abs().sum(1)).copysign(b - best)
        value, worst = (self.total(Z + design.expand(b), self.counted) for b in (b, b + error))
        return value.item(), intercept, abs(worst - value).item()


class LinearLoss(Loss):
    """The public form of a `Linear`."""

    _datafit: Linear
    _datafit_type: type[Linear]

    def __init__(
        self,
        X: Any,
        Y: Any,
        *,
        tasks: Any = None,
        n_tasks: int | None = None,
        intercept: bool = False,
    ) -> None:
        intercept = checks.flag("intercept", intercept)
        self._adopt(self._datafit_type(Design(X, Y, tasks, n_tasks, intercept, None)))

    def __call__(
        self, W: Tensor | np.ndarray, intercept: Tensor | np.ndarray | None = None
    ) -> Tensor:
        """Return the loss at W and the intercepts, as in ``loss(fit.weight, fit.intercept)``."""
        datafit = self._datafit
        if intercept is None and datafit.design.intercept:
            raise TypeError(
                "This loss has intercept=True, so its value needs the intercepts too, as in "
                "loss(fit.weight, fit.intercept)."
            )
        if intercept is None:
            return super().__call__(W)
        W = as_weight("W", W)
        b = intercept if isinstance(intercept, Tensor) else as_tensor("intercept", intercept)
        if b.shape != self.shape[:1]:
            raise ValueError(f"intercept has shape {tuple(b.shape)}, but must be {self.shape[:1]}.")
        value = datafit.at(datafit.checked("W", W), b)
        return value.to(torch.promote_types(W.dtype, torch.float32))
