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

    def __init__(self, design: Design, intercept: bool) -> None:
        self.design, self.has_intercept = design, intercept
        self.shape, self.device = design.shape, design.X.device

    def arguments(self) -> dict[str, Any]:
        design, Y = self.design, self.design.targets
        Y = Y if design.observed is None else Y.masked_fill(design.observed == 0, torch.nan)
        layout = {"tasks": design.tasks, "n_tasks": self.shape[0]}
        return {"X": design.X, "Y": Y, **layout, "intercept": self.has_intercept}

    def total(self, Z: Tensor) -> Tensor:
        """Return the loss of the predictions Z, over every observed target."""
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
            if self.has_intercept:
                change = change - design.spread(design.total(curvature * change) / totals)
            return design.adjoint(curvature * change)

        return product

    def _predict(self, W: Tensor) -> Tensor:
        Z = self.design.predict(W)
        return Z + self.design.spread(self._best_intercept(Z)) if self.has_intercept else Z

    def intercept(self, W: Tensor) -> Tensor | None:
        return self._best_intercept(self.design.predict(W)) if self.has_intercept else None

    def __call__(self, W: Tensor) -> Tensor:
        return self.total(self._predict(W))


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
        self._adopt(self._datafit_type(Design(X, Y, tasks, n_tasks), intercept))

    def __call__(
        self, W: Tensor | np.ndarray, intercept: Tensor | np.ndarray | None = None
    ) -> Tensor:
        """Return the loss at W and the intercepts, as in ``loss(fit.weight, fit.intercept)``."""
        datafit = self._datafit
        if intercept is None:
            if datafit.has_intercept:
                raise TypeError(
                    "This loss has intercept=True, so its value needs the intercepts too, as in "
                    "loss(fit.weight, fit.intercept)."
                )
            return super().__call__(W)
        W = as_weight("W", W)
        b = intercept if isinstance(intercept, Tensor) else as_tensor("intercept", intercept)
        if b.shape != self.shape[:1]:
            raise ValueError(f"intercept has shape {tuple(b.shape)}, but must be {self.shape[:1]}.")
        Z = datafit.design.predict(datafit.checked("W", W))
        value = datafit.total(Z + datafit.design.spread(b.to(Z)))
        return value.to(torch.promote_types(W.dtype, torch.float32))
