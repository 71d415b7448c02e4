"""What the modes keep from one step to the next."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torchortho._model.shards import spread, whole
from torchortho._model.weight import Weight
from torchortho._prox_step.state import check_entries, prox_shapes
from torchortho._prox_step.step import Entries, adapted
from torchortho.penalties._base import Penalty
from torchortho.training._terms import Term, stack, unstack

Names = tuple[str, ...]


class StateStore:
    """Entries for each weight, which are stacked in memory as the weights of a batch are.

    They are saved weight by weight, so a saved state does not depend on how batches are formed.
    """

    def __init__(self, saved: Mapping[str, Entries]) -> None:
        self.held: dict[Names, Entries] = {(name,): _on_host(own) for name, own in saved.items()}

    def saved(self) -> dict[str, Entries]:
        """Return a copy of each weight's entries, whole and on the CPU."""
        return {
            name: _on_host(own)
            for names, entries in self.held.items()
            for name, own in _apart(names, entries).items()
        }

    def regroup(self, batches: Sequence[Names]) -> None:
        """Stack the entries for these batches, and drop those of all other weights."""
        wanted, loose = set(batches), {}
        for names in [names for names in self.held if names not in wanted]:
            # The weights that now share a batch may have come from several devices.
            for name, own in _apart(names, self.held.pop(names)).items():
                loose[name] = _on_host(own)
        for names in batches if loose else []:
            parts = [loose.pop(name, {}) for name in names]
            if shared := [key for key in parts[0] if all(key in part for part in parts)]:
                self.held[names] = {key: stack([part[key] for part in parts]) for key in shared}

    def read(self, names: Names, weight: Weight) -> Entries:
        """Return a batch's entries whole, where its weights are computed on."""
        device, dtype = weight.device(), weight.parameters()[0].dtype
        held = self.held.get(names, {})
        entries = {key: adapted(key, whole(value), device, dtype) for key, value in held.items()}
        if weight.mesh() is None:
            self.held[names] = entries
        return entries

    def keep(self, names: Names, weight: Weight, entries: Entries) -> None:
        """Hold a batch's entries. Under FSDP2 each rank keeps only a part of them."""
        model = weight.parameters()[0]
        self.held[names] = {
            key: spread(value, model) if isinstance(value, Tensor) else value
            for key, value in entries.items()
        }


def shapes_of(terms: Sequence[Term]) -> dict[str, list[list[int]]]:
    """Return the shapes by which a saved state is known to be of these terms."""
    return {term.name: [list(weight.shape) for weight in term.weights] for term in terms}


def check_saved(
    penalty: Penalty, terms: Sequence[Term], shapes: Mapping[str, Any], saved: Mapping[str, Entries]
) -> None:
    """Raise if a saved state is of other weights, or has an entry that no step could use."""
    own = shapes_of(terms)
    for name in {**own, **shapes}:
        if shapes.get(name) != own.get(name):
            raise ValueError(
                f"{name} is {shapes.get(name, 'absent')} in the saved state but "
                f"{own.get(name, 'absent')} here; select the same weights and layouts."
            )
    wanted = {term.name: prox_shapes(penalty, term.shape) for term in terms}
    for term in terms:  # The decoupled mode keeps a remainder for each parameter.
        for index, parameter in enumerate(term.parameters()):
            wanted[f"{term.name}:{index}"] = {"remainder": tuple(parameter.shape)}
    for name, entries in saved.items():
        check_entries(name, entries, wanted.get(name, {}))


def _apart(names: Names, entries: Entries) -> dict[str, Entries]:
    parts = {key: unstack(whole(value), len(names)) for key, value in entries.items()}
    return {name: {key: part[i] for key, part in parts.items()} for i, name in enumerate(names)}


def _on_host(entries: Entries) -> Entries:
    """Copy the entries. A user's prox may keep plain values among its tensors."""
    return {
        key: value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for key, value in entries.items()
    }
