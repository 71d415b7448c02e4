"""Which exact decomposition, and which of cuSOLVER's drivers, suits a matrix on its device.

The CUDA rules follow from how torch calls cuSOLVER; ``python -m benchmarks.gpu`` races both
methods on each side of them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchortho._core.numerics import widest

#: cuSOLVER takes the SVDs of a whole batch in one launch if neither side is longer than this.
_BATCHED_SVD_SIDE = 32
#: cuSOLVER's eigensolver is reported to refuse a batch above about 32,000.
_EIGH_BATCH = 2**13


def exact_method(method: str, W: Tensor) -> str:
    """Return the decomposition, ``"svd"`` or ``"gram"``, that ``method`` means for ``W``.

    Past 32 on either side CUDA takes SVDs one matrix at a time, whereas Gram matrices come from
    one batched product and are only as large as the smaller side. They need float64.
    """
    if widest(W.device) != torch.float64:
        return "svd"
    if method in ("svd", "gram"):
        return method
    return "svd" if W.dtype == torch.float64 or (_is_cusolver(W) and _is_small(W)) else "gram"


def svd_driver(X: Tensor) -> str | None:
    """Return CUDA's slower QR driver where its default, Jacobi's method, loses too many digits.

    That is in float32, unless the matrices are small enough for it to take the batch at once.
    """
    return "gesvd" if _is_cusolver(X) and X.dtype != torch.float64 and not _is_small(X) else None


def in_parts(eigh: Callable[[Tensor], Any], M: Tensor) -> Any:
    """Apply torch's ``eigh`` or ``eigvalsh`` to as many matrices at a time as the device takes."""
    if not M.is_cuda or math.prod(M.shape[:-2]) <= _EIGH_BATCH:
        return eigh(M)
    items = max(1, _EIGH_BATCH // math.prod(M.shape[1:-2]))
    return torch.vmap(lambda item: in_parts(eigh, item), chunk_size=items)(M)


def _is_cusolver(X: Tensor) -> bool:
    return X.is_cuda and torch.version.hip is None


def _is_small(X: Tensor) -> bool:
    return max(X.shape[-2:]) <= _BATCHED_SVD_SIDE
