"""Sums of penalties for the solvers: a prox from those of the parts, and a lower bound."""

import math
from typing import Any

import torch
from torch import Tensor

from torchortho.losses._base import Datafit
from torchortho.penalties._base import Penalty, value_and_subgradient
from torchortho.penalties._conjugates import Conjugate
from torchortho.penalties._settle import settle
from torchortho.penalties._sum import Sum
from torchortho.penalties._traits import parts_of, traits_of

Parts = list[tuple[float, Penalty]]

_MAX_SWEEPS = 50
#: A non-convex prox jumps to another point once step·U is much over this share of the weight.
_SAFE_MOVE = 0.3


def _sum_of(parts: Parts) -> Sum:
    return Sum([part for _, part in parts], [weight for weight, _ in parts])


def soft_part(penalty: Penalty) -> Penalty:
    """Return a sum without its constraints, which is the part that alpha scales."""
    parts = [(c, part) for c, part in traits_of(penalty).parts if not traits_of(part).is_constraint]
    return _sum_of(parts) if parts else penalty


def simplified(loss: Datafit, penalty: Penalty, alpha: float) -> tuple[Datafit, Penalty, float]:
    """Return the same problem without the idle parts of a sum, and with a prox for each part left.

    The parts that have no prox join the loss, unless none has one.
    """
    parts = [(c, P) for c, P in traits_of(penalty).parts if c * alpha or traits_of(P).is_constraint]
    if not parts:
        return loss, parts_of(penalty)[0][1], 0.0 if traits_of(penalty).parts else alpha
    smooth = [(c * alpha, part) for c, part in parts if not traits_of(part).has("prox")]
    if 0 < len(smooth) < len(parts):
        loss = _WithPenalty(loss, _sum_of(smooth))
        parts = [(c, part) for c, part in parts if traits_of(part).has("prox")]
    alpha = alpha or 1.0  # Only constraints are left, and any strength suits those.
    return (loss, _sum_of(parts), alpha) if parts[1:] else (loss, parts[0][1], alpha * parts[0][0])


class _WithPenalty(Datafit):
    """A loss plus a penalty that is used by its gradient."""

    def __init__(self, loss: Datafit, penalty: Penalty) -> None:
        self.loss, self.penalty = loss, penalty
        self.shape, self.dtype, self.device = loss.shape, loss.dtype, loss.device
        self.working_dtype, self.smooth, self.least = loss.working_dtype, loss.smooth, loss.least
        self.scales, self.blur, self.variation = loss.scales, loss.blur, loss.variation
        self.convex = loss.convex and penalty.is_convex(loss.shape[-2:][0])

    def __call__(self, W: Tensor) -> Tensor:
        return self.loss.value(W) + self.penalty(W)

    def value_and_gradient(self, W: Tensor) -> tuple[float, Tensor]:
        own, added = self.loss.value_and_gradient(W), value_and_subgradient(self.penalty, W)
        return own[0] + added[0].item(), own[1] + added[1]

    def as_returned(self, W: Tensor) -> tuple[float, Tensor | None, float]:
        value, intercept, doubt = self.loss.as_returned(W)
        return value + self.penalty(W).item(), intercept, doubt


class _Part:
    """One part of a sum at its full strength, with the point that its last prox left."""

    def __init__(self, penalty: Penalty, alpha: float, start: Tensor) -> None:
        self.penalty, self.alpha, self.point = penalty, alpha, start
        self.traits = traits = traits_of(penalty)
        self.conjugate: Any = traits.conjugate and traits.conjugate(alpha, None, start)


class Splitting(Conjugate):
    """The prox of a sum by Dykstra's method: each part in turn corrects its own subgradient U.

    At the optimum the U add up to minus the loss's gradient. So they also say how to share that
    gradient between the parts' conjugates, which gives the lower bound.

    Attributes:
        taker: The part that takes on what the others leave of the gradient; None if there is no
            lower bound.
        disagreement: What the last prox's parts still differ by, in the objective's units.
    """

    free = False

    def __init__(self, penalty: Penalty, alpha: float, start: Tensor, warm: dict[str, Any]) -> None:
        parts = [_Part(part, alpha * weight, start) for weight, part in parts_of(penalty)]
        # The constraints go last, since only the last prox of a sweep is exact.
        self.parts = sorted(parts, key=lambda part: part.traits.is_constraint)
        self.constraints = [part.penalty for part in parts if part.traits.is_constraint]
        self.taker: _Part | None = None
        if all(part.conjugate for part in parts):
            able = [x for x in self.parts if not (x.conjugate.free or x.conjugate.one_sided)]
            self.taker = min(able, key=lambda part: part.conjugate.unsquared, default=None)
            self.unsquared = any(part.conjugate.unsquared for part in parts)
        self.warm, self.last, self.disagreement = warm, start, math.inf
        self.size = self.longest = 0.0  # the norms of the largest result, and of the longest U

    def _states(self) -> dict[_Part, dict[str, Any]]:
        """Return each part's U and its own prox's warm start, which a later solve can take over."""
        if len(self.warm.get("parts", ())) != len(self.parts):
            zeros = torch.zeros_like(self.last)
            self.warm["parts"] = {i: {"U": zeros, "prox": {}} for i in range(len(self.parts))}
        return dict(zip(self.parts, self.warm["parts"].values(), strict=True))

    def prox(self, Z: Tensor, step: float, rough: bool) -> Tensor:
        """Sweep until the parts differ by far less than the result moved since the last call."""
        states, norm = self._states(), torch.linalg.vector_norm
        X = Z - step * sum(state["U"] for state in states.values())
        for _ in range(_MAX_SWEEPS):
            for part, state in states.items():
                V = X + step * state["U"]
                X = part.point = part.traits.prox(V, step * part.alpha, state["prox"])
                state["U"] = (V - X) / step
            apart = sum(norm(part.point - X).item() for part in self.parts)
            if apart <= 0.1 * norm(X - self.last) + 64 * torch.finfo(X.dtype).eps * norm(X):
                break
        self.last, self.size = X, max(self.size, norm(X).item())
        self.longest = max(state["U"].norm().item() for state in states.values())
        self.disagreement = apart * self.longest
        return X if rough or len(self.constraints) < 2 else settle(X, self.constraints).rows

    def least_curvature(self) -> float:
        """Return the inverse of the longest step at which the sweeps converge, if not convex."""
        return self.longest / (_SAFE_MOVE * self.size) if self.size else 0.0

    def with_structure(self, W: Tensor) -> Tensor:
        """Return W with the zeros and the rank that each penalty's last prox left, if it can be."""
        kept = [(part.penalty, part.point) for part in self.parts if not part.traits.is_constraint]
        return settle(W, self.constraints, kept).rows

    def floor(self, G: Tensor, mu: float, W: Tensor, S: Tensor | None) -> tuple[float, float]:
        states, shares, floors = self._states(), {}, []
        for part, state in states.items():
            U = state["U"].double()
            shares[part] = (part.conjugate.free_part(U) if part.conjugate.free else 0) - U
        rest = G - sum(shares.values())
        for part, share in shares.items():
            S = states[part]["prox"].get("multipliers")
            floors.append(part.conjugate.floor(share + rest * (part is self.taker), 0.0, W, S))
        # A part's bound is concave in the multiple of its share, and at least 0 for no share.
        least = min(multiple for multiple, _ in floors)
        return least, sum(bound * least / multiple for multiple, bound in floors) if least else 0.0
