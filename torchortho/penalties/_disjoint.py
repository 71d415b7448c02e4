"""The disjoint-support penalty ½Ω_K(|W|)² of Vervier et al."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchortho import _checks
from torchortho._autograd import differentiate, entry_point, not_differentiable
from torchortho._coupling import Coupling, Terms
from torchortho._numerics import accumulator, certainly, nonzero, widen
from torchortho.penalties._base import State, on_unit_scale, reduce
from torchortho.penalties._coupled import Coupled, Given, check_coupling, resolve
from torchortho.penalties._k_support_prox import shrink_exclusive
from torchortho.penalties._norm import evaluate
from torchortho.penalties._window import magnitudes

_MAX_ITERATIONS = 20_000


def _column_sums(z: Tensor) -> Tensor:
    return z.sum(-2, keepdim=True)


def _others(z: Tensor, total: Callable[[Tensor], Tensor] = _column_sums) -> Tensor:
    """Return ``total(z) − z``, summing afresh for an entry so dominant that this would cancel."""
    whole = total(z)
    dominant = z.sub(whole, alpha=0.75).sign_().relu_()
    buffer = torch.addcmul(z, z, dominant, value=-1)
    rest = total(buffer)
    return buffer.copy_(whole).sub_(z).lerp_(rest, dominant)


def _couple(z: Tensor, terms: Terms) -> Tensor:
    """Return K z for non-negative z, in O(T·d) unless K is dense."""
    if terms.matrix is not None:
        return terms.matrix @ z
    labels = terms.labels
    if labels is None:
        if terms.gamma >= 0.5:
            return torch.add(_column_sums(z), z, alpha=terms.gamma - 1)
        return _others(z).add_(z, alpha=terms.gamma)

    def by_group(z: Tensor) -> Tensor:
        return torch.zeros_like(z).index_add_(-2, labels, z)

    result = _others(z, lambda z: by_group(z).index_select(-2, labels)).mul_(terms.within)
    if terms.between:
        result.add_(_others(by_group(z)).index_select(-2, labels), alpha=terms.between)
    return result.add_(z, alpha=terms.gamma)


@entry_point
def _coupled_values(W: Tensor, terms: tuple[Any, ...], root: bool) -> Tensor:
    gamma, within, between, labels, matrix, _ = terms

    def rule(needs: tuple[bool], W: Tensor, labels: Any, matrix: Any) -> Any:
        def penalty(W: Tensor) -> tuple[Tensor, Tensor]:
            z = W.abs()
            slope = _couple(z, Terms(gamma, within, between, labels, matrix))
            value = z.mul_(slope).sum((-2, -1)) / 2
            return value, slope.mul_(z.copy_(W).sign_()) if needs[0] else slope

        def norm(W: Tensor) -> tuple[Tensor, Tensor]:
            value, slope = penalty(W)
            value = (2 * value).sqrt()
            return value, slope.div_(widen(nonzero(value), 2))

        return evaluate(norm, W, 2) if root else penalty(W.to(accumulator(W.dtype)))

    return differentiate(rule, W, constants=(labels, matrix))


def _values(W: Tensor, given: Given, *, root: bool = False) -> Tensor:
    terms = resolve(given, W.shape[-2], 1.0)._terms(W.device, accumulator(W.dtype))
    return _coupled_values(W, tuple(terms), root)


def _uniform_prox(z: Tensor, decay: Tensor, step: Tensor) -> Tensor:
    """Minimise ½‖x − z‖² + ½·decay·‖x‖² + step·Σ_{i<j} xᵢxⱼ along the last axis, globally."""
    ridge = 1 + decay - step
    convex = ridge > 0
    ridge = torch.where(convex, ridge, 1.0)
    shared = (shrink_exclusive(z, ridge, step) / ridge).clamp_min(0)
    winner = torch.arange(z.shape[-1], device=z.device) == z.argmax(-1, keepdim=True)
    return torch.where(convex, shared, torch.where(winner, z / (1 + decay), 0.0))


def _closed_prox(z: Tensor, step: Tensor, terms: Terms) -> Tensor:
    if not terms.blocks:
        return _uniform_prox(z.mT, step * terms.gamma, step).mT
    columns, step = z.mT, step.unsqueeze(-1)
    result = torch.zeros_like(columns)
    for rows in terms.blocks:
        x = _uniform_prox(columns[..., rows], step * terms.gamma, step * terms.within)
        result = result.index_add(-1, rows.flatten(), x.flatten(-2))
    return result.mT


def _iterative_prox(z: Tensor, step: Tensor, terms: Terms, state: State | None) -> Tensor:
    """Solve each column's non-negative QP by accelerated projected gradient, with restarts.

    An entry's step is the reciprocal of its row sum in I + step·K over the entries that can move.
    That never overshoots, and is Newton's step once the supports are disjoint.
    """
    scale = nonzero(z.amax(-2, keepdim=True))
    z = z / scale
    tolerance = torch.finfo(z.dtype).eps ** 0.75

    def objective(x: Tensor) -> Tensor:
        return _column_sums(x * (x + step * _couple(x, terms) - 2 * z))

    # A slight tilt parts tied entries, which would otherwise settle on a saddle together.
    tilt = torch.linspace(1, 0.999, z.shape[-2], dtype=z.dtype, device=z.device).unsqueeze(-1)
    x = tilt * z * z / nonzero(z + step * _couple(z, terms))
    warm = None if state is None else state.get("shares")
    if warm is not None and warm.shape == z.shape:
        warm = warm.to(z) * z
        x = torch.where(objective(warm) < objective(x), warm, x)
    ahead, age = x, torch.zeros_like(scale)
    for iteration in range(_MAX_ITERATIONS):
        slope = ahead + step * _couple(ahead, terms) - z
        movable = ((ahead > 0) | (slope < 0)).to(z.dtype)
        new = (ahead - slope / (1 + step * _couple(movable, terms))).clamp_min(0)
        age = (age + 1) * (_column_sums(slope * (new - x)) <= 0)
        if iteration % 4 == 0:
            error = torch.where(ahead > 0, slope.abs(), -slope)
            if z.is_meta or certainly(error <= tolerance):
                x = ahead
                break
        x, ahead = new, (new + age / (age + 3) * (new - x)).clamp_min(0)
    else:
        message = f"DisjointSupport.prox did not converge in {_MAX_ITERATIONS} iterations."
        warnings.warn(f"{message} Use a smaller step, or call it again with state=.", stacklevel=2)
    if state is not None:
        state["shares"] = x / nonzero(z)
    return x * scale


def project_abs_bound(W: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pair nearest to (W, V) that satisfies |W| ≤ V, entry by entry.

    >>> project_abs_bound(torch.tensor([3.0, 1.0]), torch.tensor([1.0, -2.0]))
    (tensor([2., 0.]), tensor([2., 0.]))
    """
    W, V = _checks.weights("W", W, 0), _checks.weights("V", V, 0)
    if W.shape != V.shape or W.device != V.device:
        raise ValueError(
            f"W is {tuple(W.shape)} on {W.device} and V is {tuple(V.shape)} on {V.device}; "
            "they must agree in shape and device."
        )
    inside = W.abs() <= V
    edge = (W.abs() / 2 + V / 2).clamp_min(0)
    return torch.where(inside, W, W.sign() * edge), torch.where(inside, V, edge)


