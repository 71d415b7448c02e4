"""Matrices of one shape as one tensor, and back."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_CPU_ENTRIES = 2**20


def batch_entries(device: torch.device) -> int:
    """Return the most entries to stack into one batch. A larger weight goes alone, with no copy.

    A CPU gains from batching only while the calls cost more than the copy. A GPU's limit follows
    its memory, except in distributed training, where all ranks must form the same batches.
    """
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if device.type == "cuda" and not is_distributed:
        return torch.cuda.get_device_properties(device).total_memory // 1024
    return _CPU_ENTRIES if device.type == "cpu" else 2**25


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
