"""The logistic loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchortho.losses._linear import Linear

# The intercept of a task that has seen only one class, whose best value is infinite.
_CERTAIN = 30.0


class Logistic(Linear):
    """Σ log(1 + exp(−y·(x·w_t)))/n over the observed labels y = ±1, for binary tasks.

    n is the number of rows of X. Labels are 0 and 1, or −1 and 1, and NaN is missing. The arguments
    and layouts are those of :class:`LeastSquares`. With ``intercept=True``, a task that has only
    one class adds nothing to the loss, and its intercept is ±30.

    >>> Logistic(torch.eye(2), torch.tensor([0, 1]))(torch.zeros(1, 2))
    tensor(0.6931)
    """

    def _prepare(self) -> None:
        design = self._design
        self.dtype, Y = design.dtypes[0], design.targets
        labels = (Y if design.observed is None else Y[design.observed > 0]).unique().tolist()
        if not (set(labels) <= {0, 1} or set(labels) <= {-1, 1}):
            shown = ", ".join(f"{label:g}" for label in labels[:5]) + ", …" * (len(labels) > 5)
            raise ValueError(
                f"Y must hold the labels 0 and 1, or −1 and 1, but holds {shown}. Give each class "
                "of a multiclass problem its own column."
            )
        self._signs = 2.0 * (Y > 0).double() - 1
        self._weights = design.masked(torch.ones_like(Y))
        self._positives = design.total((Y > 0).double())
        negatives = design.counts - self._positives
        self._mixed = (self._positives > 0) & (negatives > 0)
        self._odds = torch.where(
            self._mixed,
            (self._positives / negatives).log(),
            _CERTAIN * (self._positives - negatives).sign(),
        )
        if self._has_intercept:
            self._weights = self._weights * design.spread(self._mixed)
            self._positives = self._positives * self._mixed
        self._reset()

    def _reset(self) -> None:
        self._correction = torch.zeros_like(self._odds)

    def _total(self, Z: Tensor) -> Tensor:
        losses = torch.nn.functional.softplus(-self._signs * Z, threshold=40)
        return (losses * self._weights).sum() / self._design.n

    def _best_intercept(self, Z: Tensor) -> Tensor:
        """Match each task's expected count of positives, by Newton steps inside a bracket."""
        design, Z = self._design, Z.detach()
        guess = self._odds - design.mean(Z)
        reach = 2 * Z.abs().max() + 1
        low, high = guess - reach, guess + reach
        b = guess + self._correction.clamp(-reach, reach)
        for _ in range(100):
            p = (Z + design.spread(b)).sigmoid_()
            weighted = p * self._weights
            excess = design.total(weighted) - self._positives
            move = excess / design.total(weighted.mul_(1 - p)).clamp_min_(1e-300)
            move = move.masked_fill_(excess.abs() <= 1e-15 * design.counts, 0.0)
            if not move.abs().max() > 1e-7:  # The next step would be lost in rounding.
                b = b - move
                break
            low, high = torch.where(move < 0, b, low), torch.where(move > 0, b, high)
            b = b - move
            b = torch.where((b >= low) & (b <= high) & (move.abs() < reach), b, (low + high) / 2)
        self._correction = (b - guess).nan_to_num_(0.0)
        return torch.where(self._mixed, b, self._odds)

    def _evaluate(self, W: Tensor) -> tuple[float, Tensor]:
        Z = self._predict(W)
        slopes = (-self._signs * Z).sigmoid_().mul_(self._signs).mul_(self._weights)
        return self._total(Z).item(), self._design.adjoint(slopes) / -self._design.n

    def _hessian(self, W: Tensor) -> Callable[[Tensor], Tensor]:
        design, Z = self._design, self._predict(W)
        curvature = Z.sigmoid() * (-Z).sigmoid() * self._weights / design.n
        totals = design.total(curvature).clamp_min(1e-300)

        def product(V: Tensor) -> Tensor:
            change = design.predict(V)
            if self._has_intercept:
                change = change - design.spread(design.total(curvature * change) / totals)
            return design.adjoint(curvature * change)

        return product
