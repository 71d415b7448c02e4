"""What the frameworks' callbacks have in common."""

import hashlib
from collections.abc import Sequence

from torch.optim import Optimizer

from torchortho import _checks
from torchortho.training._modes import MODES
from torchortho.training._regularizer import Handle, Regularizer


class Attacher:
    """Keeps a regularizer attached for the length of one training run."""

    def __init__(self, regularizer: Regularizer, mode: str = "grad", *, every: int = 1) -> None:
        if not isinstance(regularizer, Regularizer):
            raise TypeError(
                f"regularizer must be a Regularizer(model, penalty), but got "
                f"{type(regularizer).__name__}."
            )
        self._regularizer = regularizer
        self._mode = _checks.choice("mode", mode, MODES)
        self._every = _checks.integer("every", every)
        self._handle: Handle | None = None
        # Tells this callback's saved state from that of another in the same run.
        text = " ".join([repr(regularizer.penalty), mode, *regularizer.names])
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
        self._handle = self._regularizer.attach(optimizer, self._mode, every=self._every)

    def _detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_handle": None}
