"""The base of losses that sum over one linear prediction per target."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchortho._core import checks
from torchortho.losses._base import Loss, as_weight
from torchortho.losses._data import Design, as_tensor


class Linear(Loss):
    """A loss of the predictions x·w_t + b_t.

    The intercepts are minimised out at every evaluation. What is left is a smooth convex function
    of W alone, so no solver or duality gap needs to know about them.
    """

    def __init__(
        self,
        X: Any,
        Y: Any,
        *,
        tasks: Any = None,
        n_tasks: int | None = None,
        intercept: bool = False,
    ) -> None:
        self._has_intercept = checks.flag("intercept", intercept)
        self._design = Design(X, Y, tasks, n_tasks)
        self.shape, self.device = self._design.shape, self._design.X.device
        self._prepare()

    def _arguments(self) -> dict[str, Any]:
        design, Y = self._design, self._design.targets
        Y = Y if design.observed is None else Y.masked_fill(design.observed == 0, torch.nan)
        layout = {"tasks": design.tasks, "n_tasks": self.shape[0]}
        return {"X": design.X, "Y": Y, **layout, "intercept": self._has_intercept}

    def _prepare(self) -> None:
        raise NotImplementedError

    def _total(self, Z: Tensor) -> Tensor:
        """Return the loss of the predictions Z, over every observed target."""
        raise NotImplementedError

    def _best_intercept(self, Z: Tensor) -> Tensor:
        raise NotImplementedError

    def _predict(self, W: Tensor) -> Tensor:
        Z = self._design.predict(W)
        return Z + self._design.spread(self._best_intercept(Z)) if self._has_intercept else Z

    def _intercept(self, W: Tensor) -> Tensor | None:
        return self._best_intercept(self._design.predict(W)) if self._has_intercept else None

    def _of(self, W: Tensor) -> Tensor:
        return self._total(self._predict(W))

    def __call__(
        self, W: Tensor | np.ndarray, intercept: Tensor | np.ndarray | None = None
    ) -> Tensor:
        """Return the loss at W and the intercepts, as in ``loss(fit.weight, fit.intercept)``."""
        if intercept is None:
            if self._has_intercept:
                raise TypeError(
                    "This loss has intercept=True, so its value needs the intercepts too, as in "
                    "loss(fit.weight, fit.intercept)."
                )
            return super().__call__(W)
        W = as_weight("W", W)
        b = intercept if isinstance(intercept, Tensor) else as_tensor("intercept", intercept)
        if b.shape != self.shape[:1]:
            raise ValueError(f"intercept has shape {tuple(b.shape)}, but must be {self.shape[:1]}.")
        Z = self._design.predict(self._checked("W", W))
        value = self._total(Z + self._design.spread(b.to(Z)))
        return value.to(torch.promote_types(W.dtype, torch.float32))
