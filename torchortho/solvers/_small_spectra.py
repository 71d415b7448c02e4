"""The trace, k-support, box and cluster norms of one small matrix, with little overhead.

A penalty's operators serve batches, autograd and any scale, in about a hundred torch operations.
On a small matrix, launching those is most of a solver's time. Here the singular values are shrunk
in NumPy instead, and whatever is out of the ordinary goes back to the penalty.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchortho.penalties._base import Penalty
from torchortho.penalties._box import BoxNorm
from torchortho.penalties._cluster import ClusterNorm
from torchortho.penalties._k_support import KSupportNorm
from torchortho.penalties._spectral import Spectral

_MAX_ENTRIES = 2**14
#: θ is a difference of numbers the size of the step, which may be this many times θ's range.
_MAX_STEP = 1e4


class SmallSpectra:
    """The value, dual and prox of ½‖σ‖²_box, or of Σσ, for float64 weights such as ``like``.

    The dual of a cluster norm with a free mean takes G's rows as centred.
    """

    def __init__(self, penalty: Penalty, box: tuple[float, float, float], like: Tensor) -> None:
        self.penalty, (self.a, self.b, k) = penalty, box
        self.squared, self.k = bool(penalty.squared), min(k, *like.shape)
        self.shares = self.a + (self.b - self.a) * (self.k - np.arange(min(like.shape))).clip(0, 1)
        self.centred = isinstance(penalty, ClusterNorm)
        self.mean_weight = penalty.mean_weight if isinstance(penalty, ClusterNorm) else 0.0

    @classmethod
    def of(cls, penalty: Penalty, like: Tensor) -> "SmallSpectra | None":
        """Return these operators for a built-in penalty, or None where they do not apply."""
        if like.ndim != 2 or like.dtype != torch.float64 or like.numel() > _MAX_ENTRIES:
            return None
        if not isinstance(penalty, (Spectral, ClusterNorm)) or penalty.method not in (
            "auto",
            "svd",
        ):
            return None
        base = penalty.base if isinstance(penalty, Spectral) else penalty
        if isinstance(base, KSupportNorm) and (base.k == 1 or (base.p == 2 and base.squared)):
            return cls(penalty, (0.0, 1.0, float(base.k)), like)
        if isinstance(base, (BoxNorm, ClusterNorm)) and base.squared:
            return cls(penalty, (float(base.a), float(base.b), float(base.k)), like)
        return None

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
