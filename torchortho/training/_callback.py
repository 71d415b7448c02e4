"""What the frameworks' callbacks have in common."""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from torchortho._core import checks
from torchortho._core.layouts import split_blocks
from torchortho.training._regularizer import MODES, Handle, Regularizer, check_options
from torchortho.training._terms import Term

# The names under which the callbacks that are attached to each optimizer save their states.
_IN_USE: "weakref.WeakKeyDictionary[Optimizer, set[str]]" = weakref.WeakKeyDictionary()


def _label(term: Term) -> str:
    """Name a term, so that a weight's rows differ from its columns, its blocks and its update."""
    layout, size = split_blocks(term.weights[0].layout or "")
    columns = (layout if isinstance(layout, str) else layout[0]).endswith(".T")
    # A LoRA takes a reference unasked, and its released checkpoints must still be found.
    update = type(term) is Term and term.weights[0].reference is not None
    return term.name + ".T" * columns + (f":{size}" if size else "") + "-reference" * update


class Attacher:
    """Keeps a regularizer attached for the length of one training run."""

    def __init__(
        self,
        regularizer: Regularizer,
        mode: str = "grad",
        *,
        every: int = 1,
        ramp: int = 0,
        process_group: Any = None,
    ) -> None:
        if not isinstance(regularizer, Regularizer):
            raise TypeError(
                f"regularizer must be a Regularizer(model, penalty), but got "
                f"{type(regularizer).__name__}."
            )
        self._regularizer = regularizer
        self._mode = checks.choice("mode", mode, MODES)
        self._options = check_options(every, ramp, process_group)
        self._handle: Handle | None = None
        self._in_use: set[str] = set()
        # Tells this callback's saved state from that of another in the same run.
        text = " ".join([repr(regularizer.penalty), mode, *map(_label, regularizer._terms)])
        self._identity = hashlib.sha256(text.encode()).hexdigest()[:8]

    def _attach(self, optimizers: Sequence[Optimizer]) -> None:
        """Attach to the optimizer that holds the most of the selected weights."""
        self._detach()
        own = {id(p) for term in self._regularizer._current_terms() for p in term.parameters()}
        optimizer = max(
            optimizers,
            key=lambda one: sum(
                id(p) in own for group in one.param_groups for p in group["params"]
            ),
        )
        in_use = _IN_USE.setdefault(optimizer, set())
        if self._identity in in_use:
            raise ValueError(
                f"Two callbacks apply {self._regularizer.penalty!r} to the same weights in one "
                "mode, so each would overwrite the other's saved state. Merge them into one."
            )
        self._handle = self._regularizer.attach(optimizer, self._mode, **self._options._asdict())
        self._in_use = in_use
        in_use.add(self._identity)

    def _detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._in_use.discard(self._identity)
        self._handle = None

    def __getstate__(self) -> dict[str, object]:
        options = self._options._replace(process_group=None)
        return {**vars(self), "_handle": None, "_in_use": set(), "_options": options}
