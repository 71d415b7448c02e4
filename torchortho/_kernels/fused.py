"""Penalties on pairs of rows from Triton kernels, with cuBLAS for the gradient's product.

The Gram matrix never reaches memory. A kernel reduces each of its tiles to a share of the value and
to slopes in a narrow type, which are held for one panel at a time and multiplied into the gradient.
Nothing is summed atomically or read by the host, so results repeat and a CUDA graph can hold it.
"""

import contextlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchortho._core.numerics import nonzero
from torchortho._core.products import add_product
from torchortho._kernels import tiles, tuning
from torchortho._kernels import triton_kernels as kernels
from torchortho._kernels.pairs import Pairs, Results

#: Rows are padded to a multiple of this, which is what lets Triton and cuBLAS load them widely.
_ALIGNMENT = 16
#: Full float32 precision comes from six products of three bfloat16 terms, on tensor cores.
_FULL_PRECISION = "ieee" if kernels.INTERPRETED else "bf16x6"


class Plan(NamedTuple):
    """How one call is computed."""

    pairs: Pairs
    symmetric: bool
    #: The kind of Gram product; see ``tuning.kind``.
    kind: str
    tile: tuning.Tile
    #: The bfloat16 terms that float32 rows are split into, to meet signs held in bfloat16; or 0.
    pieces: int
    #: The weight of every pair if they share one. It stays out of the slopes, which are then exact.
    weight: float
    #: Whether the diagonal is weighed like every other entry, and so stays in the tiles.
    whole: bool
    #: The most rows and columns whose slopes are held at a time.
    panel: int


class _Panel(NamedTuple):
    """A part of the Gram matrix that one launch covers."""

    rows: slice
    columns: slice
    #: Whether it lies on the diagonal, so that half of it is enough.
    symmetric: bool
    #: Its tiles, and the place of the first among an item's shares of the value.
    down: int
    across: int
    first_share: int


class _Rows(NamedTuple):
    """One input, with what ``measure_rows`` made of it."""

    weights: Tensor
    factors: Tensor
    #: Terms that sum to ``factors``, in the dtype of the slopes.
    terms: tuple[Tensor, ...]
    scales: Tensor
    extras: Tensor


def check(W: Tensor) -> None:
    """Raise unless the kernels can run on ``W``."""
    if W.dtype == torch.float64:
        raise TypeError(
            'backend="triton" takes bfloat16, float16 or float32, but the weights are float64; '
            'use backend="torch".'
        )
    if kernels.INTERPRETED and W.device.type in ("cpu", "cuda"):
        return
    if not W.is_cuda:
        raise ValueError(
            f'backend="triton" needs CUDA tensors, but the weights are on {W.device}; use '
            'backend="auto", or set TRITON_INTERPRET=1 before Python starts to run on a CPU.'
        )
    if torch.version.hip is not None or torch.cuda.get_device_capability(W.device)[0] < 8:
        raise ValueError(
            f'backend="triton" needs an NVIDIA GPU of compute capability 8.0 or above, but the '
            f'weights are on {torch.cuda.get_device_name(W.device)}; use backend="auto".'
        )


def pair_penalty(inputs: list[Tensor], pairs: Pairs, needs: tuple[bool, ...]) -> Results:
    if not inputs[0].shape[0]:
        return tiles.pair_penalty([x.float() for x in inputs], pairs, needs)
    return run(inputs, plan_for(inputs, pairs), needs)


def run(inputs: list[Tensor], plan: Plan, needs: tuple[bool, ...]) -> Results:
    W = inputs[0]
    with _launching_on(W.device):
        own = plan.symmetric and not plan.whole
        panels = _panels(inputs, plan, _blocks(W.shape[1], tuning.ROW_BLOCK[0]) if own else 0)
        last = panels[-1]
        count = last.first_share + last.down * last.across
        shares = W.new_empty((W.shape[0], count), dtype=torch.float32)
        sides = [_measure(x, plan, any(needs), shares if own else None) for x in inputs]
        return _walk(sides, panels, shares, needs, plan)


