"""Proximal gradient methods: FISTA for a smooth loss, and a primal-dual one for the hinge."""

import functools
import math
from typing import cast

import torch
from torch import Tensor

from torchortho._core.numerics import dot
from torchortho.losses._hinge import Hinge
from torchortho.solvers._lower_bounds import newton_step
from torchortho.solvers._problem import LinearMap, Problem, Tangent, length
from torchortho.solvers._stopping import Run


def _step(
    problem: Problem, at: Tangent, curvature: float, rough: bool
) -> tuple[Tensor, float, float]:
    """Return a proximal gradient step, its loss, and the curvature that made it safe."""
    metric = problem.metric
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
    at, metric = problem.tangent(W), problem.metric
    curvature = problem.warm.get("curvature") or problem.curvature(at, metric)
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
            if problem.preconditioned and problem.radius is not None:
                run.check(problem.feasible(new), at, slope)
            else:
                run.check(new, at, slope, objective)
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


def _capped_simplex(Z: Tensor) -> Tensor:
    """Project each row onto the non-negative vectors that sum to at most 1."""
    sums = Z.sort(1, descending=True).values.cumsum_(1).sub_(1)
    level = sums.div_(torch.arange(1, Z.shape[1] + 1, device=Z.device)).amax(1, keepdim=True)
    return (Z - level.relu_()).relu_()


def _tangent(loss: Hinge, point: Tensor, shares: Tensor) -> Tangent:
    slope = loss.slope(shares)
    return Tangent(point, (loss.weights * shares).sum().item() + dot(slope, point), slope)


def _corrected(shares: Tensor, problem: Problem, at: Tangent, free: LinearMap) -> Tangent:
    """Change the shares, as a softmax of the margins would, to leave no slope along ``free``."""
    loss = cast(Hinge, problem.loss)

    def change(V: Tensor) -> Tensor:
        margins = loss.margins(V)
        return shares * ((shares * margins).sum(1, keepdim=True) - margins)

    move = newton_step(problem, lambda V: loss.slope(change(V)), at.gradient, free)
    return _tangent(loss, at.point, _capped_simplex(shares + change(move)))


def primal_dual(problem: Problem, run: Run, W: Tensor) -> None:
    """Chambolle–Pock steps with reflection, a Halpern anchor and restarts (Lu and Yang, 2024).

    An example's hinge is the largest mixture of its violated margins, and the mixture's ``shares``
    are the dual variables. Any shares give a linear function below the loss, and so a lower bound.
    """
    loss = cast(Hinge, problem.loss)
    weights, thresholds, metric = loss.weights, loss.thresholds, problem.metric
    gain = loss.gain_in(metric) if problem.preconditioned else loss.gain
    shares = problem.warm.get("shares")
    if shares is None or shares.shape != thresholds.shape:
        shares = torch.zeros_like(thresholds)
    shares = shares.to(thresholds) * thresholds
    # The primal step. The dual one follows, since their product is at most 1/gain.
    step = problem.warm.get("step", 1 / gain)
    anchor, count, first, last = (W, shares), 0, math.inf, math.inf
    least = problem.objective(W)

    def distances(move: Tensor, change: Tensor) -> tuple[float, float]:
        return math.sqrt(dot(move, metric * move)), math.sqrt(dot(change, weights * change))

    for age in run:
        dual_step = 1 / (step * gain)
        slope = loss.slope(shares)
        new = problem.scaled_prox(W.sub(slope / metric, alpha=step), step, W, rough=not run.due)
        reflected = W.lerp(new, 2.0)
        violations = thresholds - loss.margins(reflected)
        new_shares = _capped_simplex(shares.add(violations, alpha=dual_step))
        primal, dual = distances(new - W, new_shares - shares)
        size = math.sqrt(primal**2 / step + dual**2 / dual_step)
        if run.due:
            point = problem.feasible(new) if problem.preconditioned else new
            at, value = _tangent(loss, point, new_shares), loss.value(point)
            excess = value - at.value + (size / math.sqrt(dual_step) if age == 1 else 0.0)
            objective, slope = value + problem.penalise(point), metric * (W - new) / step
            correct = functools.partial(_corrected, new_shares)
            run.check(point, at, slope, objective, correct=correct, excess=excess)
        first = size if count == 0 else first
        count += 1
        if size <= 0.2 * first or 0.8 * first >= size > last or count >= 0.36 * age:
            # Restart, and move the ratio of the two steps towards that of the distances covered.
            primal, dual = distances(new - anchor[0], new_shares - anchor[1])
            balanced = primal / dual / math.sqrt(gain) if primal > 0 and dual > 0 else step
            # A step that is too long covers more distance, and so would grow without end. It shows
            # in an objective far above the least so far, and is then at least halved.
            reached = problem.objective(new)
            most = 0.25 if reached > 2 * least else 1e2
            step *= min(max(balanced / step, 1e-2), most) ** 0.5
            least = min(least, reached)
            W, shares = anchor = new, new_shares
            count = 0
        else:
            W = reflected.lerp_(anchor[0], 1 / (count + 1))
            shares = shares.lerp(new_shares, 2.0).lerp_(anchor[1], 1 / (count + 1))
        last = size
    problem.warm.update(shares=new_shares, step=step)
