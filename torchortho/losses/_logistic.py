"""The logistic loss."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from torchortho._core.numerics import dot
from torchortho.losses._data import Design
from torchortho.losses._linear import Linear, LinearLoss

# The intercept of a task that has seen only one class, whose best value is infinite.
_CERTAIN = 30.0
_softplus = functools.partial(torch.nn.functional.softplus, threshold=40)


class LogOdds(Linear):
    """The logistic loss of scores that are log-odds."""

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.dtype, Y = design.feature_dtype, design.targets
        labels = Y[~design.given[1].isnan()].unique().tolist()
        if not (set(labels) <= {0, 1} or set(labels) <= {-1, 1}):
            shown = ", ".join(f"{label:g}" for label in labels[:5]) + ", …" * (len(labels) > 5)
            raise ValueError(
                f"Y must hold the labels 0 and 1, or −1 and 1, but holds {shown}. Give each class "
                "of a multiclass problem its own column."
            )
        self._flips = 1 - 2.0 * (Y > 0).double()
        sides = design.weights * (Y > 0), design.weights * (Y <= 0)
        positives, negatives = (design.total(side).cpu().numpy() for side in sides)
        counts = positives + negatives
        mixed = (positives > 0) & (negatives > 0)
        odds = np.log(positives.clip(1e-300)) - np.log(negatives.clip(1e-300))
        self._odds = np.where(mixed, odds, _CERTAIN * np.sign(positives - negatives))
        self._mixed, self._positives, self._counts = mixed, positives * mixed, counts.clip(1e-300)
        if design.intercept:
            self.counted = design.weights * design.expand(torch.from_numpy(mixed).to(Y.device))

    def total(self, Z: Tensor, weights: Tensor) -> Tensor:
        return (_softplus(self._flips * Z) * weights).sum() / self.design.n

    def _best_intercept(self, Z: Tensor) -> Tensor:
        """Match each task's expected count of positives, by Newton steps inside a bracket.

        The one number for each task is kept on the host, where small steps cost far less.
        """
        design, Z = self.design, Z.detach()
        b = self._odds - design.total(Z * self.counted).cpu().numpy() / self._counts
        reach = 2 * Z.abs().max().item() + 1
        if not math.isfinite(reach):
            return Z.new_full(self.shape[:1], math.nan)
        low, high = b - reach, b + reach
        for _ in range(100):
            p = (Z + design.expand(torch.from_numpy(b).to(Z.device))).sigmoid_()
            expected = p * self.counted
            excess = design.total(expected).cpu().numpy() - self._positives
            excess[abs(excess) <= 1e-15 * self._counts] = 0.0
            slope = design.total(expected.addcmul_(expected, p, value=-1)).cpu().numpy()
            move = excess / np.maximum(slope, 1e-290)
            b, before, size = b - move, b, abs(move)
            if size.max() <= 1e-7:  # The next step would be lost in rounding.
                break
            low, high = np.where(move < 0, before, low), np.where(move > 0, before, high)
            b = np.where((b >= low) & (b <= high) & (size < reach), b, (low + high) / 2)
        return torch.from_numpy(np.where(self._mixed, b, self._odds)).to(Z.device)

    def value_and_gradient(self, W: Tensor) -> tuple[float, Tensor]:
        errors, n = self._flips * self._predict(W), self.design.n
        value = dot(_softplus(errors), self.counted) / n
        slopes = errors.sigmoid_().mul_(self._flips).mul_(self.counted)
        return value, self.design.adjoint(slopes) / n

    def _curvatures(self, W: Tensor) -> Tensor:
        Z = self._predict(W)
        return Z.sigmoid() * (-Z).sigmoid() * self.counted / self.design.n


class Logistic(LinearLoss):
    """The logistic loss of binary tasks, ``Σ log(1 + exp(−y·(x·w_t)))/n`` over the observed labels.

    n is the number of rows of X. Labels are 0 and 1, or −1 and 1, and NaN is missing. The arguments
    are those of ``LeastSquares``. With ``intercept=True``, a task that has only one class adds
    nothing to the loss, and its intercept is ±30.

    >>> Logistic(torch.eye(2), torch.tensor([0, 1]))(torch.zeros(1, 2))
    tensor(0.6931)
    """

    _datafit_type = LogOdds
