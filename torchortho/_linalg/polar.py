"""The trace, k-support and (k, p)-support norms from matrix products.

These norms see only the singular values above a threshold τ, of which there are fewer than k, and
the sum of all the others. The sum is ⟨W, P⟩ for the polar factor P = U Vᵀ, which a Newton–Schulz
iteration gives, and the leading values come from a subspace iteration. Both run for a number of
steps that the shape alone decides, so neither asks the device whether it has converged.
"""

import functools
import math

import torch
from torch import Tensor

from torchortho._core.autograd import differentiate, entry_point
from torchortho._core.numerics import accumulator, full_precision, nonzero, peak, widest
from torchortho._core.products import add_product, has_mixed_products, product, wide_product
from torchortho._linalg.decomposition import Decomposition

#: A step maps each singular value x to a·x + b·x³ + c·x⁵. This minimax fit multiplies small ones
#: by 3.6 and takes [0.225, 1.53] into [0.77, 1.5], which leaves 2% of room for rounding. A steeper
#: one would push large values almost to zero, where rounding turns their vectors.
_GROW = (3.599604504574037, -3.4866999730219512, 1.0114950658571482)
_CEILING = 1.5
#: The minimax fit to 1 on [0.755, 1.53], which it meets within 0.026.
_SETTLE = (1.7571703460179802, -0.932191399422156, 0.19984974423698687)
#: The series of 1/√(1 + r) in r = x² − 1, which cubes the error.
_POLISH = (1.0, -0.5, 0.375)
#: x⁵(7 − 5x²)/2 in the same r. It keeps 1, and takes what has grown to 0.2 back to 1e-3.
_QUENCH = (1.0, -0.5, -4.0, -2.5)
#: The five steps of ``"polar-fast"``, each the minimax fit to 1 on the range that the one before
#: leaves, as in Amsel et al.'s Polar Express. With 1% of room for rounding at every step, they
#: take [0.005, 1] to within 1e-3 of 1.
_FAST = (
    (8.02993, -22.18973, 15.90063),
    (3.85774, -2.7754, 0.51777),
    (3.18968, -2.34846, 0.47911),
    (2.21035, -1.56622, 0.39637),
    (1.87561, -1.24152, 0.36606),
)
#: Growth by g leaves each small singular value short by at most 0.055‖W‖_F/g. This much growth for
#: each row keeps their sum within 3e-4 of ‖W‖_F, and so of the trace norm, for every spectrum.
_GROWTH_PER_ROW = 183
#: The iterates are held multiplied by this, to centre them in the range of float16.
_GAIN = 2.0**12
#: The subspace iteration damps what lies outside its block by this factor.
_DAMPING = 1e-4

_NO_TWIN = (
    "The polar methods are approximate, and give first derivatives only, in reverse mode. For "
    'second derivatives or forward mode use method="auto".'
)


def _growth_steps(rows: int) -> int:
    return max(7, math.ceil(math.log(_GROWTH_PER_ROW * rows, _GROW[0])))


def _remainder(X: Tensor, rounded: Tensor) -> Tensor:
    return torch.sub(X, rounded, out=torch.empty_like(rounded))


def _step(X: Tensor, coefficients: tuple[float, ...], halves: bool, polish: bool = False) -> None:
    """Set X to (a + b·G + c·G²) X, where G is X Xᵀ, or with ``polish`` X Xᵀ − I.

    With ``halves`` every product has float16 factors. An error in X would swamp its small singular
    values, so X is multiplied as the sum of two float16 matrices. An error in G does little harm,
    as the next step corrects it. Only a ``polish`` step, which comes last, splits G as well.
    """
    a, b, c = coefficients
    dtype = torch.float16 if halves else X.dtype
    high = X.to(dtype, copy=True)
    low = _remainder(X, high) if halves else None
    G = add_product(X.new_empty(*X.shape[:2], X.shape[1]), high, high.mT, 0.0, 1 / _GAIN)
    if polish:
        if low is not None:
            cross = add_product(torch.empty_like(G), high, low.mT, 0.0, 1 / _GAIN)
            G.add_(cross).add_(cross.mT)
        G.diagonal(dim1=1, dim2=2).sub_(_GAIN)
    factor = G.to(dtype, copy=True)
    factor = add_product(G, factor, factor, b, c / _GAIN).to(dtype)
    add_product(X, factor, high, a, 1 / _GAIN)
    if low is not None:
        add_product(X, factor, low, 1.0, 1 / _GAIN)
        if polish:
            add_product(X, _remainder(G, factor), high, 1.0, 1 / _GAIN)