def _launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make ``device`` current, since Triton launches there wherever its arguments lie."""
    if kernels.INTERPRETED:
        # The interpreter computes in NumPy, which warns of the infinities that a GPU passes on.
        return np.errstate(all="ignore")
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def plan_for(inputs: list[Tensor], pairs: Pairs) -> Plan:
    """Choose how to compute the penalty of one or two ``(batch, rows, d)`` tensors."""
    (items, rows, _), columns = inputs[0].shape, inputs[-1].shape[1]
    symmetric, uniform = len(inputs) == 1, pairs.uniform
    if pairs.matrix is not None:
        pairs = pairs._replace(matrix=pairs.matrix.contiguous())
    kind, pieces = tuning.kind(inputs[0].dtype), 0
    if uniform and pairs.power == 1 and min(rows, columns) >= tuning.NARROW_SIGNS_FROM:
        # Two terms hold more than TF32's 11 bits, and three hold float32's 24.
        pieces = {"half": 0, "tf32": 2, "ieee": 3}[kind]
    tile = tuning.TILES[kind, tuning.size_class(items, rows, columns)]
    whole = uniform and pairs.gamma == pairs.within and not (pairs.target or pairs.normalize)
    weight = pairs.within if uniform else 1.0
    return Plan(pairs, symmetric, kind, tile, pieces, weight, whole, tuning.PANEL)


def _is_aligned(W: Tensor) -> bool:
    return not any(n % _ALIGNMENT for n in (W.shape[2], W.stride(0), W.stride(1)))


def _measure(W: Tensor, plan: Plan, need: bool, shares: Tensor | None) -> _Rows:
    """Ready one input. Given ``shares``, find the diagonal's value and slopes as well."""
    pairs, (items, count, width) = plan.pairs, W.shape
    padded = _blocks(width, _ALIGNMENT) * _ALIGNMENT
    # The width alone then decides which code Triton compiles, whatever view the caller passed.
    if W.stride(2) != 1 or W.data_ptr() % 16 or not (W.is_contiguous() or _is_aligned(W)):
        W = W.clone(memory_format=torch.contiguous_format)
    copied = pairs.normalize or plan.kind == "tf32" or not _is_aligned(W)
    copy = W.new_empty(items, count, padded) if copied else None
    terms = plan.pieces if need else 0
    pieces = W.new_empty(terms, items, count, padded, dtype=torch.bfloat16) if terms else None
    rows, columns, warps = tuning.ROW_BLOCK
    scales = W.new_empty(items, count, dtype=torch.float32)
    extras = scales.new_empty(items, count, 2 if pairs.normalize else 1)
    kernels.measure_rows[(items * _blocks(count, rows),)](
        *(W, W.stride(0), W.stride(1), count),
        *(copy, pieces, items * count * padded, scales, extras),
        *(shares, 0 if shares is None else shares.stride(0)),
        *(pairs.matrix, count + 1, float(pairs.gamma), float(pairs.target)),
        WIDTH=width,
        PADDED=padded,
        POWER=pairs.power,
        NORMALIZE=pairs.normalize,
        DIAGONAL=shares is not None,
        TF32=plan.kind == "tf32",
        PIECES=terms,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=warps,
    )
    factors = W if copy is None else copy
    return _Rows(W, factors, (factors,) if pieces is None else pieces.unbind(), scales, extras)


def _gains(sides: list[_Rows], plan: Plan) -> Tensor | None:
    """Return a power of two for each item that brings its slopes just within float16's range."""
    pairs, scales = plan.pairs, sides[0].scales
    if sides[0].factors.dtype != torch.float16 or (pairs.uniform and pairs.power == 1):
        return None
    unbounded = pairs.power == 2 and not pairs.normalize
    bound = scales.amax(1) * sides[-1].scales.amax(1) if unbounded else scales.new_ones(len(scales))
    if pairs.matrix is not None:
        bound *= pairs.matrix.amax()
    elif not pairs.uniform:
        bound *= max(pairs.within, pairs.between)
    return (14 - nonzero(bound).log2().ceil()).clamp(-100, 100).exp2()


