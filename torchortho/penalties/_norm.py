"""What all norms share: the square, and the public form of their operators."""

import contextlib
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import differentiate, not_differentiable
from torchortho._core.numerics import accumulator, nonzero, peak, power, widen
from torchortho.penalties._base import WarmStart, reduce
from torchortho.penalties._builtin import Builtin, on_unit_scale
from torchortho.penalties._conjugates import Conjugate, OfNorm
from torchortho.penalties._traits import Traits

#: Which problem an operator solves: the prox of ½‖·‖², the prox of ‖·‖, or the projection.
Goal = Literal["squared", "norm", "ball"]
#: Maps weights of unit scale to their norm and its gradient.
Formula = Callable[[Tensor], tuple[Tensor, Tensor]]


def as_penalty(norms: Tensor, squared: bool, reduction: str) -> Tensor:
    """Turn each item's norm into the penalty, reduced over the batch."""
    return reduce(0.5 * norms * norms if checks.flag("squared", squared) else norms, reduction)


def at_any_scale(formula: Formula, x: Tensor, axes: int = 1) -> tuple[Tensor, Tensor]:
    """Return a norm and its gradient at any scale; both are NaN where an entry is not finite."""
    x = x.to(accumulator(x.dtype))
    scale = peak(x, axes)
    value, gradient = formula(x / scale)
    # Adding 0·scale spreads the NaN over the item.
    return value.to(x.dtype) * scale.view(value.shape), gradient.to(x.dtype).add(scale, alpha=0)


def differentiable(
    formula: Formula, square: Callable[[Tensor], Tensor], x: Tensor, squared: bool
) -> Tensor:
    """Return each vector's norm, or half its square, with the gradient that ``formula`` derives.

    ``square`` maps weights of unit scale to the squared norm in plain operations, which give the
    other derivatives. It holds fixed whatever the gradient holds fixed at a kink.
    """

    def rule(_: tuple[bool], x: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = at_any_scale(formula, x)
        if not squared:
            return value, gradient
        return value.mul(0.5).mul_(value), gradient.mul_(widen(value, 1))

    def twin(x: Tensor, _: Tensor) -> list[Tensor]:
        scale = peak(x, 1).to(accumulator(x.dtype))
        squares, scale = square(x / scale), scale[..., 0]
        return [squares / 2 * scale * scale if squared else power(squares, 0.5) * scale]

    return differentiate(rule, x, twin=twin)


def signed_by(upstream: Tensor, W: Tensor, sizes: Tensor) -> tuple[Tensor]:
    """The pullback of a penalty whose gradient is ``sizes`` times the signs of W."""
    signs, factor = W.sign(), sizes * widen(upstream, W.ndim - upstream.ndim)
    # Working in place spares an array, but a batched `upstream` refuses it.
    with contextlib.suppress(RuntimeError):
        return (signs.mul_(factor),)
    return (signs * factor,)


def variational_square(w: Tensor, theta: Tensor, free: Tensor, p: float = 2.0) -> Tensor:
    """Return the square of (Σ |w|^p/θ^(p − 1))^(1/p) near a point whose best θ is ``theta``.

    The ``free`` θ lie inside their bounds, and share their sum in proportion to |w|.
    """
    shared = (w.abs() * free).sum(-1, keepdim=True)
    budget = (theta * free).sum(-1, keepdim=True)
    entries = torch.cat([w * (~free & (theta > 0)), shared], -1)
    theta = nonzero(torch.cat([theta, budget], -1))
    if p == 2:
        return (entries.square() / theta).sum(-1)
    levels = entries.abs() / theta
    top = peak(levels, 1)
    return top[..., 0].square() * power((theta * power(levels / top, p)).sum(-1), 2 / p)


class Norm(Builtin):
    """A norm ‖·‖ as a penalty, or ½‖·‖² if ``squared``. A subclass's ``_norm`` gives ‖·‖."""

    def _dual_formula(self, G: Tensor) -> tuple[Tensor, Tensor]:
        """For G of unit scale: the dual norm in plain operations, and its gradient."""
        raise NotImplementedError

    def _dual(self, G: Tensor) -> Tensor:
        return at_any_scale(self._dual_formula, G, self._item_axes)[0]

    def _atom(self, G: Tensor) -> Tensor:
        """Return a point of the unit ball that maximises its inner product with G."""
        return at_any_scale(self._dual_formula, G, self._item_axes)[1]

    def _shrink_unit(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        """Solve ``goal`` for finite entries of at most 1, given in the widest dtype."""
        raise NotImplementedError

    def _shrink(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        degree = 0 if goal == "squared" else 1
        return on_unit_scale(W, amount, degree, lambda W, t: self._shrink_unit(W, t, goal))

    def _shrink_values(self, sigma: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        """For a norm of singular values, solve ``goal`` on those."""
        raise NotImplementedError

    def _on_values(self, radius: float | None) -> Callable[[Tensor, Tensor], Tensor]:
        """Return `_shrink_values` for the prox with a given step, or for the ball of ``radius``."""
        if radius is None:
            goal: Goal = "squared" if self.squared else "norm"
            return lambda sigma, step: self._shrink_values(sigma, step, goal)
        return lambda sigma, step: self._shrink_values(sigma, torch.full_like(step, radius), "ball")

    def _values(self, W: Tensor) -> Tensor:
        return as_penalty(self._norm(W), bool(self.squared), "none")

    def _traits(self) -> Traits:
        return super()._traits()._replace(squared=bool(self.squared), conjugate=self._conjugate)

    def _conjugate(self, alpha: float, radius: float | None, W: Tensor) -> Conjugate:
        return OfNorm(self.dual, bool(self.squared), alpha, radius)

    def is_convex(self, T: int) -> bool:
        checks.integer("T", T)
        return True

    def norm(self, W: Tensor) -> Tensor:
        return self._norm(self._checked("W", W))

    def dual(self, G: Tensor) -> Tensor:
        return self._dual(self._checked("G", G))

    def prox(self, W: Tensor, step: float | Tensor, *, state: WarmStart | None = None) -> Tensor:
        goal: Goal = "squared" if self.squared else "norm"
        W = self._checked("W", W)
        return self._operate(W, "step", step, lambda W, t: self._shrink(W, t, goal))

    def project(self, W: Tensor, radius: float | Tensor = 1.0) -> Tensor:
        W = self._checked("W", W)
        return self._operate(W, "radius", radius, lambda W, r: self._shrink(W, r, "ball"))

    def lmo(self, G: Tensor, radius: float | Tensor = 1.0) -> Tensor:
        def vertex(G: Tensor, radius: Tensor) -> Tensor:
            with torch.no_grad():
                atom = self._atom(G.detach())
            message = "lmo is not differentiable; detach its input, or differentiate dual(G)."
            return not_differentiable(atom, message, G) * widen(-radius, self._item_axes)

        return self._operate(self._checked("G", G), "radius", radius, vertex)
