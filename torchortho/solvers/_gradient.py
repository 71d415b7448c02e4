"""The methods that need no prox: the papers' own, through ``torchortho.optim``, and L-BFGS."""

import math
from typing import Any

import torch
from torch import Tensor

from torchortho import optim
from torchortho._core.numerics import dot
from torchortho.solvers._lower_bounds import newton_step
from torchortho.solvers._problem import Problem, Tangent, length
from torchortho.solvers._stopping import Run


def _default_rate(problem: Problem, metric: Tensor | float = 1.0) -> float:
    """Return the reciprocal of the objective's curvature, as one gradient step finds it."""
    at, root = problem.origin, metric**0.5
    curvature = problem.curvature(at, metric)
    W = at.point - at.gradient / (curvature * root**2)
    added = length(problem.penalty_tangent(W)[1] / root) / (length(W * root) or 1.0)
    return 1 / (curvature + added)


def subgradient(kind: Any, problem: Problem, run: Run, W: Tensor, lr: float | None = None) -> None:
    """Step by ``optim.Subgradient`` or ``optim.ProjectedSubgradient``."""
    W, lr = W.clone(), lr or _default_rate(problem)
    optimizer = kind([W], lr, penalty=problem.penalty, alpha=problem.alpha)
    for _ in run:
        at = problem.tangent(W)
        if run.due:
            run.check(W, at, objective=at.value + problem.penalise(W), proximal=False)
        W.grad = at.gradient
        optimizer.step()


def rda(problem: Problem, run: Run, W: Tensor) -> None:
    W = W.clone()
    optimizer = optim.RDA([W], penalty=problem.penalty, alpha=problem.alpha)
    worst = 0.0  # The bound averages terms of this size, and inherits their rounding errors.
    for _ in run:
        at = problem.tangent(W.clone())
        W.grad = at.gradient
        optimizer.step(loss=at.value)
        worst = max(worst, at.value + length(at.gradient) * length(at.point))
        if run.due:
            bound = optimizer.lower_bound() if problem.loss.convex else None
            if bound is not None and math.isfinite(bound):
                run.lower = max(run.lower, bound - 16 * problem.eps * worst)
            run.check(at.point, at, objective=at.value + problem.penalise(at.point), proximal=False)


def frank_wolfe(problem: Problem, run: Run, W: Tensor) -> None:
    assert problem.radius is not None
    W = W.clone()
    optimizer = optim.FrankWolfe([W], norm=problem.penalty, radius=problem.radius)

    def line_search(directions: list[Tensor]) -> float:
        """Find where the slope along the segment vanishes, by a few secant steps."""
        D = directions[0]
        start, fraction = dot(at.gradient, D), 1.0
        if not start < 0:
            return 0.0
        for _ in range(20):
            slope = dot(problem.tangent(at.point + fraction * D).gradient, D)
            if slope <= -0.1 * start:
                return fraction
            fraction *= start / (start - slope) if math.isfinite(slope) else 0.5
        return 0.0

    for _ in run:
        at = problem.tangent(W.clone())
        W.grad = at.gradient
        optimizer.step(line_search=line_search if problem.loss.smooth else None)
        if run.due:
            gap = optimizer.gap() or 0.0
            lower = at.value - gap if problem.loss.convex else -math.inf
            run.report(at.point, at.value, lower, gap)


def _whole(problem: Problem, W: Tensor) -> tuple[Tangent, float, Tensor]:
    """Return the loss's tangent at W, and the whole objective's value and gradient."""
    at, (value, gradient) = problem.tangent(W), problem.penalty_tangent(W)
    return at, at.value + value, at.gradient + gradient


def _polished(problem: Problem, W: Tensor, tol: float) -> tuple[Tangent, float, Tensor]:
    """Take Newton steps from a minimum of the values, by finite differences of the gradient."""
    at, objective, G = _whole(problem, W)
    size, root = math.sqrt(problem.scale), math.sqrt(problem.eps)

    def hessian(V: Tensor) -> Tensor:
        step = root * size / (length(problem.scales * V) or 1.0)
        return (_whole(problem, at.point + step * V)[2] - G) / step

    for _ in range(3):
        if problem.unsettled(at.point, G, tol) <= tol * abs(objective):
            break
        move = newton_step(problem, hessian, G, Tensor.clone, root**0.5)
        trial = _whole(problem, at.point + move)
        if not trial[1] <= objective + 8 * problem.eps * problem.scale:
            break
        at, objective, G = trial
    return at, objective, G


def lbfgs(problem: Problem, run: Run, W: Tensor) -> None:
    """L-BFGS on the whole objective, rescaled because torch's version has absolute thresholds."""
    rate, root = _default_rate(problem, problem.metric), problem.metric**0.5
    size = max(length(W * root), rate * length(problem.origin.gradient / root)) or 1.0
    unit = size / root
    x = W / unit
    # torch skips any update whose y·s is below 1e-10. This factor lifts the real ones above that.
    gain = 1e12 * rate / size**2
    latest = _whole(problem, unit * x)  # torch asks for the same point more than once.

    def closure() -> float:
        nonlocal latest
        if not torch.equal(latest[0].point, unit * x):
            latest = _whole(problem, unit * x)
        x.grad = gain * unit * latest[2]
        return gain * latest[1]

    never_stop: dict[str, Any] = {"tolerance_grad": 0, "tolerance_change": 0}
    optimizer = torch.optim.LBFGS(
        [x], max_iter=1, max_eval=40, history_size=20, line_search_fn="strong_wolfe", **never_stop
    )
    least, stale = math.inf, 0
    for _ in run:
        closure()
        at, objective, gradient = latest
        least, stale = (objective, 0) if objective < least else (least, stale + 1)
        if run.due or stale > 10:
            gain_left = rate * length(gradient / root) ** 2
            # Values stop falling when the gradient has half its digits; Newton steps find the rest.
            if stale > 10 and gain_left <= 64 * problem.eps * problem.scale:
                at, objective, gradient = _polished(problem, at.point, run.tol)
            run.check(at.point, at, gradient, objective, proximal=False, excess=gain_left)
        if stale > 10:
            break
        optimizer.step(closure)
