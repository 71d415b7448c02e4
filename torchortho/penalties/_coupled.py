"""What ``Orthogonality`` and ``DisjointSupport`` share: a coupling given by ``K`` or ``gamma``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchortho._core import checks, numerics
from torchortho._core.autograd import in_forward_mode, not_differentiable, tracked
from torchortho._core.numerics import accumulator, full_precision, is_plain, power_of_two_below
from torchortho._coupling import Dense, DeviceCoupling, Form, Uniform, Unread
from torchortho.penalties._builtin import Builtin, Operator

#: A checked ``K``, or else a checked ``gamma``: a number, ``"convex"`` or a tensor.
Given = Form | float | str | Tensor


def check_coupling(K: Any, gamma: float | str | Tensor | None, *, per_call: bool = False) -> Given:
    """Check ``K`` and ``gamma``. With ``per_call``, entries on a GPU are not read."""
    if K is None:
        if isinstance(gamma, str):
            if gamma != "convex":
                raise ValueError(f'gamma must be a number or "convex"; got {gamma!r}.')
            return gamma
        if isinstance(gamma, Tensor):
            if gamma.numel() != 1 or gamma.is_complex() or gamma.dtype == torch.bool:
                raise TypeError(
                    f"gamma must be one real number, but is a {gamma.dtype} tensor of shape "
                    f"{tuple(gamma.shape)}. For a diagonal that varies, pass K."
                )
            if _is_readable(gamma):
                checks.number("gamma", gamma.item())
            return gamma
        return 1.0 if gamma is None else checks.number("gamma", gamma)
    if gamma is not None:
        raise ValueError("Got both K and gamma; put the diagonal into K, or pass gamma alone.")
    if isinstance(K, Form):
        return K
    changes = isinstance(K, nn.Parameter) or (isinstance(K, Tensor) and _varies(K))
    if changes or (isinstance(K, Tensor) and per_call and not _is_readable(K)):
        if _is_readable(K) or not per_call:
            try:
                Dense(K.detach())
            except ValueError as error:
                error.add_note(
                    "If this is the weight to penalise, build the penalty first and then call it, "
                    "as in Orthogonality()(W)."
                )
                raise
        return Unread(K)
    return Dense(K)


def _is_readable(x: Tensor) -> bool:
    return is_plain(x) and x.is_cpu


def _varies(x: Tensor) -> bool:
    return x.requires_grad or tracked(x) or (in_forward_mode() and not is_plain(x))


def under_coupling(
    W: Tensor,
    given: Given,
    convex_gamma: float,
    fixed: Callable[[Tensor, tuple[Any, ...]], Tensor],
    plain: Callable[[Tensor, Any], Tensor],
) -> Tensor:
    """Return each item's penalty, with a derivative in a ``gamma`` or ``K`` that is a tensor.

    ``fixed`` takes the fields of a `DeviceCoupling`, and ``plain`` a matrix K in which it must be
    differentiable. A gamma that has become negative gives NaN, as such a K does.
    """
    dtype = accumulator(W.dtype)
    if isinstance(given, Tensor):
        # The penalty is linear in gamma, whose factor is the penalty of each row alone.
        gamma = given.reshape(()).to(W.device, dtype)
        own = fixed(W.unsqueeze(-2), tuple(DeviceCoupling(1.0))).sum(-1)
        return fixed(W, tuple(DeviceCoupling(0.0))) + gamma.where(gamma >= 0, torch.nan) * own
    terms = resolve(given, W.shape[-2], convex_gamma).terms(W.device, dtype)
    if isinstance(given, Unread) and _varies(given.matrix):
        with full_precision(W.device):
            return plain(W, terms.matrix)
    return fixed(W, tuple(terms))


def root_of(
    penalty: Callable[[Tensor], Tensor], W: Tensor, degree: int = 1, target: float = 0.0
) -> Tensor:
    """Return the root of twice ``penalty``, given that root's degree in W.

    The root may be in range where its square is not, so W is scaled first. With a target, it is
    only scaled down, and only so far that the target is still lost in rounding.
    """
    scale = power_of_two_below(W, 2).to(accumulator(W.dtype))
    if target:
        scale = (scale * (torch.finfo(scale.dtype).eps / target) ** 0.5).clamp_min(1)
    # bfloat16 has float32's range, so it can stay narrow for the tensor cores.
    unit = W / (scale.to(W.dtype) if W.dtype == torch.bfloat16 and not target else scale)
    return numerics.power(2 * penalty(unit).clamp_min(0), 0.5) * scale[..., 0, 0] ** degree


def resolve(given: Given, rows: int, convex_gamma: float) -> Form:
    """Return the coupling for weights with this many rows."""
    if isinstance(given, Tensor):
        return Uniform(rows, checks.number("gamma", given.item()))
    if not isinstance(given, Form):
        return Uniform(rows, convex_gamma if isinstance(given, str) else given)
    if given.size != rows:
        raise ValueError(
            f"K is {given.size} × {given.size} but the weight has {rows} rows; "
            "pass `W.mT` if the vectors are its columns."
        )
    return given


def _others(z: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Return ``total(z) − z``, summing afresh for an entry so dominant that this would cancel."""
    whole = total(z)
    dominant = z > 0.75 * whole
    return torch.where(dominant, total(z.masked_fill(dominant, 0.0)), whole - z)


