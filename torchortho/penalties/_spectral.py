"""Vector penalties lifted to the singular values of a matrix."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import tracked
from torchortho._linalg import (
    POLAR_METHODS,
    Symmetric,
    of_singular_values,
    spectral_direction,
    spectral_shrink,
    support_norm_of,
)
from torchortho.penalties._base import Penalty, reduce
from torchortho.penalties._box import BoxNorm, box_norm
from torchortho.penalties._builtin import Builtin
from torchortho.penalties._k_support import KSupportNorm, check_k_support, k_support_norms, lengths
from torchortho.penalties._norm import Goal, Norm
from torchortho.penalties._traits import Traits, VectorProx, traits_of

METHODS = ("auto", "svd", "gram", *POLAR_METHODS)

#: The k and p of a (k, p)-support norm, or None for any other penalty.
Support = tuple[float, float] | None


def check_method(method: str, support: Support = None) -> str:
    """Return ``method`` if it names a way to the singular values that serves this penalty."""
    if checks.choice("method", method, METHODS) in POLAR_METHODS and support is None:
        raise ValueError(
            f'method="{method}" serves only the trace, k-support and (k, p)-support norms; this '
            'penalty needs every singular value, so use method="auto", "gram" or "svd".'
        )
    return method


def _check_base(base: Penalty) -> None:
    if not isinstance(base, Penalty):
        raise TypeError(f"base must be a Penalty such as KSupportNorm(3), but got {base!r}.")
    if isinstance(base, Builtin) and base._item_axes != 1:
        raise TypeError(
            f"base must be a penalty on vectors, such as KSupportNorm or BoxNorm, but "
            f"{type(base).__name__} is one on matrices."
        )


def _support(base: Penalty) -> Support:
    family = traits_of(base).family
    if family is None or (family.a, family.b) != (0, 1):
        return None
    return check_k_support(family.k, family.p)


def _lifted(f: Symmetric, W: Tensor, method: str, support: Support = None) -> Tensor:
    """Return f of the singular values. The polar methods need the k and p behind f."""
    if support is None:
        return of_singular_values(f, W, method)
    (k, p), side = support, min(W.shape[-2:])
    if method in POLAR_METHODS and k > 1 and (side == 1 or (k >= side and p == 2)):
        return f(lengths(W.flatten(-2)).unsqueeze(-1))
    return support_norm_of(f, W, method, k)


def _each(base: Penalty, name: str, sigma: Tensor, *amounts: Tensor) -> Tensor:
    """Call a method of ``base`` on every spectrum. A user's method gets one at a time."""
    traits = traits_of(base)
    method = base if name == "forward" else traits.operator(name)
    if name in traits.builtin_operators or sigma.ndim == 1 or sigma.numel() == 0:
        return method(sigma, *amounts)
    columns = [sigma.flatten(0, -2), *[amount.flatten() for amount in amounts]]
    results = torch.stack([method(*item) for item in zip(*columns, strict=True)])
    return results.unflatten(0, sigma.shape[:-1])


def _base_values(base: Any, sigma: Tensor) -> Tensor:
    if type(base) is KSupportNorm and traits_of(base).is_builtin:
        return _support_values(base._kp, bool(base.squared), sigma)
    if traits_of(base).is_builtin:
        return base._values(sigma)
    return sigma.sum(-1) if sigma.numel() == 0 else _each(base, "forward", sigma)


def _support_values(support: tuple[float, float], squared: bool, sigma: Tensor) -> Tensor:
    if support == (1, 1) and not squared:
        return sigma.sum(-1)
    return k_support_norms(sigma, *support, False, squared)


def _of_base(f: Symmetric, W: Tensor, base: Penalty, method: str) -> Tensor:
    """Return f of the singular values, where f is the value or the norm of ``base``."""
    support = _support(base) if method in POLAR_METHODS else None
    return _lifted(f, W, check_method(method, support), support)


def spectral(W: Tensor, base: Penalty, *, method: str = "auto", reduction: str = "sum") -> Tensor:
    """Return ``Spectral(base, ...)(W)`` for matrices ``(..., T, d)``."""
    _check_base(base)
    W = checks.penalised("W", W, 2)
    return reduce(_of_base(partial(_base_values, base), W, base, method), reduction)


