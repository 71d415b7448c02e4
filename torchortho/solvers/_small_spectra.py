"""The trace, k-support, box and cluster norms of one small matrix, with little overhead.

A penalty's operators serve batches, autograd and any scale, in about a hundred torch operations.
On a small matrix, launching those is most of a solver's time. Here the singular values are shrunk
in NumPy instead, and extreme steps are left to the penalty. That makes the default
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

    def _spectrum(self, W: Tensor) -> tuple[np.ndarray, float]:
        """Return the singular values after any centring, and the norm of what that took out."""
        if not math.isfinite((W := W.cpu()).sum()):
            return np.full(len(self.shares), math.nan), math.nan
        if not self.centred:
            return torch.linalg.svdvals(W).numpy(), 0.0
        mean = W.mean(0)
        return torch.linalg.svdvals(W - mean).numpy(), len(W) ** 0.5 * math.hypot(*mean.tolist())

    def _theta(self, sigma: np.ndarray, step: float) -> np.ndarray:
        """Return θ = clip(β·σ − step, a, b). Σθ is piecewise linear in β, and meets the budget."""
        z = np.maximum(sigma / (sigma[0] or 1.0), 1e-30)
        knots = np.sort(np.concatenate([(self.a + step) / z, (self.b + step) / z]))
        sums = (knots[:, None] * z - step).clip(self.a, self.b).sum(1)
        return (np.interp(self.shares.sum(), sums, knots) * z - step).clip(self.a, self.b)

    def __call__(self, W: Tensor) -> float:
        sigma, mean = self._spectrum(W)
        if not self.squared:
            return float(sigma.sum())
        norm = math.hypot(*sigma / self._theta(sigma, 0.0) ** 0.5, mean * self.mean_weight**0.5)
        return norm * norm / 2

    def dual(self, G: Tensor) -> Tensor:
        sigma, mean = self._spectrum(G)
        mean = mean / self.mean_weight**0.5 if self.mean_weight else 0.0
        return G.new_tensor(math.hypot(*sigma * self.shares**0.5, mean))

    def prox(self, Z: Tensor, step: float) -> Tensor:
        stiff = self.squared and not (step > 0 and self.a + step < _MAX_STEP * (self.b - self.a))
        if stiff or not math.isfinite((W := Z.cpu()).sum()):
            return self.penalty.prox(Z, step)
        mean = W.mean(0) if self.centred else None
        U, values, Vh = torch.linalg.svd(W if mean is None else W - mean, full_matrices=False)
        if self.squared:
            theta = self._theta(values.numpy(), step)
            sigma = values.numpy() * theta / (theta + step)
        else:
            sigma = np.maximum(values.numpy() - step, 0.0)
        W = (U * torch.from_numpy(sigma)) @ Vh
        return (W if mean is None else W + mean / (1 + step * self.mean_weight)).to(Z.device)