def _spans(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _bands(count: int, unit: int, most: int) -> list[slice]:
    """Cut rows into the fewest panels allowed, as even as whole multiples of ``unit`` can be."""
    return _spans(count, _blocks(_blocks(count, _blocks(count, most)), unit) * unit)


def _panels(inputs: list[Tensor], plan: Plan, first_share: int) -> list[_Panel]:
    """List the panels row by row, the largest first, leaving out those below the diagonal."""
    tile, panels = plan.tile, []
    bands = [_bands(x.shape[1], tile.columns, plan.panel) for x in inputs]
    for i, rows in enumerate(bands[0]):
        for columns in bands[-1][i if plan.symmetric else 0 :]:
            symmetric = plan.symmetric and rows == columns
            down = _blocks(rows.stop - rows.start, tile.rows)
            across = _blocks(columns.stop - columns.start, tile.columns)
            across = across // 2 + 1 if symmetric else across
            panels.append(_Panel(rows, columns, symmetric, down, across, first_share))
            first_share += down * across
    return panels


def _cut(x: Tensor, *spans: slice) -> Tensor:
    """Return ``x[spans]``. Most calls have one panel, and making a view costs CPU time."""
    whole = all(span.stop - span.start == n for span, n in zip(spans, x.shape, strict=False))
    return x if whole else x[spans]


def _walk(
    sides: list[_Rows], panels: list[_Panel], shares: Tensor, needs: tuple[bool, ...], plan: Plan
) -> Results:
    """Fill ``shares`` with the tiles' values, and add up the slopes times the rows."""
    gains = _gains(sides, plan) if any(needs) else None
    wanted = zip(sides, needs, strict=True)
    sums = [shares.new_empty(side.factors.shape) if need else None for side, need in wanted]
    A, B, unit, count = sides[0], sides[-1], plan.tile.columns, shares.shape[0]
    height, width = (_blocks(span.stop, unit) * unit for span in panels[0][:2])
    batch = min(count, max(1, plan.panel**2 // (height * width)))
    store = A.terms[0].new_empty(batch, height, width) if any(needs) else None
    for items in _spans(count, batch):
        for panel in panels:
            rows, columns = panel.rows, panel.columns
            _slopes(A, B, items, panel, shares, store, gains, plan)
            if store is None:
                continue
            S = _cut(store, *[slice(0, x.stop - x.start) for x in (items, rows, columns)])
            if sums[0] is not None:
                _multiply(_cut(sums[0], items, rows), S, B, items, columns, plan)
            if sums[-1] is not None and not panel.symmetric:
                _multiply(_cut(sums[-1], items, columns), S.mT, A, items, rows, plan)
    return shares.sum(1), *[_finish(*each, gains, plan) for each in zip(sides, sums, strict=True)]


def _multiply(total: Tensor, S: Tensor, side: _Rows, items: slice, rows: slice, plan: Plan) -> None:
    """Add the slopes times some rows to ``total``. The walk always meets the first rows first."""
    for index, term in enumerate(side.terms):
        beta = 1.0 if index or rows.start else 0.0
        add_product(total, S, _cut(term, items, rows), beta, plan.weight * plan.pairs.power)


def _slopes(
    A: _Rows,
    B: _Rows,
    items: slice,
    panel: _Panel,
    shares: Tensor,
    store: Tensor | None,
    gains: Tensor | None,
    plan: Plan,
) -> None:
    """Leave one panel's values in ``shares``, and its slopes in ``store``."""
    pairs, tile, shares = plan.pairs, plan.tile, _cut(shares, items)

    def operand(side: _Rows, span: slice) -> tuple[object, ...]:
        factors, scales = _cut(side.factors, items, span), _cut(side.scales, items, span)
        labels = None if pairs.labels is None else _cut(pairs.labels, span)
        return factors, *factors.stride()[:2], factors.shape[1], scales, scales.stride(0), labels

    K = None if pairs.matrix is None else _cut(pairs.matrix, panel.rows, panel.columns)
    kernels.pair_slopes[(shares.shape[0] * panel.down * panel.across,)](
        *operand(A, panel.rows),
        *operand(B, panel.columns),
        *(K, 0 if K is None else K.stride(0), float(pairs.within), float(pairs.between)),
        None if gains is None else _cut(gains, items),
        *((None, 0, 0) if store is None else (store, *store.stride()[:2])),
        *(shares, shares.stride(0), panel.first_share, panel.down, panel.across),
        WIDTH=A.factors.shape[2],
        POWER=pairs.power,
        NORMALIZE=pairs.normalize,
        SYMMETRIC=panel.symmetric,
        HOLLOW=panel.symmetric and not plan.whole,
        PRECISION=_FULL_PRECISION if plan.kind == "ieee" else "tf32",
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        GROUP=tile.group,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _finish(side: _Rows, total: Tensor | None, gains: Tensor | None, plan: Plan) -> Tensor | None:
    """Return the gradient, which ``total`` already is if the rows have nothing to add to it."""
    if total is None:
        return None
    W, (items, count, width), pairs = side.weights, side.weights.shape, plan.pairs
    rows, columns, warps = tuning.ROW_BLOCK
    settled = plan.symmetric and (plan.whole or (pairs.matrix is None and not pairs.gamma))
    if pairs.normalize or gains is not None or not settled:
        kernels.finish_rows[(items * _blocks(count, rows),)](
            *(W, W.stride(0), W.stride(1), count, total, side.scales, side.extras, gains),
            WIDTH=width,
            PADDED=total.shape[2],
            NORMALIZE=pairs.normalize,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=warps,
        )
    return total if total.shape[2] == width else total[..., :width]
