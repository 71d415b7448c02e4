"""Every setting that decides how fast the Triton back end runs. None changes what it computes.

``python -m benchmarks.gpu --tune`` sweeps them. The tiles must fit the registers and the shared
memory of every card from sm_80 to sm_120. Those for half types were timed on an H100.
"""

from typing import NamedTuple

import torch

from torchortho._core.products import tf32_allowed


class Tile(NamedTuple):
    """One program's part of the Gram matrix. ``columns`` is a multiple of ``rows``."""

    rows: int
    columns: int
    #: The entries of each row that one step of the product reads.
    depth: int
    warps: int
    #: The steps whose loads are in flight at once.
    stages: int
    #: The bands of rows that neighbouring programs share.
    group: int = 8


#: By the kind of product, then by the size of the problem; see ``size_class``.
TILES = {
    ("half", "tiny"): Tile(16, 16, 128, 2, 4),
    ("half", "small"): Tile(64, 64, 64, 4, 4),
    ("half", "large"): Tile(128, 128, 64, 8, 3),
    ("tf32", "tiny"): Tile(16, 16, 64, 2, 4),
    ("tf32", "small"): Tile(64, 64, 32, 4, 4),
    ("tf32", "large"): Tile(128, 128, 32, 8, 3),
    ("ieee", "tiny"): Tile(16, 16, 32, 2, 3),
    ("ieee", "small"): Tile(64, 64, 16, 4, 3),
    ("ieee", "large"): Tile(64, 64, 16, 4, 3),
}

#: The slopes are held for one panel at a time, of at most this many rows and columns: 512 MiB in
#: half precision. Smaller panels give cuBLAS too few tiles to fill a large card.
PANEL = 16384

#: From this many rows on, float32 input keeps its signs in bfloat16.
NARROW_SIGNS_FROM = 1024

#: The block of a kernel that works row by row: its rows, columns and warps.
ROW_BLOCK = (4, 256, 4)

#: ``"auto"`` takes the kernels from this many multiplications in the Gram matrices. Below that,
#: launching takes longer than computing, and torch's operators launch faster than Triton's.
AUTO_FROM = {"half": 2**33, "tf32": 2**35, "ieee": 2**33}

#: The T/d from which torch's d × d route, in float32, should beat tensor cores on the squared
#: cosines of a half type. It is estimated from their operations and an H100's rates, not timed.
TALL_COSINES_FROM = 16


def kind(dtype: torch.dtype) -> str:
    """Name the Gram product for this input: ``"half"``, ``"tf32"``, or ``"ieee"`` for float32."""
    return "half" if dtype != torch.float32 else "tf32" if tf32_allowed() else "ieee"


def size_class(items: int, rows: int, columns: int) -> str:
    """Say whether ``items`` Gram matrices of this shape can keep a card busy with large tiles."""
    if max(rows, columns) <= 32:
        return "tiny"
    return "large" if min(rows, columns) > 64 and items * rows * columns >= 2048**2 else "small"
