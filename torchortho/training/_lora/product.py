"""Spectral penalties of a product B A, from its factors alone."""

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._linalg import of_product
from torchortho.penalties._base import Penalty, reduce
from torchortho.penalties._traits import traits_of


def product_values(penalty: Penalty, B: Tensor, A: Tensor, scaling: float) -> Tensor:
    """Return the penalty of each item's ``scaling · B A``, for factors of one batch shape."""
    function = traits_of(penalty).of_spectrum if isinstance(penalty, Penalty) else None
    if function is None:
        raise TypeError(
            "Only a penalty on singular values can be computed from the factors of B A: TraceNorm, "
            f"SpectralKSupportNorm, SpectralBoxNorm or Spectral(base). Got {penalty!r}."
        )
    dtype, side = torch.promote_types(B.dtype, A.dtype), min(B.shape[-2], A.shape[-1])
    return of_product(lambda sigma: function(sigma * abs(scaling), side), B.to(dtype), A.to(dtype))


def product_penalty(penalty: Penalty, B: Tensor, A: Tensor, *, scaling: float = 1.0) -> Tensor:
    """Return ``penalty(scaling * B @ A)`` from the factors, without forming their product.

    This costs O((m + n) r²), and is exact whatever the penalty's ``method``. Singular values within
    rounding of zero get no gradient, so B = 0 gives value 0 and gradient 0.

    ``penalty`` is one on singular values, such as ``TraceNorm`` or ``LowRank``. B has the shape
    ``(..., m, r)`` and A has ``(..., r, n)``, with batch axes that broadcast.

    >>> import torch, torchortho
    >>> B, A = torch.ones(9, 1), torch.ones(1, 4)
    >>> product_penalty(torchortho.TraceNorm(), B, A, scaling=0.5)
    tensor(3.)
    """
    scaling = checks.number("scaling", scaling, -torch.inf)
    B, A = checks.weights("B", B, 2), checks.weights("A", A, 2)
    sizes = zip(reversed(B.shape[:-2]), reversed(A.shape[:-2]), strict=False)
    if B.shape[-1] != A.shape[-2] or any(a != b and 1 not in (a, b) for a, b in sizes):
        raise ValueError(
            f"B has shape {tuple(B.shape)} and A {tuple(A.shape)}, but they must be (..., m, r) "
            "and (..., r, n), with batch axes that broadcast."
        )
    if B.device != A.device:
        raise ValueError(f"B is on {B.device} and A on {A.device}; move one of them.")
    batch = torch.broadcast_shapes(B.shape[:-2], A.shape[:-2])
    B, A = B.expand(*batch, -1, -1), A.expand(*batch, -1, -1)
    return reduce(product_values(penalty, B, A, scaling), penalty.reduction)
