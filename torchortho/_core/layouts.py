"""How a layer stores its weight, and so which of its entries make up one row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from torchortho._core import checks

#: A layout as users write it, and as it is saved.
LayoutName = str | tuple[str, int] | None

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


@dataclass(frozen=True)
class Layout:
    """The parsed form of a layout. `as_matrix` describes what each part means."""

    name: str | None = None
    groups: int = 1
    #: Whether it takes the columns instead of the rows.
    columns: bool = False
    #: The number of rows in each block, if they are split into blocks.
    block: int | None = None

    @staticmethod
    def parse(layout: object, also: Sequence[str] = ()) -> "Layout":
        """Check and parse what a user wrote. ``also`` lists further names that the caller knows."""
        if layout is None:
            return Layout()
        grouped = isinstance(layout, (tuple, list)) and len(layout) == 2
        text, groups = layout if isinstance(layout, (tuple, list)) and grouped else (layout, 1)
        if not isinstance(text, str):
            raise TypeError(f"layout must be a name such as 'conv', or a pair; got {layout!r}.")
        text, block = _split_blocks(text) if "blocks" in text else (text, None)
        name = text if text in also else text.removesuffix(".T")
        if name not in _SHAPES and name not in also and (text or not block):
            raise ValueError(
                f"layout must be one of {', '.join(map(repr, _SHAPES))}; got {text!r}. Add '.T' "
                "for the columns. A Regularizer also takes 'columns' and 'wide'."
            )
        if grouped and name not in _CONVOLUTIONS:
            raise ValueError(f"Only 'conv' and 'conv_transpose' take groups; got {layout=}.")
        groups = checks.integer("The layout's groups", groups)
        return Layout(name or None, groups, text.endswith(".T"), block)

    @property
    def written(self) -> LayoutName:
        """The layout as a user would write it, which ``torch.load(weights_only=True)`` accepts."""
        parts = [self.name + ".T" * self.columns] if self.name else []
        text = ",".join([*parts, f"blocks:{self.block}"] if self.block else parts)
        return (text, self.groups) if self.groups > 1 else text or None

    def rows(self, weight: Tensor) -> Tensor:
        """Return a stored weight as ``(..., T, d)``."""
        self._check_shape(tuple(weight.shape))
        # A penalty refuses a bare parameter of four axes, which may be a convolution's.
        rows = weight[:] if weight.ndim >= 4 else weight
        if self.name in _CONVOLUTIONS:
            rows = rows.unflatten(0, (self.groups, -1))
            rows = (rows if self.name == "conv" else rows.transpose(1, 2)).flatten(2)
            rows = rows.squeeze(0) if self.groups == 1 else rows
        rows = rows.mT if (self.name in _INPUTS_FIRST) != self.columns else rows
        if self.block is None:
            return rows
        if rows.ndim < 2 or rows.shape[-2] % self.block:
            raise ValueError(
                f"'blocks:{self.block}' needs a number of rows that {self.block} divides, but the "
                f"weight's rows have shape {tuple(rows.shape)}. Give the rows in one block, such "
                "as a head's size, and not the number of blocks."
            )
        return rows.unflatten(-2, (-1, self.block))

    def stored(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """Invert `rows` for a weight of ``shape``; ``weight.copy_`` then keeps its strides."""
        rows = rows if self.block is None else rows.flatten(-3, -2)
        rows = rows.mT if (self.name in _INPUTS_FIRST) != self.columns else rows
        if self.name == "conv_transpose":
            rows = rows.reshape(self.groups, shape[1], shape[0] // self.groups, -1).transpose(1, 2)
        return rows if rows.shape == tuple(shape) else rows.reshape(tuple(shape))

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if self.name is None:
            if len(shape) > 2:
                raise ValueError(
                    f"A weight of shape {shape} needs a layout: pass layout='conv', "
                    "'conv_transpose' or ('conv', groups) for a convolution, and 'batch' or "
                    "'batch_inputs_first' for a stack of matrices."
                )
            return
        fewest, most, stored = _SHAPES[self.name]
        if not fewest <= len(shape) <= most:
            raise ValueError(
                f"layout={self.written!r} is for a weight of shape {stored}, but this one has "
                f"shape {shape}."
            )
        if shape[0] % self.groups:
            raise ValueError(
                f"layout={self.written!r} needs a first axis divisible by {self.groups}, but the "
                f"weight has shape {shape}; pass the layer's own `groups`."
            )


def _split_blocks(text: str) -> tuple[str, int]:
    """Return a layout's text without its ``"blocks:n"``, and that n."""
    name, _, last = text.rpartition(",")
    digits = last.strip().removeprefix("blocks:")
    if not digits.isdecimal() or int(digits) == 0 or "blocks" in name:
        raise ValueError(
            "A layout with blocks must end in the number of rows in each, as 'blocks:64' and "
            f"'inputs_first,blocks:64' do; got {text!r}."
        )
    return name, int(digits)


def as_matrix(weight: Tensor, layout: LayoutName = None) -> Tensor:
    """Return a layer's weight as ``(..., T, d)``, with one row per output unit.

    The result is differentiable, and is a view when the strides allow it. ``layout`` says how the
    weight is stored:

    - ``None`` for at most two axes, or ``"linear"`` or ``"embedding"``: as rows already.
    - ``"inputs_first"``: ``(in, out)``, as in GPT-2.
    - ``"conv"`` or ``"conv_transpose"``: filters, which become ``(out, in·kernel)``. With g > 1
      groups, ``("conv", g)`` or ``("conv_transpose", g)`` gives ``(g, out/g, in/g·kernel)``.
    - ``"batch"`` or ``"batch_inputs_first"``: a stack ``(..., out, in)`` or ``(..., in, out)``.

    A name followed by ``".T"``, such as ``"conv.T"``, gives the columns instead. ``"blocks:n"``,
    alone or after a comma as in ``"inputs_first,blocks:64"``, then makes every n rows a matrix of
    their own: ``(..., T/n, n, d)``.

    >>> import torch
    >>> as_matrix(torch.nn.Conv2d(4, 6, 3, groups=2).weight, ("conv", 2)).shape
    torch.Size([2, 3, 18])
    """
    return Layout.parse(layout).rows(checks.weights("weight", weight, 1))


def from_matrix(rows: Tensor, shape: Sequence[int], layout: LayoutName) -> Tensor:
    """Invert `as_matrix` for a weight of ``shape``."""
    return Layout.parse(layout).stored(rows, shape)
