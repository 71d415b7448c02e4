"""Matrices of one shape as one tensor, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor


def stack(matrices: Sequence[Tensor]) -> Tensor:
    """Join matrices of one shape along a new first axis; a single one is returned as it is."""
    if len(matrices) == 1:
        return matrices[0]
    if matrices[0].stride(-1) != 1:
        # Copy in the order of storage, which is several times faster than transposing.
        return torch.stack([matrix.mT for matrix in matrices]).mT
    return torch.stack(list(matrices))


def unstack(stacked: Tensor, count: int) -> Sequence[Tensor]:
    """Invert ``stack`` for ``count`` matrices."""
    return stacked.unbind() if count > 1 else [stacked]
