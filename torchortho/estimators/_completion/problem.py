"""The problem that the solver takes, and the factors that it works on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from torchortho.estimators._completion.entries import Side
from torchortho.estimators._completion.linalg import inner
from torchortho.penalties._k_support import KSupportNorm
from torchortho.penalties._traits import Family

Form = Literal["squared", "plain", "ball"]


@dataclass(frozen=True)
class Shrinkage:
    """(strength/2)‖σ‖², strength·‖σ‖, or ‖σ‖ ≤ strength, in the (k, p)-support norm.

    Spectra are float64 vectors on the CPU, in descending order.
    """

    family: Family  # only its k and p count
    form: Form
    strength: float

    @cached_property
    def _vector_norm(self) -> KSupportNorm:
        return KSupportNorm(self.family.k, self.family.p, squared=self.form == "squared")

    def norm(self, spectrum: Tensor) -> float:
        return float(self._vector_norm.norm(spectrum)) if len(spectrum) else 0.0

    def dual(self, leading: Tensor, length: int) -> float:
        """The dual norm of ``length`` values, those after ``leading`` being equal to its last."""
        missing = max(0, math.ceil(min(self.family.k, length)) - len(leading))
        return float(self._vector_norm.dual(torch.cat([leading, leading[-1:].expand(missing)])))

    def value(self, norm: float) -> float:
        return self.strength * {"squared": norm * norm / 2, "plain": norm, "ball": 0.0}[self.form]

    def prox(self, spectrum: Tensor, step: float) -> Tensor:
        if self.form == "ball":
            return self._vector_norm.project(spectrum, self.strength)
        return self._vector_norm.prox(spectrum, step * self.strength)

    def lower_bound(self, linear: float, quadratic: float, dual: float) -> float:
        """The largest t·linear − (t²/2)·quadratic − conjugate(t·dual) over t ≥ 0.

        This is the dual objective at the best multiple of a residual of dual norm ``dual``.
        """
        if self.form == "squared":
            quadratic += dual * dual / self.strength
        elif self.form == "ball":
            linear -= self.strength * dual
        if linear <= 0 or quadratic <= 0:
            return 0.0
        t = linear / quadratic
        if self.form == "plain" and t * dual > self.strength:
            t = self.strength / dual
        return t * linear - t * t * quadratic / 2


@dataclass(frozen=True)
class Factors:
    """W = U diag(σ) Vᵀ and the biases. Each pair holds the rows' item and then the columns'."""

    bases: tuple[Tensor, Tensor]  # orthonormal: U or V, followed by spare directions
    biases: tuple[Tensor, Tensor]
    spectrum: Tensor  # σ > 0
    subgradient: Tensor  # g, a subgradient of the penalty at σ

    @property
    def rank(self) -> int:
        return len(self.spectrum)

    @property
    def vectors(self) -> tuple[Tensor, Tensor]:
        return self.bases[0][:, : self.rank], self.bases[1][:, : self.rank]

    @property
    def ridges(self) -> Tensor:
        """g/σ. At the optimum, each row of U diag(σ) is a regression on V with these ridges."""
        return self.subgradient / self.spectrum

    def transposed(self) -> "Factors":
        return replace(self, bases=self.bases[::-1], biases=self.biases[::-1])

    def double(self) -> "Factors":
        """The same in float64, with bases that are orthonormal to that precision."""
        (U, R), (V, S) = (torch.linalg.qr(basis.double()) for basis in self.bases)
        bases = U * R.diagonal().sign(), V * S.diagonal().sign()
        return replace(self, bases=bases, biases=(self.biases[0].double(), self.biases[1].double()))

    def residual(self, side: Side) -> Tensor:
        """What W and the biases leave of the values of ``side``."""
        (left, right), (b, c) = self.vectors, (bias[:, None] for bias in self.biases)
        left = torch.cat([left * self.spectrum.to(left), b, torch.ones_like(b)], dim=1)
        return side.values - side.sample(left, torch.cat([right, torch.ones_like(c), c], dim=1))


@dataclass(frozen=True)
class Reduced:
    """Minimise ½Σ(y − b_i − c_j − W_ij)² + (bias_ridge/2)(‖b‖² + ‖c‖²) + shrinkage(W)."""

    sides: tuple[Side, Side]
    bias_ridge: float | None  # None if there are no biases
    shrinkage: Shrinkage
    max_rank: int | None

    def transposed(self) -> "Reduced":
        return replace(self, sides=self.sides[::-1])

    def zero(self) -> Factors:
        b, c = (torch.zeros_like(side.occupied) for side in self.sides)
        empty = torch.zeros(0, dtype=torch.float64, device="cpu")
        return Factors((b.new_zeros(len(b), 0), c.new_zeros(len(c), 0)), (b, c), empty, empty)

    def objective(self, factors: Factors, residual: Tensor) -> float:
        ridge = (self.bias_ridge or 0) * sum(inner(bias, bias) for bias in factors.biases)
        penalty = self.shrinkage.value(self.shrinkage.norm(factors.spectrum))
        return (inner(residual, residual) + ridge) / 2 + penalty

    def dual_coefficients(self, residual: Tensor) -> tuple[float, float]:
        """The first two arguments of ``Shrinkage.lower_bound``."""
        side, other = self.sides
        quadratic = inner(residual, residual)
        if self.bias_ridge:
            sums = side.row_sums(residual), other.row_sums(side.transposed(residual))
            quadratic += sum(inner(part, part) for part in sums) / self.bias_ridge
        return inner(residual, side.values), quadratic

    def slack(self, objective: float, tol: float) -> float:
        """The largest gap that meets ``tol`` despite rounding, but no less than the rounding."""
        rounding = self.sides[0].rounding
        return max(tol * objective - 2 * rounding, rounding)
