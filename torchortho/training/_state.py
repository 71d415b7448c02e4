"""A regularizer's ``state_dict``: what is in it, and the checks before any of it is loaded."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torchortho._core import checks, storage
from torchortho._model.shards import whole
from torchortho._model.weight import Weight
from torchortho._prox_step.state import Entries, check_entries, in_turn, prox_shapes
from torchortho.penalties._traits import traits_of
from torchortho.training._reference import checked_reference, lost_reference
from torchortho.training._run import Run
from torchortho.training._terms import Term

# The name, among those of the weights, under which the start of a ramp is saved.
_CLOCK = "(clock)"
_REFERENCE = "reference"  # Its key among a weight's entries.
_KEYS = {"alpha", "steps", "shapes", "state"}


def save(run: Run) -> dict[str, Any]:
    terms, clock = run.selection.current(), run.clock
    alpha = clock.alpha if isinstance(clock.alpha, float) and clock.is_chosen else None
    state = run.mode.saved()
    for weight in (w for term in terms for w in term.weights if w.reference is not None):
        state = state | {weight.name: state.get(weight.name, {}) | {_REFERENCE: weight.reference}}
    state = _copied(state)
    if clock.ramp_start or (clock.ramp and clock.ramp_start == 0):
        state[_CLOCK] = {"ramp_start": clock.ramp_start}
    saved = {"alpha": alpha, "steps": clock.steps, "shapes": _shapes(terms)}
    # Distributed checkpointing loads a tuple whole, but a dict only at the keys it has already.
    return storage.stamped({**saved, "state": tuple(state.items())})


def load(run: Run, owner: type, saved: Mapping[str, Any]) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"state_dict must be a dict, but got {type(saved).__name__}.")
    is_old, saved = saved.get(storage.KEY, 1) in (1, 2), storage.upgraded(owner, saved)
    if saved.keys() != _KEYS:
        raise ValueError(
            f"Expected a Regularizer.state_dict(), with keys {sorted(_KEYS)}, "
            f"but got keys {list(saved)[:6]}."
        )
    # Weights that had been unfrozen by then join now.
    shapes = dict(saved["shapes"])
    late = run.selection.waiting_terms(shapes)
    terms, state = [*run.selection.current(), *late], _copied(dict(saved["state"]))
    origins = {name: own.pop(_REFERENCE) for name, own in state.items() if _REFERENCE in own}
    start = state.pop(_CLOCK, {}).get("ramp_start", 0 if is_old and saved["steps"] else None)
    start = None if start is None else checks.integer("The saved ramp_start", start, 0)
    terms = [term for term in terms if term.name in shapes or not run.selection.may_be_new(term)]
    for term, weight in ((term, term.weights[0]) for term in terms if is_old):
        if weight.former_shape and shapes.get(term.name) == [list(weight.former_shape)]:
            # The prox starts afresh on rows that are now read in another way.
            shapes[term.name] = [list(weight.shape)]
            state.pop(term.name, None)
    with contextlib.ExitStack() as on_error:
        for term in terms:
            for weight, shape in zip(term.weights, shapes.get(term.name, ()), strict=False):
                if weight.padding is not None and tuple(shape) != weight.shape:
                    # The saved run counted the padding row among the rows, and this one goes on so.
                    on_error.callback(weight.leave_out, weight.padding)
                    weight.leave_out(None)
        _check(run, terms, shapes, state)
        weights = [weight for term in terms for weight in term.weights]
        for weight in weights:
            _check_reference(weight, origins.get(weight.name), run.selection.has_initial)
        alpha = None if saved["alpha"] is None else checks.number("The saved alpha", saved["alpha"])
        run.clock.set_steps(saved["steps"])
        on_error.pop_all()
    run.clock.ramp_start = start
    run.load({name: own for name, own in state.items() if own})
    run.selection.join(late)
    for weight in (weight for weight in weights if weight.name in origins):
        weight.refer(origins[weight.name])
        run.selection.unchecked.discard(weight)
    if alpha is not None and isinstance(run.clock.alpha, float):
        run.set_alpha(alpha)


def _shapes(terms: Sequence[Term]) -> dict[str, list[list[int]]]:
    """Return the shapes by which a saved state is known to be of these terms."""
    return {term.name: [list(weight.shape) for weight in term.weights] for term in terms}


def _check(
    run: Run, terms: Sequence[Term], shapes: Mapping[str, Any], state: Mapping[str, Entries]
) -> None:
    """Raise if a saved state is of other weights, or has an entry that no step could use."""
    own = _shapes(terms)
    for name in {**own, **shapes}:
        if shapes.get(name) != own.get(name):
            raise ValueError(
                f"{name} is {shapes.get(name, 'absent')} in the saved state but "
                f"{own.get(name, 'absent')} here; select the same weights and layouts."
            )
    wanted = {
        term.name + suffix: prox_shapes(traits_of(part), term.shape)
        for term in terms
        for suffix, _, part in in_turn(run.penalty)
    }
    for term in terms:  # The decoupled mode keeps a remainder for each parameter.
        for index, parameter in enumerate(term.parameters()):
            wanted[f"{term.name}:{index}"] = {"remainder": tuple(parameter.shape)}
    for name, entries in state.items():
        check_entries(name, entries, wanted.get(name, {}))


def _check_reference(weight: Weight, saved: Tensor | None, is_required: bool) -> None:
    if saved is not None and weight.reference is None:
        raise ValueError(
            f"The saved state has a reference for {weight.name}, and this Regularizer has none. "
            "Make it with reference='initial'; loading then restores the saved one."
        )
    if saved is not None:
        check_entries(weight.name, {_REFERENCE: checked_reference(weight, saved)}, {})
    elif weight.reference is not None and is_required:
        raise ValueError(lost_reference("The saved state"))


def _copied(state: Mapping[str, Entries]) -> dict[str, Entries]:
    """Copy a state to the CPU. A user's prox may keep plain values among its tensors."""

    def copied(x: Any) -> Any:
        return whole(x).to("cpu", copy=True) if isinstance(x, Tensor) else copy.deepcopy(x)

    return {name: {key: copied(x) for key, x in own.items()} for name, own in state.items()}
