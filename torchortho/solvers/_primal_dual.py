"""A primal-dual method for the hierarchical hinge."""

import math
from typing import cast

import torch
from torch import Tensor

from torchortho._core.numerics import dot
from torchortho.losses._hinge import Hinge
from torchortho.solvers._problem import Problem, Tangent, length
from torchortho.solvers._stopping import Run


def _capped_simplex(Z: Tensor) -> Tensor:
    """Project each row onto the non-negative vectors that sum to at most 1."""
    sums = Z.sort(1, descending=True).values.cumsum_(1).sub_(1)
    level = sums.div_(torch.arange(1, Z.shape[1] + 1, device=Z.device)).amax(1, keepdim=True)
    return (Z - level.relu_()).relu_()


def primal_dual(problem: Problem, run: Run, W: Tensor) -> None:
    """Chambolle–Pock steps with reflection, a Halpern anchor and restarts (Lu and Yang, 2024).

    Each example's hinge is the best mixture of its contests. Any such shares give a linear
    function below the loss, and so a lower bound.
    """
    loss = cast(Hinge, problem.loss)
    n, thresholds = loss.n, loss.thresholds
    shares = problem.warm.get("shares")
    if shares is None or shares.shape != thresholds.shape:
        shares = torch.zeros_like(thresholds)
    shares = shares.to(thresholds) * thresholds
    # The primal step. The dual one follows, since their product is at most 1/gain.
    step = problem.warm.get("step", 1 / loss.gain)
    anchor, count, first, last = (W, shares), 0, math.inf, math.inf
    for age in run:
        dual_step = 1 / (step * loss.gain)
        slope = loss.slope(shares)
        new = problem.prox(W.sub(slope, alpha=step), step, rough=not run.due)
        reflected = W.lerp(new, 2.0)
        violations = thresholds - loss.margins(reflected)
        new_shares = _capped_simplex(shares.add(violations, alpha=dual_step))
        moved = length(new - W)
        size = math.sqrt(moved**2 / step + length(new_shares - shares) ** 2 / (n * dual_step))
        if run.due:
            slope, value = loss.slope(new_shares), loss.value(new)
            below = new_shares.sum().item() / n + dot(slope, new)
            residual = moved / step * max(length(new), length(W)) + (value - below)
            residual += size * math.sqrt(1 / dual_step) if age == 1 else 0.0
            run.check(new, Tangent(new, below, slope), residual, value + problem.penalise(new))
        first = size if count == 0 else first
        count += 1
        if size <= 0.2 * first or 0.8 * first >= size > last or count >= 0.36 * age:
            # Restart, and move the ratio of the two steps towards that of the distances covered.
            primal, dual = length(new - anchor[0]), length(new_shares - anchor[1]) / math.sqrt(n)
            if primal > 0 and dual > 0:
                balanced = primal / dual / math.sqrt(loss.gain)
                step *= min(max(balanced / step, 1e-2), 1e2) ** 0.5
            W, shares = anchor = new, new_shares
            count = 0
        else:
            W = reflected.lerp_(anchor[0], 1 / (count + 1))
            shares = shares.lerp(new_shares, 2.0).lerp_(anchor[1], 1 / (count + 1))
        last = size
    problem.warm.update(shares=new_shares, step=step)
