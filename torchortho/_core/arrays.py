"""The one reader of users' data: tensors, NumPy and masked arrays, sparse matrices and lists."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def on_host(values: Any) -> Any:
    """Turn a tensor into a NumPy or SciPy array, and masked entries into NaN; leave all else."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        if values.layout != torch.strided:
            from scipy.sparse import coo_array

            # It is not coalesced, since completion averages repeated entries.
            stored = values.to_sparse_coo()
            return coo_array((on_host(stored._values()), stored._indices().numpy()), values.shape)
        return (values.double() if values.dtype in (torch.half, torch.bfloat16) else values).numpy()
    if np.ma.is_masked(values):
        dtype = {"f": values.dtype, **dict.fromkeys("biu", float)}.get(values.dtype.kind, object)
        return values.astype(dtype).filled(np.nan)
    return values


def as_array(values: Any) -> np.ndarray:
    """Return a dense array, without turning a mixed list's numbers into strings, or rounding it."""
    array = np.asarray(on_host(values))
    if not isinstance(values, (list, tuple)):
        return array
    if array.dtype.kind in "US":
        mixed = np.array(values, dtype=object)
        return array if all(isinstance(v, (str, bytes)) for v in mixed.flat) else mixed
    rounded = array.dtype.kind == "f" and (abs(array) >= 2**53).any()
    return np.array(values, dtype=object) if rounded else array


def missing(values: np.ndarray) -> np.ndarray:
    """Mark NaN, NaT, None and pandas' NA."""
    if values.dtype != object:
        return values != values
    marks = [v is None or type(v).__name__ == "NAType" or v != v for v in values.flat]
    return np.array(marks, dtype=bool).reshape(values.shape)


def as_numbers(name: str, values: Any, error: type[Exception] = TypeError) -> np.ndarray:
    """Return real numbers in their own dtype, with NaN for each missing one."""
    try:
        array = as_array(values)
        if array.dtype == object:
            array = np.where(missing(array), np.nan, array).astype(float)
    except (TypeError, ValueError) as cause:
        raise error(f"{name} must be a rectangular array of real numbers: {cause}") from cause
    if array.dtype.kind not in "biuf":
        raise error(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array