def spectral_k_support_norm(
    W: Tensor,
    k: float,
    p: float = 2.0,
    *,
    squared: bool = False,
    method: str = "auto",
    reduction: str = "sum",
) -> Tensor:
    """Return ``SpectralKSupportNorm(k, p, ...)(W)`` for matrices ``(..., T, d)``."""
    W, support = checks.penalised("W", W, 2), check_k_support(k, p)
    f = partial(_support_values, support, checks.flag("squared", squared))
    return reduce(_lifted(f, W, check_method(method, support), support), reduction)


def spectral_box_norm(
    W: Tensor,
    a: float,
    b: float,
    k: float,
    *,
    squared: bool = False,
    method: str = "auto",
    reduction: str = "sum",
) -> Tensor:
    """Return ``SpectralBoxNorm(a, b, k, ...)(W)`` for matrices ``(..., T, d)``."""
    f = partial(box_norm, a=a, b=b, k=k, squared=squared, reduction="none")
    return reduce(_lifted(f, checks.penalised("W", W, 2), check_method(method)), reduction)


def trace_norm(
    W: Tensor, *, squared: bool = False, method: str = "auto", reduction: str = "sum"
) -> Tensor:
    """Return ``TraceNorm(...)(W)`` for matrices ``(..., T, d)``."""
    return spectral_k_support_norm(W, 1, squared=squared, method=method, reduction=reduction)


