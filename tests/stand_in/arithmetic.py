"""Where a device computes other numbers than the CPU does, or has products that the CPU lacks."""

import torch

#: The position of each matrix product's first factor. The second follows it.
_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1}
_UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
}


def bind(operator, name, device, capability):
    """Return the function that computes an operator as the device would under today's settings."""
    first = _FIRST_FACTOR.get(name.removesuffix("_"))
    if first is not None and device.type == "cuda":
        if operator._overloadname.startswith("dtype"):
            return _widening_product(name, first, capability)
        if capability >= (8, 0) and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return _tf32_product(operator, first)
    if name == "_linalg_svd" and device.type == "cuda":
        return lambda *args, driver=None, **kwargs: operator(*args, **kwargs)
    if name == "histc" and device.type == "cuda":  # Only there does it take integers.
        return lambda x, *args: operator(x.double(), *args).to(x.dtype)
    if name in _UNINITIALISED:
        return lambda *args, **kwargs: soil(operator(*args, **kwargs))
    return operator


def soil(x):
    """Fill the storage of x with ones in every bit, which any floating type reads as NaN."""
    if x.layout == torch.strided and x.is_cpu:
        x.untyped_storage().fill_(1 if x.dtype == torch.bool else 255)
    return x


def round_to_tf32(x):
    """Round float32 to ten bits after the point. Any other tensor is returned as it is."""
    if x.dtype != torch.float32 or x.layout != torch.strided:
        return x
    dropped = 2**13
    bits = (x.view(torch.int32) + dropped // 2) & -dropped
    return bits.view(torch.float32).where(x.isfinite(), x)


def _tf32_product(operator, first):
    def product(*args, **kwargs):
        A, B = map(round_to_tf32, args[first : first + 2])
        return operator(*args[:first], A, B, *args[first + 2 :], **kwargs)

    return product


def _widening_product(name, first, capability):
    """Return the form of a product that takes ``out_dtype``, which only CUDA has."""

    def product(*args, **kwargs):
        *operands, dtype = args
        A, B = operands[first:]
        if A.dtype != B.dtype or dtype not in (A.dtype, torch.float32):
            raise RuntimeError(f"{name} cannot multiply {A.dtype} by {B.dtype} into {dtype}.")
        if A.dtype == torch.bfloat16 and capability < (8, 0):
            raise RuntimeError(f"{name} from bfloat16 to float32 needs compute capability 8.0.")
        if A.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
            raise RuntimeError(f"{name} from float16 to float32 forbids allow_fp16_accumulation.")
        shape = (*A.shape[:-1], B.shape[-1])
        if "out" in kwargs and any(x.shape != shape for x in (*operands[:first], kwargs["out"])):
            raise RuntimeError(f"{name} with out_dtype and out neither broadcasts nor resizes.")
        return getattr(torch, name)(*(x.to(dtype) for x in operands), **kwargs)

    return product
