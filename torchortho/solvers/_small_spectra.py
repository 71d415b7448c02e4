"""The trace, k-support, box and cluster norms of one small matrix, with little overhead.

A penalty's operators serve batches, autograd and any scale, in about a hundred torch operations.
On a small matrix, launching those is most of a solver's time. Here the singular values are shrunk
in NumPy instead, and extreme scales and steps are left to the penalty. That makes the default
``MultiTaskRegressor`` fit 3.4 times as fast at 10 × 20 weights, and 1.8 times at 30 × 100 (process
time on one thread).
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import Family, Traits

_MAX_ENTRIES = 2**14
#: θ = β·σ − step loses its digits once the step is this many times the range b − a of θ.
_MAX_STEP = 1e4


class SmallSpectra:
    """The value, dual and prox of ½‖σ‖²_box, or of Σσ, for float64 weights such as ``like``.

    The dual of a cluster norm with a free mean takes G's rows as centred.
    """

    def __init__(self, penalty: Penalty, family: Family, like: Tensor) -> None:
        self.penalty, self.a, self.b = penalty, family.a, family.b
        self.squared, self.k = family.squared, min(family.k, *like.shape)
        self.shares = self.a + (self.b - self.a) * (self.k - np.arange(min(like.shape))).clip(0, 1)
        self.centred, self.mean_weight = family.mean_weight is not None, family.mean_weight or 0.0

    @classmethod
    def of(cls, traits: Traits, like: Tensor) -> "SmallSpectra | None":
        """Return these operators, or None where they do not apply."""
        family = traits.family
        if like.ndim != 2 or like.dtype != torch.float64 or like.numel() > _MAX_ENTRIES:
            return None
        if family is None or traits.item_axes != 2 or family.method not in ("auto", "svd"):
            return None
        if "prox" not in traits.builtin_operators:  # A subclass's prox must be called.
            return None
        is_trace_norm = (family.k, family.a, family.b, family.mean_weight) == (1, 0, 1, None)
        usable = is_trace_norm or (family.p == 2 and family.squared)
        return cls(traits.penalty, family, like) if usable else None

    def _split(self, W: Tensor) -> tuple[Tensor, Tensor | None] | None:
        """Return W on the host and its mean row if that is taken out; None at an extreme scale."""
        W = W.cpu()
        size = torch.linalg.vector_norm(W).item()
        if not 1e-100 < size < 1e100 and W.any():
            return None
        mean = W.mean(0) if self.centred else None
        return (W if mean is None else W - mean), mean

    def _theta(self, sigma: np.ndarray, step: float) -> np.ndarray:
        """Return θ = clip(β·σ − step, a, b). Σθ is piecewise linear in β, and meets the budget."""
        z = np.maximum(sigma / (sigma[0] or 1.0), 1e-30)
        knots = np.sort(np.concatenate([(self.a + step) / z, (self.b + step) / z]))
        sums = (knots[:, None] * z - step).clip(self.a, self.b).sum(1)
        return (np.interp(self.shares.sum(), sums, knots) * z - step).clip(self.a, self.b)

    def __call__(self, W: Tensor) -> float:
        if (parts := self._split(W)) is None:
            return float(self.penalty(W))
        sigma, mean = torch.linalg.svdvals(parts[0]).numpy(), parts[1]
        if not self.squared:
            return float(sigma.sum())
        square = float(sigma @ (sigma / self._theta(sigma, 0.0)))
        return (square + (0.0 if mean is None else self.mean_weight * _energy(mean, W))) / 2

    def dual(self, G: Tensor) -> Tensor:
        if (parts := self._split(G)) is None:
            return self.penalty.dual(G)
        sigma, mean = torch.linalg.svdvals(parts[0]).numpy(), parts[1]
        square = float(self.shares @ sigma**2)
        if mean is not None and self.mean_weight:
            square += _energy(mean, G) / self.mean_weight
        return G.new_tensor(math.sqrt(square))

    def prox(self, Z: Tensor, step: float) -> Tensor:
        stiff = self.squared and not (step > 0 and self.a + step < _MAX_STEP * (self.b - self.a))
        if stiff or (parts := self._split(Z)) is None:
            return self.penalty.prox(Z, step)
        U, values, Vh = torch.linalg.svd(parts[0], full_matrices=False)
        sigma, mean = values.numpy(), parts[1]
        if self.squared:
            theta = self._theta(sigma, step)
            sigma = sigma * theta / (theta + step)
        else:
            sigma = np.maximum(sigma - step, 0.0)
        W = (U * torch.from_numpy(sigma)) @ Vh
        return (W if mean is None else W + mean / (1 + step * self.mean_weight)).to(Z.device)


def _energy(mean: Tensor, W: Tensor) -> float:
    """Return the squared norm of the matrix of W's shape whose rows are all ``mean``."""
    return len(W) * torch.dot(mean, mean).item()