def disjoint_support(
    W: Tensor, K: Any = None, *, gamma: float | str | None = None, reduction: str = "sum"
) -> Tensor:
    """The function form of :class:`torchortho.DisjointSupport`."""
    given = check_coupling(K, gamma, per_call=True)
    return reduce(_values(_checks.weights("W", W, 2), given), reduction)


class DisjointSupport(Coupled):
    """½Ω_K(|W|)² = ½ Σ_ij K_ij ⟨|wᵢ|, |wⱼ|⟩, which gives each column to few rows.

    The default ``gamma=1`` includes weight decay; ``gamma=0`` leaves the rows' lengths alone.

    ``gamma=1`` is the exclusive lasso, and the least that is convex; smaller values part the
    supports more sharply. The cost is O(T·d) unless K is a dense matrix. The penalty kills units,
    and on every layer at once it can collapse a network: put it on a head or on a single layer.

    Args:
        K: A symmetric, non-negative T × T matrix, or a coupling from ``torchortho.couplings``.
        gamma: In place of ``K``: the diagonal of a coupling that is 1 elsewhere. ``"convex"`` is 1.

    >>> DisjointSupport(gamma=0)(torch.tensor([[1.0, 0.0, 2.0], [0.0, 5.0, -3.0]]))
    tensor(6.)
    """

    def __init__(
        self, K: Any = None, *, gamma: float | str | None = None, reduction: str = "sum"
    ) -> None:
        super().__init__(K=K, gamma=gamma, reduction=reduction)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        return {"_given": check_coupling(**settings)}

    def _coupling(self, T: int) -> Coupling:
        return resolve(self._given, T, 1.0)

    def _values(self, W: Tensor) -> Tensor:
        return _values(W, self._given)

    def is_convex(self, T: int) -> bool:
        return self._coupling(_checks.integer("T", T)).least_eigenvalue() >= 0

    def norm(self, W: Tensor) -> Tensor:
        """Return Ω_K(|W|) of each batch item, so that the penalty is ½·norm²."""
        return _values(self._checked("W", W), self._given, root=True)

    def prox(self, W: Tensor, step: float | Tensor, *, state: State | None = None) -> Tensor:
        """Return the prox, which has exact zeros.

        For ``gamma``, and for ``groups`` with ``between=0``, it is a differentiable closed form
        and the global minimum, convex or not. For any other K it is iterative and not
        differentiable, starts warm from ``state``, and is a stationary point if K is not convex.
        """
        coupling = self._coupling(self._checked("W", W).shape[-2])

        def solve(Z: Tensor, step: Tensor) -> Tensor:
            terms = coupling._terms(Z.device, Z.dtype)
            z, sign = magnitudes(Z)
            if terms.blocks or (terms.matrix is None and terms.labels is None):
                return sign * _closed_prox(z, widen(step, 2), terms)
            with torch.no_grad():
                x = _iterative_prox(z.detach(), widen(step.detach(), 2), terms, state)
            message = "DisjointSupport's prox is not differentiable for this K; with gamma it is."
            return not_differentiable(sign * x, message, Z, step)

        return self._operate(W, "step", step, lambda W, t: on_unit_scale(W, t, 0, solve))
