"""Which weights of a model a selector means, and how each is laid out."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import gt
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchortho._core.layouts import Layout, LayoutName
from torchortho._core.warn import warn_caller
from torchortho._model import kinds
from torchortho._model.gain import gain_factor
from torchortho._model.names import Index, Place, Selector, Single, join, parse, places, shown, some
from torchortho._model.shards import whole
from torchortho._model.weight import Weight, computed_weights, parameters_behind

#: A module, and the name under which it holds a weight.
Slot = tuple[nn.Module, str]
Layouts = LayoutName | Mapping[Any, LayoutName]

#: The layouts that start from a layer's own.
_RELATIVE = ("columns", "wide")
_WEIGHT = "weight with two or more axes"
#: The default selection warns if it passes over more than this share of the weights' entries.
_PASSED_OVER = 0.1


class _Candidate(NamedTuple):
    """One name of a weight, and what the choice of its rows depends on. A tied one has several."""

    place: Place
    attribute: str
    leaves: list[Tensor]
    given: Layout = Layout()
    #: Whether the penalty is a bound on the layer's gain, and nothing else.
    is_bound: bool = False
    is_tied: bool = False

    @property
    def name(self) -> str:
        return join(self.place.name, self.attribute)

    @property
    def identity(self) -> tuple[int, ...]:
        return tuple(map(id, self.leaves))

    @property
    def known(self) -> Layout | None:
        return kinds.known_layout(self.place.module, self.attribute)

    @property
    def trainable(self) -> bool:
        return any(leaf.requires_grad for leaf in self.leaves)


Candidates = list[_Candidate]


def _candidates(model: nn.Module, vectors: bool = False) -> Iterator[_Candidate]:
    """Yield the weights of known layers and all matrices, or with ``vectors`` the vectors."""
    for place in places(model):
        module = place.module
        if isinstance(module, (nn.LayerNorm, nn.RMSNorm)) and not vectors:
            continue
        found = {a: parameters_behind(module, a, s) for a, s in computed_weights(module).items()}
        used = {id(leaf) for leaves in found.values() for leaf in leaves}
        for attribute, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in used:
                found[attribute] = [parameter]
        if "weight" not in found and isinstance(vars(module).get("weight"), Tensor):
            found["weight"] = [vars(module)["weight"]]  # FSDP1 keeps a view here.
        for attribute, leaves in found.items():
            candidate = _Candidate(place, attribute, leaves)
            if vectors:
                wanted = candidate.known is None and all(map(_is_vector, leaves))
            else:
                wanted = "bias" not in attribute and any(map(_is_matrix, leaves))
            if wanted or (candidate.known is not None and not vectors):
                yield candidate


def _is_matrix(tensor: Tensor) -> bool:
    shape = () if nn.parameter.is_lazy(tensor) else getattr(tensor, "ds_shape", tensor.shape)
    return sum(size > 1 for size in shape) >= 2


def _is_vector(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.ndim == 1


def _with_vectors(model: nn.Module, parts: Sequence[Single]) -> Candidates:
    """Return the matrices, and the one-axis weights of each selector that covers no matrix."""
    matrices, vectors = list(_candidates(model)), list(_candidates(model, vectors=True))
    index, taken = _index(matrices), []
    for part in (part for part in parts if not index.find(part)):
        found = [vectors[position] for position in _index(vectors).find(part)]
        taken += [c for c in found if "bias" not in c.attribute] or found
    order = {place.name: position for position, place in enumerate(places(model))}
    return sorted([*matrices, *taken], key=lambda c: order[c.place.name])


def _index(candidates: Candidates) -> Index:
    return Index((c.place.path, c.name) for c in candidates)


def _check_adapters(parts: Sequence[Single], candidate: _Candidate) -> None:
    """Refuse a selector that stops at a PEFT layer, for it may mean B A or each factor."""
    path = candidate.place.path
    for depth, (name, module) in enumerate(path):
        if not (hasattr(module, "lora_A") and kinds.derives_from(module, "BaseTunerLayer", "peft")):
            continue
        layer, others = path[depth : depth + 1], path[:depth] + path[depth + 1 :] or path
        covered = Index([(layer, None), (others, candidate.name)]).find(*parts)
        if covered == [0]:  # The layer itself, and nothing around or within it.
            raise ValueError(
                f"{name} is a PEFT layer, whose `.weight` is the frozen base weight. Select "
                "its factors with '*.lora_A.*' or '*.lora_B.*'; for the product B A, or for "
                "orthogonality to earlier adapters, use torchortho.training.LoRARegularizer."
            )


def _check_coverage(weights: Sequence[Weight], exclude: Selector, candidates: Candidates) -> None:
    """Warn if the default selection has passed over large weights that nobody excluded."""
    excluded = set(_index(candidates).find(*parse("exclude", exclude)))
    known = {c.identity for position, c in enumerate(candidates) if c.known or position in excluded}
    passed = {c.identity: c for c in candidates if c.trainable and c.identity not in known}
    sizes = {c.name: max(leaf.numel() for leaf in c.leaves) for c in passed.values()}
    total = sum(sizes.values())
    share = total / (total + sum(math.prod(weight.shape) for weight in weights))
    if share > _PASSED_OVER:
        warn_caller(
            f"With no `select`, only weights of a known layout are penalised. That leaves out "
            f"{some(sorted(sizes, key=sizes.__getitem__, reverse=True))}: {share:.0%} of the "
            "entries, embeddings apart. Select them with a `layout`, or name them in `exclude`."
        )


def _selected(parts: Sequence[Single], candidates: Candidates) -> Candidates:
    index = _index(candidates)
    chosen = [candidates[position] for position in index.require("select", parts, _WEIGHT)]
    if not chosen:
        raise ValueError(index.no_match("select", parts[0] if len(parts) == 1 else parts, _WEIGHT))
    for candidate in chosen:
        _check_adapters(parts, candidate)
    taken = {c.identity for c in chosen}
    conv1d = [c for c in candidates if c.known == Layout("inputs_first")]
    missed = [c.name for c in conv1d if c.trainable and c.identity not in taken]
    if missed and nn.Linear in parts:
        warn_caller(
            f"nn.Linear does not select the Conv1D layers {some(missed)}, which are this "
            "model's linear layers. Select by name, or give no selector."
        )
    return chosen


def _weight(candidate: _Candidate) -> Weight:
    """Settle a weight's layout: the one given, or else its layer's own."""
    name, module, attribute = candidate.name, candidate.place.module, candidate.attribute
    if any(nn.parameter.is_lazy(leaf) for leaf in candidate.leaves):
        raise ValueError(f"{name} belongs to a lazy layer; run one forward pass first.")
    given, layout = candidate.given, candidate.known
    if layout is None and all(map(_is_vector, candidate.leaves)):
        weight = Weight(name, module, attribute, Layout())
    elif given.name not in (None, *_RELATIVE):
        weight = Weight(name, module, attribute, given)
    elif layout is None:
        raise ValueError(
            f"The layout of {name}, of shape {tuple(candidate.leaves[-1].shape)} in a "
            f"{type(module).__name__}, is unknown. Leave it out with `exclude=`, or pass "
            f"layout={{{name!r}: ...}} with 'linear' for (out, in), 'inputs_first' for (in, out), "
            "'batch' for (E, out, in), 'batch_inputs_first' for (E, in, out), or 'conv'."
        )
    else:
        weight = Weight(name, module, attribute)
        columns = given.name == "columns" or (given.name == "wide" and gt(*weight.shape[-2:]))
        weight.read_as(replace(layout, columns=columns, block=given.block))
        if not given.block:
            _allow_for_layer(weight, candidate.is_bound, candidate.is_tied)
    weight.has_layout = given != Layout()
    return weight


def _allow_for_layer(weight: Weight, is_bound: bool, is_tied: bool) -> None:
    """Allow for a convolution's overlapping patches, and for an embedding's padding."""
    module: Any = weight.module
    if is_bound and isinstance(module, kinds.TRANSPOSED):
        # The filters of its adjoint give the closer bound.
        weight.former_shape = weight.shape
        weight.read_as(Layout("conv", module.groups))
    weight.bound_factor = gain_factor(module, weight.layout)
    # An output layer that shares the table does train the padding row.
    if isinstance(module, kinds.EMBEDDINGS) and module.padding_idx is not None and not is_tied:
        table = whole(weight.tensor().detach())
        if len(table) > 1 and (table.is_meta or not table[module.padding_idx].any()):
            weight.leave_out(module.padding_idx)


def _layouts(layout: Layouts, chosen: Candidates) -> dict[tuple[int, ...], Layout]:
    """Return the layout given for each weight; in a mapping, the first key to match wins."""
    given: dict[tuple[int, ...], Layout] = {}
    index = _index(chosen)
    for key, value in layout.items() if isinstance(layout, Mapping) else [("*", layout)]:
        checked = Layout.parse(value, _RELATIVE)
        covered = [chosen[position] for position in index.find(*parse("A key of layout", key))]
        if not covered:
            raise ValueError(
                f"The layout for {shown(key)} matches none of the selected weights, which are "
                f"{some([c.name for c in chosen])}."
            )
        for candidate in covered:
            given.setdefault(candidate.identity, checked)
    return given


def all_weights(model: nn.Module, layout: LayoutName) -> list[Weight]:
    """Return a model's weights, frozen or not, each once; those of known layers, if it has any."""
    found = {c.identity: c for c in _candidates(model)}.values()
    known = [c for c in found if c.known is not None]
    # A plot shows every row, and `is_tied` is what keeps an embedding's padding row in.
    given = Layout.parse(layout, _RELATIVE)
    return [_weight(c._replace(given=given, is_tied=True)) for c in known or found]