def couple(z: Tensor, terms: DeviceCoupling) -> Tensor:
    """Return K z for non-negative z, in O(T·d) unless K is dense."""
    labels = terms.labels
    if terms.matrix is not None:
        return terms.matrix @ z
    if labels is None:
        return terms.gamma * z + _others(z, lambda z: z.sum(-2, keepdim=True))

    def by_group(z: Tensor) -> Tensor:
        return torch.zeros_like(z).index_add(-2, labels, z)

    inner = _others(z, lambda z: by_group(z).index_select(-2, labels))
    result = terms.gamma * z + terms.within * inner
    if terms.between:
        outer = _others(by_group(z), lambda sums: sums.sum(-2, keepdim=True))
        result = result + terms.between * outer.index_select(-2, labels)
    return result


class Coupled(Builtin):
    """A penalty ½Ω_K² that weighs each pair of rows by the K of a subclass's ``_coupling``."""

    @property
    def _given(self) -> Given:
        """The checked coupling. A tensor is looked up anew, as torch may replace a parameter."""
        if isinstance(self._checked_coupling, Unread):
            return Unread(self.K)
        return self.gamma if isinstance(self.gamma, Tensor) else self._checked_coupling

    def _factor(self, T: int) -> float:
        """Return the number by which the penalty multiplies K."""
        return 1.0

    def _matrix(self, like: Tensor) -> Tensor:
        """Return that multiple of K for weights such as ``like``, in their dtype."""
        T = like.shape[-2]
        return self._coupling(T).dense_on(like.device, like.dtype) * self._factor(T)

    def _least_eigenvalue(self, T: int, *, comparison: bool) -> float:
        """Return the strong convexity on T rows, or raise if there is none."""
        least = self._coupling(T).least_eigenvalue(comparison=comparison)
        if least <= 0:
            raise ValueError(
                f"K must be strictly convex, but on {T} rows the least eigenvalue of "
                f"{'its comparison matrix' if comparison else 'K'} is {least:.3g}. Raise K's "
                f"diagonal (without K, take gamma above {T - 1 if comparison else 1}), or use "
                "ProxSGD."
            )
        return least * self._factor(T)

    def _operate(self, W: Tensor, name: str, amount: float | Tensor, operator: Operator) -> Tensor:
        result = super()._operate(W, name, amount, operator)
        learned = self._given.matrix if isinstance(self._given, Unread) else self._given
        if not isinstance(learned, Tensor) or not tracked(learned):
            return result
        message = "The prox has no derivative in gamma or K; detach them, or learn the step."
        return result + not_differentiable(result.new_zeros(()), message, learned)

    def _describe(self, name: str, value: object) -> str:
        return repr(self._given if name == "K" and value is not None else value)
