"""Matrix products of half-precision factors, summed in float32 and never rounded back."""

import torch
from torch import Tensor


def tf32_allowed() -> bool:
    """Say whether torch lets CUDA round the factors of a float32 product to TF32."""
    # Reading `allow_tf32` raises once the newer setting has been used. This reflects both.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def has_mixed_products(dtype: torch.dtype, device: torch.device) -> bool:
    """Say whether cuBLAS will multiply factors of ``dtype`` straight into a float32 result."""
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8


def add_product(out: Tensor, A: Tensor, B: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """Set the batch ``out`` to beta·out + alpha·A B. With beta = 0 its old entries are not read."""
    if A.dtype != out.dtype and has_mixed_products(A.dtype, A.device):
        return torch.baddbmm(out, A, B, out_dtype=out.dtype, beta=beta, alpha=alpha, out=out)
    return out.baddbmm_(A.to(out.dtype), B.to(out.dtype), beta=beta, alpha=alpha)