def _without(
    exclude: Selector, model: nn.Module, chosen: Candidates, candidates: Candidates
) -> Candidates:
    # A bias, or a layer that has no weight, may be excluded too.
    named = [(c.place.path, c.name) for c in [*candidates, *_candidates(model, vectors=True)]]
    items = named + [(place.path, None) for place in places(model)]
    found = Index(items).require("exclude", exclude, _WEIGHT)
    excluded = {candidates[position].identity for position in found if position < len(candidates)}
    kept = [c for c in chosen if c.identity not in excluded]
    if not kept:
        raise ValueError(
            f"exclude={exclude!r} leaves out every selected weight "
            f"({some([c.name for c in chosen])}); a tied weight goes if any of its names does."
        )
    return kept


def select_ties(model: nn.Module, select: Selector, exclude: Selector) -> list[list[Slot]]:
    """Return each selected weight, frozen or not, as all the slots that hold it.

    With no selector that is every weight, embeddings and those of unknown layout too.
    """
    candidates = list(_candidates(model))
    chosen = candidates if select is None else _selected(parse("select", select), candidates)
    kept = {c.identity for c in _without(exclude, model, chosen, candidates)} if chosen else set()
    ties: dict[tuple[int, ...], dict[Slot, None]] = {}
    for c in candidates:
        if c.identity in kept:
            ties.setdefault(c.identity, {})[c.place.module, c.attribute] = None
    return [list(slots) for slots in ties.values()]


