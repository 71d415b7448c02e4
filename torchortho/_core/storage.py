"""The format number in all that users store, and the migrations from one format to the next."""

from collections.abc import Callable, Mapping
from typing import Any

KEY = "torchortho_format"


def _by_class(method: str) -> Callable[[type, dict[str, Any]], dict[str, Any]]:
    """Return a migration that calls the class's static method of this name, if it has one."""
    return lambda owner, state: getattr(owner, method, dict)(state)


#: Entry n − 1 turns format n into format n + 1. It is given the class that is being loaded, which
#: may be a user's subclass, and its state dict or pickled attributes. It returns those as the next
#: format has them, and changes nothing that it was given.
MIGRATIONS = [_by_class("_from_format_1"), _by_class("_from_format_2")]


def current() -> int:
    """Return the format that this release writes."""
    return len(MIGRATIONS) + 1


def stamped(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``state`` with the format's number in it."""
    return {**state, KEY: current()}


def upgraded(owner: type, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stamped ``state`` in the current format, without its number."""
    state = dict(state)
    # A subclass's own ``__getstate__``, or a checkpointing tool, may have dropped the number.
    found = state.pop(KEY, 1)
    if found not in range(1, current() + 1):
        raise ValueError(
            f"This {owner.__name__} was stored in format {found!r}, but this release of torchortho "
            f"reads formats up to {current()}. Open it with the release that wrote it, or later."
        )
    for migrate in MIGRATIONS[int(found) - 1 :]:
        state = migrate(owner, state)
    return state


class Versioned:
    """A base, to be listed first, for a class whose pickles must open in later releases."""

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return stamped(state or {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore = getattr(super(), "__setstate__", vars(self).update)
        restore(upgraded(type(self), state))
