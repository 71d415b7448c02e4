"""The box norm of McDonald, Pontil and Stamos."""

from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import entry_point
from torchortho._core.numerics import nonzero, power, widest
from torchortho.penalties._base import reduce
from torchortho.penalties._norm import Goal, Norm, at_any_scale, differentiable, variational_square
from torchortho.penalties._prox.sorted_threshold import Ranked, largest
from torchortho.penalties._prox.step_search import Path, Point, follow, step_at
from torchortho.penalties._traits import Family, Traits

Box = tuple[float, float, float]


def check_box(a: float, b: float, k: float) -> Box:
    """Return a, b and k as floats, if they describe a box."""
    a, b = checks.number("a", a), checks.number("b", b)
    if a >= b:
        raise ValueError(f"The box needs 0 ≤ a < b, but a is {a:g} and b is {b:g}.")
    return a, b, checks.number("k", k, 1, finite=False)


def _theta(ranked: Ranked, step: Tensor, a: float, b: float) -> Tensor:
    """Return θ = clip(β|z| − step, a, b), with β such that Σθ meets its budget."""
    window, width = ranked.proportional((a + step) / (b - a))
    theta = window.fractions(width, ranked.spare)
    return theta if (a, b) == (0, 1) else theta * (b - a) + a


def _norm_formula(w: Tensor, a: float, b: float, k: float) -> tuple[Tensor, Tensor]:
    w = w.to(widest(w.device))
    z = w.abs()
    # |w|/θ is one number inside the window, and |w|/a or |w|/b outside it.
    level = Ranked(z, k).proportional(torch.full_like(z[..., :1], a / (b - a)))[1] / (b - a)
    slope = w.sign() * (level.minimum(z / a) if a else level).maximum(z / b)
    value = (w * slope).sum(-1, keepdim=True).sqrt()
    return value[..., 0], slope / nonzero(value)


def dual_formula(u: Tensor, box: Box) -> tuple[Tensor, Tensor]:
    """Return the dual box norm of ``u`` and its gradient."""
    a, b, k = box
    _, index, weights = largest(u.detach().abs(), k)
    theta = torch.full_like(u, a).scatter(-1, index, (a + (b - a) * weights).expand(index.shape))
    value = power((theta * u.square()).sum(-1, keepdim=True), 0.5)
    return value[..., 0], theta * u / nonzero(value)


def _norm_square(w: Tensor, a: float, b: float, k: float) -> Tensor:
    w = w.to(widest(w.device))
    z = w.detach().abs()
    ranked = Ranked(z, k)
    window, width = ranked.proportional(torch.full_like(z[..., :1], a / (b - a)))
    theta = a + (b - a) * window.fractions(width, ranked.spare)
    return variational_square(w, theta, window.inside & (z > 0))


@entry_point
def box_norms(w: Tensor, box: Box, *, dual: bool = False, squared: bool = False) -> Tensor:
    """Return each vector's box norm, or half its square, or else its dual."""
    if dual:
        return at_any_scale(lambda u: dual_formula(u, box), w)[0]
    formula, square = lambda w: _norm_formula(w, *box), lambda w: _norm_square(w, *box)
    return differentiable(formula, square, w, squared)


def box_path(z: Tensor, a: float, b: float, k: float) -> Path:
    """Trace the prox of the squared box norm by the logarithm of its step."""
    ranked = Ranked(z.abs(), k, host_sort=True)

    def point(s: Tensor) -> Point:
        step = step_at(s)
        theta = _theta(ranked, step, a, b)
        slope = z / (theta + step)
        x = theta * slope
        squares = (x * slope).sum(-1, keepdim=True).clamp_min(torch.finfo(z.dtype).tiny)
        return Point(x, squares.log() / 2, step.log())

    return point


def shrink_box(z: Tensor, amount: Tensor, goal: Goal, a: float, b: float, k: float) -> Tensor:
    """Return a prox or the projection of the box norm."""
    if goal == "squared":
        step = amount.unsqueeze(-1)
        theta = _theta(Ranked(z.abs(), k, host_sort=True), step, a, b)
        total = theta + step
        return z * torch.where(total == 0, 1.0, theta / nonzero(total))
    limit = box_norms(z.detach(), (a, b, k), dual=goal == "norm")
    return follow(lambda z: box_path(z, a, b, k), z, amount, goal, limit)


def box_norm(
    w: Tensor, a: float, b: float, k: float, *, squared: bool = False, reduction: str = "sum"
) -> Tensor:
    """Return ``BoxNorm(a, b, k, ...)(w)`` for vectors ``(..., d)``."""
    w, squared = checks.penalised("w", w, 1), checks.flag("squared", squared)
    return reduce(box_norms(w, check_box(a, b, k), squared=squared), reduction)


class BoxNorm(Norm):
    """The box norm of vectors ``(..., d)``, which shrinks all but about k entries heavily.

    It is ``‖w‖² = min Σ wᵢ²/θᵢ`` over ``a ≤ θᵢ ≤ b`` with ``Σθ ≤ d·a + k·(b − a)``. With ``a=0``
    and ``b=1`` it is the k-support norm. The cost is one sort.

    Args:
        a: At least 0. The small entries get a ridge of 1/a, so only ``a=0`` sets them to zero.
        b: Above ``a``. The large entries get a ridge of 1/b.
        k: A real number, at least 1; above d it acts as d.
        squared: Give half the square of the norm.

    >>> round(BoxNorm(0.5, 2.0, 1)(torch.tensor([4.0, 0.0, 0.0])).item() ** 2, 4)
    8.0
    """

    _item_axes = 1

    def __init__(
        self, a: float, b: float, k: float, *, squared: bool = False, reduction: str = "sum"
    ) -> None:
        super().__init__(a=a, b=b, k=k, squared=squared, reduction=reduction)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        return {"_box": check_box(settings["a"], settings["b"], settings["k"])}

    def _traits(self) -> Traits:
        a, b, k = self._box
        return super()._traits()._replace(family=Family(k, 2.0, a, b, bool(self.squared)))

    def _norm(self, W: Tensor) -> Tensor:
        return box_norms(W, self._box)

    def _values(self, W: Tensor) -> Tensor:
        return box_norms(W, self._box, squared=bool(self.squared))

    def _dual_formula(self, G: Tensor) -> tuple[Tensor, Tensor]:
        return dual_formula(G, self._box)

    def _shrink_unit(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        return shrink_box(W, amount, goal, *self._box)