class Frozen:
    """A selected weight that is frozen. Nothing of it is checked unless it comes to be trained."""

    def __init__(self, candidate: _Candidate) -> None:
        self._candidate = candidate._replace(leaves=[])
        self.name, self.slot = candidate.name, (candidate.place.module, candidate.attribute)
        owners = [own._parameters for own in candidate.place.module.modules()]
        #: Each of its parameters, as a module's dict of parameters and the key in that dict.
        self.locations: list[tuple[dict[str, Any], str]] = [
            (own, key) for own in owners for key in own if id(own[key]) in candidate.identity
        ]

    def weight(self) -> Weight:
        leaves = [own[key] for own, key in self.locations]
        return _weight(self._candidate._replace(leaves=leaves))


def select_weights(
    model: nn.Module,
    select: Selector,
    exclude: Selector,
    layout: Layouts,
    is_bound: bool,
    takes_vectors: bool,
) -> tuple[list[Weight], list[Frozen]]:
    """Return the weights that are selected and not excluded, each once: trainable, and frozen."""
    wanted = parse("select", select)
    candidates = _with_vectors(model, wanted if takes_vectors else [])
    embedded = {c.identity for c in candidates if isinstance(c.place.module, kinds.EMBEDDINGS)}
    default = [c for c in candidates if c.known and c.identity not in embedded]
    chosen = default if select is None else _selected(wanted, candidates)
    if not chosen:
        raise ValueError(
            "The model has no linear or convolution weight that is not tied to an embedding. "
            "Select weights by name, and give `layout=` for a layer of another kind."
        )
    kept = _without(exclude, model, chosen, candidates)

    given = _layouts(layout, kept)
    holders = {(c.identity, c.place.module) for c in candidates}
    uses = Counter(identity for identity, _ in holders)
    unique: dict[tuple[int, ...], _Candidate] = {}
    for c in kept:
        own, is_tied = given.get(c.identity, Layout()), uses[c.identity] > 1
        unique.setdefault(c.identity, c._replace(given=own, is_bound=is_bound, is_tied=is_tied))
    weights = [_weight(c) for c in unique.values() if c.trainable]
    if not weights:
        raise ValueError(
            f"Every selected weight is frozen ({some([c.name for c in kept])}), so the penalty "
            "would do nothing. Select weights with requires_grad=True; in a PEFT model those are "
            "'*.lora_A.*' and '*.lora_B.*'."
        )
    if select is None:
        _check_coverage(weights, exclude, candidates)
    return weights, [Frozen(c) for c in unique.values() if not c.trainable]
