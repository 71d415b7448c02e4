"""Warm-started paths over alpha."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.numerics import dot
from torchortho.losses._base import Datafit, Loss
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of
from torchortho.solvers._lower_bounds import by_newton
from torchortho.solvers._problem import Problem, length
from torchortho.solvers._scales import levels
from torchortho.solvers._solution import Solution
from torchortho.solvers._solve import Start, check_terms, solve, starting_weight
from torchortho.solvers._sums import soft_part


@torch.inference_mode(False)
@torch.no_grad()
def ranges(loss: Datafit, penalty: Penalty) -> list[tuple[float, float]]:
    """Return the largest and least useful alpha, for each size of column from the largest down."""
    if traits_of(penalty).is_constraint:
        raise ValueError(f"{penalty!r} is a constraint, which no alpha changes; call solve once.")
    penalty, weight = soft_part(penalty), 1.0
    if len(parts := traits_of(penalty).parts) == 1 and parts[0][0]:
        weight, penalty = parts[0]
    problem = Problem(loss, penalty, 1.0, None, starting_weight(loss, penalty, None))
    at, conjugate = problem.origin, problem.conjugate
    if conjugate is not None and conjugate.free_mean:
        at = by_newton(problem, at, conjugate.free_part)
        G = at.gradient - conjugate.free_part(at.gradient)
        significant = length(G) > 1e-10 * length(problem.origin.gradient)
        at = at._replace(gradient=G * significant)
    curvature, G = problem.curvature(at), at.gradient
    if conjugate is not None and conjugate.dual and conjugate.unsquared:
        top, span = conjugate.dual(G).max().item(), 1e-3
    else:
        # At alpha = balance, the best gradient step costs as much penalty as it saves loss.
        cost = problem.penalise(G / curvature)
        balance = dot(G, G) / (2 * curvature * cost) if cost > 0 else curvature
        top, span = 10 * balance, 1e-4 if loss.smooth else 1e-5
    shares = levels(problem.scales)
    if loss.factored and len(shares) == 1:
        # Correlated features put the useful strengths far below the strongest direction's.
        sigma = loss.spectrum.sigma
        if sigma.any():
            span *= min(1.0, 10 * sigma[sigma > 0].median().item() ** 2 / curvature)
    top = top if 0 < top < np.inf else 1.0
    tops = [top, *(top * share ** (problem.reach.degree or 2) for share in shares[1:])]
    return [(top / weight, top / weight * max(span, 1e-10)) for top in tops]


def alpha_grid(
    loss: Loss, penalty: Penalty, count: int = 20, *, ratio: float | None = None
) -> list[float]:
    """Return ``count`` strengths that suit the data's scale, falling geometrically.

    For a norm the first is the least alpha that gives W = 0. A squared penalty never gives 0, so it
    starts where about a tenth of the fit is left.

    ``loss`` comes from ``torchortho.losses``, and ``penalty`` is not a constraint. ``ratio`` is the
    last strength over the first. By default it is 1e-3 for a norm and 1e-4 otherwise, or less for
    the hinge and for an ill-conditioned design.
    """
    if not isinstance(loss, (Loss, Datafit)):
        raise TypeError(f"loss must come from torchortho.losses, such as Custom, but got {loss!r}.")
    datafit, count = check_terms(loss, penalty, None), checks.integer("count", count)
    if ratio is not None and checks.number("ratio", ratio, strict=True) >= 1:
        raise ValueError(f"ratio must be below 1; got {ratio}.")
    found = ranges(datafit, penalty)
    top, bottom = found[0][0], found[-1][1]
    return np.geomspace(top, bottom if ratio is None else top * ratio, count).tolist()


def path(
    loss: Loss | Callable[[Tensor], Tensor],
    penalty: Penalty,
    alphas: Iterable[float] | None = None,
    *,
    init: Start = None,
    **options: Any,
) -> list[Solution]:
    """Solve at each of ``alphas``, from the largest down, starting each from the one before.

    The result is a ``Solution`` for each alpha, in the order of ``alphas``, which by default are
    those of ``alpha_grid``. ``loss``, ``penalty`` and the other ``options`` are as for ``solve``,
    and ``init`` is the start for the largest alpha.

    >>> from torchortho import TraceNorm, losses
    >>> loss = losses.LeastSquares(torch.eye(2), torch.tensor([[3.0, 0.0], [0.0, 1.0]]))
    >>> fits = path(loss, TraceNorm(), [0.1, 1.0, 2.0])
    >>> [int(torch.linalg.matrix_rank(fit.weight)) for fit in fits]
    [2, 1, 0]
    """
    datafit: Any = check_terms(loss, penalty, init)
    given = alpha_grid(datafit, penalty) if alphas is None else checks.native(alphas)
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"alphas must be a sequence of numbers; got {alphas!r}. See alpha_grid.")
    strengths = [checks.number("Each of alphas", alpha) for alpha in given]
    if not strengths:
        raise ValueError("alphas is empty; give at least one strength, or None for a default grid.")
    solutions = {}
    for alpha in sorted(set(strengths), reverse=True):
        init = solutions[alpha] = solve(datafit, penalty, alpha, init=init, **options)
    return [solutions[alpha] for alpha in strengths]
