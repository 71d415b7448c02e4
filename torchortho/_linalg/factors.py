"""Functions of the singular values of a product B A, from its factors alone.

With r × r roots such that R_Bᵀ R_B = BᵀB and R_Aᵀ R_A = A Aᵀ, the product has the singular values
of the core R_B R_Aᵀ = U diag(σ) Vᵀ. For a function of σ with gradient g,

    ∇B = B · R_Aᵀ V diag(g/σ) Vᵀ R_A,        ∇A = R_Bᵀ U diag(g/σ) Uᵀ R_B · A.

No root is inverted or differentiated, so the factors may have any rank.
"""

import functools

import torch
from torch import Tensor

from torchortho._core.autograd import differentiate, entry_point
from torchortho._core.numerics import NOISE, accumulator, full_precision, nonzero, peak, widest
from torchortho._linalg import curvature
from torchortho._linalg.curvature import Change, Symmetric
from torchortho._linalg.decomposition import Decomposition
from torchortho._linalg.methods import in_parts


def root(X: Tensor) -> Tensor:
    """Return R with RᵀR = X Xᵀ for rows ``(..., r, d)``, in the widest dtype; NaN if X has any."""
    if accumulator(X.dtype) == widest(X.device):
        tall = X.mT.cpu().float() if X.is_mps else X.mT  # In torch 2.11, MPS has no QR.
        return torch.linalg.qr(tall, mode="r").R.to(X.device) + 0 * peak(X, 2)
    X = X.double()
    gram = X @ X.mT
    # Cosines, so that a short row of one factor keeps its digits for a long row of the other.
    lengths = gram.diagonal(dim1=-2, dim2=-1).sqrt().unsqueeze(-2)
    cosines = (gram / (lengths * lengths.mT)).nan_to_num(0.0, 0.0, 0.0)
    squares, vectors = in_parts(torch.linalg.eigh, cosines)
    return squares.clamp_min(0).sqrt().unsqueeze(-1) * vectors.mT * lengths


def _rule(needs: tuple[bool, bool], B: Tensor, A: Tensor) -> tuple[Tensor, ...]:
    dtype, count = accumulator(B.dtype), min(*B.shape[-2:], A.shape[-1])
    of_B, of_A = root(B.mT), root(A)
    core = of_B @ of_A.mT
    parts = Decomposition(core, "svd", vectors=any(needs))
    sigma = parts.sigma[..., :count]
    results = sigma.to(dtype), sigma.new_zeros(sigma.shape[:-1], dtype=dtype)
    if not any(needs):
        return results
    # The r outer products may cancel, and the rounding of the largest remains.
    largest = (of_B.abs().amax(-2) * of_A.abs().amax(-2)).amax(-1, keepdim=True)
    noise = NOISE * torch.finfo(dtype).eps * torch.maximum(sigma[..., :1], largest)
    resolved = (sigma - noise).sign().clamp_min(0) + 0 * sigma
    halves = (resolved / nonzero(sigma).sqrt()).unsqueeze(-1)
    left = halves * (parts.left[..., :count].mT @ of_B)
    right = halves * (parts.right[..., :count, :] @ of_A)
    return *results, sigma * resolved, left, right, B.detach(), A.detach()


def _pullback(
    upstream: Tensor, _: Tensor, left: Tensor, right: Tensor, B: Tensor, A: Tensor
) -> tuple[Tensor, Tensor]:
    # A CPU multiplies float32 in float32. A GPU may use TF32, whose error 1/σ would amplify.
    dtype = accumulator(B.dtype) if B.device.type == "cpu" else left.dtype
    slopes = upstream.to(left.dtype).unsqueeze(-1)
    with full_precision(B.device):
        for_B, for_A = right.mT @ (slopes * right), left.mT @ (slopes * left)
        return B.to(dtype) @ for_B.to(dtype), for_A.to(dtype) @ A.to(dtype)


def _twin(
    f: Symmetric, B: Tensor, A: Tensor, sigma: Tensor, left: Tensor, right: Tensor, *_: Tensor
) -> tuple[Tensor, Tensor]:
    B, A, halves = B.to(left.dtype), A.to(left.dtype), nonzero(sigma).rsqrt().unsqueeze(-1)
    Uh, Vh = halves * right @ B.detach().mT, halves * left @ A.detach()
    # The change in B A is P Q, of rank 2r.
    P = torch.cat([B - B.detach(), B.detach()], -1)
    Q = torch.cat([A, A - A.detach()], -2)
    rows, columns = Uh @ P @ Q, P @ (Q @ Vh.mT)
    squares = rows.square().sum(-1) + columns.square().sum(-2)
    total = ((P.mT @ P) * (Q @ Q.mT)).sum((-2, -1))
    return curvature.expansion(f, sigma, Change(rows @ Vh.mT, squares, total))


@entry_point
def _singular_values(B: Tensor, A: Tensor, f: Symmetric | None) -> tuple[Tensor, Tensor]:
    twin = curvature.UNDER_COMPILE if f is None else functools.partial(_twin, f)
    return differentiate(_rule, B, A, pullback=_pullback, twin=twin, results=2)


def of_product(f: Symmetric, B: Tensor, A: Tensor) -> Tensor:
    """Return f of the min(m, r, n) leading singular values of B A, for factors of one dtype."""
    sigma, zero = _singular_values(B, A, curvature.unless_compiling(f))
    return f(sigma) + zero
