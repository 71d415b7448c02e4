"""Which exact decomposition, and which of cuSOLVER's drivers, suits a matrix on its device.

The CUDA rules follow from how torch calls cuSOLVER; ``python -m benchmarks.gpu`` races both
methods on each side of them.
"""

import torch
from torch import Tensor

from torchortho._core.numerics import widest

#: cuSOLVER takes the SVDs of a whole batch in one launch if neither side is longer than this.
_BATCHED_SVD_SIDE = 32


def exact_method(method: str, W: Tensor) -> str:
    """Return the decomposition, ``"svd"`` or ``"gram"``, that ``method`` means for ``W``.

    Past 32 on either side CUDA takes SVDs one matrix at a time, whereas Gram matrices come from
    one batched product and are only as large as the smaller side.
    """
    if method in ("svd", "gram"):
        return method
    if W.dtype == torch.float64 or widest(W.device) != torch.float64:
        return "svd"
    return "svd" if _is_cusolver(W) and _is_small(W) else "gram"


def svd_driver(X: Tensor) -> str | None:
    """Return CUDA's slower QR driver where its default, Jacobi's method, loses too many digits.

    That is in float32, unless the matrices are small enough for it to take the batch at once.
    """
    return "gesvd" if _is_cusolver(X) and X.dtype != torch.float64 and not _is_small(X) else None


def _is_cusolver(X: Tensor) -> bool:
    return X.is_cuda and torch.version.hip is None


def _is_small(X: Tensor) -> bool:
    return max(X.shape[-2:]) <= _BATCHED_SVD_SIDE
