"""Singular values, and matrices U f(σ) Vᵀ, with derivatives that never pass through U or V."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchortho._core.autograd import constant_vjp, differentiate, entry_point, first_order, tracked
from torchortho._core.numerics import NOISE, accumulator, full_precision, nonzero, peak, widest
from torchortho._linalg.methods import exact_method, svd_driver

#: A float64 Gram matrix resolves singular values down to about this share of the largest.
_GRAM_RESOLUTION = 2e-7
#: Singular values closer than this share of the largest are equal to a divided difference.
_TIE = 1e-8


def _gram(X: Tensor) -> Tensor:
    """Return the lower triangle of X Xᵀ, which is all that ``eigh`` reads, by blocks of rows."""
    rows, block = X.shape[-2], 128 if X.device.type == "cpu" else 2048
    if rows < 2 * block or torch.compiler.is_compiling():
        return X @ X.mT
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
            finite = gram.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True).isfinite()
            gram = torch.where(finite.unsqueeze(-1), gram, 0.0)
            if vectors:
                squares, left = torch.linalg.eigh(gram)
                self.left, self.right = left.flip(-1), X
            else:
                squares = torch.linalg.eigvalsh(gram)
            sigma = torch.where(finite, squares.flip(-1).clamp_min(0).sqrt(), torch.nan)
        elif vectors:
            # LAPACK is quicker on the tall orientation. CUDA's default driver is less accurate.
            right, sigma, left = torch.linalg.svd(X.mT, full_matrices=False, driver=svd_driver(X))
            self.left, self.right = left.mT, right.mT
        else:
            sigma = torch.linalg.svdvals(X.mT, driver=svd_driver(X))
        if scale is not None:
            sigma = sigma * scale[..., 0] + 0 * scale[..., 0]
        self.sigma = sigma
        if vectors and self.implicit and W.dtype == torch.float64:
            self.right = W

    def resolved(self) -> Tensor:
        """Return 1 for each singular value above the noise, 0 below it, and NaN for NaN."""
        return (self.sigma - self.noise * self.sigma[..., :1]).sign().clamp_min(0) + 0 * self.sigma

    def compose(self, values: Tensor) -> Tensor:
        """Return U diag(values) Vᵀ."""
        if self.implicit:
            values = values / nonzero(self.sigma)
        return _compose(values, self.left, self.right, self.implicit)


def _compose(values: Tensor, left: Tensor, right: Tensor, implicit: bool) -> Tensor:
    scaled = left * values.to(left.dtype).unsqueeze(-2)
    return (scaled @ left.mT if implicit else scaled) @ right


def _singular_values_rule(method: str, needs: tuple[bool], W: Tensor) -> tuple[Tensor, ...]:
    parts = Decomposition(W, method, vectors=needs[0])
    dtype = accumulator(W.dtype)
    sigma = parts.sigma.to(dtype)
    if not needs[0]:
        return (sigma,)
    if not parts.gram:
        return sigma, parts.resolved(), parts.left, parts.right
    # Relative to σ₁, so that no reciprocal leaves the range of a narrow type.
    top = nonzero(parts.sigma[..., :1])
    weights = parts.resolved() * top / nonzero(parts.sigma)
    # A CPU multiplies float32 in float32. A GPU may use TF32, whose error 1/σ would amplify.
    dtype = dtype if W.device.type == "cpu" else torch.float64
    return sigma, weights, parts.left.to(dtype), W.to(dtype) / top.unsqueeze(-1).to(dtype)


def _singular_values_pullback(
    gram: bool, upstream: Tensor, weights: Tensor, left: Tensor, right: Tensor
) -> tuple[Tensor]:
    with full_precision(upstream.device):
        return (_compose(upstream * weights, left, right, gram),)


@entry_point
def singular_values(W: Tensor, method: str) -> Tensor:
    """Return the singular values, descending. Those within the noise of 0 get no gradient."""
    method = exact_method(method, W)
    return differentiate(
        functools.partial(_singular_values_rule, method),
        W if W.shape[-2] <= W.shape[-1] else W.mT,
        pullback=functools.partial(_singular_values_pullback, method == "gram"),
    )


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
    symmetric, skew, outside = _divided_differences(lambda s: apply(s)[..., :count], sigma)
    core = (symmetric * (inside + inside.mT) + skew * (inside - inside.mT)) / 2
    rows = (core + torch.diag_embed(values[..., :count])) @ Vh + outside * (change - inside @ Vh)
    return U @ rows, values[..., count:]


def _divided_differences(
    function: Callable[[Tensor], Tensor], sigma: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (fᵢ − fⱼ)/(σᵢ − σⱼ) and (fᵢ + fⱼ)/(σᵢ + σⱼ) off the diagonal, and fᵢ/σᵢ.

    Where a denominator vanishes, the symmetries of f make its Jacobian J so regular that the same
    quotient of J u over u is the limit, for any u with distinct positive entries.
    """
    count = sigma.shape[-1]
    probe = torch.linspace(1, 2, count, dtype=sigma.dtype, device=sigma.device).expand_as(sigma)
    values, response = constant_vjp(function, sigma, probe)
    tie = _TIE * sigma[..., :1, None]

    def quotient(sign: int) -> Tensor:
        def combine(x: Tensor) -> Tensor:
            return x.unsqueeze(-1) + sign * x.unsqueeze(-2) if sign else x.unsqueeze(-1)

        limit = combine(response) / nonzero(combine(probe))
        return torch.where(combine(sigma).abs() <= tie, limit, combine(values) / combine(sigma))

    off_diagonal = 1 - torch.eye(count, dtype=sigma.dtype, device=sigma.device)
    return quotient(-1) * off_diagonal, quotient(1) * off_diagonal, quotient(0)
