"""Argument checks whose errors say what was found and what would work."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def number(
    name: str, value: object, minimum: float = 0.0, *, strict: bool = False, finite: bool = True
) -> float:
    """Return ``value`` as a float that is at least ``minimum``, or above it if ``strict``."""
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        found = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise TypeError(f"{name} must be a real number, but got {type(value).__name__} {found}.")
    result = float(value)
    in_range = result > minimum if strict else result >= minimum
    if not in_range or (finite and result == math.inf):
        bound = f"{'above' if strict else 'at least'} {minimum:g}"
        raise ValueError(f"{name} must be {'finite and ' if finite else ''}{bound}; got {value}.")
    return result


def auto_or_number(name: str, value: object, *, strict: bool = False) -> float | None:
    """Return ``value`` as `number` does, or None for ``"auto"``."""
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'{name} must be "auto" or a number; got {value!r}.')
    return None if isinstance(value, str) else number(name, value, strict=strict)


def integer(name: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` as an int that is at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but got {type(value).__name__} {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}.")
    return int(value)


def flag(name: str, value: object) -> bool:
    """Return ``value`` as a bool, refusing strings and numbers."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)


def choice(name: str, value: object, options: Collection[str]) -> str:
    """Return ``value`` if it is one of ``options``."""
    if not isinstance(value, str) or value not in options:
        listed = ", ".join([repr(option) for option in options])
        raise ValueError(f"{name} must be one of {listed}; got {value!r}.")
    return value


def native(value: Any) -> Any:
    """Return an array or a tensor as Python's own lists and numbers, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def listed(name: str, values: object) -> list[Any]:
    """Return one label per row as Python values, since tensors hash by identity, not by value."""
    values = native(values)
    if isinstance(values, (str, bytes, set, Mapping)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must have one entry per row, but got {type(values).__name__}.")
    return [native(value) for value in values]


def weights(name: str, value: object, axes: int) -> Tensor:
    """Return ``value`` if it is a dense real tensor of vectors (``axes=1``) or matrices (2)."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, but got {type(value).__name__}; pass a layer's "
            "`.weight`, or convert an array with `torch.as_tensor`."
        )
    if value.dtype not in _FLOATS:
        floats = "float64, float32, bfloat16 or float16"
        raise TypeError(f"{name} has dtype {value.dtype}; convert it to {floats}.")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}; convert it with `.to_dense()`.")
    if value.ndim < axes or 0 in value.shape[value.ndim - axes :]:
        expected = "(..., d) with d ≥ 1" if axes == 1 else "(..., T, d) with T, d ≥ 1"
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but must be {expected}.")
    return value


def penalised(name: str, value: object, axes: int) -> Tensor:
    """Check as `weights` does, and refuse a parameter that has the shape of a convolution's."""
    if isinstance(value, torch.nn.Parameter) and value.ndim >= 4:
        raise ValueError(
            f"{name} is a parameter of shape {tuple(value.shape)}, like a convolution's, and each "
            "of its kernels would be penalised alone. For a row per filter, pass "
            "torchortho.as_matrix(weight, 'conv'); if the leading axes are a batch, pass weight[:]."
        )
    return weights(name, value, axes)


def scalar(name: str, value: object, error: type[Exception] = TypeError) -> Tensor:
    """Return what a user's function gave, if it is a tensor of one element."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise error(f"{name} must return a tensor with one element, but gave {found}.")
    return value.reshape(())
