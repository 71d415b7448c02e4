"""Feeding the user's batches to a model, and finding their padding."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from torchortho.compression._huggingface import is_pretrained, outermost
from torchortho.compression._layers import copy_sharing

Loss = Callable[[Any, Any], Tensor]
#: The most batches that are held back, to choose between cuts.
HELD_BACK = 8


def progress(items: Iterable, description: str, verbose: bool) -> Any:
    """Show a bar, once the loop has run for a second."""
    return tqdm(items, description, delay=1, leave=False, disable=not verbose)


def started(data: Any) -> tuple[Any, Iterator]:
    """Return the first batch, and an iterator over all of them. The data are read only once."""
    if isinstance(data, (Tensor, Mapping, str)) or not isinstance(data, Iterable):
        raise TypeError(
            f"data must yield batches, as a list or a DataLoader does, but got a "
            f"{type(data).__name__}. Pass [batch] for one, or `tensor.split(32)`."
        )
    for first in (batches := iter(data)):
        return first, itertools.chain([first], batches)
    raise ValueError("data yielded no batch. A generator can be read only once.")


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


def positional(model: nn.Module) -> tuple[list[str], list[inspect.Parameter]]:
    """Return the names of the inputs that a model requires, and its other positional inputs."""
    parameters = inspect.signature(model.forward).parameters.values()
    inputs = [p for p in parameters if p.kind <= p.VAR_POSITIONAL]
    required = [p.name for p in inputs if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return required, inputs[max(1, len(required)) :]


def run(model: nn.Module, batch: Any) -> list[Tensor]:
    """Call the model on a batch, and return those of its outputs that are arrays of reals.

    Of a tuple the model gets the items that it requires, and the others are taken for labels.
    """
    batch, (required, optional) = moved(batch, model), positional(model)
    if isinstance(batch, (list, tuple)):
        needed = max(1, len(required))
        extra = optional[0] if optional and len(batch) > needed else None
        if extra and extra.name != "labels" and not isinstance(extra.default, bool):
            raise ValueError(
                f"Item {needed} of a batch may be a label, or the model's input `{extra.name}`. "
                "Make each batch a dict of the inputs by name, or leave out the labels."
            )
        output = model(*batch[:needed])
    # A model of sentence-transformers takes the whole dict as its one input.
    elif isinstance(batch, Mapping) and (len(required) != 1 or required[0] in batch):
        output = model(**batch)
    else:
        output = model(batch)
    leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    return [t for t in leaves if isinstance(t, Tensor) and t.is_floating_point() and t.ndim]


def _real_positions(batch: Any, model: nn.Module) -> list[Tensor]:
    """Return a mask, False at padding, for each sequence that a batch's dicts describe."""
    if isinstance(batch, (list, tuple)):
        return [mask for item in batch for mask in _real_positions(item, model)]
    if not isinstance(batch, Mapping):
        return []
    tensors = {str(key): v for key, v in batch.items() if isinstance(v, Tensor) and v.ndim == 2}
    masks = [v != 0 for key, v in tensors.items() if key.endswith("attention_mask")]
    masks += [v == 0 for key, v in tensors.items() if key.endswith("key_padding_mask")]
    decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if decodes and "decoder_attention_mask" not in tensors:
        if "labels" in tensors:
            masks.append(tensors["labels"] != -100)
        elif "decoder_input_ids" in tensors:
            masks.append(torch.ones_like(tensors["decoder_input_ids"], dtype=torch.bool))
    return masks + _real_positions(list(batch.values()), model)


def _takes_masks(module: nn.Module) -> bool:
    return is_pretrained(module) or type(module).__module__ == nn.Transformer.__module__


class Reader:
    """Runs a frozen copy of a model in evaluation mode. A subclass records what passes through."""

    def __init__(self, model: nn.Module) -> None:
        # An embedding with a max_norm writes to its table as it runs.
        steady = [m for m in model.modules() if getattr(m, "max_norm", None) is None]
        shared = [p for m in steady for p in m.parameters(recurse=False) if p.ndim > 1]
        self.model = copy_sharing(model, shared).eval().requires_grad_(False)
        self.masks: list[Tensor] = []
        # A model may rename a mask, or compute it, on the way to the part that uses it.
        for module in {self.model, *outermost(self.model, _takes_masks)}:
            module.register_forward_pre_hook(self._read_masks, with_kwargs=True)

    def _read_masks(self, model: nn.Module, args: tuple, kwargs: dict) -> None:
        arguments = dict(zip(inspect.signature(model.forward).parameters, args, strict=False))
        self.masks = _real_positions(arguments | kwargs, model) or self.masks

    @contextlib.contextmanager
    def reading(self, batch: Any, gradients: bool = False) -> Iterator[None]:
        """Note a batch's padding, and make sure that every layer's hooks are called."""
        self.masks = _real_positions(batch, self.model)
        # The fused path of torch's transformer layers calls no hook.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.set_grad_enabled(gradients):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)

    def mask_for(self, x: Tensor) -> Tensor | None:
        """Return the flat mask of ``(..., features)``, or None if no mask fits its positions.

        When two fit, as a source's and a target's of equal length do, what either keeps is kept.
        """
        positions, masks = x.shape[:-1], [mask.to(x.device) for mask in self.masks]
        fitting = [m.flatten() for m in masks if positions in (m.shape, (m.numel(),))]
        fitting = fitting or [m.mT.flatten() for m in masks if positions == m.mT.shape]
        return torch.stack(fitting).any(0) if fitting else None

    def tokens(self, x: Tensor) -> Tensor:
        """Return ``(..., features)`` as one row for each position that is not padding."""
        mask, rows = self.mask_for(x), x.reshape(-1, x.shape[-1])
        return rows if mask is None else rows[mask]

    def add(self, batch: Any) -> Any:
        """Run one batch, and return the outputs."""
        with self.reading(batch):
            try:
                return run(self.model, batch)
            except Exception as error:
                error.add_note(
                    f"The model was being run on a batch of type {type(batch).__name__}. Each item "
                    "of `data` must be a whole batch of tensors, as a DataLoader yields: tokenize "
                    "texts, collate a Dataset's examples, and pass one batch as [(x, y)]."
                )
                raise

    def add_and_compare(
        self, batch: Any, others: Sequence[nn.Module], centred: bool = False
    ) -> list[float]:
        """Run one batch, and return each other model's squared distance from the first output.

        If ``centred``, a shift of all of a position's outputs does not count, as under a softmax.
        """
        with self.reading(batch):
            own, distances = run(self.model, batch)[:1], [0.0] * len(others)
            for index, other in enumerate(others):
                for a, b in zip(own, run(other, batch), strict=False):
                    if a.shape == b.shape:
                        errors = self.tokens(b.float() - a)
                        errors = errors - errors.mean(1, keepdim=True) if centred else errors
                        distances[index] = errors.square().sum().item()
            return distances

    def feed(self, data: Iterable, verbose: bool) -> tuple[list[Any], bool]:
        """Add the batches, but hold back every fourth, or fewer if that is over ``HELD_BACK``.

        Return the held batches and True. Under four batches are all added, and returned with False.
        """
        held: list[Any] = []
        first, stride = [], 4
        for number, batch in enumerate(progress(data, "Reading batches", verbose), 1):
            if number < 4:
                first.append(batch)
            if number % stride:
                self.add(batch)
                continue
            held.append(batch)
            if len(held) > HELD_BACK:
                for released in held[::2]:
                    self.add(released)
                held, stride = held[1::2], 2 * stride
        return held or first, bool(held)
