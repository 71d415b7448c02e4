"""The Triton kernels for penalties on pairs of rows. ``fused.py`` launches them.

``measure_rows`` readies the rows, ``pair_slopes`` turns tiles of their Gram matrix into the value
and the slopes S, cuBLAS forms S·rows, and ``finish_rows`` makes a gradient of that if it is not
one already. Every offset that can grow with the input is 64 bits wide. Widths are compile-time
constants, which spares the loops their masks and is the only form that Triton 3.6 can interpret.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from torchortho._core.numerics import NOISE

#: Triton decides between compiling and interpreting as it defines the functions below.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_NOISE = tl.constexpr(NOISE * 2.0**-23)


@triton.jit
def _round_to(x, BITS: tl.constexpr):
    """Round float32 to the nearest number with BITS bits after the point."""
    bits = x.to(tl.int32, bitcast=True) + (1 << (22 - BITS))
    rounded = (bits & -(1 << (23 - BITS))).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit
def _widen(x):
    # The interpreter holds bfloat16 as integers, and mishandles some of them when it converts.
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def _narrow(x, dtype: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16:
        bits = _round_to(x, 7).to(tl.uint32, bitcast=True) >> 16
        narrow = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrow = x.to(dtype)
    return narrow


@triton.jit
def _inverse_power_of_two(x):
    """Return the power of two that takes a normal x > 0 into [1, 2), or as near as float32 can."""
    exponent = tl.minimum(tl.maximum((x.to(tl.int32, bitcast=True) >> 23) & 255, 1), 253)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _row_block(count, ROWS: tl.constexpr):
    """Return this program's item, its place among the item's programs, and its rows."""
    blocks = tl.cdiv(count, ROWS)
    block = tl.program_id(0) % blocks
    return (tl.program_id(0) // blocks).to(tl.int64), block, block * ROWS + tl.arange(0, ROWS)


@triton.jit
def _load_columns(starts, present, first, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = first + tl.arange(0, COLUMNS)[None, :]
    return _widen(tl.load(starts[:, None] + columns, present[:, None] & (columns < WIDTH), 0.0))


@triton.jit(do_not_specialize=["share_stride"])
def measure_rows(
    W,
    item_stride,
    row_stride,
    count,
    factors,
    pieces,
    piece_stride,
    scales,
    extras,
    shares,
    share_stride,
    K,
    k_stride,
    gamma,
    target,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    POWER: tl.constexpr,
    NORMALIZE: tl.constexpr,
    DIAGONAL: tl.constexpr,
    TF32: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Measure each row, add the diagonal's value to ``shares``, and copy the rows where asked.

    ``factors`` gets the rows as the Gram product reads them, and ``pieces`` bfloat16 terms that
    sum to them. Without NORMALIZE, ``scales`` gets each length and ``extras`` the diagonal's slope.
    With it, ``extras`` gets two numbers that take a row to unit length without overflow, and
    ``scales`` what takes the copy there: a half-precision row is scaled by powers of two alone,
    so that its products stay exact.
    """
    item, block, rows = _row_block(count, ROWS)
    present, flat = rows < count, item * count + rows
    starts = W + item * item_stride + rows.to(tl.int64) * row_stride

    coarse = tl.full([ROWS], 1.0, tl.float32)
    fine = tl.full([ROWS], 1.0, tl.float32)
    if NORMALIZE:
        peaks = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, WIDTH, COLUMNS):
            peaks = tl.maximum(peaks, tl.abs(_load_columns(starts, present, first, WIDTH, COLUMNS)))
        coarse = _inverse_power_of_two(tl.max(peaks, 1))
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        x = _load_columns(starts, present, first, WIDTH, COLUMNS) * coarse[:, None]
        sums += x * x
    squares = tl.sum(sums, 1)
    lengths = tl.sqrt_rn(squares)

    if NORMALIZE:
        lengths = tl.where(lengths == 0, 1.0, lengths)
        inverse = tl.div_rn(fine, lengths)
        fine = inverse if W.dtype.element_ty == tl.float32 else _inverse_power_of_two(lengths)
        tl.store(scales + flat, tl.div_rn(inverse, fine), present)
        tl.store(extras + 2 * flat, coarse, present)
        tl.store(extras + 2 * flat + 1, inverse, present)
        # A row that is not finite must spoil the value even if it is in no pair.
        terms = 0 * squares
    else:
        weights = gamma if K is None else tl.load(K + rows.to(tl.int64) * k_stride, present, 0.0)
        excess = squares - target if DIAGONAL else tl.zeros_like(squares)
        if POWER == 1:
            slopes = tl.where(excess < 0, -weights, weights)
            slopes = tl.where(tl.abs(excess) <= tl.minimum(squares, 3e38) * _NOISE, 0.0, slopes)
        else:
            slopes = weights * excess
        terms = tl.where(present, 0.5 * slopes * excess, 0.0)
        tl.store(scales + flat, tl.minimum(lengths, 1.8e19), present)
        tl.store(extras + flat, POWER * slopes, present)
    if shares is not None:
        tl.store(shares + item * share_stride + block, tl.sum(terms))

    if factors is not None or PIECES > 0:
        for first in range(0, PADDED, COLUMNS):
            x = _load_columns(starts, present, first, WIDTH, COLUMNS)
            x = x * coarse[:, None] * fine[:, None]
            columns = first + tl.arange(0, COLUMNS)[None, :]
            places, inside = flat[:, None] * PADDED + columns, present[:, None] & (columns < PADDED)
            if factors is not None:
                # A TF32 instruction truncates, which would shrink every product; cuBLAS rounds.
                copy = _round_to(x, 10) if TF32 else _narrow(x, W.dtype.element_ty)
                tl.store(factors + places, copy, inside)
            for _ in tl.static_range(PIECES):
                piece = _narrow(x, tl.bfloat16)
                tl.store(pieces + places, piece, inside)
                x -= _widen(piece)
                places += piece_stride


