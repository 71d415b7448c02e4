"""A regularizer's terms, kept up with a model that is unfrozen, altered or built anew."""

import inspect
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchortho._core.numerics import widest
from torchortho._core.warn import warn_caller
from torchortho._model.kinds import is_new_in_format_3
from torchortho._model.names import places
from torchortho._model.select import Frozen
from torchortho._model.shards import fsdp_shards, is_sharded
from torchortho._model.weight import Weight
from torchortho.training._reference import refer
from torchortho.training._step.wrappers import groups_by_id
from torchortho.training._terms import Term

#: A model's terms, and the selected weights that have none yet because they are frozen.
Chosen = tuple[Sequence[Term], Sequence[Frozen]]

#: Stands among the arguments for a reference model or state dict, which the weights have copied.
_COPIED = Ellipsis


class Selection:
    """The terms that ``choose(model, **arguments)`` gives. Frozen weights join once unfrozen."""

    def __init__(self, model: nn.Module, choose: Callable[..., Chosen], **arguments: Any) -> None:
        self.model, self._choose = model, choose
        self.terms, frozen = choose(model, **arguments)
        self._reference = arguments["reference"]
        if not isinstance(self._reference, str | None):
            arguments["reference"] = _COPIED
        self._arguments: dict[str, Any] | None = arguments
        self._told: set[str] = set()
        #: Whether the references are copies of whatever weights the model had at the time.
        self.has_initial = arguments["reference"] is not _COPIED and any(
            weight.reference is not None for term in self.terms for weight in term.weights
        )
        # LoRA factors may move further than their own length, so `check_initial` must skip them.
        whole = [term for term in self.terms if self.has_initial and not term.is_product]
        #: The weights whose copies the next step will check, unless a saved state replaces them.
        self.unchecked = {weight for term in whole for weight in term.weights}
        #: Whether no selector was given.
        self.is_default = arguments["select"] is None
        self._once_frozen = {one.name for one in frozen}
        self._wait_for(frozen)
        self._find_layers()

    def current(self) -> Sequence[Term]:
        """Return the terms, pointed at the parameters that the model has now."""
        shards = fsdp_shards(self.model)
        for term in self.terms:
            for weight in term.weights:
                weight.refresh(shards)
        if not torch.compiler.is_compiling() and any(
            children.get(key) is not child for children, key, child in self._links
        ):
            self._find_layers()
        return self.terms

    def first_parameter(self) -> Tensor | None:
        """Return the first selected parameter that is trained, if there is one."""
        return next((p for term in self.current() for p in term.parameters()), None)

    def signature(self, count: int | None = None) -> tuple[float, ...]:
        """Return sums of the trained weights, or of the first ``count``, as a checksum.

        The sums of a shard differ between ranks, so shards are included only with a ``count``.
        """
        leaves = [p for term in self.current() for p in term.parameters() if not p.is_meta]
        leaves = leaves[:count] if count else [p for p in leaves if not is_sharded(p)]
        return tuple(map(_sum, leaves))

    def may_be_new(self, term: Term) -> bool:
        """Say whether a state may lack a term: it was frozen, or format 2's default left it out."""
        was_left_out = self.is_default and is_new_in_format_3(term.weights[0].module)
        return was_left_out or term.name in self._once_frozen

    def join_unfrozen(self, optimizer: Optimizer | None) -> None:
        """Take in the waiting weights that are trained now, by ``optimizer`` if it is given."""
        for held, key in self._locations:
            if getattr(held.get(key), "requires_grad", False):
                return self._join_unfrozen(optimizer)

    def waiting_terms(self, names: Container[str]) -> list[Term]:
        """Return a term for each waiting weight among ``names``, and change nothing."""
        weights = [one.weight() for one in self._frozen if one.name in names]
        if weights:
            refer(weights, self.model, self._reference)
        return [Term(weight.name, [weight]) for weight in weights]

    def join(self, terms: Sequence[Term]) -> None:
        """Take in what `waiting_terms` gave, in the model's order."""
        if not terms:
            return
        by_weight = {term.weights[0]: term for term in [*self.terms, *terms]}
        self.terms = [by_weight[weight] for weight in in_order(self.model, by_weight)]
        names = {term.name for term in terms}
        self._wait_for([one for one in self._frozen if one.name not in names])
        self._find_layers()

    def within(self, rebuilt: nn.Module) -> "Selection":
        """Return the same selection in a model that was built anew, or this one if it was not."""
        model = _counterpart(self.model, rebuilt)
        if model is self.model:
            return self
        if self._arguments is None:
            raise ValueError(
                "model_init has built the model anew, but this Regularizer is a copy, and has lost "
                "the function that selected its weights. Select them by name or by type."
            )
        names = {place.module: place.name for place in places(self.model)}
        modules = {place.name: place.module for place in places(model)}

        def translated(value: Any) -> Any:
            if isinstance(value, nn.Module):
                return modules.get(names.get(value, "?"), value)
            if isinstance(value, Mapping):
                return {translated(key): item for key, item in value.items()}
            return tuple(map(translated, value)) if isinstance(value, (list, tuple, set)) else value

        arguments = {name: translated(value) for name, value in self._arguments.items()}
        if arguments["reference"] is _COPIED:
            arguments["reference"] = {w.name: w.reference for t in self.terms for w in t.weights}
        return Selection(model, self._choose, **arguments)

    def __getstate__(self) -> dict[str, Any]:
        arguments = None if _has_function(self._arguments) else self._arguments
        return {**vars(self), "_arguments": arguments}

    def _find_layers(self) -> None:
        """Note how the model holds the selected layers, and raise for one that it has let go.

        A layer that has only been wrapped or moved, or whose successor shares its weight, is still
        in use.
        """
        weights = [weight for term in self.terms for weight in term.weights]
        modules, held = set(self.model.modules()), set(map(id, self.model.parameters()))
        for weight in weights:
            if weight.module not in modules and held.isdisjoint(map(id, weight.parameters())):
                raise ValueError(
                    f"The layer of {weight.name} has been replaced or removed since the "
                    "Regularizer was made, so the penalty would miss the model's present one. Make "
                    "a new Regularizer, and attach it in place of this one."
                )
        layers = {weight.module for weight in weights}
        paths = [place.path for place in places(self.model) if place.module in layers]
        steps = {(a[1], b[1]) for path in paths for a, b in itertools.pairwise(path)}
        #: Each step from the model down to those layers: a table of children, a key and its child.
        self._links = [
            (parent._modules, key, child)
            for parent in {parent for parent, _ in steps}
            for key, child in parent._modules.items()
            if (parent, child) in steps
        ]

    def _wait_for(self, frozen: Sequence[Frozen]) -> None:
        self._frozen = frozen
        if not frozen:  # No later weight will need the reference, so its memory can be freed.
            self._reference = None
        # Each step looks the parameters up anew, since the model may have replaced them.
        self._locations = [where for one in frozen for where in one.locations]

    def _join_unfrozen(self, optimizer: Optimizer | None) -> None:
        held, shards = groups_by_id(optimizer) if optimizer else {}, fsdp_shards(self.model)
        joining, strays = set(), []
        for one in self._frozen:
            leaves = [own[key] for own, key in one.locations if key in own]
            if not any(leaf.requires_grad for leaf in leaves):
                continue
            leaves = [shards.get(one.slot, leaf) for leaf in leaves]
            if optimizer is None or all(id(p) in held for p in leaves if p.requires_grad):
                joining.add(one.name)
            elif one.name not in self._told:
                strays.append(one.name)
        self.join(self.waiting_terms(joining))
        self._told.update(strays)
        if strays:
            warn_caller(
                f"{strays[0]} has been unfrozen, but the optimizer does not hold it, so it is not "
                "penalised. It will be after optimizer.add_param_group."
            )


