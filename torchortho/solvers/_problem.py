"""A loss and a penalty together: the objective, its operators and its lower bounds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchortho._core.numerics import dot, value_and_gradient
from torchortho.losses._base import Datafit
from torchortho.penalties._base import Penalty
from torchortho.penalties._conjugates import Conjugate
from torchortho.penalties._prox.orthogonality import orthogonality_prox
from torchortho.penalties._traits import traits_of
from torchortho.solvers._small_spectra import SmallSpectra


def length(W: Tensor) -> float:
    return torch.linalg.vector_norm(W).item()


class Tangent(NamedTuple):
    """The loss's value and gradient at a point."""

    point: Tensor
    value: float
    gradient: Tensor


class Problem:
    """Minimise loss + alpha·penalty; or, given a radius, the loss over the penalty's ball.

    Attributes:
        scale: The size of the objective's terms, which sets the size of its rounding errors.
        drifting: Whether ``scale`` is an estimate that a run must renew, for want of the loss at 0.
        warm: Whatever is worth carrying to a neighbouring problem.
        K: The coupling in float64, if the penalty is ½ Σ K_ij |wᵢ·wⱼ| of one matrix.
        provable: Whether the gap is certain to close, so that a run should wait for it.
    """

    def __init__(
        self, loss: Datafit, penalty: Penalty, alpha: float, radius: float | None, start: Tensor
    ) -> None:
        self.loss, self.penalty, self.alpha, self.radius = loss, penalty, alpha, radius
        self.traits = traits_of(penalty)
        self.unpenalised = alpha == 0 and radius is None
        self.warm: dict[str, Any] = {"prox": {}}
        self._last: Tensor | None = None
        loss.reset()
        # A user's function may be undefined at 0.
        self.origin = self.tangent(torch.zeros_like(start) if loss.least == 0 else start)
        self.scale, self.eps = abs(self.origin.value), torch.finfo(start.dtype).eps
        self.drifting = bool(self.origin.point.any())
        traits, conjugate = self.traits, Conjugate() if self.unpenalised else None
        if conjugate is None and traits.conjugate is not None:
            conjugate = traits.conjugate(alpha, radius, start)
        is_norm = conjugate is not None and conjugate.dual is not None
        rows = start.shape[-2 if start.ndim > 1 else 0]
        self.convex = self.unpenalised or is_norm or traits.is_convex(rows)
        self.K: Any = None
        if traits.coupling and traits.pairs == "products" and start.ndim == 2:
            self.K = traits.coupling(start.double())
        self._ridge = self.K is not None and not self.K.triu(1).any()
        #: Quicker forms of the penalty's operators, if it has any.
        self._small = SmallSpectra.of(traits, start)
        self.conjugate = conjugate if loss.convex else None
        self.provable = self.conjugate is not None and self.convex
        if conjugate is not None:
            conjugate.dual = self._small.dual if is_norm and self._small else conjugate.dual
            # A plain norm's bound scales the tangent down, which needs a floor under the loss.
            self.provable &= not conjugate.plain or loss.least > -math.inf
        if self.provable and conjugate is not None and conjugate.free:
            self.provable = self._settled(self.origin) or loss.hessian(start) is not None

    def tangent(self, W: Tensor) -> Tangent:
        return Tangent(W, *self.loss.evaluate(W))

    def rescale(self, W: Tensor) -> None:
        """Estimate the loss at 0 by a parabola along W, and take that as the scale."""
        value = self.loss.value(W)
        rise = 4 * abs(self.loss.value(W / 2) - value)
        self.scale = max(abs(value), rise if math.isfinite(rise) else 0.0)

    def penalise(self, W: Tensor) -> float:
        """Return alpha·penalty(W)."""
        if self.traits.soft_penalty:  # A constraint holds to the rounding of the data's dtype.
            W = W.to(self.loss.dtype)
        return self.alpha * float((self._small or self.penalty)(W)) if self.alpha else 0.0

    def penalty_tangent(self, W: Tensor) -> tuple[float, Tensor]:
        """Return alpha·penalty(W) and a subgradient of it."""
        value, gradient = value_and_gradient(self.penalty, W) if self.alpha else (0.0, None)
        return self.alpha * value, torch.zeros_like(
            W
        ) if gradient is None else self.alpha * gradient

    def objective(self, W: Tensor) -> float:
        return self.loss.value(W) + self.penalise(W)

    def prox(self, Z: Tensor, step: float, *, rough: bool = False) -> Tensor:
        """Return the prox of step·alpha·penalty, or the projection onto the ball.

        For an iterate that will not be reported, ``rough`` lets an iterative prox stop once its
        error is small beside the distance that Z has moved since the last call.
        """
        if self.radius is not None:
            return self.traits.operator("project")(Z, self.radius)
        if self.alpha == 0:
            return Z
        if self._small is not None:
            return self._small.prox(Z, step * self.alpha)
        K, warm, tol = self.K, self.warm["prox"], 0.0
        if K is None or "prox" not in self.traits.batched:
            before, W = warm.get("multipliers"), self.traits.prox(Z, step * self.alpha, warm)
            # The bound needs the multipliers, which a subclass's prox may not pass on.
            if K is None or warm.get("multipliers") is not before:
                return W
        if self._ridge:
            warm["multipliers"] = K
            return Z / (1 + step * self.alpha * K.diagonal().unsqueeze(1)).to(Z.dtype)
        if rough and self.convex and self._last is not None:
            tol = min(0.01 * length(Z - self._last) / (length(Z) or 1.0), 1e-4)
        self._last = Z
        return orthogonality_prox(Z, K, K.new_tensor(step * self.alpha), warm, tol)

    def curvature(self, at: Tangent) -> float:
        """Estimate the loss's curvature along its gradient."""
        slope, size = length(at.gradient), length(at.point)
        if slope == 0:
            return (self.scale or 1.0) / (size**2 or 1.0)
        reach = abs(at.value) / slope or size or 1.0
        if not self.loss.smooth:
            return slope / reach
        reach = 1e-2 * min(reach, size or math.inf)
        moved = self.tangent(at.point - reach / slope * at.gradient)
        estimate = length(moved.gradient - at.gradient) / reach
        return estimate if 0 < estimate < math.inf else slope / reach

    def multipliers(self, at: Tangent) -> Tensor:
        """Return the multipliers of K's products, by a proximal step from ``at``."""
        if "curvature" not in self.warm:
            self.warm["curvature"] = self.curvature(self.origin)
        step = 1 / self.warm["curvature"]
        self.prox(at.point - step * at.gradient, step)
        return self.warm["prox"]["multipliers"]

    def lower(self, W: Tensor, at: Tangent, wanted: float, *, proximal: bool) -> float:
        """Return a lower bound on the optimum from a tangent near the iterate W, or −inf.

        A bound that would need a costly extra solve is skipped unless it can reach ``wanted``.
        """
        if self.conjugate is None:
            return -math.inf
        if not proximal and self.alpha and self.K is not None:
            self.multipliers(at)
        bound = self._bound(W, at)
        if self.conjugate.free and not self._settled(at):
            if bound < wanted:
                return -math.inf
            at = self.settle(at)
            bound = self._bound(W, at) if self._settled(at) else -math.inf
        return bound if bound == bound else -math.inf

    def _bound(self, W: Tensor, at: Tangent) -> float:
        assert self.conjugate is not None
        V, G = at.point.double(), at.gradient.double()
        offset = at.value - dot(G, V)
        if self.conjugate.free:
            drift = self.conjugate.free_part(G)
            G, offset = G - drift, offset + dot(drift, V)
        mu = self.loss.strong_convexity() if self.conjugate.curved else 0.0
        if mu:
            G, offset = G - mu * V, offset + mu / 2 * dot(V, V)
        share, floor = self.conjugate.floor(G, mu, W.double(), self.warm["prox"].get("multipliers"))
        return self.loss.minorant(at.value, offset, share) + floor

    def _settled(self, at: Tangent) -> bool:
        """Say whether the gradient along the unpenalised directions is only rounding error."""
        assert self.conjugate is not None
        return length(self.conjugate.free_part(at.gradient)) <= 1e-12 * length(self.origin.gradient)

    def settle(self, at: Tangent) -> Tangent:
        """Minimise the loss along the unpenalised directions, by damped Newton steps."""
        assert self.conjugate is not None
        free, allowed = self.conjugate.free_part, 1e-13 * length(self.origin.gradient)
        for _ in range(20):
            if self._settled(at) or (hessian := self.loss.hessian(at.point)) is None:
                break
            move = _conjugate_gradients(hessian, free, -free(at.gradient), allowed)
            for size in (1.0, 0.25, 0.05):
                trial = self.tangent(at.point + size * move)
                if trial.value <= at.value + 8 * self.eps * self.scale:
                    break
            else:
                break
            at = trial
        return at


def _conjugate_gradients(
    product: Callable[[Tensor], Tensor],
    project: Callable[[Tensor], Tensor],
    residual: Tensor,
    allowed: float,
) -> Tensor:
    x, direction, size = torch.zeros_like(residual), residual, dot(residual, residual)
    allowed = max(allowed**2, 1e-16 * size)
    for _ in range(500):
        image = project(product(direction))
        curvature = dot(direction, image)
        if curvature <= 0:
            break
        x = x.add(direction, alpha=size / curvature)
        residual = residual.sub(image, alpha=size / curvature)
        before, size = size, dot(residual, residual)
        if size <= allowed:
            break
        direction = residual.add(direction, alpha=size / before)
    return x