@triton.jit(do_not_specialize=["share_stride", "first_share", "down", "across"])
def pair_slopes(
    A,
    a_item_stride,
    a_row_stride,
    a_count,
    a_scales,
    a_scale_stride,
    a_labels,
    B,
    b_item_stride,
    b_row_stride,
    b_count,
    b_scales,
    b_scale_stride,
    b_labels,
    K,
    k_stride,
    within,
    between,
    gains,
    S,
    s_item_stride,
    s_row_stride,
    shares,
    share_stride,
    first_share,
    down,
    across,
    WIDTH: tl.constexpr,
    POWER: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    HOLLOW: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    """For one tile of G = A Bᵀ, store Σ K |G|^POWER in ``shares`` and its slopes over POWER in S.

    An item has ``down`` × ``across`` tiles, and S is padded to whole tiles. A uniform weight
    stays out of the slopes, and ``gains`` keeps an item's slopes within the range of float16.

    If A is B, only one of each mirrored pair of COLUMNS × COLUMNS squares is computed, and HOLLOW
    leaves G's diagonal out. Each band of rows takes the squares from the diagonal to halfway round,
    wrapping at the edge, which makes the triangle a rectangle of equal programs.
    """
    tiles = down * across
    item, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    # Programs that run together cover GROUP bands of rows, and so share their loads in L2.
    top, place = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
    height = tl.minimum(down - top, GROUP)
    first_row, step = (top + place % height) * ROWS, place // height
    first_column = step * COLUMNS
    if SYMMETRIC:
        squares = tl.cdiv(a_count, COLUMNS)
        first_column = (first_row // COLUMNS + step) % squares * COLUMNS
    rows, columns = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    has_row, has_column = rows < a_count, columns < b_count

    depth = tl.arange(0, DEPTH)
    a = A + item * a_item_stride + rows.to(tl.int64)[:, None] * a_row_stride + depth[None, :]
    b = B + item * b_item_stride + columns.to(tl.int64)[None, :] * b_row_stride + depth[:, None]
    G = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            left = tl.load(a + first, has_row[:, None], 0.0)
            right = tl.load(b + first, has_column[None, :], 0.0)
        else:
            left = tl.load(a + first, has_row[:, None] & (first + depth[None, :] < WIDTH), 0.0)
            right = tl.load(b + first, has_column[None, :] & (first + depth[:, None] < WIDTH), 0.0)
        if INTERPRETED:
            left, right = _widen(left), _widen(right)
        G = tl.dot(left, right, G, input_precision=PRECISION)

    if HOLLOW:  # noqa: SIM102 (the outer test is settled at compile time)
        if step == 0:
            G = tl.where(rows[:, None] == columns[None, :], 0.0, G)
    if NORMALIZE or POWER == 1:
        row_scales = tl.load(a_scales + item * a_scale_stride + rows, has_row, 0.0)[:, None]
        scales = tl.load(b_scales + item * b_scale_stride + columns, has_column, 0.0)[None, :]
    # With NORMALIZE the slopes are those with respect to G, which has not been scaled to cosines.
    size = row_scales * scales if NORMALIZE else tl.full([1, 1], 1.0, tl.float32)
    if POWER == 1:
        if NORMALIZE:
            counts = tl.abs(G) * size > _NOISE
        else:
            counts = tl.abs(G) > row_scales * _NOISE * scales
        # Copying G's sign bit is one instruction, where a comparison takes two.
        signed = (G.to(tl.int32, bitcast=True) & -(1 << 31)) | size.to(tl.int32, bitcast=True)
        slopes = tl.where(counts, signed.to(tl.float32, bitcast=True), 0.0)
    else:
        slopes = G * size * size
    if K is not None:
        weights = K + rows.to(tl.int64)[:, None] * k_stride + columns[None, :]
        slopes *= tl.load(weights, has_row[:, None] & has_column[None, :], 0.0)
    elif a_labels is not None:
        row_labels = tl.load(a_labels + rows, has_row, 0).to(tl.int32)
        labels = tl.load(b_labels + columns, has_column, 0).to(tl.int32)
        slopes *= tl.where(row_labels[:, None] == labels[None, :], within, between)

    share = tl.sum(tl.sum(slopes * G, 1))
    if K is None and a_labels is None:
        share *= within
    if SYMMETRIC:
        # The diagonal square holds each pair twice, and the one halfway round is reached twice.
        mirrored = (step > 0) & (2 * step != squares)
        share = tl.where(mirrored, share, 0.5 * share)
    tl.store(shares + item * share_stride + first_share + tile, share)

    if S is not None:
        if gains is not None:
            slopes *= tl.load(gains + item)
        slopes = _narrow(slopes, S.dtype.element_ty)
        # A panel of one item has fewer than 2³¹ entries.
        panel = S + item * s_item_stride
        tl.store(panel + (rows[:, None] * s_row_stride + columns[None, :]), slopes)
        if SYMMETRIC:  # noqa: SIM102
            if mirrored:
                tl.store(panel + (rows[:, None] + columns[None, :] * s_row_stride), slopes)


@triton.jit
def finish_rows(
    W,
    item_stride,
    row_stride,
    count,
    sums,
    scales,
    extras,
    gains,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Turn ``sums``, the products of the slopes with the rows, into the gradient, in place."""
    item, _, rows = _row_block(count, ROWS)
    present, flat = rows < count, item * count + rows
    starts, results = W + item * item_stride + rows.to(tl.int64) * row_stride, sums + flat * PADDED

    weights = tl.full([ROWS], 1.0, tl.float32)
    if gains is not None:
        weights /= tl.load(gains + item)
    if NORMALIZE:
        coarse = tl.load(extras + 2 * flat, present, 1.0)[:, None]
        inverse = tl.load(extras + 2 * flat + 1, present, 1.0)[:, None]
        weights /= tl.load(scales + flat, present, 1.0)
        products = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, WIDTH, COLUMNS):
            unit = _load_columns(starts, present, first, WIDTH, COLUMNS) * coarse * inverse
            products += unit * _load_columns(results, present, first, PADDED, COLUMNS)
        along = tl.sum(products, 1)[:, None]
    else:
        own = tl.load(extras + flat, present, 0.0)[:, None]
    for first in range(0, WIDTH, COLUMNS):
        w = _load_columns(starts, present, first, WIDTH, COLUMNS)
        total = _load_columns(results, present, first, PADDED, COLUMNS)
        if NORMALIZE:
            total = (total - along * (w * coarse * inverse)) * weights[:, None] * inverse * coarse
        else:
            total = total * weights[:, None] + own * w
        columns = first + tl.arange(0, COLUMNS)[None, :]
        tl.store(results[:, None] + columns, total, present[:, None] & (columns < PADDED))
