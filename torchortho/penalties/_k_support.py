"""The k-support and (k, p)-support norms of McDonald, Pontil and Stamos."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import differentiate, entry_point, tracked
from torchortho._core.numerics import accumulator, nonzero, power, working
from torchortho.penalties._base import reduce
from torchortho.penalties._box import shrink_box
from torchortho.penalties._norm import Goal, Norm, differentiable, signed_by, variational_square
from torchortho.penalties._prox.k_support import capped_path, power_path, shrink_l1, survivors
from torchortho.penalties._prox.sorted_threshold import largest
from torchortho.penalties._prox.step_search import follow
from torchortho.penalties._traits import Family, Traits

#: Past this p, the ball is nearer to that of p = ∞ than p-th powers can be resolved.
_FLAT_P = 1e9


def check_k_support(k: float, p: float) -> tuple[float, float]:
    """Return k and p as floats. Every case that is the ℓ₁ norm comes back as (1, 1)."""
    k, p = checks.number("k", k, 1, finite=False), checks.number("p", p, 1, finite=False)
    return (1.0, 1.0) if k == 1 or p == 1 else (k, p)


def _checked(name: str, w: Tensor, kp: tuple[float, float], squared: bool) -> Tensor:
    """The ℓ₁ norm is the same however a weight is laid out, so it takes a convolution's too."""
    return (checks.weights if kp == (1, 1) and not squared else checks.penalised)(name, w, 1)


def threshold(z: Tensor, k: float) -> Tensor:
    """Return τ, the least over whole r < k of (the sum of all but the r largest z)/(k − r)."""
    k = min(k, z.shape[-1])
    count = math.ceil(k)
    top, index = z.topk(count)
    # Summed from the small end, since a total minus the large entries would cancel.
    tails = z.scatter(-1, index, 0.0).sum(-1, keepdim=True) + top.flip(-1).cumsum(-1)
    slots = torch.linspace(k - (count - 1), k, count, dtype=z.dtype, device=z.device)
    return (tails / slots).amin(-1, keepdim=True)


def _norm_formula(w: Tensor, k: float, p: float) -> tuple[Tensor, Tensor]:
    z, sign = w.abs(), w.sign()
    if p == 1:
        return z.sum(-1), sign
    if p == math.inf:
        k = min(k, w.shape[-1])
        top, spread = z.amax(-1, keepdim=True), z.sum(-1, keepdim=True) / k
        at_top = (z == top).to(z.dtype)
        slope = torch.where(spread > top, 1 / k, at_top / at_top.sum(-1, keepdim=True))
        return torch.maximum(top, spread)[..., 0], slope * sign
    levels = z if k >= w.shape[-1] else z.maximum(threshold(z, k))
    if p != 2:
        # Relative to the largest level, so that the powers stay in range for any size of p.
        scale = nonzero(levels.amax(-1, keepdim=True))
        slope = (levels / scale) ** (p - 1)
        total = (z * slope).sum(-1, keepdim=True) / scale
        root = total ** (1 / p)
        return (scale * root)[..., 0], slope * (root / nonzero(total)) * sign
    # w is scaled to a largest entry of 1, so the clamp acts on a vector of zeros alone.
    value = (z * levels).sum(-1, keepdim=True).sqrt()
    return value[..., 0], levels * sign / value.clamp_min(1)


def _norm_square(w: Tensor, k: float, p: float) -> Tensor:
    if p in (1, math.inf):
        return (w * _norm_formula(w.detach(), k, p)[1]).sum(-1).square()
    z = w.detach().abs()
    if k >= w.shape[-1]:
        return variational_square(w, torch.ones_like(z), z < 0, p)
    theta = z / nonzero(z.maximum(threshold(z, k)))
    return variational_square(w, theta, theta < 1, p)


def _dual_formula(u: Tensor, k: float, p: float) -> tuple[Tensor, Tensor]:
    sizes, index, weights = largest(u.detach().abs(), k)
    q, top = 1 if p in (1, math.inf) else p / (p - 1), u.gather(-1, index)
    total = (weights * (top.square() if q == 2 else power(top.abs(), q))).sum(-1, keepdim=True)
    value = power(total, 1 / q)
    slope = weights * sizes ** (q - 1) * top.sign() * (value / nonzero(total))
    return value[..., 0], torch.zeros_like(u).scatter(-1, index, slope)


