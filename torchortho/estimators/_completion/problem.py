"""The problem that the solver takes, and the factors that it works on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchortho.estimators._completion.entries import Side
from torchortho.estimators._completion.linalg import inner
from torchortho.estimators._completion.shrinkage import Shrinkage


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
    """½Σ(y − b_i − c_j − W_ij)² + (bias_ridge/2)(‖b‖² + ‖c‖²) + shrinkage(W); None: no b, c."""

    sides: tuple[Side, Side]
    bias_ridge: float | None
    shrinkage: Shrinkage

    def transposed(self) -> "Reduced":
        return replace(self, sides=self.sides[::-1])

    def zero(self) -> Factors:
        b, c = (torch.zeros_like(side.occupied) for side in self.sides)
        empty = torch.zeros(0, dtype=torch.float64, device="cpu")
        return Factors((b.new_zeros(len(b), 0), c.new_zeros(len(c), 0)), (b, c), empty, empty)

    def residual(self, factors: Factors) -> Tensor:
        return factors.residual(self.sides[0])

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
