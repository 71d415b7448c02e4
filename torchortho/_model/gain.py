"""How far a convolution's gain on its inputs can exceed σ₁ of its matrix of filters.

The layer gathers patches of its input and multiplies each by that matrix. If no input value occurs
more than m times among the patches, gathering lengthens the input by at most √m. Smooth filters
attain that. A transposed convolution is the adjoint of the convolution with the same weight.
"""

import functools
import math
from typing import Any

import numpy as np
from torch import nn

from torchortho._core.layouts import Layout
from torchortho._model.kinds import CONVOLUTIONS, TRANSPOSED

_NUMPY_MODES: dict[str, Any] = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}


def gain_factor(layer: nn.Module, layout: Layout) -> float:
    """Return a bound on the layer's gain over the largest σ₁ of its rows; NaN if none is known."""
    if not isinstance(layer, CONVOLUTIONS + TRANSPOSED):
        return 1.0
    if layout.groups != layer.groups or layout.name not in ("conv", "conv_transpose"):
        return math.nan
    if layout.name == "conv_transpose":  # Each input value meets every tap once.
        return math.sqrt(math.prod(layer.kernel_size)) if layer.transposed else math.nan
    pads = layer._reversed_padding_repeated_twice
    sides = reversed([*zip(pads[::2], pads[1::2], strict=True)])
    axes = zip(layer.kernel_size, layer.stride, layer.dilation, sides, strict=True)
    return math.sqrt(math.prod(_overlap(*axis, layer.padding_mode) for axis in axes))


@functools.cache
def _overlap(size: int, stride: int, dilation: int, sides: tuple[int, int], mode: str) -> int:
    """Count the most times that one position of an axis occurs in the patches, at any length."""
    most = math.ceil(size / (stride // math.gcd(stride, dilation)))
    if mode == "zeros":
        return most
    # Other padding repeats positions near the ends, in a pattern that short inputs show in full.
    span = dilation * (size - 1) + 1
    shortest = {"circular": max(sides), "reflect": max(sides) + 1}.get(mode, 1)
    for length in range(max(1, shortest, span - sum(sides)), 2 * (span + max(sides) + stride)):
        padded = np.pad(np.arange(length), sides, _NUMPY_MODES[mode])
        patches = np.lib.stride_tricks.sliding_window_view(padded, span)[::stride, ::dilation]
        most = max(most, int(np.bincount(patches.ravel()).max()))
    return most
