"""Lower bounds on the optimum, from a tangent of the loss and the penalty's conjugate."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchortho._core.numerics import dot, nonzero
from torchortho.penalties._atomic import AtomicNorm
from torchortho.penalties._sdp import AtomicDualSDP
from torchortho.solvers._problem import LinearMap, Problem, Tangent, length

#: Moves a tangent until its gradient has no part along a projection.
Correction = Callable[[Problem, Tangent, LinearMap], Tangent]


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


def _bound(problem: Problem, W: Tensor, at: Tangent, free: LinearMap | None) -> float:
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


def by_newton(problem: Problem, at: Tangent, free: LinearMap) -> Tangent:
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
    problem: Problem, hessian: LinearMap, G: Tensor, free: LinearMap, accuracy: float = 1e-12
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


def check_pairwise(problem: Problem) -> None:
    """Raise unless the penalty is a sum of squared atomic norms over pairs of rows."""
    K = problem.K
    coupled = K is not None and problem.alpha and problem.loss.convex and K.diagonal().min() > 0
    if coupled and torch.allclose(2 * K.diagonal(), K.sum(1), 1e-6, 0):
        return
    raise ValueError(
        "pairwise= needs a convex loss, alpha above 0 and Orthogonality with a K whose "
        'positive diagonal equals the sum of the rest of each row, as with gamma="convex"; got '
        f"{problem.penalty!r}. The solution's gap needs none of this."
    )


def pairwise_bound(problem: Problem, W: Tensor, method: str) -> float:
    """Return −f*(−Σ Z_ij) − Σ Ω_O*(Z_ij)²/(2·alpha·K_ij), equation 17 of Vervier et al.

    At the optimum Z_ij is alpha·(K_ij w_i + S_ij w_j, K_ij w_j + S_ij w_i), and these sum to minus
    the loss's gradient. At another W the pairs share out what is missing, in proportion to K_ij.
    """
    at = problem.tangent(W)
    offset, G, W = at.value - dot(at.gradient, W), at.gradient.double(), W.double()
    problem.find_multipliers(at)
    S, K = problem.warm["prox"]["multipliers"], problem.K
    sums = K.sum(1) - K.diagonal()
    # A diagonal that was rounded below the sum of its row must not overstate the penalty.
    share = min((K.diagonal() / sums).min().item(), 1.0)
    K, S = (problem.alpha * share * M.triu(1) for M in (K, S))
    rest = (-G - (S + S.T) @ W) / (problem.alpha * share * sums.unsqueeze(1))
    dual = AtomicDualSDP() if method == "sdp" else AtomicNorm().dual
    total = 0.0
    for pairs in K.nonzero().split(max(1, 2**22 // W.shape[1])):
        k, s = (M[pairs[:, 0], pairs[:, 1]] for M in (K, S))
        Z = k[:, None, None] * rest[pairs] + s[:, None, None] * W[pairs.flip(1)]
        total += (dual(Z).square() / (2 * k)).sum().item()
    return offset - total