class Spectral(Norm):
    """``base(σ(W))``: a penalty on vectors, applied to the singular values of ``(..., T, d)``.

    The gradient and the operators are ``U f(σ) Vᵀ`` for the matching f of ``base``. Singular values
    below 32·eps·σ₁ get no gradient, eps being that of float32, or of float64 for float64 input.

    | ``method`` | Computes |
    |---|---|
    | ``"svd"`` | torch's SVD |
    | ``"gram"`` | the smaller Gram matrix's eigenvalues in float64, as accurate as a float32 SVD |
    | ``"auto"`` | the quicker of those two, and the SVD for float64 input |
    | ``"polar"`` | the value within 1e-3 by matrix products, with a gradient damped at small σ |
    | ``"polar-fast"`` | five such steps in half precision: a rough gradient, for training only |

    The polar methods need a ``KSupportNorm`` base. They leave the operators, and k above half the
    smaller side, to ``"auto"``.

    Args:
        base: ``KSupportNorm``, ``BoxNorm``, or a ``Penalty`` of your own that ignores the order and
            the signs of its entries. Its ``squared`` applies.
        method: One of those above.
        reduction: ``"sum"``, ``"mean"`` or ``"none"``, over the batch.

    >>> Spectral(KSupportNorm(1))(torch.eye(2, dtype=torch.bfloat16))
    tensor(2.)
    """

    base: Penalty
    method: str

    def __init__(self, base: Penalty, *, method: str = "auto", reduction: str = "sum") -> None:
        super().__init__(base=base, method=method, reduction=reduction)

    def __getattr__(self, name: str) -> Any:
        if name == "squared" and "base" in self.__dict__:
            return getattr(self.base, "squared", False)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "squared" and name not in self._settings:
            raise AttributeError("Spectral takes squared from its base; set base.squared instead.")
        super().__setattr__(name, value)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        _check_base(base := settings["base"])
        if traits_of(base).is_constraint:
            raise TypeError(f"base is the constraint {base!r}; use Ball(Spectral(norm), radius).")
        check_method(settings["method"], _support(base))
        return {}

    def is_convex(self, T: int) -> bool:
        return traits_of(self.base).is_convex(T)

    def _traits(self) -> Traits:
        base = traits_of(self.base)
        stated = super()._traits()
        return stated._replace(
            missing=base.missing,
            squared=base.squared,
            critical_step=base.critical_step,
            conjugate=None if base.conjugate is None else self._conjugate,
            family=None if base.family is None else base.family._replace(method=self.method),
            of_spectrum=self._of_spectrum,
            vector_prox=lambda shape, radius=None: VectorProx(self._on_values(radius)),
        )

    def _of_spectrum(self, leading: Tensor, side: int) -> Tensor:
        if traits_of(self.base).family is None:
            # A user's penalty, such as a mean, may depend on how many values are zero.
            leading = torch.nn.functional.pad(leading, (0, side - leading.shape[-1]))
        return _base_values(self.base, leading)

    def _values(self, W: Tensor) -> Tensor:
        return _of_base(partial(_base_values, self.base), W, self.base, self.method)

    def _norm(self, W: Tensor) -> Tensor:
        return _of_base(partial(_each, self.base, "norm"), W, self.base, self.method)

    def _dual(self, G: Tensor) -> Tensor:
        return of_singular_values(partial(_each, self.base, "dual"), G, self.method)

    def _atom(self, G: Tensor) -> Tensor:
        return spectral_direction(G, self.method, lambda s: -_each(self.base, "lmo", s))

    def _shrink_values(self, sigma: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        builtin = "prox" in traits_of(self.base).builtin_operators
        if goal == "norm" and builtin and _support(self.base) == (1, 1):
            # The base's own prox gives the same, but its checks take twenty times the operations.
            return (sigma - amount.unsqueeze(-1)).clamp_min(0)
        return _each(self.base, "project" if goal == "ball" else "prox", sigma, amount)

    def _shrink(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        shrink = partial(self._shrink_values, amount=amount, goal=goal)
        return spectral_shrink(W, self.method, shrink, differentiable=tracked(amount))[0]


class NamedSpectral(Spectral):
    """A ``Spectral`` whose base follows from its own settings."""

    _base_class: type[Builtin] = KSupportNorm

    def __init__(self, **settings: Any) -> None:
        Norm.__init__(self, **settings)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        method = settings.pop("method")
        base = self._base_class(**{"k": 1, **settings})
        return {"base": base, **super()._derive(base=base, method=method)}


class SpectralKSupportNorm(NamedSpectral):
    """The (k, p)-support norm of the singular values: the tightest convex proxy for rank ≤ k.

    Args:
        k: Any real number from 1, which gives the trace norm. From the smaller side upwards it is
            the Schatten p-norm.
        p: From 1 up to ``float("inf")``, as for ``KSupportNorm``.
        squared: Give half the square of the norm.
        method: How the singular values are found, as for ``Spectral``.
        reduction: ``"sum"``, ``"mean"`` or ``"none"``, over the batch.

    >>> round(SpectralKSupportNorm(2, squared=True)(torch.diag(torch.tensor([10.0, 1, 1]))).item())
    52
    """

    k: float
    p: float

    def __init__(
        self,
        k: float,
        p: float = 2.0,
        *,
        squared: bool = False,
        method: str = "auto",
        reduction: str = "sum",
    ) -> None:
        super().__init__(k=k, p=p, squared=squared, method=method, reduction=reduction)


class SpectralBoxNorm(NamedSpectral):
    """The box norm of the singular values: a light ridge on about k of them, a heavy on the rest.

    Args:
        a: From 0. The heavy ridge is 1/a, as for ``BoxNorm``.
        b: Above ``a``. The light ridge is 1/b.
        k: Any real number from 1.
        squared: Give half the square of the norm.
        method: ``"auto"``, ``"svd"`` or ``"gram"``, as for ``Spectral``.
        reduction: ``"sum"``, ``"mean"`` or ``"none"``, over the batch.
    """

    _base_class = BoxNorm
    a: float
    b: float
    k: float

    def __init__(
        self,
        a: float,
        b: float,
        k: float,
        *,
        squared: bool = False,
        method: str = "auto",
        reduction: str = "sum",
    ) -> None:
        super().__init__(a=a, b=b, k=k, squared=squared, method=method, reduction=reduction)


class TraceNorm(NamedSpectral):
    """The sum of the singular values of ``(..., T, d)``, also called the nuclear norm.

    Args:
        squared: Give half the square of the norm.
        method: How the singular values are found, as for ``Spectral``.
        reduction: ``"sum"``, ``"mean"`` or ``"none"``, over the batch.

    >>> TraceNorm().prox(torch.diag(torch.tensor([2.0, 0.25])), 0.5).diagonal()
    tensor([1.5000, 0.0000])
    """

    def __init__(
        self, *, squared: bool = False, method: str = "auto", reduction: str = "sum"
    ) -> None:
        super().__init__(squared=squared, method=method, reduction=reduction)
