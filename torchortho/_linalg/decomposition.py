"""Singular values, and matrices U f(σ) Vᵀ, with derivatives that never pass through U or V."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchortho._core import numerics
from torchortho._core.autograd import differentiate, entry_point, first_order, tracked
from torchortho._core.numerics import NOISE, accumulator, full_precision, nonzero, peak, widest
from torchortho._linalg import curvature
from torchortho._linalg.curvature import TIE, Change, Symmetric, divided_differences
from torchortho._linalg.methods import exact_method, in_parts, svd_driver

#: A float64 Gram matrix resolves singular values down to about this share of the largest.
_GRAM_RESOLUTION = 2e-7


def _times(A: Tensor, B: Tensor) -> Tensor:
    """Return A B. For a plain batch, ``matmul`` would wrap the same product in five views."""
    return torch.bmm(A, B) if A.ndim == B.ndim == 3 else A @ B


def _gram(X: Tensor) -> Tensor:
    """Return the lower triangle of X Xᵀ, which is all that ``eigh`` reads, by blocks of rows."""
    rows, block = X.shape[-2], 128 if X.device.type == "cpu" else 2048
    if rows < 2 * block or torch.compiler.is_compiling():
        return _times(X, X.mT)
    gram = X.new_zeros(*X.shape[:-1], rows)
    for start in range(0, rows, block):
        stop = start + block
        gram[..., start:stop, :stop] = X[..., start:stop, :] @ X[..., :stop, :].mT
    return gram


class Decomposition:
    """The thin SVD of a batch of wide matrices, held as ``left``, ``sigma`` and ``right``.

    ``sigma`` descends, and is NaN for an item that is not finite. The Gram method forms no right
    singular vectors: it is ``implicit``, and ``right`` is W itself, since Vᵀ = diag(1/σ) Uᵀ W.
    That loses nothing when no singular value will grow, so ``shrinking`` lets the SVD do likewise.
    """

    def __init__(
        self, W: Tensor, method: str, *, vectors: bool = True, shrinking: bool = False
    ) -> None:
        self.gram = method == "gram"
        dtype = accumulator(W.dtype)
        self.noise = NOISE * torch.finfo(dtype).eps
        if self.gram:
            self.noise = max(self.noise, _GRAM_RESOLUTION)
        # Squares of narrower types fit in float64 as they are.
        scale = None if self.gram and W.dtype != torch.float64 else peak(W, 2)
        X = W.to(torch.float64 if self.gram else dtype)
        if scale is not None:
            X = (X / scale).nan_to_num(0.0)
        self.implicit = self.gram or (
            shrinking and dtype == torch.float64 and X.shape[-1] >= max(2 * X.shape[-2], 256)
        )
        if self.implicit and not self.gram:
            X = torch.linalg.qr(X.mT, mode="r").R.mT
        if self.gram:
            gram = _gram(X)
            # A multiple of zero is added to σ below, to make it NaN if the item is not finite.
            poison = gram.diagonal(0, -2, -1).sum(-1, keepdim=True)
            gram = gram.nan_to_num(0.0, 0.0, 0.0)
            if vectors:
                squares, left = in_parts(torch.linalg.eigh, gram)
                self.left, self.right = left.flip(-1), X
            else:
                squares = in_parts(torch.linalg.eigvalsh, gram)
            sigma = squares.flip(-1).clamp_min(0).sqrt().add(poison, alpha=0)
        elif vectors:
            # LAPACK is quicker on the tall orientation. CUDA's default driver is less accurate.
            right, sigma, left = torch.linalg.svd(X.mT, full_matrices=False, driver=svd_driver(X))
            self.left, self.right = left.mT, right.mT
        else:
            sigma = torch.linalg.svdvals(X.mT, driver=svd_driver(X))
        if scale is not None:
            sigma = (sigma * scale[..., 0]).add(scale[..., 0], alpha=0)
        self.sigma = sigma
        if vectors and self.implicit and W.dtype == torch.float64:
            self.right = W

    def resolved(self) -> Tensor:
        """Return 1 for each singular value above the noise, 0 below it, and NaN for NaN."""
        sigma = self.sigma
        return (sigma > self.noise * sigma[..., :1]).add(sigma, alpha=0)

    def compose(self, values: Tensor) -> Tensor:
        """Return U diag(values) Vᵀ in the widest dtype, whose products TF32 does not round."""
        if self.implicit:
            values = values / nonzero(self.sigma)
        wide = widest(values.device)
        return _compose(values, self.left.to(wide), self.right.to(wide), self.implicit)


def _compose(values: Tensor, left: Tensor, right: Tensor, implicit: bool) -> Tensor:
    scaled = left * values.to(left.dtype).unsqueeze(-2)
    return _times(_times(scaled, left.mT) if implicit else scaled, right)


def _rule(method: str, needs: tuple[bool], W: Tensor) -> tuple[Tensor, ...]:
    """Return σ, and a zero through which the twin adds the second derivative's other terms.

    Kept for later are the unrounded σ, the gradient's ``divisors``, and its two factors.
    """
    parts = Decomposition(W, method, vectors=needs[0])
    dtype, sigma = accumulator(W.dtype), parts.sigma
    results = sigma.to(dtype), sigma.new_zeros(sigma.shape[:-1], dtype=dtype)
    if not needs[0]:
        return results
    if not parts.gram:
        return *results, sigma, parts.resolved().reciprocal(), parts.left, parts.right
    divisors = sigma.masked_fill(sigma <= parts.noise * sigma[..., :1], torch.inf)
    # A CPU multiplies float32 in float32. A GPU may use TF32, whose error 1/σ would amplify.
    if not W.is_cpu and W.dtype != torch.float64:
        return *results, sigma, divisors, parts.left, parts.right
    top = nonzero(sigma[..., :1])
    if W.is_cpu and numerics.is_plain(top) and numerics.certainly(top.log().abs() < 20):
        return *results, sigma, divisors, parts.left.to(dtype), W.detach().to(dtype)
    # Relative to σ₁, so that no reciprocal leaves the range of the type.
    return *results, sigma, divisors / top, parts.left.to(dtype), W / top.unsqueeze(-1).to(dtype)


def _pullback(
    gram: bool, upstream: Tensor, _: Tensor, divisors: Tensor, left: Tensor, right: Tensor
) -> tuple[Tensor]:
    with full_precision(upstream.device):
        return (_compose(upstream / divisors, left, right, gram),)


def _twin(
    f: Symmetric, gram: bool, W: Tensor, sigma: Tensor, divisors: Tensor, *factors: Tensor
) -> tuple[Tensor, Tensor]:
    # These must be the gradient's own vectors, since at a tie another call could choose others.
    wide, live = widest(W.device), divisors != torch.inf
    left, right = (x.to(wide) for x in factors)
    Vh = (left.mT @ right if gram else right) / divisors.unsqueeze(-1)
    change = W.to(wide) - W.detach()
    rows, columns = (left * live.unsqueeze(-2)).mT @ change, change @ Vh.mT
    squares = rows.square().sum(-1) + columns.square().sum(-2)
    seen = Change(rows @ Vh.mT, squares, change.square().sum((-2, -1)))
    return curvature.expansion(f, sigma.to(wide) * live, seen)


@entry_point
def _singular_values(W: Tensor, method: str, f: Symmetric | None) -> tuple[Tensor, Tensor]:
    method = exact_method(method, W)
    gram = method == "gram"
    twin = curvature.UNDER_COMPILE if f is None else functools.partial(_twin, f, gram)
    rule, pullback = functools.partial(_rule, method), functools.partial(_pullback, gram)
    wide = W if W.shape[-2] <= W.shape[-1] else W.mT
    return differentiate(rule, wide, pullback=pullback, twin=twin, results=2)


def of_singular_values(f: Symmetric, W: Tensor, method: str) -> Tensor:
    """Return f of the descending singular values. Those within the noise of 0 get no gradient."""
    sigma, zero = _singular_values(W, method, curvature.unless_compiling(f))
    return f(sigma) + zero


def spectral_direction(W: Tensor, method: str, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Return U function(σ) Vᵀ for a function that may magnify small values. Not differentiable."""
    if W.shape[-2] > W.shape[-1]:
        return spectral_direction(W.mT, method, function).mT
    parts = Decomposition(W.detach(), exact_method(method, W))
    resolved = parts.resolved()
    return parts.compose(function((parts.sigma * resolved).to(widest(W.device))) * resolved)


