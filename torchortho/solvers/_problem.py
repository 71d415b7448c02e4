"""A loss and a penalty together: the objective, its operators and its lower bounds."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchortho._core.numerics import fixed_noise, nonzero
from torchortho.losses._base import Datafit
from torchortho.penalties._base import Penalty, value_and_subgradient
from torchortho.penalties._conjugates import Conjugate
from torchortho.penalties._prox.orthogonality import orthogonality_prox
from torchortho.penalties._settle import settle
from torchortho.penalties._traits import parts_of, traits_of
from torchortho.solvers._scales import SPREAD, Reach, probed_scales
from torchortho.solvers._small_spectra import SmallSpectra
from torchortho.solvers._sums import Splitting, soft_part


def length(W: Tensor) -> float:
    return torch.linalg.vector_norm(W).item()


class Tangent(NamedTuple):
    """The loss's value and gradient at a point."""

    point: Tensor
    value: float
    gradient: Tensor


#: A linear map of weights, such as a Hessian or a projection onto the directions that are free.
LinearMap = Callable[[Tensor], Tensor]


class Problem:
    """Minimise loss + alpha·penalty; or, given a radius, the loss over the penalty's ball.

    Attributes:
        scale: The size of the objective's terms, which sets the size of its rounding errors.
        drifting: Whether ``scale`` came from the start and not from W = 0, so a run must renew it.
        warm: The step sizes and dual variables with which a neighbouring problem can start.
        K: The coupling in float64, if the penalty is ½ Σ K_ij |wᵢ·wⱼ| of one matrix.
        splitting: The prox and the conjugate, if the penalty is a sum.
        provable: Whether the gap is certain to close, so that a run should wait for it.
    """

    def __init__(
        self, loss: Datafit, penalty: Penalty, alpha: float, radius: float | None, start: Tensor
    ) -> None:
        self.loss, self.penalty, self.alpha, self.radius = loss, penalty, alpha, radius
        self.traits = traits_of(penalty)
        self.constraints = [part for _, part in parts_of(penalty) if traits_of(part).is_constraint]
        self.unpenalised = alpha == 0 and radius is None
        self.warm: dict[str, Any] = {"prox": {}}
        self._last: Tensor | None = None
        self._previous: Tensor | None = None
        # A user's function may be undefined at 0.
        self.origin = self.tangent(torch.zeros_like(start) if loss.least == 0 else start)
        self.scale, self.eps = abs(self.origin.value), torch.finfo(start.dtype).eps
        self.drifting = bool(self.origin.point.any())
        traits, conjugate = self.traits, Conjugate() if self.unpenalised else None
        self.splitting: Splitting | None = None
        self.has_prox = all(traits_of(part).has("prox") for _, part in parts_of(penalty))
        if traits.parts and self.has_prox:
            self.splitting = Splitting(penalty, alpha, start, self.warm)
        if self.splitting and self.splitting.taker:
            conjugate = self.splitting
        elif conjugate is None and traits.conjugate is not None:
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
        #: Whether the penalty is the constraint W ≥ 0, whose projection is the same in any metric.
        self.one_sided = conjugate is not None and conjugate.one_sided
        self.conjugate = conjugate if loss.convex else None
        self.provable = self.conjugate is not None and self.convex
        if conjugate is not None:
            conjugate.dual = self._small.dual if is_norm and self._small else conjugate.dual
            # An unsquared norm's bound scales the tangent down, so the loss must be bounded below.
            self.provable &= not conjugate.unsquared or loss.least > -math.inf
            self.provable &= not conjugate.one_sided or bool(loss.hessian(start))
            if self.provable and conjugate.free and not self.flat(self.origin, conjugate.free_part):
                self.provable = bool(loss.hessian(start))

    def tangent(self, W: Tensor) -> Tangent:
        return Tangent(W, *self.loss.value_and_gradient(W))

    @functools.cached_property
    def scales(self) -> Tensor:
        """The root of the loss's curvature in each entry of W, up to a modest factor."""
        if self.loss.scales is not None:
            return self.loss.scales
        (W, value, G), curvature = self.origin, self.curvature(self.origin)
        return probed_scales(lambda W: self.tangent(W).gradient, W, G, value, curvature)

    @functools.cached_property
    def reach(self) -> Reach:
        """The length of a weight with a given penalty. A ball's edge counts as ``scale``."""
        if self.splitting and not self.traits.is_constraint:
            soft = soft_part(self.penalty)
            return Reach(lambda W: self.alpha * float(soft(W)), self.origin.point)
        if not self.radius:
            return Reach(self.penalise, self.origin.point)
        norm, price = self.traits.operator("norm"), self.scale / self.radius
        return Reach(lambda W: price * norm(W).max().item(), self.origin.point)

    def far(self, W: Tensor) -> float:
        """Return how long a weight better than W may be. Without a penalty, that is a guess."""
        return min(self.reach(self.scale), max(1e5 * length(W), 1.0))

    def cheap_scale(self, share: float) -> float:
        """Return the column scale above which a weight's penalty is under ``share`` of `scale`."""
        scale = self.scale or 1.0
        return math.sqrt(2 * scale) / max(self.reach(share * scale), 1e-300)

    @functools.cached_property
    def metric(self) -> Tensor | float:
        """How many times shorter each entry's step should be; 1.0 where one step suits all.

        Columns that are too small to escape the penalty keep the common step. A constraint to
        an unknown set has no metric, since `scaled_prox` meets it only in the limit.
        """
        scales = self.scales
        least, most = scales.masked_fill(scales == 0, math.inf).min().item(), scales.max().item()
        confined = self.constraints or self.radius == 0 or not self.reach.finite
        if most <= SPREAD * least or (confined and not self.one_sided):
            return 1.0
        base = max(least, self.cheap_scale(1.0))
        return (scales / base).clamp_min(1).square() if most > 3 * base else 1.0

    @property
    def preconditioned(self) -> bool:
        return isinstance(self.metric, Tensor)

    def resume(self, warm: dict[str, Any]) -> None:
        """Take over a neighbouring problem's warm start, whose steps were for another metric."""
        self.warm.update(warm)
        ratio = self.unit / warm.get("unit", self.unit)
        for key, power in ("curvature", 1), ("step", -1):
            if key in warm:
                self.warm[key] = warm[key] * ratio**power

    @property
    def unit(self) -> float:
        """The largest curvature of a column, in the `metric`. Steps are inverse to it."""
        return (self.scales.square() / self.metric).max().item() or 1.0

    def rescale(self, W: Tensor) -> None:
        """Estimate the loss at 0 by a parabola along W, and take that as the scale."""
        value = self.loss.value(W)
        rise = 4 * abs(self.loss.value(W / 2) - value)
        self.scale = max(abs(value), rise if math.isfinite(rise) else 0.0)

    def penalise(self, W: Tensor) -> float:
        """Return alpha·penalty(W)."""
        total, rounded = 0.0, W.to(self.loss.dtype)
        for weight, part in parts_of(self.penalty) if self.alpha else ():
            # A constraint holds to the rounding of the data's dtype.
            point = rounded if part in self.constraints else W
            total += weight * float((self._small or part)(point))
        return self.alpha * total

    def penalty_tangent(self, W: Tensor) -> tuple[float, Tensor]:
        """Return alpha·penalty(W) and a subgradient of it."""
        if not self.alpha:
            return 0.0, torch.zeros_like(W)
        value, gradient = value_and_subgradient(self.penalty, W)
        return self.alpha * value.item(), self.alpha * gradient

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
        if self.splitting:
            return self.splitting.prox(Z, step, rough)
        if self._small is not None:
            return self._small.prox(Z, step * self.alpha)
        K, warm, tol = self.K, self.warm["prox"], 0.0
        if K is None or "prox" not in self.traits.builtin_operators:
            before, W = warm.get("multipliers"), self.traits.prox(Z, step * self.alpha, warm)
            # The bound needs the multipliers. If a subclass's prox left none, find them below.
            if K is None or warm.get("multipliers") is not before:
                return W
        if self._ridge:
            warm["multipliers"] = K
            return Z / (1 + step * self.alpha * K.diagonal().unsqueeze(1)).to(Z.dtype)
        if rough and self.convex and self._last is not None:
            tol = min(0.01 * length(Z - self._last) / (length(Z) or 1.0), 1e-4)
        self._last = Z
        return orthogonality_prox(Z, K, K.new_tensor(step * self.alpha), warm, tol)

    def scaled_prox(self, Z: Tensor, step: float, start: Tensor, *, rough: bool = False) -> Tensor:
        """Return the prox in the `metric`, to within a hundredth of its distance from ``start``.

        FISTA's momentum would amplify a larger error.
        """
        if not isinstance(self.metric, Tensor) or self.unpenalised or self.one_sided:
            return self.prox(Z, step, rough=rough)
        W, root = self._dual_step(Z, step, self.metric, rough), self.metric.sqrt()
        for _ in range(8):
            before, W = W, self._dual_step(Z, step, self.metric, rough)
            if length((W - before) * root) <= 0.01 * length((W - start) * root):
                break
        return W

    def _dual_step(self, Z: Tensor, step: float, metric: Tensor, rough: bool) -> Tensor:
        """Improve the subgradient U for which that prox is Z − step·U/metric, and return this.

        This is a proximal gradient step on the dual, as in Loris and Verhoeven (2011). Entries of
        metric 1 keep the prox's exact structure. Those of a larger metric allow longer dual steps,
        and need them: if U moves some times faster than W, they take one that many times longer.
        """
        U = self.warm.get("subgradient", torch.zeros_like(Z))
        V = Z + step * U * (1 - 1 / metric)
        P = self.prox(V, step, rough=rough)
        U = (V - P) / step
        W = torch.where(metric == 1, P, Z - step * U / metric)
        before, self._previous = self._previous, W
        factor = 0.0 if before is None else length(W - P) / (length(W - before) + 1e-300)
        factor = min(factor, metric.max().item(), 0.01 * self.eps**-0.5)
        if factor > 2:
            V = W + step / factor * U
            U = torch.where(metric >= factor, (V - self.prox(V, step / factor)) * factor / step, U)
        self.warm["subgradient"] = U
        return W

    def feasible(self, W: Tensor) -> Tensor:
        """Return W scaled into the ball, or projected onto a constraint's set, if there is one."""
        if self.constraints and W.any():
            return settle(W, self.constraints).rows
        if self.radius is None or not W.any():
            return W
        norm = self.traits.operator("norm")(W).max().item()
        return W * (self.radius / max(norm, self.radius, 1e-300))

    def curvature(self, at: Tangent, metric: Tensor | float = 1.0) -> float:
        """Estimate the loss's curvature along its gradient, in ``metric``."""
        root = metric**0.5
        slope, size = length(at.gradient / root), length(at.point * root)
        if slope == 0:
            return (self.scale or 1.0) / (size**2 or 1.0)
        stride = abs(at.value) / slope or size or 1.0
        if not self.loss.smooth:
            return slope / stride
        stride = 1e-2 * min(stride, size or math.inf)
        moved = self.tangent(at.point - stride / slope * at.gradient / root**2)
        estimate = length((moved.gradient - at.gradient) / root) / stride
        return estimate if 0 < estimate < math.inf else slope / stride

    def at_kink(self, W: Tensor) -> bool:
        """Say whether the loss's gradient jumps near W.

        Across a hundredth of a distance, a smooth loss's gradient changes a hundredth as much.
        """
        move = fixed_noise(W.shape, W) * (W.abs() + W.abs().mean() if W.any() else 1.0)
        ends = [(self.tangent(W + s * move), self.tangent(W - s * move)) for s in (1e-2, 1e-4)]
        far, near = (length(ahead.gradient - behind.gradient) for ahead, behind in ends)
        return self.loss.scales is None and near > 0.1 * far

    def unsettled(self, W: Tensor, slope: Tensor, tol: float) -> float:
        """Return what a subgradient ``slope`` at W leaves to gain, to compare with tol·objective.

        The first measure is a move as long as W. But W is tiny until the directions of low
        curvature have been found, so the second is a move as far as the penalty allows, which
        must gain under √tol. Slopes within the rounding error of the gradient do not count there.
        """
        root = self.metric**0.5
        noise = 4 * self.eps * self.scales * (length(self.scales * W) + math.sqrt(2 * self.scale))
        distant = math.sqrt(tol) * self.far(W) * length((slope.abs() - noise).relu())
        return max(length(slope / root) * length(W * root), distant)

    def find_multipliers(self, at: Tangent) -> None:
        """Take a proximal step from ``at``, which leaves in ``warm`` what the bound needs."""
        if "curvature" not in self.warm:
            self.warm["curvature"] = self.curvature(self.origin, self.metric)
        step = 1 / self.warm["curvature"]
        self.scaled_prox(at.point - step * at.gradient / self.metric, step, at.point)

    def flat(self, at: Tangent, free: LinearMap) -> bool:
        """Say whether the gradient along ``free`` is only rounding error, for each column."""
        if self.loss.scales is None:
            return length(free(at.gradient)) <= 1e-12 * length(self.origin.gradient)
        return length(free(at.gradient) / nonzero(self.scales)) <= 1e-12 * math.sqrt(self.scale)
