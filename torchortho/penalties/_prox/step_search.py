"""Proxes and projections of a norm, as points on one path.

As the step grows, the prox x of a point z moves from z to 0. Its norm n falls, and the dual
norm d of z − x rises. The prox of t·½‖·‖² is where d = t·n, the prox of t‖·‖ is where d = t, and
the projection is where n is the radius. So a norm need only trace the path, by any parameter,
and a safeguarded secant method finds the point.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchortho._core.autograd import constant_vjp, first_order, tracked
from torchortho._core.numerics import certainly, finished
from torchortho.penalties._norm import Goal

_MAX_EVALUATIONS = 120


class Point(NamedTuple):
    """x, with log n and log(d/n) of shape ``(..., 1)``."""

    x: Tensor
    log_norm: Tensor
    log_step: Tensor


#: Maps a parameter of shape ``(..., 1)``, which ranges over the reals, to a point of the path.
Path = Callable[[Tensor], Point]


def step_at(s: Tensor) -> Tensor:
    """Return exp(s), kept small enough that the squares of a prox stay within range."""
    reach = -0.25 * math.log(torch.finfo(s.dtype).tiny)
    return s.clamp(-reach, reach).exp()


def follow(
    trace: Callable[[Tensor], Path], z: Tensor, amount: Tensor, goal: Goal, limit: Tensor | None
) -> Tensor:
    """Solve ``goal`` for vectors ``z`` on the path that ``trace(z)`` returns.

    ``limit`` is the dual norm of z for the goal ``"norm"`` and its norm for ``"ball"``: the amount
    at which the path ends. The derivative comes from the implicit function theorem.
    """
    z, amount = first_order(z), first_order(amount).unsqueeze(-1)
    end = torch.ones_like(amount) if limit is None else limit.detach().unsqueeze(-1)
    beyond = (z == 0).all(-1, keepdim=True) if limit is None else amount >= end
    unmoved, vanished = (beyond, amount == 0) if goal == "ball" else (amount == 0, beyond)
    trivial = unmoved | vanished
    # The product keeps a learnable amount in the graph, even when no item depends on it.
    settled = torch.where(unmoved, z, 0 * amount)
    # The derivative with respect to an amount of 0 is one-sided, so it is taken at √eps instead.
    onset = (amount == 0) & ~beyond if tracked(amount) else None
    if onset is not None:
        trivial, z = trivial & ~onset, torch.where(onset, z.detach(), z)
        amount = torch.where(onset, amount + torch.finfo(z.dtype).eps ** 0.5 * end, amount)
    if certainly(trivial):
        return settled
    # The settled items get a harmless problem, so that no NaN reaches a gradient.
    z, end = torch.where(trivial, 1.0, z), torch.where(trivial, 1.0, end).log()
    wanted = torch.where(trivial, 0.5, amount).log()
    direction = -1 if goal == "ball" else 1

    def measure(point: Point) -> Tensor:
        if goal == "ball":
            return point.log_norm
        return point.log_step if goal == "squared" else point.log_step + point.log_norm

    def straighten(value: Tensor) -> Tensor:
        # The logit of the amount's share of its limit is close to linear in the parameter.
        if limit is None:
            return value
        return direction * (value - end - (-(value - end).expm1()).clamp_min(0).log())

    path, level = trace(z.detach()), wanted.detach()

    def residual(s: Tensor) -> tuple[Tensor, Tensor]:
        value = measure(path(s))
        close = (value - level).abs() <= 8 * torch.finfo(z.dtype).eps * (1 + level.abs())
        return straighten(value) - straighten(level), close | trivial

    s = _root(residual, torch.where(trivial, 0.0, straighten(level).clamp(-40, 40)))
    if tracked(z, amount):
        slope = constant_vjp(lambda s: measure(path(s)), s, torch.ones_like(s))
        path = trace(z)
        miss = measure(path(s)) - wanted
        s = s - (miss - miss.detach()) / torch.where(direction * slope > 0, slope, torch.inf)
    x = path(s).x
    if onset is not None:
        x = torch.where(onset, settled + (x - x.detach()), x)
    return torch.where(trivial, settled, x)


def _root(residual: Callable[[Tensor], tuple[Tensor, Tensor]], s: Tensor) -> Tensor:
    """Find the zeros of increasing functions by the secant method, with Brent's (1973) safeguard.

    Within a bracket, a step that leaves it or is over half the one before last becomes a bisection.
    Until there is a bracket, a step is at most 4 times the last.
    """
    tolerance = 16 * torch.finfo(s.dtype).eps
    low, high = torch.full_like(s, -torch.inf), torch.full_like(s, torch.inf)
    last_move, earlier_move = torch.full_like(s, 2.0), high
    last_value = None
    done = torch.zeros_like(s, dtype=torch.bool)
    for _ in range(_MAX_EVALUATIONS):
        value, close = residual(s)
        low, high = torch.where(value < 0, s, low), torch.where(value < 0, high, s)
        done = done | close | (high - low <= tolerance * (1 + s.abs())) | (s.abs() > 1e15)
        if finished(done):
            break
        move = -value if last_value is None else -value * last_move / (value - last_value)
        reach = 4 * last_move.abs()
        bracketed = (high - low).isfinite()
        sound = (s + move > low) & (s + move < high)
        sound = sound & (move.abs() < torch.where(bracketed, earlier_move.abs() / 2, reach))
        fallback = torch.where(bracketed, (low + high) / 2 - s, -value.sign() * reach)
        done = done | ((move.abs() <= tolerance * (1 + s.abs())) & (value.abs() < tolerance**0.8))
        move = torch.where(done, 0.0, torch.where(sound, move, fallback))
        s, last_value, earlier_move, last_move = s + move, value, last_move, move
    return s
