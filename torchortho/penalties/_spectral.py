"""Vector penalties lifted to the singular values of a matrix."""

import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import tracked
from torchortho._linalg.curvature import Symmetric
from torchortho._linalg.decomposition import of_singular_values, spectral_direction, spectral_shrink
from torchortho._linalg.polar import stand_in_spectrum
from torchortho._linalg.rows import lengths
from torchortho.penalties._base import Penalty, reduce
from torchortho.penalties._box import BoxNorm, box_norm
from torchortho.penalties._builtin import Builtin
from torchortho.penalties._k_support import KSupportNorm, check_k_support, k_support_norms
from torchortho.penalties._lifted import Lifted, base_values, check_base, each
from torchortho.penalties._norm import Goal, Norm
from torchortho.penalties._traits import Traits, VectorProx, parts_of, traits_of

#: The approximate methods, which serve the values of the (k, p)-support norms.
POLAR_METHODS = ("polar", "polar-fast")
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


def _support(base: Penalty) -> Support:
    family = traits_of(base).family
    if family is None or (family.a, family.b) != (0, 1):
        return None
    return check_k_support(family.k, family.p)


def _lifted(f: Symmetric, W: Tensor, method: str, support: Support = None) -> Tensor:
    """Return f of the singular values. The polar methods need the k and p behind f."""
    if support is not None and method in POLAR_METHODS:
        (k, p), side = support, min(W.shape[-2:])
        if k > 1 and (side == 1 or (k >= side and p == 2)):
            return f(lengths(W.flatten(-2)).unsqueeze(-1))
        if k == 1 or 2 * k <= side:
            return f(stand_in_spectrum(W, k, method == "polar-fast"))
    return of_singular_values(f, W, method)


def _support_values(support: tuple[float, float], squared: bool, sigma: Tensor) -> Tensor:
    if support == (1, 1) and not squared:
        return sigma.sum(-1)
    return k_support_norms(sigma, *support, squared)


def _of_base(f: Symmetric, W: Tensor, base: Penalty, method: str) -> Tensor:
    """Return f of the singular values, where f is the value or the norm of ``base``."""
    support = _support(base) if method in POLAR_METHODS else None
    return _lifted(f, W, check_method(method, support), support)


def spectral(W: Tensor, base: Penalty, *, method: str = "auto", reduction: str = "sum") -> Tensor:
    """Return ``Spectral(base, ...)(W)`` for matrices ``(..., T, d)``."""
    check_base(base)
    W = checks.penalised("W", W, 2)
    return reduce(_of_base(partial(base_values, base), W, base, method), reduction)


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


def operator_norm(
    W: Tensor, *, squared: bool = False, method: str = "auto", reduction: str = "sum"
) -> Tensor:
    """Return ``OperatorNorm(...)(W)`` for matrices ``(..., T, d)``."""
    k = p = math.inf
    return spectral_k_support_norm(W, k, p, squared=squared, method=method, reduction=reduction)


