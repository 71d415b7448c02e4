"""The names under which a callback's state stands in a checkpoint."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

from torchortho._kernels import BACKENDS
from torchortho.penalties._base import Penalty
from torchortho.training._terms import Term

_MOST_SPELLINGS = 512


def key(penalty: Penalty, mode: str, terms: Sequence[Term]) -> str:
    """Hash the penalty's ``repr``, the mode and the terms. Format 1 saved a state under this."""
    text = " ".join([repr(penalty), mode, *map(_label, terms)])
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def keys(penalty: Penalty, mode: str, terms: Sequence[Term]) -> list[str]:
    """Return the key to save a state under, and then the others that it may be found under.

    A ``repr`` tells 0 from 0.0 and shows the backend, though the penalties are equal. So there is a
    key for each such spelling, and the shortest spelling's comes first.
    """
    spellings = itertools.islice(_spellings(penalty), _MOST_SPELLINGS)
    shortest, *others = sorted(spellings, key=lambda one: (len(repr(one)), repr(one)))
    return list(dict.fromkeys(key(one, mode, terms) for one in [shortest, penalty, *others]))


def _spellings(penalty: Penalty) -> Iterator[Penalty]:
    """Yield equal penalties in other spellings. They are good for their ``repr`` only."""
    public = {name: value for name, value in vars(penalty).items() if not name.startswith("_")}
    for values in itertools.product(*itertools.starmap(_equals, public.items())):
        equal = object.__new__(type(penalty))
        vars(equal).update(vars(penalty), **dict(zip(public, values, strict=True)))
        yield equal


def _equals(name: str, value: Any) -> Sequence[Any]:
    if name == "backend":
        return BACKENDS
    if isinstance(value, Penalty):
        return list(itertools.islice(_spellings(value), _MOST_SPELLINGS))
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        return [*([int(number)] if number.is_integer() else []), number]
    return [value]


def _label(term: Term) -> str:
    """Name a term, so that a weight's rows differ from its columns, its blocks and its update."""
    layout = term.weights[0].layout
    blocks = f":{layout.block}" if layout.block else ""
    # Released keys do not mention a LoRA adapter's reference, so it must not enter the name.
    update = not term.is_product and term.weights[0].reference is not None
    return term.name + ".T" * layout.columns + blocks + "-reference" * update
