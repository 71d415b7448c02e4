"""The cluster norm of Jacob, Bach and Vert, as a centred spectral box norm."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import tracked
from torchortho._core.numerics import NOISE, accumulator, nonzero, widen
from torchortho._linalg import exact_method
from torchortho._linalg.decomposition import of_singular_values, spectral_direction, spectral_shrink
from torchortho._linalg.rows import lengths
from torchortho.penalties._box import Box, box_norms, box_path, check_box, dual_formula, shrink_box
from torchortho.penalties._builtin import arguments, on_unit_scale
from torchortho.penalties._conjugates import Conjugate
from torchortho.penalties._norm import Goal, Norm, as_penalty, at_any_scale
from torchortho.penalties._prox.step_search import Path, Point, follow
from torchortho.penalties._spectral import check_method
from torchortho.penalties._traits import Family, Traits, VectorProx


def _split(W: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centred rows, exactly zero for equal rows, and √T times the mean row."""
    W = W.to(accumulator(W.dtype))
    origin = W.detach()[..., :1, :]
    offsets = W - origin
    shift = offsets.mean(-2, keepdim=True)
    return offsets - shift, (origin + shift)[..., 0, :] * math.sqrt(W.shape[-2])


def _join(centred: Tensor, mean: Tensor) -> Tensor:
    return centred + mean.unsqueeze(-2) / math.sqrt(centred.shape[-2])


def _combined(spread: Tensor, mean: Tensor, weight: float, dual: bool) -> Tensor:
    """Return the norm, given the box norm of the centred rows and their mean."""
    if not weight:
        return spread
    return lengths(torch.cat([spread.unsqueeze(-1), mean * weight ** (-0.5 if dual else 0.5)], -1))


def _norms(W: Tensor, box: Box, weight: float, method: str, dual: bool = False) -> Tensor:
    centred, mean = _split(W)
    spread = of_singular_values(lambda sigma: box_norms(sigma, box, dual=dual), centred, method)
    return _combined(spread, mean, weight, dual)


def cluster_norm(
    W: Tensor,
    a: float,
    b: float,
    k: float,
    *,
    mean_weight: float = 0.0,
    squared: bool = False,
    method: str = "auto",
    reduction: str = "sum",
) -> Tensor:
    """Return ``ClusterNorm(a, b, k, ...)(W)`` for rows ``(..., T, d)``."""
    W, weight = checks.penalised("W", W, 2), checks.number("mean_weight", mean_weight)
    norms = _norms(W, check_box(a, b, k), weight, check_method(method))
    return as_penalty(norms, squared, reduction)


class ClusterNorm(Norm):
    """The spectral box norm of the centred rows of ``(..., T, d)``, which draws them into clusters.

    It is ``‖W‖² = ‖W − mean row‖²_box + mean_weight·T·‖mean row‖²``. With ``mean_weight=0`` the
    mean is free and this is a seminorm: its ball is unbounded, so there is no ``lmo``, and ``dual``
    is infinite unless the rows sum to zero.

    Args:
        a: At least 0. The ridge within clusters is 1/a.
        b: Above ``a``. The ridge between clusters is 1/b.
        k: A real number, at least 1; there are about k + 1 clusters.
        mean_weight: The ridge on the mean row.
        squared: Give half the square of the norm.
        method: ``"auto"``, ``"svd"`` or ``"gram"``, as for ``Spectral``.

    >>> ClusterNorm(0.1, 1.0, 2)(torch.tensor([[1.0, 2.0], [1.0, 2.0]]))
    tensor(0.)
    """

    def __init__(
        self,
        a: float,
        b: float,
        k: float,
        *,
        mean_weight: float = 0.0,
        squared: bool = False,
        method: str = "auto",
        reduction: str = "sum",
    ) -> None:
        super().__init__(**arguments(locals()))

    def _derive(self, **settings: Any) -> dict[str, Any]:
        check_method(settings["method"])
        return {
            "_box": check_box(settings["a"], settings["b"], settings["k"]),
            "_weight": checks.number("mean_weight", settings["mean_weight"]),
        }

    def _traits(self) -> Traits:
        a, b, k = self._box
        family = Family(k, 2.0, a, b, bool(self.squared), self._weight, self.method)
        stated = super()._traits()._replace(family=family, missing=() if self._weight else ("lmo",))
        return stated._replace(
            vector_prox=lambda shape, radius=None: VectorProx(self._on_values(radius), centred=True)
        )

    def _conjugate(self, alpha: float, radius: float | None, W: Tensor) -> Conjugate:
        conjugate = super()._conjugate(alpha, radius, W)
        conjugate.free = conjugate.free_mean = not self._weight
        return conjugate

    def _norm(self, W: Tensor) -> Tensor:
        return _norms(W, self._box, self._weight, self.method)

    def _dual(self, G: Tensor) -> Tensor:
        value = _norms(G, self._box, self._weight, self.method, dual=True)
        if self._weight:
            return value
        # Rows that were centred and then rounded keep a mean of this size.
        noise = max(NOISE * torch.finfo(value.dtype).eps, torch.finfo(G.dtype).eps)
        G = G.detach()
        return torch.where(lengths(_split(G)[1]) > noise * lengths(G.flatten(-2)), torch.inf, value)

    def _atom(self, G: Tensor) -> Tensor:
        if not self._weight:
            raise self._lacks("lmo while its mean is free", "set mean_weight above 0, or use prox")
        centred, mean = _split(G)
        formula = partial(dual_formula, box=self._box)
        atom = spectral_direction(centred, self.method, lambda s: at_any_scale(formula, s)[1])
        spread = (atom * centred).sum((-2, -1))
        total = nonzero(lengths(torch.stack([spread, lengths(mean) / self._weight**0.5], -1)))
        return _join(atom * widen(spread / total, 2), mean / widen(total, 1) / self._weight)

    def _shrink_values(self, sigma: Tensor, amount: Tensor, goal: Goal, count: int = -1) -> Tensor:
        """Shrink the ``count`` singular values of the centred rows, followed by the mean."""
        weight = self._weight

        def trace(z: Tensor) -> Path:
            path = box_path(z[..., :count], *self._box)

            def point(s: Tensor) -> Point:
                x, log_norm, log_step = path(s)
                mean = z[..., count:] / (1 + weight * log_step.exp())
                squares = (2 * log_norm).exp() + weight * mean.square().sum(-1, keepdim=True)
                return Point(torch.cat([x, mean], -1), squares.log() / 2, log_step)

            return point

        def shrink(z: Tensor, amount: Tensor) -> Tensor:
            sigma, mean = z[..., :count], z[..., count:]
            if goal == "squared":
                x = shrink_box(sigma, amount, goal, *self._box)
                return torch.cat([x, mean / (1 + weight * widen(amount, 1))], -1)
            if not weight:
                return torch.cat([shrink_box(sigma, amount, goal, *self._box), mean], -1)
            spread = box_norms(sigma.detach(), self._box, dual=goal == "norm")
            limit = _combined(spread, mean.detach(), weight, goal == "norm")
            return follow(trace, z, amount, goal, limit)

        return on_unit_scale(sigma, amount, 0 if goal == "squared" else 1, shrink)

    def _shrink(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        centred, mean = _split(W)
        centred, mean = spectral_shrink(
            centred,
            exact_method(self.method, W),
            lambda z: self._shrink_values(z, amount, goal, min(W.shape[-2:])),
            extra=mean.to(amount.dtype),
            differentiable=tracked(amount),
        )
        return _join(centred, mean)
