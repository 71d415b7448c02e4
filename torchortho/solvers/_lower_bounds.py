"""Lower bounds on the optimum, from a tangent of the loss and the penalty's conjugate."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchortho._core.numerics import dot, nonzero
from torchortho.solvers._problem import Problem, Projection, Tangent, length

#: Moves a tangent until its gradient has no part along a projection.
Correction = Callable[[Problem, Tangent, Projection], Tangent]


def lower_bound(
    problem: Problem, W: Tensor, at: Tangent, wanted: float, slack: float, correct: Correction
) -> float:
    """Return a bound from a tangent near the iterate W, or −inf.

    The gradient must vanish along any direction that the penalty ignores, and ``correct`` makes it
    so. That is costly, and is skipped unless the bound can then reach ``wanted``. The gradient of
    a huge column is never computed as finely as a bound needs, so the columns whose weights cost
    less than a tenth of ``slack`` are tried as unpenalised too.
    """
    assert problem.conjugate is not None
    ignored = problem.conjugate.free_part if problem.conjugate.free else None
    if problem.conjugate.one_sided:
        if length(at.gradient * W) > 1e-3 * abs(at.value):  # The support is not yet found.
            return -math.inf
        ignored = functools.partial(torch.mul, (W > 0) | (at.gradient < 0))
    options = [ignored]
    if problem.loss.scales is not None and slack and problem.scale and not problem.unpenalised:
        huge = problem.scales > problem.cheap_scale(0.1 * slack / problem.scale)
        # Outside a set the cost is infinite, so every column would pass. Only a ball needs that.
        if huge.any() and (problem.reach.finite or problem.conjugate.dual):
            options.append(lambda G: torch.where(huge, G, ignored(G) if ignored else 0.0))
    best = -math.inf
    for free in options:
        bound, tangent = _bound(problem, W, at, free), at
        if free is not None and not problem.flat(at, free):
            if bound >= wanted > best or wanted == -math.inf:
                tangent = correct(problem, at, free)
            bound = _bound(problem, W, tangent, free) if problem.flat(tangent, free) else -math.inf
        best = max(best, bound)
    return best


def _bound(problem: Problem, W: Tensor, at: Tangent, free: Projection | None) -> float:
    loss, conjugate = problem.loss, problem.conjugate
    assert conjugate is not None
    V, G = at.point.double(), at.gradient.double()
    G = G if free is None else G - free(G)
    offset = at.value - dot(G, V)
    mu = loss.strong_convexity() if conjugate.curved else 0.0
    if mu:
        G, offset = G - mu * V, offset + mu / 2 * dot(V, V)
    share, floor = conjugate.floor(G, mu, W.double(), problem.warm["prox"].get("multipliers"))
    # A tangent far from the answer has large terms, which mostly cancel.
    rounding = 16 * problem.eps * max(at.value - problem.scale, 0.0)
    return loss.minorant(at.value, offset, share) + floor - rounding


def by_newton(problem: Problem, at: Tangent, free: Projection) -> Tangent:
    """Minimise the loss along ``free`` by damped Newton steps, if its Hessian is known."""
    for _ in range(20):
        if problem.flat(at, free) or (hessian := problem.loss.hessian(at.point)) is None:
            break
        move = newton_step(problem, hessian, at.gradient, free)
        for size in (1.0, 0.25, 0.05):
            trial = problem.tangent(at.point + size * move)
            if trial.value <= at.value + 8 * problem.eps * problem.scale:
                break
        else:
            break
        at = trial
    return at


def newton_step(
    problem: Problem, hessian: Projection, G: Tensor, free: Projection, accuracy: float = 1e-12
) -> Tensor:
    """Solve hessian(move) = −G along ``free``, by conjugate gradients in the columns' units."""
    units = nonzero(problem.scales)
    residual = direction = -free(G) / units
    x, size = torch.zeros_like(G), dot(residual, residual)
    allowed = max(problem.eps**2 * problem.scale, accuracy**2 * size)
    for _ in range(500):
        image = free(hessian(direction / units)) / units
        curvature = dot(direction, image)
        if size <= allowed or curvature <= 0:
            break
        x = x.add(direction, alpha=size / curvature)
        residual = residual.sub(image, alpha=size / curvature)
        before, size = size, dot(residual, residual)
        direction = residual.add(direction, alpha=size / before)
    return x / units
