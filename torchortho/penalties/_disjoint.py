"""The disjoint-support penalty ½Ω_K(|W|)² of Vervier et al."""

import math
from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import differentiate, entry_point, not_differentiable
from torchortho._core.numerics import accumulator, widen
from torchortho._coupling import DeviceCoupling, Form
from torchortho.penalties import _coupled
from torchortho.penalties._base import WarmStart, reduce
from torchortho.penalties._builtin import check_warm_start, on_unit_scale
from torchortho.penalties._conjugates import Conjugate, OfDisjointSupport
from torchortho.penalties._coupled import Coupled, Given, check_coupling, couple, root_of
from torchortho.penalties._norm import signed_by
from torchortho.penalties._prox.disjoint import closed_prox, iterative_prox
from torchortho.penalties._prox.sorted_threshold import magnitudes
from torchortho.penalties._traits import Traits


def _uniform(W: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return ½ Σ_columns (‖w‖₁² + (γ − 1)‖w‖₂²) and its gradient, in few passes over W."""

    def squares(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=-1).square().sum(-1)

    z = W.abs()
    total = z.sum(-2, keepdim=True)
    if gamma >= 0.5:
        value, ridge = total.square().sum((-2, -1)), gamma - 1
        slope = torch.sign(W, out=z).mul_(total)
    else:
        # For small γ, an entry that dominates its column would cancel against the total.
        minor = torch.le(z, 0.75 * total, out=torch.empty_like(z))
        rest = z.mul_(minor).sum(-2, keepdim=True)
        value, ridge = (rest * (2 * total - rest)).sum((-2, -1)) - squares(z), gamma
        slope = torch.addcmul(rest, minor, total - rest, out=minor).sub_(z)
        slope.mul_(torch.sign(W, out=z))
    if ridge:
        value, slope = value + ridge * squares(W), slope.add_(W, alpha=ridge)
    return value / 2, slope


def _exclusive(needs: tuple[bool], W: Tensor, *_: None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the value for γ = 1. The backward pass needs only W and its columns' totals."""
    total = W.abs().sum(-2, keepdim=True, dtype=accumulator(W.dtype))
    return total.square().sum((-2, -1)) / 2, W.detach(), total


def _plain(W: Tensor, terms: DeviceCoupling) -> Tensor:
    """Return the penalty in plain operations. The diagonal's terms have no kink at zero."""
    W, K = W.to(accumulator(W.dtype)), terms.matrix
    if K is None:
        own, terms = terms.gamma * W, terms._replace(gamma=0.0)
    else:
        own, terms = K.diagonal().unsqueeze(-1) * W, terms._replace(matrix=K.triu(1) + K.tril(-1))
    z = W.abs()
    return (z * couple(z, terms) + own * W).sum((-2, -1)) / 2


@entry_point
def _fixed_values(W: Tensor, terms: tuple[Any, ...]) -> Tensor:
    gamma, within, between, labels, matrix, _ = terms

    def twin(W: Tensor, labels: Any, matrix: Any, *_: Tensor) -> list[Tensor]:
        return [_plain(W, DeviceCoupling(gamma, within, between, labels, matrix))]

    def rule(needs: tuple[bool], W: Tensor, labels: Any, matrix: Any) -> Any:
        W = W.to(accumulator(W.dtype))
        if labels is None and matrix is None:
            return _uniform(W, gamma)
        z = W.abs()
        slope = couple(z, DeviceCoupling(gamma, within, between, labels, matrix))
        return z.mul_(slope).sum((-2, -1)) / 2, slope.mul_(W.sign())

    if gamma == 1 and labels is None and matrix is None:
        return differentiate(_exclusive, W, constants=(None, None), pullback=signed_by, twin=twin)
    return differentiate(rule, W, constants=(labels, matrix), twin=twin)


def _values(W: Tensor, given: Given) -> Tensor:
    return _coupled.under_coupling(
        W, given, 1.0, _fixed_values, lambda W, K: _plain(W, DeviceCoupling(matrix=K))
    )


def project_abs_bound(W: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pair nearest to (W, V) that satisfies ``|W| ≤ V``, entry by entry.

    W and V have one shape and device. The result is differentiable.

    >>> project_abs_bound(torch.tensor([3.0, 1.0]), torch.tensor([1.0, -2.0]))
    (tensor([2., 0.]), tensor([2., 0.]))
    """
    W, V = checks.weights("W", W, 0), checks.weights("V", V, 0)
    if W.shape != V.shape or W.device != V.device:
        raise ValueError(
            f"W is {tuple(W.shape)} on {W.device} and V is {tuple(V.shape)} on {V.device}; "
            "they must agree in shape and device."
        )
    inside = W.abs() <= V
    edge = (W.abs() / 2 + V / 2).clamp_min(0)
    return torch.where(inside, W, W.sign() * edge), torch.where(inside, V, edge)


def disjoint_support(
    W: Tensor, K: Any = None, *, gamma: float | str | Tensor | None = None, reduction: str = "sum"
) -> Tensor:
    """Return ``DisjointSupport(K, ...)(W)`` for rows ``(..., T, d)``."""
    given = check_coupling(K, gamma, per_call=True)
    return reduce(_values(checks.penalised("W", W, 2), given), reduction)


class DisjointSupport(Coupled):
    """A penalty on ``(..., T, d)`` that discourages the rows from using the same columns.

    It is ``½Ω_K(|W|)² = ½ Σ_ij K_ij ⟨|wᵢ|, |wⱼ|⟩``. The default ``gamma=1`` is the exclusive lasso,
    includes weight decay, and is the smallest convex value. Smaller values separate the rows more
    sharply, and ``gamma=0`` has no weight decay. The cost is O(T·d) unless K is a dense matrix.

    ``K`` and ``gamma`` are as for ``Orthogonality``, except that ``gamma="convex"`` is 1. On every
    layer at once the penalty can collapse a network, so put it on a head or a single layer.

    >>> DisjointSupport(gamma=0)(torch.tensor([[1.0, 0.0, 2.0], [0.0, 5.0, -3.0]]))
    tensor(6.)
    """

    def __init__(
        self, K: Any = None, *, gamma: float | str | Tensor | None = None, reduction: str = "sum"
    ) -> None:
        super().__init__(K=K, gamma=gamma, reduction=reduction)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        return {"_checked_coupling": check_coupling(**settings)}

    def _coupling(self, T: int) -> Form:
        return _coupled.resolve(self._given, T, 1.0)

    def _values(self, W: Tensor) -> Tensor:
        return _values(W, self._given)

    def _traits(self) -> Traits:
        stated = super()._traits()
        return stated._replace(
            conjugate=self._conjugate,
            strong_convexity=lambda T: self._least_eigenvalue(T, comparison=False),
            pairs="magnitudes",
            coupling=self._matrix,
            critical_step=self._critical_step,
        )

    def _critical_step(self, T: int) -> float:
        least = self._coupling(T).least_eigenvalue()
        return -1 / least if least < 0 else math.inf

    def _conjugate(self, alpha: float, radius: float | None, W: Tensor) -> Conjugate | None:
        if W.ndim != 2:
            return None
        least = self._coupling(len(W)).least_eigenvalue()
        return OfDisjointSupport(self._matrix(W.double()), alpha, least, self.K is None)

    def is_convex(self, T: int) -> bool:
        return self._coupling(checks.integer("T", T)).least_eigenvalue() >= 0

    def norm(self, W: Tensor) -> Tensor:
        """Return ``Ω_K(|W|)`` of each batch item, so that the penalty is ½·norm²."""
        return root_of(self._values, self._checked("W", W))

    def prox(self, W: Tensor, step: float | Tensor, *, state: WarmStart | None = None) -> Tensor:
        """Return the prox, which has exact zeros.

        For ``gamma``, and for ``groups`` with ``between=0``, it is a differentiable closed form
        and the global minimum, convex or not. For any other K it is iterative and not
        differentiable, starts warm from ``state``, and is a stationary point if K is not convex.
        """
        check_warm_start(state)
        coupling = self._coupling(self._checked("W", W).shape[-2])

        def solve(Z: Tensor, step: Tensor) -> Tensor:
            terms = coupling.terms(Z.device, Z.dtype)
            z, sign = magnitudes(Z)
            if terms.blocks or (terms.matrix is None and terms.labels is None):
                return sign * closed_prox(z, widen(step, 2), terms)
            with torch.no_grad():
                x = iterative_prox(z.detach(), widen(step.detach(), 2), terms, state)
            message = "DisjointSupport's prox is not differentiable for this K; with gamma it is."
            return not_differentiable(sign * x, message, Z, step)

        return self._operate(W, "step", step, lambda W, t: on_unit_scale(W, t, 0, solve))
