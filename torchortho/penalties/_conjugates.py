"""Lower bounds on the least value of ⟨G, X⟩ + (μ/2)‖X‖² + alpha·penalty(X).

A convex loss lies above its tangent, and above a paraboloid of curvature μ that touches it. Putting
either in the loss's place leaves the problem above, whose value is minus a convex conjugate.
"""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchortho._core.autograd import value_and_gradient
from torchortho._core.numerics import dot, fixed_noise
from torchortho.penalties._base import Penalty

Dual = Callable[[Tensor], Tensor]

# How far towards its diagonal a singular matrix of multipliers may be moved.
_SHRINKAGES = (0.0, *(10.0 ** (power / 2) for power in range(-28, 1)))


def _inverse_form(M: Tensor, U: Tensor) -> float:
    """Return the least ½ tr(Uᵀ N⁻¹ U) over a few positive definite N between M and its diagonal."""
    used = M.any(1) | U.any(1)
    if not used.all():
        M, U = M[used][:, used], U[used]
    if len(M) == 0:
        return 0.0
    if not M.isfinite().all() or M.diagonal().min() <= 0:
        return math.inf
    scale = M.diagonal().rsqrt().unsqueeze(1)
    values, vectors = torch.linalg.eigh(scale * M * scale.T)
    energy = (vectors.T @ (scale * U)).square().sum(1)
    shifted = values.lerp(torch.ones_like(values), M.new_tensor(_SHRINKAGES).unsqueeze(1))
    shifted = shifted - 8 * torch.finfo(M.dtype).eps * values[-1]
    forms = (energy / shifted).sum(1).masked_fill_(shifted[:, 0] <= 0, math.inf)
    return forms.min().item() / 2


class Conjugate:
    """The bound when there is no penalty, and the base class of the other bounds.

    Attributes:
        free: Whether the penalty ignores some directions. G must then have no part along them.
        free_mean: Whether those are the directions that move all rows alike.
        curved: Whether `floor` can use μ.
        one_sided: Whether G must be at least 0, and so exactly 0 wherever W is positive.
        dual: The dual norm, if the penalty is a norm, its square or its ball, and so convex.
        unsquared: Whether it is an unsquared norm, which gives W = 0 from alpha = dual(G) upwards.
    """

    free = True
    free_mean = curved = one_sided = unsquared = False
    dual: Dual | None = None

    def free_part(self, G: Tensor) -> Tensor:
        return G

    def floor(self, G: Tensor, mu: float, W: Tensor, S: Tensor | None) -> tuple[float, float]:
        """Return a share s in [0, 1] and the bound for s·G, given a near-minimiser W.

        S holds the multipliers of the last prox, if it has any.
        """
        return 1.0, 0.0


class OfNorm(Conjugate):
    """A norm, its square, or the constraint to its ball."""

    dual: Dual
    free = False

    def __init__(self, dual: Dual, squared: bool, alpha: float, radius: float | None) -> None:
        self.dual, self.squared, self.alpha, self.radius = dual, squared, alpha, radius
        self.unsquared = radius is None and not squared

    def free_part(self, G: Tensor) -> Tensor:
        return G.mean(-2, keepdim=True).expand_as(G)

    def floor(self, G: Tensor, mu: float, W: Tensor, S: Tensor | None) -> tuple[float, float]:
        duals = self.dual(G - self.free_part(G) if self.free else G)
        if self.radius is not None:
            return 1.0, -self.radius * duals.sum().item()
        if self.squared:
            return 1.0, -dot(duals, duals) / (2 * self.alpha)
        return self.alpha / max(duals.max().item(), self.alpha), 0.0


def of_users_norm(penalty: Penalty, alpha: float, radius: float | None, W: Tensor) -> OfNorm | None:
    """Find out whether a penalty is ‖·‖ or ½‖·‖² of the norm that its ``dual`` belongs to.

    The gradient G at X has ⟨G, X⟩ = ‖X‖ and dual norm 1 in the first case, and ⟨G, X⟩ = ‖X‖² and
    dual norm ‖X‖ in the second. One case must hold at every probe, or there is no bound.
    """

    def dual(G: Tensor) -> Tensor:
        return torch.as_tensor(penalty.dual(G)).to(G)

    def fits(X: Tensor, squared: bool) -> bool:
        total, G = value_and_gradient(penalty, X)
        if G is None or not G.isfinite().all():
            return not X.all()  # A square root has no derivative at the zeros of a sparse probe.
        value, duals, pairing = total.item(), dual(G), dot(G, X)
        found = [dot(duals, duals)] if squared else [d * value for d in duals.flatten().tolist()]
        found.append(value * (2 if squared else 1))
        if radius is not None:
            found.append(dot(duals, torch.as_tensor(penalty.norm(X)).to(G)))
        return all(math.isclose(x, pairing, rel_tol=torch.finfo(X.dtype).eps ** 0.5) for x in found)

    small, large, sparse = fixed_noise((3, *W.shape), W)
    sparse[..., 1:] = 0
    # A dual or a forward that was not written for this shape, or for autograd, proves nothing.
    with contextlib.suppress(IndexError, RuntimeError, TypeError, ValueError):
        for squared in (False, True):
            if all(fits(X, squared) for X in (1e-3 * small, 1e3 * large, sparse)):
                return OfNorm(dual, squared, alpha, radius)
    return None