def in_order(model: nn.Module, weights: Iterable[Weight]) -> list[Weight]:
    """Sort weights as the model holds them."""
    order = {module: position for position, module in enumerate(model.modules())}

    def position(w: Weight) -> tuple[int, int]:
        return order.get(w.module, 0), [*w.module._parameters, w.attribute].index(w.attribute)

    return sorted(weights, key=position)


def _sum(parameter: Any) -> float:
    part = (parameter.to_local() if is_sharded(parameter) else parameter).detach()
    return part.sum(-1).sum(dtype=widest(part.device)).nan_to_num().item()


def _counterpart(old: nn.Module, model: nn.Module) -> nn.Module:
    """Return the part of a rebuilt ``model`` that stands where ``old`` stood in the former one."""
    modules = list(model.modules())
    if any(module is old for module in modules):
        return old
    names = [place.name for place in places(old)]
    alike = [module for module in modules if isinstance(module, type(old))]
    found = [one for one in alike if [place.name for place in places(one)] == names] or alike
    if len(found) != 1 and not any(one is model for one in found):
        raise ValueError(
            f"model_init has built the model anew, and it has {len(found)} parts like the "
            f"{type(old).__name__} that the Regularizer was made for. Make the Regularizer for "
            "trainer.model as a whole, and name the layers with `select`."
        )
    return found[0]


def _has_function(value: Any) -> bool:
    """Say whether there is a function, which may not pickle, in these arguments."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, (list, tuple, set, frozenset)):
        return any(map(_has_function, value))
    return callable(value) and not (inspect.isclass(value) or isinstance(value, nn.Module))
