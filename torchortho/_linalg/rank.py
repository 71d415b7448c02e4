"""The rank of a matrix that has been stored with rounding errors."""

import torch
from torch import Tensor

from torchortho._core.numerics import accumulator

#: The error allowed for a decomposition grows with a matrix's sides. Counting them only up to this
#: length keeps it near 1e-4 of σ₁ in float32, where a vocabulary would take it to 1e-2.
_LONGEST_SIDE = 1024


def numerical_rank(
    singular_values: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    tol: float | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    """Count the singular values, largest first, of matrices of ``shape`` stored in ``dtype``.

    Those at or below ``tol·σ₁`` do not count. The default limit is the larger of two errors:
    the decomposition's, and the error of rounding to ``dtype`` plus each matrix's ``noise``.
    """
    largest = singular_values[..., :1]
    if tol is not None:
        return (singular_values > tol * largest).sum(-1)
    rows, columns = shape[-2:]
    side = min(max(rows, columns, 8), _LONGEST_SIDE)
    decomposed = side * torch.finfo(accumulator(dtype)).eps * largest
    # Independent errors of relative size eps/2 have about this spectral norm, at the most.
    spread = min(1.0, rows**-0.5 + columns**-0.5)
    stored = spread * torch.finfo(dtype).eps / 2 * singular_values.norm(dim=-1, keepdim=True)
    if noise is not None:
        stored = stored + noise.to(stored).unsqueeze(-1)
    return (singular_values > torch.maximum(decomposed, stored)).sum(-1)