def _l1_rule(_: tuple[bool], w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    value = w.abs().sum(-1, dtype=accumulator(w.dtype))
    # The signs' factor is 1, or NaN for a vector that is not finite.
    return value, w.detach(), (0 * value + 1).unsqueeze(-1)


def _l1_twin(w: Tensor, *_: Tensor) -> list[Tensor]:
    return [w.abs().sum(-1, dtype=accumulator(w.dtype))]


@entry_point
def k_support_norms(w: Tensor, k: float, p: float, squared: bool = False) -> Tensor:
    """Return the (k, p)-support norm of each vector, or half the square of that."""
    if p == 1 and not squared:
        return differentiate(_l1_rule, w, pullback=signed_by, twin=_l1_twin)
    formula, square = lambda w: _norm_formula(w, k, p), lambda w: _norm_square(w, k, p)
    return differentiable(formula, square, w, squared)


def k_support_norm(
    w: Tensor, k: float, p: float = 2.0, *, squared: bool = False, reduction: str = "sum"
) -> Tensor:
    """Return ``KSupportNorm(k, p, ...)(w)`` for vectors ``(..., d)``."""
    kp, squared = check_k_support(k, p), checks.flag("squared", squared)
    return reduce(k_support_norms(_checked("w", w, kp, squared), *kp, squared), reduction)


def l1_norm(w: Tensor, *, squared: bool = False, reduction: str = "sum") -> Tensor:
    """Return ``L1Norm(...)(w)`` for vectors ``(..., d)``."""
    return k_support_norm(w, 1, squared=squared, reduction=reduction)


class KSupportNorm(Norm):
    """The (k, p)-support norm of vectors ``(..., d)``, which favours about k large entries.

    Its unit ball is the hull of the k-sparse vectors with ``‖w‖_p ≤ 1``. So
    ``‖w‖^p = Σ |wᵢ|·max(|wᵢ|, τ)^(p − 1)``, where τ spreads the small entries evenly over the
    places that the large ones leave. The value costs a partial sort, and an operator a full sort.

    Args:
        k: A real number, at least 1. At 1 the norm is ℓ₁, and from d upwards it is ``ℓ_p``.
        p: From 1, which gives ℓ₁, up to ``float("inf")``. The usual k-support norm has p = 2.
        squared: Give half the square of the norm.

    >>> round(KSupportNorm(2, squared=True)(torch.tensor([10.0, 1.0, 1.0])).item(), 3)
    52.0
    >>> KSupportNorm(2, squared=True).prox(torch.tensor([3.0, 2.0, 1.0]), 0.1)
    tensor([2.7273, 1.7500, 0.7500])
    """

    _item_axes = 1
    _kp: tuple[float, float]

    def __init__(
        self, k: float, p: float = 2.0, *, squared: bool = False, reduction: str = "sum"
    ) -> None:
        super().__init__(k=k, p=p, squared=squared, reduction=reduction)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        return {"_kp": check_k_support(settings.get("k", 1), settings.get("p", 1))}

    def _traits(self) -> Traits:
        family = Family(float(self.k), float(self.p), squared=bool(self.squared))
        return super()._traits()._replace(family=family)

    def _checked(self, name: str, W: Tensor) -> Tensor:
        return _checked(name, W, self._kp, self.squared)

    def _norm(self, W: Tensor) -> Tensor:
        return k_support_norms(W, *self._kp)

    def _values(self, W: Tensor) -> Tensor:
        return k_support_norms(W, *self._kp, bool(self.squared))

    def _dual_formula(self, G: Tensor) -> tuple[Tensor, Tensor]:
        return _dual_formula(G, *self._kp)

    def _shrink(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        k, p = self._kp
        if p == 1 and goal == "norm" and not tracked(W, amount):
            W = working(W)
            step = amount.to(W.dtype).unsqueeze(-1)
            return W - W.clamp(-step, step)
        index = survivors(W, amount, k) if goal == "squared" and p == 2 else None
        if index is None:
            return super()._shrink(W, amount, goal)
        kept = super()._shrink(W.gather(-1, index), amount, goal)
        return torch.zeros_like(W).scatter_(-1, index, kept.to(W.dtype))

    def _shrink_unit(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        k, p = self._kp
        if p == 1 or W.shape[-1] == 1:
            return shrink_l1(W, amount, goal)
        if p == 2:
            return shrink_box(W, amount, goal, 0.0, 1.0, k)
        p = math.inf if p > _FLAT_P else p
        limit = k_support_norms(W.detach(), k, p) if goal == "ball" else None
        if goal == "norm":
            limit = _dual_formula(W.detach(), k, p)[0]
        trace = partial(capped_path, k=k) if p == math.inf else partial(power_path, k=k, p=p)
        return follow(trace, W, amount, goal, limit)


class L1Norm(KSupportNorm):
    """The sum of the magnitudes, or lasso. It takes a weight of any shape, and makes it sparse.

    ``squared`` gives half the square of the norm, for each vector of ``(..., d)``.

    >>> L1Norm().prox(torch.tensor([3.0, -0.5]), 1.0)
    tensor([2., 0.])
    """

    k = p = 1.0

    def __init__(self, *, squared: bool = False, reduction: str = "sum") -> None:
        Norm.__init__(self, squared=squared, reduction=reduction)
