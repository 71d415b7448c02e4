"""The least-squares loss."""

from collections.abc import Callable

from torch import Tensor

from torchortho._core.numerics import dot
from torchortho.losses._linear import Linear
from torchortho.losses._spectrum import Spectrum, affordable, decompose


class LeastSquares(Linear):
    """‖Y − X Wᵀ‖²/(2n) over the observed targets, where n is the number of rows of X.

    Vervier et al.'s λ is 2n·alpha. The loss keeps a decomposition of X, so build it once and reuse
    it across solves, and do not change X or Y in place meanwhile.

    Args:
        X: (n, d), dense or sparse, as a tensor or a NumPy or SciPy array. Or a design per task: a
            list of (n_t, d) matrices, or one (T, n_t, d) array.
        Y: (n, T), with NaN for a missing target; (n,) for one task, or with ``tasks``; one vector
            per task if X has a design per task.
        tasks: For long format, each row's task as an integer from 0.
        n_tasks: T in long format, if the last tasks may have no rows.
        intercept: Give each task an unpenalised intercept.

    >>> import torch
    >>> LeastSquares(torch.eye(2), torch.tensor([2.0, 4.0]))(torch.zeros(1, 2))
    tensor(5.)
    """

    def _prepare(self) -> None:
        self.dtype = self._design.dtypes[1]
        self._factored = affordable(self._design)
        self._cache: Spectrum | None = None

    @property
    def _spectrum(self) -> Spectrum:
        if self._cache is None:
            self._cache = decompose(self._design, self._has_intercept)
        return self._cache

    def _total(self, Z: Tensor) -> Tensor:
        return self._design.masked(Z - self._design.targets).square().sum() / (2 * self._design.n)

    def _best_intercept(self, Z: Tensor) -> Tensor:
        return self._design.mean(self._design.targets - Z)

    def _value(self, W: Tensor) -> float:
        if not self._factored:
            return super()._value(W)
        residual = self._spectrum.residual(W)
        return dot(residual, residual) / 2 + self._spectrum.rest

    def _evaluate(self, W: Tensor) -> tuple[float, Tensor]:
        if self._factored:
            spectrum = self._spectrum
            residual = spectrum.residual(W)
            value = dot(residual, residual) / 2 + spectrum.rest
            return value, spectrum.outward(residual * spectrum.sigma)
        design = self._design
        residual = design.masked(self._predict(W) - design.targets)
        return dot(residual, residual) / (2 * design.n), design.adjoint(residual) / design.n

    def _hessian(self, W: Tensor) -> Callable[[Tensor], Tensor]:
        design = self._design

        def product(V: Tensor) -> Tensor:
            if self._factored:
                spectrum = self._spectrum
                return spectrum.outward(spectrum.inward(V) * spectrum.sigma.square())
            Z = design.predict(V)
            if self._has_intercept:
                Z = Z - design.spread(design.mean(Z))
            return design.adjoint(design.masked(Z)) / design.n

        return product

    def _strong_convexity(self) -> float:
        if not self._factored or self._spectrum.sigma.shape[1] < self.shape[1]:
            return 0.0
        return self._spectrum.sigma.min().item() ** 2

    def _minorant(self, value: float, offset: float, share: float) -> float:
        return share * offset + share * (1 - share) * value
