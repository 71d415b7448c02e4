"""Accelerated proximal gradient."""

import math

from torch import Tensor

from torchortho._core.numerics import dot
from torchortho.solvers._problem import Problem, Tangent, length
from torchortho.solvers._stopping import Run


def _step(
    problem: Problem, at: Tangent, curvature: float, rough: bool
) -> tuple[Tensor, float, float]:
    """Return a proximal gradient step, its loss, and the curvature that made it safe."""
    metric = 1.0 if problem.metric is None else problem.metric
    for _ in range(100):
        Z = at.point.sub(at.gradient / metric, alpha=1 / curvature)
        W = problem.scaled_prox(Z, 1 / curvature, at.point, rough=rough)
        value, move = problem.loss.value(W), W - at.point
        square = dot(move, metric * move)
        allowed = curvature / 2 * square
        bend = value - at.value - dot(at.gradient, move)
        if allowed < abs(bend) < 100 * problem.eps * max(abs(value), problem.scale):
            # The difference of values is lost in rounding, but that of gradients is not.
            bend = dot(problem.tangent(W).gradient - at.gradient, move) / 2
        if bend <= allowed or square <= (8 * problem.eps) ** 2 * dot(W, metric * W):
            break
        curvature *= 2
    return W, value, curvature


def fista(problem: Problem, run: Run, W: Tensor) -> None:
    """FISTA with backtracking. Momentum restarts when it points uphill.

    In a non-convex problem it also restarts, and the step is dropped, if the objective rises.
    """
    at = problem.tangent(W)
    curvature = problem.warm.get("curvature") or problem.curvature(at, problem.metric)
    metric = 1.0 if problem.metric is None else problem.metric
    monotone = not (problem.convex and problem.loss.convex)
    t, current = 1.0, math.inf
    for _ in run:
        new, value, used = _step(problem, at, curvature, not (monotone or run.due))
        objective = value + problem.penalise(new) if monotone or run.due else math.nan
        rose = monotone and t > 1 and not objective <= current + 8 * problem.eps * problem.scale
        if run.due and rose:
            run.check(W, at, objective=current)
        elif run.due:
            slope = used * metric * (at.point - new)
            if problem.metric is None or problem.radius is None:
                run.check(new, at, slope, objective)
            else:
                run.check(problem.feasible(new), at, slope)
        curvature = 0.9 * used if length(new - at.point) else used
        if problem.splitting and monotone:
            curvature = max(curvature, problem.splitting.least_curvature())
        if rose:
            at, t = problem.tangent(W), 1.0
            continue
        before = 1.0 if dot(at.point - new, metric * (new - W)) > 0 else t
        t = (1 + math.sqrt(1 + 4 * before**2)) / 2
        at, W, current = problem.tangent(new.lerp(W, (1 - before) / t)), new, objective
        if not math.isfinite(at.value):  # Momentum has left the loss's domain.
            at, t = problem.tangent(W), 1.0
    problem.warm["curvature"] = curvature
