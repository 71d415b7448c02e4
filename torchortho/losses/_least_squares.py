"""The least-squares loss."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchortho._core.numerics import dot
from torchortho.losses._data import Design
from torchortho.losses._linear import Linear, LinearLoss
from torchortho.losses._spectrum import Spectrum, affordable, decompose


class Squares(Linear):
    """Least squares, evaluated through its `spectrum` where that is affordable."""

    quadratic = True

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.dtype = design.dtype
        self.factored, self.shared = affordable(design), design.shared
        means = design.mean(design.targets)
        self._targets = design.targets - design.expand(means)
        if design.intercept:
            self.level = means
        else:
            self.variation = self.total(0 * self._targets, design.weights).item() or torch.inf
            self._targets = design.targets

    @functools.cached_property
    def spectrum(self) -> Spectrum:  # type: ignore[override]
        return decompose(self.design, self._targets)

    def total(self, Z: Tensor, weights: Tensor) -> Tensor:
        return ((Z - self._targets).square() * weights).sum() / (2 * self.design.n)

    def _best_intercept(self, Z: Tensor) -> Tensor:
        return self.design.mean(self._targets - Z)

    def value(self, W: Tensor) -> float:
        if not self.factored:
            return super().value(W)
        residual = self.spectrum.residual(W)
        return dot(residual, residual) / 2 + self.spectrum.rest

    def value_and_gradient(self, W: Tensor) -> tuple[float, Tensor]:
        if self.factored:
            spectrum = self.spectrum
            residual = spectrum.residual(W)
            value = dot(residual, residual) / 2 + spectrum.rest
            return value, spectrum.outward(residual * spectrum.sigma)
        design, residual = self.design, self._predict(W) - self._targets
        slopes = residual * design.weights
        return dot(slopes, residual) / (2 * design.n), design.adjoint(slopes) / design.n

    def _curvatures(self, W: Tensor) -> Tensor:
        return self.design.weights / self.design.n

    def hessian(self, W: Tensor) -> Callable[[Tensor], Tensor]:
        if not self.factored:
            return super().hessian(W)
        spectrum = self.spectrum
        return lambda V: spectrum.outward(spectrum.inward(V) * spectrum.sigma.square())

    def strong_convexity(self) -> float:
        if not self.factored or self.spectrum.sigma.shape[1] < self.shape[1]:
            return 0.0
        return self.spectrum.sigma.min().item() ** 2

    def minorant(self, value: float, offset: float, share: float) -> float:
        # Scaling the residual by ``share`` gives the dual point, whose value is known exactly.
        return share * offset + share * (1 - share) * value


class LeastSquares(LinearLoss):
    """The squared error of linear tasks, ``‖Y − X Wᵀ‖²/(2n)`` over the observed targets.

    n is the number of rows of X, so Vervier et al.'s λ is 2n·alpha. The loss keeps a decomposition
    of X: build it once and reuse it across solves, and do not change X or Y in place meanwhile.

    Args:
        X: (n, d), dense or sparse, as a tensor or a NumPy or SciPy array. Or a design per task: a
            list of ``(n_t, d)`` matrices, or one ``(T, n_t, d)`` array.
        Y: (n, T), with NaN for a missing target; (n,) for one task, or with ``tasks``; one vector
            per task if X has a design per task.
        tasks: Where each row of X belongs to one task: that task, as an integer from 0.
        n_tasks: T, if ``tasks`` is given and the last tasks may have no rows.
        intercept: Give each task an unpenalised intercept.

    >>> LeastSquares(torch.eye(2), torch.tensor([2.0, 4.0]))(torch.zeros(1, 2))
    tensor(5.)
    """

    _datafit_type = Squares
