"""Spectral penalties of a product B A, from its factors alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._linalg import of_product
from torchortho.penalties._base import Penalty, reduce
from torchortho.penalties._traits import traits_of


def product_values(penalty: Penalty, B: Tensor, A: Tensor, scaling: float) -> Tensor:
    """Return the penalty of each item's ``scaling · B A``, for factors of one batch shape."""
    dtype = torch.promote_types(B.dtype, A.dtype)
    function, side = of_spectrum(penalty), min(B.shape[-2], A.shape[-1])
    return of_product(lambda sigma: function(sigma * abs(scaling), side), B.to(dtype), A.to(dtype))


def of_spectrum(penalty: object) -> Callable[[Tensor, int], Tensor]:
    """Return the penalty as a function of singular values, if it is known to be one."""
    function = traits_of(penalty).of_spectrum if isinstance(penalty, Penalty) else None
    if function is None:
        raise TypeError(
            "Only a penalty on singular values can be computed from the factors of B A: TraceNorm, "
            f"SpectralKSupportNorm, SpectralBoxNorm or Spectral(base). Got {penalty!r}."
        )
    return function


def product_penalty(penalty: Penalty, B: Tensor, A: Tensor, *, scaling: float = 1.0) -> Tensor:
    """Return ``penalty(scaling * B @ A)`` from the factors, without forming their product.

    This costs O((m + n) r²), and is exact whatever the penalty's ``method``. Singular values within
    rounding of zero get no gradient, so B = 0 gives value 0 and gradient 0.

    Args:
        penalty: A penalty on singular values, such as ``TraceNorm`` or ``LowRank``.
        B: The left factor, ``(..., m, r)``.
        A: The right factor, ``(..., r, n)``. The batch axes broadcast.
        scaling: A factor on the product, such as LoRA's.

    >>> import torch, torchortho
    >>> B, A = torch.ones(9, 1), torch.ones(1, 4)
    >>> product_penalty(torchortho.TraceNorm(), B, A, scaling=0.5)
    tensor(3.)
    """
    of_spectrum(penalty)
    scaling = checks.number("scaling", scaling, -torch.inf)
    B, A = checks.weights("B", B, 2), checks.weights("A", A, 2)
    try:
        batch = torch.broadcast_shapes(B.shape[:-2], A.shape[:-2])
    except RuntimeError:
        batch = None
    if batch is None or B.shape[-1] != A.shape[-2]:
        raise ValueError(
            f"B has shape {tuple(B.shape)} and A {tuple(A.shape)}, but they must be (..., m, r) "
            "and (..., r, n), with batch axes that broadcast."
        )
    if B.device != A.device:
        raise ValueError(f"B is on {B.device} and A on {A.device}; move one of them.")
    B, A = B.expand(*batch, -1, -1), A.expand(*batch, -1, -1)
    return reduce(product_values(penalty, B, A, scaling), penalty.reduction)