def _quench(X: Tensor, halves: bool) -> None:
    """Remove the directions that did not reach 1, which are mostly grown rounding noise."""
    dtype = torch.float16 if halves else X.dtype
    high = X.to(dtype, copy=True)
    G = add_product(X.new_empty(*X.shape[:2], X.shape[1]), high, high.mT, 0.0, 1 / _GAIN)
    G.diagonal(dim1=1, dim2=2).sub_(_GAIN)
    r, (a, b, c, d) = G.to(dtype, copy=True), _QUENCH
    inner = add_product(G.clone(), r, r, c, d / _GAIN).to(dtype)
    add_product(X, add_product(G, r, inner, b, 1 / _GAIN).to(dtype), high, a, 1 / _GAIN)


def _polar_factor(W: Tensor, need: bool) -> tuple[Tensor, Tensor]:
    """Return the trace norms and U Vᵀ of a batch of wide matrices of unit scale."""
    rows, columns = W.shape[1:]
    halves = W.dtype == torch.float32 and has_mixed_products(torch.float16, W.device)
    length = nonzero(W.square().sum((1, 2), keepdim=True).sqrt())
    X = _padded(W * (_CEILING * _GAIN / length), halves).contiguous()
    for _ in range(_growth_steps(rows)):
        _step(X, _GROW, halves)
    _step(X, _SETTLE, halves)
    for _ in range(2 if W.dtype == torch.float64 else 1):
        _step(X, _POLISH, halves, polish=True)
    total = (W * X[:, :rows, :columns]).sum((1, 2)) / _GAIN
    if need:
        _quench(X, halves)
    return total, X[:, :rows, :columns] / _GAIN


def _padded(X: Tensor, halves: bool) -> Tensor:
    """Pad with zeros, since cuBLAS keeps its fast kernels for sides that 16 bytes divide."""
    rows, columns = -X.shape[1] % 8, -X.shape[2] % 8
    return torch.nn.functional.pad(X, (0, columns, 0, rows)) if halves and (rows or columns) else X


