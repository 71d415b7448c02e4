"""What ``Orthogonality`` and ``DisjointSupport`` share: a coupling given by ``K`` or ``gamma``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.numerics import is_plain
from torchortho._coupling import Coupling, Dense, DeviceCoupling, Uniform, Unread
from torchortho.penalties._builtin import Builtin

#: A checked ``K``, or else a checked ``gamma``: a number or ``"convex"``.
Given = Coupling | float | str


def check_coupling(K: Any, gamma: float | str | None, *, per_call: bool = False) -> Given:
    """Check ``K`` and ``gamma``. ``per_call`` forbids waiting on a device to do so."""
    if K is None:
        if isinstance(gamma, str):
            if gamma != "convex":
                raise ValueError(f'gamma must be a number or "convex"; got {gamma!r}.')
            return gamma
        return 1.0 if gamma is None else checks.number("gamma", gamma)
    if gamma is not None:
        raise ValueError("Got both K and gamma; put the diagonal into K, or pass gamma alone.")
    if isinstance(K, Coupling):
        return K
    if per_call and isinstance(K, Tensor) and not (is_plain(K) and K.device == torch.device("cpu")):
        return Unread(K)
    return Dense(K)


def resolve(given: Given, rows: int, convex_gamma: float) -> Coupling:
    """Return the coupling for weights with this many rows."""
    if not isinstance(given, Coupling):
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
    """Return K z for non-negative z and a K that is dense or, in O(T·d), given by groups."""
    labels = terms.labels
    if labels is None:
        assert terms.matrix is not None
        return terms.matrix @ z

    def by_group(z: Tensor) -> Tensor:
        return torch.zeros_like(z).index_add(-2, labels, z)

    inner = _others(z, lambda z: by_group(z).index_select(-2, labels))
    result = terms.gamma * z + terms.within * inner
    if terms.between:
        outer = _others(by_group(z), lambda sums: sums.sum(-2, keepdim=True))
        result = result + terms.between * outer.index_select(-2, labels)
    return result


class Coupled(Builtin):
    """A penalty ½Ω_K² that weighs each pair of rows by K."""

    K: Any
    gamma: float | str | None
    _given: Given

    def _coupling(self, T: int) -> Coupling:
        raise NotImplementedError

    def _factor(self, T: int) -> float:
        """Return the number by which the penalty multiplies K."""
        return 1.0

    def _matrix(self, like: Tensor) -> Tensor:
        """Return that multiple of K for weights such as ``like``, in their dtype."""
        T = like.shape[-2]
        return self._coupling(T)._dense(like.device, like.dtype) * self._factor(T)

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

    def _describe(self, name: str, value: object) -> str:
        return repr(self._given if name == "K" and value is not None else value)
