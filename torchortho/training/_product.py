"""Spectral penalties of a product B A, from its factors alone.

With r × r roots such that R_Bᵀ R_B = BᵀB and R_Aᵀ R_A = A Aᵀ, the product has the singular values
of the core R_B R_Aᵀ = U diag(σ) Vᵀ. For a function of σ with gradient g,

    ∇B = B · R_Aᵀ V diag(g/σ) Vᵀ R_A,        ∇A = R_Bᵀ U diag(g/σ) Uᵀ R_B · A.

No root is inverted or differentiated, so the factors may have any rank.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import differentiate, entry_point
from torchortho._core.numerics import NOISE, accumulator, full_precision, nonzero, peak, widest
from torchortho._linalg import Decomposition
from torchortho.penalties._base import Penalty, reduce
from torchortho.penalties._traits import traits_of


def root(X: Tensor) -> Tensor:
    """Return R with RᵀR = X Xᵀ for rows ``(..., r, d)``, in the widest dtype; NaN if X has any."""
    if accumulator(X.dtype) == widest(X.device):
        X = X.to(widest(X.device))
        return torch.linalg.qr(X.mT, mode="r").R + 0 * peak(X, 2)
    X = X.double()
    gram = X @ X.mT
    # Cosines, so that a short row of one factor keeps its digits for a long row of the other.
    lengths = gram.diagonal(dim1=-2, dim2=-1).sqrt().unsqueeze(-2)
    cosines = (gram / (lengths * lengths.mT)).nan_to_num(0.0, 0.0, 0.0)
    squares, vectors = torch.linalg.eigh(cosines)
    return squares.clamp_min(0).sqrt().unsqueeze(-1) * vectors.mT * lengths


def _rule(needs: tuple[bool, bool], B: Tensor, A: Tensor) -> tuple[Tensor, ...]:
    dtype, count = accumulator(B.dtype), min(*B.shape[-2:], A.shape[-1])
    of_B, of_A = root(B.mT), root(A)
    core = of_B @ of_A.mT
    parts = Decomposition(core, "svd", vectors=any(needs))
    sigma = parts.sigma[..., :count]
    if not any(needs):
        return (sigma.to(dtype),)
    # The r outer products may cancel, and the rounding of the largest remains.
    largest = (of_B.abs().amax(-2) * of_A.abs().amax(-2)).amax(-1, keepdim=True)
    noise = NOISE * torch.finfo(dtype).eps * torch.maximum(sigma[..., :1], largest)
    resolved = (sigma - noise).sign().clamp_min(0) + 0 * sigma
    halves = (resolved / nonzero(sigma).sqrt()).unsqueeze(-1)
    left = halves * (parts.left[..., :count].mT @ of_B)
    right = halves * (parts.right[..., :count, :] @ of_A)
    return sigma.to(dtype), left, right, B.detach(), A.detach()


def _pullback(
    upstream: Tensor, left: Tensor, right: Tensor, B: Tensor, A: Tensor
) -> tuple[Tensor, Tensor]:
    # A CPU multiplies float32 in float32. A GPU may use TF32, whose error 1/σ would amplify.
    dtype = accumulator(B.dtype) if B.device.type == "cpu" else left.dtype
    slopes = upstream.to(left.dtype).unsqueeze(-1)
    with full_precision(B.device):
        for_B, for_A = right.mT @ (slopes * right), left.mT @ (slopes * left)
        return B.to(dtype) @ for_B.to(dtype), for_A.to(dtype) @ A.to(dtype)


@entry_point
def _singular_values(B: Tensor, A: Tensor) -> Tensor:
    return differentiate(_rule, B, A, pullback=_pullback)


def product_values(penalty: Penalty, B: Tensor, A: Tensor, scaling: float) -> Tensor:
    """Return the penalty of each item's ``scaling · B A``, for factors of one batch shape."""
    dtype = torch.promote_types(B.dtype, A.dtype)
    sigma = _singular_values(B.to(dtype), A.to(dtype)) * abs(scaling)
    return of_spectrum(penalty)(sigma, min(B.shape[-2], A.shape[-1]))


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
    """Return ``penalty(scaling * B @ A)`` for B ``(..., m, r)`` and A ``(..., r, n)``.

    The product is never formed: this costs O((m + n) r²), and is exact whatever the penalty's
    ``method``. Singular values within rounding of zero get no gradient, so B = 0 gives value 0 and
    gradient 0. The batch axes broadcast.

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
