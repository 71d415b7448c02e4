"""Feeding the user's batches to a model."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Loss = Callable[[Any, Any], Tensor]


def moved(batch: Any, model: nn.Module) -> Any:
    """Return a batch on the model's device, and leave the given one as it is."""
    if isinstance(batch, Tensor):
        return batch.to(next(model.parameters()).device)
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
        result.update({key: moved(value, model) for key, value in batch.items()})
        return result
    if isinstance(batch, (list, tuple)):
        return getattr(batch, "_make", type(batch))(moved(item, model) for item in batch)
    return batch


def run(model: nn.Module, batch: Any) -> Tensor | None:
    """Call the model on a batch, and return the first of its outputs that is an array of reals.

    Of a tuple the model gets the items that it requires, which leaves out the labels.
    """
    if isinstance(batch, Mapping):
        output = model(**batch)
    elif isinstance(batch, (list, tuple)):
        parameters = inspect.signature(model.forward).parameters.values()
        needed = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        output = model(*batch[: max(1, needed)])
    else:
        output = model(batch)
    tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    return next((t for t in tensors if t.is_floating_point() and t.ndim), None)


def real_positions(batch: Any, model: nn.Module) -> list[Tensor]:
    """Return a mask, False at padding, for each sequence that a dict of inputs describes."""
    if not isinstance(batch, Mapping):
        return []
    tensors = {key: v for key, v in batch.items() if isinstance(v, Tensor) and v.ndim == 2}
    masks = [v != 0 for key, v in tensors.items() if key.endswith("attention_mask")]
    masks += [v == 0 for key, v in tensors.items() if key.endswith("key_padding_mask")]
    decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if decodes and "decoder_attention_mask" not in tensors:
        if "labels" in tensors:
            masks.append(tensors["labels"] != -100)
        elif "decoder_input_ids" in tensors:
            masks.append(torch.ones_like(tensors["decoder_input_ids"], dtype=torch.bool))
    return masks


def mask_for(positions: tuple[int, ...], masks: list[Tensor]) -> Tensor | None:
    """Return the flat mask of activations at these positions, or None if no mask fits them.

    When two fit, as a source's and a target's of equal length do, what either keeps is kept.
    """
    fitting = [m.flatten() for m in masks if positions in (m.shape, (m.numel(),))]
    fitting = fitting or [m.mT.flatten() for m in masks if positions == m.mT.shape]
    return torch.stack(fitting).any(0) if fitting else None
