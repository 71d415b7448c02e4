"""Removing the dead units between two layers, and the resizing of a layer that this takes."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchortho._core.numerics import accumulator
from torchortho._core.warn import warn_caller
from torchortho._model.kinds import CONVOLUTIONS, EMBEDDINGS, TRANSPOSED, derives_from
from torchortho._model.thin import check_values, obstacle
from torchortho._model.weight import computed_weights

Activation = Callable[[Tensor], Tensor] | None


@torch.no_grad()
def prune(layer: Any, following: Any, activation: Activation) -> tuple[Any, Any]:
    """Return copies of two layers without the first one's dead units, and with the same outputs.

    A unit is dead if its weights in either layer are exactly zero, as the prox of ``GroupLasso``
    leaves them. Its constant output moves into the bias of ``following``, which gets one if need
    be. No bias can replace a constant that meets zero padding: such a unit stays, with a warning.

    Args:
        layer: A linear layer, GPT-2's ``Conv1D`` or a convolution without groups. Nothing but
            ``following`` may read its output.
        following: Likewise. A linear layer after a convolution reads the channels flattened.
        activation: What lies between them and acts on each number alone, or None. Leave out
            dropout, and pooling that maps a constant to itself.

    >>> layer, following = nn.Linear(8, 5), nn.Linear(5, 2)
    >>> layer.weight.data[:3] = 0
    >>> [tuple(part.weight.shape) for part in prune(layer, following, activation=torch.relu)]
    [(2, 8), (2, 2)]
    """
    for name, given in ("layer", layer), ("following", following):
        if reason := irregular(given):
            found = f"{type(given).__name__} {reason}"
            raise TypeError(f"{name} must be a plain linear layer or convolution, but {found}.")
        check_values(given)
    first, second = copy.deepcopy(layer), copy.deepcopy(following)
    rows, reading = by_output(first), by_output(second).movedim(1, 0)
    units, inputs = len(rows), len(reading)
    flattened = rows.ndim > reading.ndim == 2 and inputs % units == 0
    if inputs != units and not flattened:
        raise ValueError(
            f"layer has {units} units, but following takes {inputs} inputs; pass the layer that "
            "reads its output."
        )
    reading = reading.unflatten(0, (units, -1))
    bias = rows.new_zeros(units) if first.bias is None else first.bias
    constants = _activated(activation, bias, rows.ndim - 2)

    unread = ~reading.flatten(1).any(1)
    dead = unread | ~rows.flatten(1).any(1)
    if not _has_uniform_response(second) and (stuck := dead & ~unread & (constants != 0)).any():
        warn_caller(
            f"{int(stuck.sum())} dead units stay: their output is a constant other than 0, whose "
            "effect varies with position under zero padding or in a transposed convolution, so "
            "that no bias can replace it."
        )
        dead &= ~stuck
    dead[0] &= not dead.all()  # A convolution needs a channel.

    response = reading[dead].movedim(2, 1).flatten(2).sum(2, dtype=accumulator(reading.dtype))
    shift = (constants[dead].to(response).unsqueeze(1) * response).sum(0)
    biased = second.bias is not None or shift.any()
    shift = shift if second.bias is None else shift + second.bias
    assign(first, rows[~dead], None if first.bias is None else bias[~dead])
    assign(second, reading[~dead].flatten(0, 1).movedim(0, 1), shift if biased else None)
    return first, second


def irregular(layer: Any) -> str | None:
    """Say why a layer's inputs or outputs cannot be removed, or return None if they can."""
    if isinstance(layer, EMBEDDINGS):
        return "is an embedding"
    if getattr(layer, "groups", 1) != 1:
        return "has groups"
    return obstacle(layer) or ("computes its weight" if computed_weights(layer) else None)


def inputs_first(layer: nn.Module) -> bool:
    return isinstance(layer, TRANSPOSED) or derives_from(layer, "Conv1D", "transformers")


def by_output(layer: Any) -> Tensor:
    """Return a view of a layer's weight with the outputs on its first axis, and then the inputs."""
    return layer.weight.transpose(0, 1) if inputs_first(layer) else layer.weight


def assign(layer: Any, weight: Tensor, bias: Tensor | None) -> None:
    """Give a layer new parameters of any size. ``weight`` is laid out as ``by_output`` gives it."""
    sizes = dict.fromkeys(("out_features", "out_channels", "nf"), weight.shape[0])
    sizes |= dict.fromkeys(("in_features", "in_channels", "nx"), weight.shape[1])
    vars(layer).update({name: size for name, size in sizes.items() if name in vars(layer)})
    weight = weight.transpose(0, 1) if inputs_first(layer) else weight
    for name, values in ("weight", weight), ("bias", bias):
        if values is not None:
            old = layer.weight if getattr(layer, name) is None else getattr(layer, name)
            setattr(layer, name, nn.Parameter(values.to(old).contiguous(), old.requires_grad))


def _has_uniform_response(layer: nn.Module) -> bool:
    """Say whether a constant input channel adds the same at every position of the output."""
    if isinstance(layer, CONVOLUTIONS) and layer.padding_mode == "zeros":
        return not any(layer._reversed_padding_repeated_twice)
    return not isinstance(layer, TRANSPOSED)


def _activated(activation: Activation, bias: Tensor, axes: int) -> Tensor:
    """Return activation(bias), having checked that it treats every number alike and alone."""
    if activation is None:
        return bias
    if not callable(activation) or isinstance(activation, type):
        raise TypeError(
            f"activation must be a function such as torch.relu, a module such as nn.GELU(), or "
            f"None, but got {activation!r}."
        )
    if isinstance(activation, nn.Module):
        activation = copy.deepcopy(activation).eval()
    advice = (
        "activation must act on each number alone, and alike, for otherwise removing a unit "
        "changes the others. Leave out pooling that maps a constant to itself. Fold a batch norm "
        "into the layer first, with torch.nn.utils.fusion.fuse_conv_bn_eval or fuse_linear_bn_eval."
    )
    values = torch.cat([bias, bias.new_tensor([-1.0, 2.0])])
    try:
        # The values lie along the batch's axis, then along the units', then along each other one.
        column = values.view(-1, 1, *[1] * axes)
        alone, *others = (
            activation(column.movedim(0, axis).clone()).flatten() for axis in range(column.ndim)
        )
        torch.testing.assert_close(others, [alone] * len(others))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise ValueError(advice) from error
    return alone[: len(bias)]
