"""How a layer stores its weight, and so which of its entries make up one row."""

import math
from collections.abc import Sequence

from torch import Tensor

from torchortho._core import checks

Layout = str | tuple[str, int] | None

# Each name's fewest and most axes, and the stored shape that it stands for.
_SHAPES = {
    "linear": (2, 2, "(out, in)"),
    "embedding": (2, 2, "(entries, features)"),
    "inputs_first": (2, 2, "(in, out)"),
    "conv": (3, math.inf, "(out, in / groups, *kernel)"),
    "conv_transpose": (3, math.inf, "(in, out / groups, *kernel)"),
    "batch": (2, math.inf, "(..., out, in)"),
    "batch_inputs_first": (2, math.inf, "(..., in, out)"),
}
_INPUTS_FIRST = ("inputs_first", "batch_inputs_first")
_CONVOLUTIONS = ("conv", "conv_transpose")


def as_matrix(weight: Tensor, layout: Layout = None) -> Tensor:
    """Return a layer's weight as ``(..., T, d)``, with one row per output unit.

    ================================  ===========================  ==========================
    ``layout``                        Stored as                    Result
    ================================  ===========================  ==========================
    ``None``                          at most two axes             unchanged
    ``"linear"``, ``"embedding"``     ``(T, d)``                   unchanged
    ``"inputs_first"``                ``(in, out)``                ``(out, in)``
    ``"conv"``                        ``(out, in, *kernel)``       ``(out, in·kernel)``
    ``"conv_transpose"``              ``(in, out, *kernel)``       ``(out, in·kernel)``
    ``("conv", g)``                   ``(out, in/g, *kernel)``     ``(g, out/g, in/g·kernel)``
    ``("conv_transpose", g)``         ``(in, out/g, *kernel)``     ``(g, out/g, in/g·kernel)``
    ``"batch"``                       ``(..., out, in)``           unchanged
    ``"batch_inputs_first"``          ``(..., in, out)``           ``(..., out, in)``
    ================================  ===========================  ==========================

    A name followed by ``".T"``, such as ``"conv.T"``, gives the columns instead. One group adds
    no batch axis. The result is differentiable, and is a view when the strides allow it.

    >>> import torch
    >>> as_matrix(torch.nn.Conv2d(4, 6, 3, groups=2).weight, ("conv", 2)).shape
    torch.Size([2, 3, 18])
    """
    checks.weights("weight", weight, 1)
    if layout is None:
        if weight.ndim > 2:
            raise ValueError(
                f"A weight of shape {tuple(weight.shape)} needs a layout: pass layout='conv', "
                "'conv_transpose' or ('conv', groups) for a convolution, and 'batch' or "
                "'batch_inputs_first' for a stack of matrices."
            )
        return weight
    name, groups, columns = _parse(layout)
    fewest, most, stored = _SHAPES[name]
    if not fewest <= weight.ndim <= most:
        raise ValueError(
            f"layout={layout!r} is for a weight of shape {stored}, but this one has shape "
            f"{tuple(weight.shape)}."
        )
    if weight.shape[0] % groups:
        raise ValueError(
            f"layout={layout!r} needs a first axis divisible by {groups}, but the weight has "
            f"shape {tuple(weight.shape)}; pass the layer's own `groups`."
        )
    rows = weight
    if name in _CONVOLUTIONS:
        rows = rows.unflatten(0, (groups, -1))
        rows = (rows if name == "conv" else rows.transpose(1, 2)).flatten(2)
        rows = rows.squeeze(0) if groups == 1 else rows
    return rows.mT if (name in _INPUTS_FIRST) != columns else rows


def from_matrix(rows: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """Invert :func:`as_matrix` for a weight of ``shape``; ``weight.copy_`` then keeps strides."""
    if layout is None:
        return rows
    name, groups, columns = _parse(layout)
    if (name in _INPUTS_FIRST) != columns:
        rows = rows.mT
    if name == "conv_transpose":
        rows = rows.reshape(groups, shape[1], shape[0] // groups, -1).transpose(1, 2)
    return rows.reshape(tuple(shape))


def check_layout(layout: object) -> Layout:
    """Return ``layout`` as a hashable value that ``torch.load(weights_only=True)`` accepts."""
    if layout is None:
        return None
    name, groups, columns = _parse(layout)
    name += ".T" if columns else ""
    return name if groups == 1 else (name, groups)


def _parse(layout: object) -> tuple[str, int, bool]:
    """Return a layout's name, its number of groups and whether it takes the columns."""
    grouped = isinstance(layout, (tuple, list)) and len(layout) == 2
    full, groups = layout if isinstance(layout, (tuple, list)) and grouped else (layout, 1)
    if not isinstance(full, str):
        raise TypeError(
            f"layout must be a name such as 'conv', or a pair such as ('conv', groups); got "
            f"{layout!r}."
        )
    name = checks.choice("layout", full.removesuffix(".T"), _SHAPES)
    if grouped and name not in _CONVOLUTIONS:
        raise ValueError(f"Only 'conv' and 'conv_transpose' take groups; got layout={layout!r}.")
    return name, checks.integer("The layout's groups", groups), full.endswith(".T")