def spectral_shrink(
    W: Tensor,
    method: str,
    function: Callable[[Tensor], Tensor],
    *,
    extra: Tensor | None = None,
    differentiable: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return U function(σ) Vᵀ for a prox or projection that commutes with signed permutations.

    ``extra`` holds further entries that ``function`` receives after σ; what it makes of them is
    the second result. ``differentiable`` says that something besides W needs a derivative.
    """
    if W.shape[-2] > W.shape[-1]:
        X, rest = spectral_shrink(
            W.mT, method, function, extra=extra, differentiable=differentiable
        )
        return X.mT, rest
    wide, count = widest(W.device), W.shape[-2]

    def apply(sigma: Tensor) -> Tensor:
        return function(sigma if extra is None else torch.cat([sigma, extra], -1))

    if not (differentiable or tracked(W)):
        parts = Decomposition(W, exact_method(method, W), shrinking=True)
        values = apply(parts.sigma.to(wide))
        return parts.compose(values[..., :count]), values[..., count:]

    # `change` is zero, and carries the derivative: every term below is linear in it.
    W = first_order(W).to(wide)
    parts = Decomposition(W.detach(), "svd")
    U, sigma, Vh = parts.left, parts.sigma, parts.right
    change = U.mT @ (W - W.detach())
    inside = change @ Vh.mT
    values = apply(sigma + inside.diagonal(dim1=-2, dim2=-1))
    tie = TIE * sigma[..., :1, None]
    symmetric, skew, outside = divided_differences(lambda s: apply(s)[..., :count], sigma, tie)
    core = (symmetric * (inside + inside.mT) + skew * (inside - inside.mT)) / 2
    rows = (core + torch.diag_embed(values[..., :count])) @ Vh + outside * (change - inside @ Vh)
    return U @ rows, values[..., count:]