class Spectral(Lifted):
    """``base(σ(W))``: a penalty on vectors, applied to the singular values of ``(..., T, d)``.

    The gradient and the operators are ``U f(σ) Vᵀ`` for the matching f of ``base``. Singular values
    below 32·eps·σ₁ get no gradient, where eps is that of float32, or of float64 for float64 input.
    With ``method="gram"`` that limit is at least 2e-7·σ₁.

    | ``method`` | Computes |
    |---|---|
    | ``"svd"`` | torch's SVD |
    | ``"gram"`` | the smaller Gram matrix's eigenvalues in float64, as accurate as a float32 SVD |
    | ``"auto"`` | the quicker of those two, and the SVD for float64 input |
    | ``"polar"`` | the value within 1e-3 by matrix products, with a gradient damped at small σ |
    | ``"polar-fast"`` | five such steps in half precision: a rough gradient, for training only |

    The polar methods need a ``KSupportNorm`` base. They fall back to ``"auto"`` for the operators,
    and for a k above half the smaller side.

    ``base`` is a ``KSupportNorm``, a ``BoxNorm``, or a ``Penalty`` of your own that ignores the
    order and the signs of its entries. The base's ``squared`` setting applies.

    >>> Spectral(KSupportNorm(1))(torch.eye(2, dtype=torch.bfloat16))
    tensor(2.)
    """

    def __init__(self, base: Penalty, *, method: str = "auto", reduction: str = "sum") -> None:
        super().__init__(base=base, method=method, reduction=reduction)

    def _derive(self, **settings: Any) -> Any:
        check_base(base := settings["base"])
        if any(traits_of(part).is_constraint for _, part in parts_of(base)):
            raise TypeError(f"base is the constraint {base!r}; use Ball(Spectral(norm), radius).")
        check_method(settings["method"], _support(base))

    def _traits(self) -> Traits:
        base, stated = traits_of(self.base), super()._traits()
        return stated._replace(
            family=None if base.family is None else base.family._replace(method=self.method),
            of_spectrum=self._of_spectrum,
            vector_prox=lambda shape, radius=None: VectorProx(self._on_values(radius)),
        )

    def _of_spectrum(self, leading: Tensor, side: int) -> Tensor:
        if traits_of(self.base).family is None:
            # A user's penalty, such as a mean, may depend on how many values are zero.
            leading = torch.nn.functional.pad(leading, (0, side - leading.shape[-1]))
        return base_values(self.base, leading)

    def _values(self, W: Tensor) -> Tensor:
        return _of_base(partial(base_values, self.base), W, self.base, self.method)

    def _norm(self, W: Tensor) -> Tensor:
        return _of_base(partial(each, self.base, "norm"), W, self.base, self.method)

    def _dual(self, G: Tensor) -> Tensor:
        return of_singular_values(partial(each, self.base, "dual"), G, self.method)

    def _atom(self, G: Tensor) -> Tensor:
        return spectral_direction(G, self.method, lambda s: -each(self.base, "lmo", s))

    def _shrink(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        shrink = partial(self._shrink_values, amount=amount, goal=goal)
        return spectral_shrink(W, self.method, shrink, differentiable=tracked(amount))[0]


class NamedSpectral(Spectral):
    """A ``Spectral`` whose base follows from its own settings."""

    _base_class: type[Builtin] = KSupportNorm
    #: The base's arguments that are not among the settings.
    _fixed: ClassVar[dict[str, float]] = {}

    def __init__(
        self, *, squared: bool = False, method: str = "auto", reduction: str = "sum"
    ) -> None:
        Norm.__init__(self, squared=squared, method=method, reduction=reduction)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        method = settings.pop("method")
        base = self._base_class(**self._fixed | settings)
        check_method(method, _support(base))
        return {"base": base}


class SpectralKSupportNorm(NamedSpectral):
    """The (k, p)-support norm of the singular values: the tightest convex proxy for rank ≤ k.

    ``method`` is as for ``Spectral``, and the other arguments are those of ``KSupportNorm``. k = 1
    gives the trace norm, and any k from the smaller side upwards gives the Schatten p-norm.

    >>> round(SpectralKSupportNorm(2, squared=True)(torch.diag(torch.tensor([10.0, 1, 1]))).item())
    52
    """

    def __init__(
        self,
        k: float,
        p: float = 2.0,
        *,
        squared: bool = False,
        method: str = "auto",
        reduction: str = "sum",
    ) -> None:
        Norm.__init__(self, k=k, p=p, squared=squared, method=method, reduction=reduction)


class SpectralBoxNorm(NamedSpectral):
    """The box norm of the singular values: it shrinks all but about k of them heavily.

    ``method`` is as for ``Spectral``, but must be exact. The rest are as for ``BoxNorm``.
    """

    _base_class = BoxNorm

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
        Norm.__init__(self, a=a, b=b, k=k, squared=squared, method=method, reduction=reduction)


class TraceNorm(NamedSpectral):
    """The sum of the singular values of ``(..., T, d)``, also called the nuclear norm.

    ``squared`` gives half the square of the norm, and ``method`` is as for ``Spectral``.

    >>> TraceNorm().prox(torch.diag(torch.tensor([2.0, 0.25])), 0.5).diagonal()
    tensor([1.5000, 0.0000])
    """

    _fixed: ClassVar[dict[str, float]] = {"k": 1}


class OperatorNorm(NamedSpectral):
    """The largest singular value of ``(..., T, d)``, also called the spectral norm.

    ``squared`` gives half the square of the norm, and ``method`` is as for ``Spectral``.

    >>> OperatorNorm()(torch.diag(torch.tensor([2.0, 0.25])))
    tensor(2.)
    """

    _fixed: ClassVar[dict[str, float]] = {"k": math.inf, "p": math.inf}