def _rough_polar_factor(W: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Approximate `_polar_factor` of W/scale. On a GPU every matrix is held in float16."""
    (rows, columns), dtype = W.shape[1:], scale.dtype
    halves = dtype == torch.float32 and has_mixed_products(torch.float16, W.device)
    unit = torch.div(W, scale, out=torch.empty_like(W, dtype=torch.float16 if halves else dtype))
    X = _padded(unit, halves)
    G = wide_product(X, X.mT)
    # ‖X Xᵀ‖_F bounds σ₁² more tightly than ‖X‖_F² does, which is worth about one step.
    bound = torch.linalg.vector_norm(G, dim=(1, 2), keepdim=True).clamp_min_(1)
    G = torch.div(G, bound, out=torch.empty_like(G, dtype=X.dtype))
    for index, (a, b, c) in enumerate(_FAST):
        if index:
            G = torch.bmm(X, X.mT)
        factor = torch.baddbmm(G, G, G, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        # The first step also scales X down, by a factor too small for float16 to hold unaided.
        factor, alpha = (factor, 1.0) if index else (factor.mul_(256 * bound.rsqrt()), 1 / 256)
        X = product(factor, X, alpha)
    P = X[:, :rows, :columns]
    return (unit * P).sum((1, 2), dtype=dtype), P


def _leading_triplets(W: Tensor, k: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return σ, U and Vᵀ for the ⌈k⌉ − 1 largest singular values. Those above τ are accurate.

    The values below τ sum to at most kτ, so the one after a block of b is at most kτ/(b + 1): the
    values that matter have a gap beneath them whatever the spectrum, which fixes the step count.
    """
    rows, count = W.shape[1], math.ceil(k) - 1
    block = min(2 * count + 10, 3 * rows // 4)
    W = W.to(widest(W.device))
    # A fixed hash in place of random numbers, so that the user's generator is left alone.
    index = torch.arange(1, rows * block + 1, dtype=W.dtype, device=W.device)
    basis = ((index.sqrt() * 12.9898).sin() * 43758.5453).frac().reshape(rows, block)
    for _ in range(math.ceil(math.log(_DAMPING) / (2 * math.log(k / (block + 1))))):
        basis = W @ (W.mT @ basis)  # In torch 2.11, MPS has no QR.
        basis = torch.linalg.qr(basis.cpu() if W.is_mps else basis).Q.to(W.device)
    projected = basis.mT @ W
    parts = Decomposition(projected, "gram" if W.dtype == torch.float64 else "svd")
    sigma, left = parts.sigma[:, :count], parts.left[..., :count]
    weights = parts.resolved()[:, :count] / nonzero(sigma)
    return sigma, basis @ left, (left * weights.unsqueeze(1)).mT @ projected


def _factorise(W: Tensor, k: float, rough: bool, need: bool) -> list[Tensor]:
    """Return the stand-in spectrum of a batch of wide matrices, P, and any leading U and Vᵀ."""
    dtype = accumulator(W.dtype)
    scale = peak(W, 2).to(dtype)
    # An entry that is not finite makes its item's P all NaN, but would stop a decomposition.
    total, P = _rough_polar_factor(W, scale) if rough else _polar_factor(W / scale, need)
    spectrum = total.unsqueeze(1)
    vectors: list[Tensor] = []
    if k > 1:
        sigma, *vectors = _leading_triplets((W / scale).nan_to_num_(0.0), k)
        others = W.shape[1] - sigma.shape[1]
        rest = (spectrum - sigma.sum(1, keepdim=True)).clamp_min(0) / others
        spectrum = torch.cat([sigma, rest.expand(-1, others)], 1)
    return [(spectrum * scale[:, 0]).to(dtype), P, *[x.to(dtype) for x in vectors]]


@torch.library.custom_op("torchortho::polar", mutates_args=())
def _opaque_factorise(W: Tensor, k: float, rough: bool, need: bool) -> list[Tensor]:
    """Keep the loops out of a compiled graph, whose fusions would undo the split into halves."""
    with full_precision(W.device):
        return [x.to(accumulator(W.dtype)).contiguous() for x in _factorise(W, k, rough, need)]


@_opaque_factorise.register_fake
def _(W: Tensor, k: float, rough: bool, need: bool) -> list[Tensor]:
    (items, rows, columns), count = W.shape, math.ceil(k) - 1
    shapes = [(items, rows if count else 1), (items, rows, columns)]
    if count:
        shapes += [(items, rows, count), (items, count, columns)]
    return [W.new_empty(shape, dtype=accumulator(W.dtype)) for shape in shapes]


def _rule(k: float, rough: bool, needs: tuple[bool], W: Tensor) -> list[Tensor]:
    factorise = _opaque_factorise if torch.compiler.is_compiling() else _factorise
    results = factorise(W.reshape(-1, *W.shape[-2:]), k, rough, needs[0])
    return [x.reshape(*W.shape[:-2], *x.shape[1:]) for x in results[: None if needs[0] else 1]]


def _pullback(upstream: Tensor, P: Tensor, *vectors: Tensor) -> tuple[Tensor]:
    if not vectors:
        return (P * upstream.unsqueeze(-1),)
    left, right = vectors
    count = left.shape[-1]
    slope = upstream[..., count:].mean(-1, keepdim=True)
    with full_precision(upstream.device):
        leading = (left * (upstream[..., :count] - slope).unsqueeze(-2)) @ right
    return (leading + P * slope.unsqueeze(-1),)


@entry_point
def stand_in_spectrum(W: Tensor, k: float, rough: bool) -> Tensor:
    """Return a vector whose (k, p)-support norms are those of W's singular values.

    It holds the ⌈k⌉ − 1 largest, then the sum of the others spread evenly. k is 1, or at most half
    the smaller side. ``rough`` selects ``"polar-fast"``.
    """
    wide = W if W.shape[-2] <= W.shape[-1] else W.mT
    rule = functools.partial(_rule, k, rough)
    return differentiate(rule, wide, pullback=_pullback, twin=_NO_TWIN)
