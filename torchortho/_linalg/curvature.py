"""The second derivative of a function of singular values, by divided differences.

Let W = U diag(σ) Vᵀ move by Δ, write M = Uᵀ Δ V, and let f have the gradient g at σ. To second
order, f(σ(W + Δ)) is f(σ + diag M) plus half of

    Σ_{i≠j} (gᵢ − gⱼ)/(σᵢ − σⱼ)·sym(M)ᵢⱼ² + (gᵢ + gⱼ)/(σᵢ + σⱼ)·skew(M)ᵢⱼ² + Σᵢ gᵢ/σᵢ·(rest)ᵢ,

where the rest is the squared part of uᵢᵀΔ and of Δvᵢ outside the spans of V and U. The singular
values themselves have no second derivative at a tie, but these quotients have limits.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchortho._core.autograd import constant_vjp, second_order_only, vjp
from torchortho._core.numerics import nonzero

#: Singular values closer than this share of their size count as tied in a divided difference.
TIE = 1e-8

#: Maps a batch of vectors to one value each, and ignores the order and the signs of the entries.
Symmetric = Callable[[Tensor], Tensor]

UNDER_COMPILE = (
    "Under torch.compile a penalty on singular values has its gradient only. Take second and "
    "forward-mode derivatives outside the compiled function."
)


def unless_compiling(f: Symmetric) -> Symmetric | None:
    """Return ``f``, or None where it could not be passed to an entry point."""
    return None if torch.compiler.is_dynamo_compiling() else f


class Change(NamedTuple):
    """A change Δ that is zero, and carries a derivative, seen from the singular vectors.

    The vectors of singular values that count as zero are zero themselves.
    """

    #: Uᵀ Δ V.
    inside: Tensor
    #: ‖uᵢᵀ Δ‖² + ‖Δ vᵢ‖² for each i, and ‖Δ‖².
    squares: Tensor
    total: Tensor


def expansion(f: Symmetric, sigma: Tensor, change: Change) -> tuple[Tensor, Tensor]:
    """Return s and z such that f(s) + z has the first two derivatives of f(σ(W + Δ)).

    ``sigma`` descends, and is exactly 0 where it counts as zero.
    """

    def gradient(s: Tensor) -> Tensor:
        return vjp(lambda s: [f(s)], [s], [torch.ones_like(s[..., 0])])[0]

    M, live = change.inside, sigma != 0
    tie = TIE * sigma.unsqueeze(-1).minimum(sigma.unsqueeze(-2))
    symmetric, skew, outside = divided_differences(gradient, sigma, tie, live)
    # Directions outside both spans curve as f does along a singular value of zero.
    flat = torch.where(live[..., -1], 0.0, outside[..., -1, 0])
    inside = M.square()
    rest = change.squares - inside.sum(-1) - inside.sum(-2)
    pairs = (symmetric * (M + M.mT).square() + skew * (M - M.mT).square()) / 4
    curved = (
        pairs.sum((-2, -1))
        + ((outside[..., 0] - flat.unsqueeze(-1)) * rest).sum(-1)
        + flat * (change.total - inside.sum((-2, -1)))
    )
    return sigma + M.diagonal(0, -2, -1), curved / 2 + second_order_only(M).sum((-2, -1))


def divided_differences(
    function: Callable[[Tensor], Tensor], sigma: Tensor, tie: Tensor, live: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (fᵢ − fⱼ)/(σᵢ − σⱼ) and (fᵢ + fⱼ)/(σᵢ + σⱼ) off the diagonal, and fᵢ/σᵢ.

    Where a denominator is within ``tie`` of 0, the symmetries of f make its Jacobian J so regular
    that the same quotient of J u over u is the limit, for any u with distinct positive entries.
    f is taken as 0 where ``live`` is false, and so is a slope there that is not finite.
    """
    count = sigma.shape[-1]
    probe = torch.linspace(1, 2, count, dtype=sigma.dtype, device=sigma.device).expand_as(sigma)
    values, response = function(sigma).detach(), constant_vjp(function, sigma, probe)
    if live is not None:
        values, response = values.where(live, 0.0), response.where(live | response.isfinite(), 0.0)

    def quotient(sign: int) -> Tensor:
        def combine(x: Tensor) -> Tensor:
            return x.unsqueeze(-1) + sign * x.unsqueeze(-2) if sign else x.unsqueeze(-1)

        limit = combine(response) / nonzero(combine(probe))
        tied = combine(sigma).abs() <= (tie if sign else tie.diagonal(0, -2, -1).unsqueeze(-1))
        return torch.where(tied, limit, combine(values) / combine(sigma))

    off_diagonal = 1 - torch.eye(count, dtype=sigma.dtype, device=sigma.device)
    return quotient(-1) * off_diagonal, quotient(1) * off_diagonal, quotient(0)