class OfNonNegative(Conjugate):
    """The constraint X ≥ 0, whose bound is 0 if G ≥ 0 to rounding, and otherwise −∞."""

    free, one_sided = False, True

    def floor(self, G: Tensor, mu: float, W: Tensor, S: Tensor | None) -> tuple[float, float]:
        return 1.0, 0.0 if G.min() >= -1e-13 * G.max() else -math.inf


class OfCoupled(Conjugate):
    """A penalty on pairs of rows, weighted by K. A row of zeros in K leaves its row of W free."""

    curved = True

    def __init__(self, K: Tensor, alpha: float) -> None:
        self.K, self.alpha = K, alpha
        self.unpenalised = ~self.K.any(1, keepdim=True)
        self.free = bool(self.unpenalised.any())

    def free_part(self, G: Tensor) -> Tensor:
        return G * self.unpenalised

    def shifted(self, S: Tensor, mu: float) -> Tensor:
        M = self.alpha * S
        M.diagonal().add_(mu)
        return M


class OfOrthogonality(OfCoupled):
    """The penalty is at least ½⟨S, X Xᵀ⟩ for every S in the box, convex K or not."""

    def floor(self, G: Tensor, mu: float, W: Tensor, S: Tensor | None) -> tuple[float, float]:
        S = self.K * (W @ W.T).sign() if S is None else (S + S.T) / 2
        S = S.clamp(-self.K, self.K)
        S.diagonal().copy_(self.K.diagonal())
        return 1.0, -_inverse_form(self.shifted(S, mu), G)


class OfSquaredProducts(OfCoupled):
    """With ``power=2``, each square lies above its tangent at W's products."""

    def __init__(self, K: Tensor, alpha: float, target: float) -> None:
        super().__init__(K, alpha)
        self.target = target

    def floor(self, G: Tensor, mu: float, W: Tensor, S: Tensor | None) -> tuple[float, float]:
        target, E = self.target, W @ W.T
        E.diagonal().sub_(target)
        S = self.K * E
        constant = target * S.trace().item() + dot(S, E) / 2
        return 1.0, -self.alpha * constant - _inverse_form(self.shifted(2 * S, mu), G)


class OfDisjointSupport(OfCoupled):
    """If M = alpha·K + μI is positive semidefinite, any V with M V ≥ |G| bounds by −½⟨V, M V⟩."""

    def __init__(self, K: Tensor, alpha: float, least_eigenvalue: float, uniform: bool) -> None:
        super().__init__(K, alpha)
        self.least, self.uniform = least_eigenvalue, uniform

    def floor(self, G: Tensor, mu: float, W: Tensor, S: Tensor | None) -> tuple[float, float]:
        if self.uniform:
            return 1.0, -self._uniform(G.abs(), self.alpha * self.K[0, 0].item() + mu)
        if self.alpha * self.least + mu < 0:
            return 1.0, -math.inf
        M, V = self.shifted(self.K, mu), W.abs()
        V = V + (G.abs() - M @ V).relu_() / M.diagonal().clamp_min(1e-300).unsqueeze(1)
        return 1.0, -dot(V, M @ V) / 2

    def _uniform(self, U: Tensor, diagonal: float) -> float:
        """Return the exact conjugate when M is alpha off its diagonal, convex or not."""
        if not diagonal:
            return math.inf if U.any() else 0.0
        ridge = diagonal - self.alpha
        if ridge <= 1e-12 * diagonal:  # The minimiser has one non-zero in each column.
            peaks = U.amax(0)
            return dot(peaks, peaks) / (2 * min(diagonal, self.alpha))
        counts = torch.arange(1, len(U) + 1, dtype=U.dtype, device=U.device).unsqueeze(1)
        sums = U.sort(0, descending=True).values.cumsum_(0)
        level = (sums / (ridge / self.alpha + counts)).amax(0)
        above = (U - level).relu_()
        return dot(level, level) / (2 * self.alpha) + dot(above, above) / (2 * ridge)
