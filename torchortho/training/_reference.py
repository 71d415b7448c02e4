"""Reference weights W₀, with which a penalty acts on the update W − W₀."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchortho._core import checks
from torchortho._core.layouts import Layout
from torchortho._core.numerics import working
from torchortho._model.names import WRAPPED, places
from torchortho._model.shards import fsdp_shards, is_sharded
from torchortho._model.weight import Weight

Reference = Literal["initial"] | nn.Module | Mapping[str, Tensor] | None


@torch.no_grad()
def refer(weights: Sequence[Weight], model: nn.Module, reference: Reference) -> None:
    """Give each of a model's weights a copy of its counterpart in ``reference``."""
    if reference is None:
        return
    if isinstance(reference, str):
        checks.choice("reference", reference, ["initial"])
        reference = model
    if isinstance(reference, nn.Module):
        found = _of_model(weights, reference)
    elif isinstance(reference, Mapping):
        found = {_unwrapped(str(name)): tensor for name, tensor in reference.items()}
    else:
        raise TypeError(
            f"reference must be 'initial', a model or a state dict, but got "
            f"{type(reference).__name__}."
        )
    for weight in weights:
        # A state dict does not say whether 'module' is DDP's or a layer's own name.
        tensor = found.get(weight.name, found.get(f"module.{weight.name}"))
        if tensor is None:
            raise ValueError(
                f"The reference has no {weight.name}. Give one with the model's own names, or "
                "leave that weight out with exclude=."
            )
        weight.refer(checked_reference(weight, tensor))


@torch.no_grad()
def check_initial(weights: Iterable[Weight]) -> None:
    """Raise if a weight is further from its initial copy than from zero.

    Unrelated weights are, and fine-tuned ones are not. Shards are left out, as the ranks might
    disagree on them.
    """
    for weight in sorted(weights, key=lambda weight: weight.name):
        tensor = weight.tensor()
        if weight.reference is None or tensor.is_meta or is_sharded(tensor):
            continue
        if working(tensor - weight.origin(tensor)).norm() > working(tensor).norm():
            raise ValueError(
                f"{weight.name} is no longer anything like the copy that reference='initial' took, "
                "and the penalty would draw it back there. Make the Regularizer after loading the "
                "weights, or to resume a run, load its state too. If that copy is the one you "
                "mean, pass its weights as reference=."
            )


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def _of_model(weights: Sequence[Weight], model: nn.Module) -> dict[str, Any]:
    """Return the tensors that ``model`` has under these weights' names."""
    modules, shards = {place.name: place.module for place in places(model)}, fsdp_shards(model)
    found = {}
    for weight in weights:
        module = modules.get(weight.name.rpartition(".")[0])
        if module is not None and weight.attribute in dir(module):
            layout = Layout(weight.layout.name and "batch")  # Any that fits the axes will do.
            other = Weight(weight.name, module, weight.attribute, layout)
            other.refresh(shards)
            found[weight.name] = other.tensor()
    return found


def checked_reference(weight: Weight, tensor: Tensor) -> Tensor:
    name = f"The reference for {weight.name}"
    if checks.weights(name, tensor, 1).shape != weight.stored_shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but the weight has {weight.stored_shape}. "
            "Leave a resized layer out with exclude=."
        )
    if tensor.is_meta or weight.parameters()[0].is_meta:
        raise ValueError(
            f"{weight.name} or its reference is on the meta device, and has no values. Load the "
            "weights before making the Regularizer."
        )
    return tensor


def lost_reference(source: str) -> str:
    """Return the message for a run that resumes with no record of its initial weights."""
    return (
        f"{source} lacks the reference weights, and the copy that this Regularizer took may be of "
        "trained ones. Pass the original model or its state dict as reference=."
    )
