"""What the frameworks' callbacks have in common."""

import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from torchortho._core import checks
from torchortho._core.warn import warn_caller
from torchortho._model.kinds import is_new_in_format_3
from torchortho.penalties._traits import traits_of
from torchortho.training._callbacks.keys import keys
from torchortho.training._reference import lost_reference
from torchortho.training._regularizer import Regularizer, run_of
from torchortho.training._report import distance
from torchortho.training._run import MODES, Handle
from torchortho.training._step.modes import Options
from torchortho.training._step.wrappers import averaging, groups_by_id, unwrap
from torchortho.training._terms import total_value, without_constraints

# For the callbacks that are attached to each optimizer: their keys, and their names in the logs.
_IN_USE: "weakref.WeakKeyDictionary[Optimizer, dict[str, str]]" = weakref.WeakKeyDictionary()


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
        log: bool = False,
    ) -> None:
        if not isinstance(regularizer, Regularizer):
            raise TypeError(
                f"regularizer must be a Regularizer(model, penalty), but got "
                f"{type(regularizer).__name__}."
            )
        self._regularizer, self._run = regularizer, run_of(regularizer)
        self._mode = checks.choice("mode", mode, MODES)
        self._options = Options.checked(every, ramp, process_group)
        self._log = checks.flag("log", log)
        self._handle: Handle | None = None
        self._in_use: dict[str, str] = {}
        self._averaging: list[Any] = []
        self._name_state()

    def _name_state(self) -> None:
        """Tell this callback's saved state from that of another in the same run."""
        terms = self._run.selection.current()
        #: The state is saved under the first of these, and looked for under each.
        self._keys = keys(self._run.penalty, self._mode, terms)
        if self._run.selection.is_default:  # An older checkpoint's key names fewer weights.
            fewer = [term for term in terms if not is_new_in_format_3(term.weights[0].module)]
            self._keys += keys(self._run.penalty, self._mode, fewer)

    def _restart(self) -> None:
        """Drop what an earlier run left, unless the user has since set the count."""
        if self._run.clock.left_by_trainer:
            self._run.restart(0)

    def _go_on_afresh(self, step: int, checkpoint: str) -> None:
        """Resume from a checkpoint that lacks the state, unless the user has loaded one."""
        self._restart()
        if self._regularizer.steps:
            return
        if self._run.selection.has_initial:
            raise ValueError(lost_reference(f"The checkpoint {checkpoint}"))
        self._regularizer.steps = step
        warn_caller(
            f"{checkpoint} has no state for {self._regularizer.penalty!r} on these weights, so the "
            f"regularizer goes on from step {step} with a fresh state.",
        )

    def _attach(self, optimizers: Sequence[Optimizer]) -> None:
        """Attach to the optimizer that holds the most of the selected weights."""
        self._detach()
        regularizer = self._regularizer
        own = {id(p) for term in self._run.selection.current() for p in term.parameters()}
        optimizer = max(optimizers, key=lambda one: len(own & groups_by_id(one).keys()))
        in_use = _IN_USE.setdefault(unwrap(optimizer), {})
        if self._keys[0] in in_use:
            raise ValueError(
                f"Two callbacks apply {regularizer.penalty!r} to the same weights in one "
                "mode, so each would overwrite the other's saved state. Merge them into one."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is schedule-free")  # `_finish` sees to that.
            if in_use:  # The other is a callback of this run, and no leftover.
                warnings.filterwarnings("ignore", "An earlier Regularizer")
            self._handle = regularizer.attach(optimizer, self._mode, **self._options._asdict())
        name = type(regularizer.penalty).__name__
        in_use[self._keys[0]] = name + f"-{len(in_use) + 1}" * (name in in_use.values())
        self._in_use, self._run.clock.left_by_trainer = in_use, True
        self._averaging = averaging(optimizer) if self._mode == "prox" else []

    def _detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            del self._in_use[self._keys[0]]
            self._run.clock.left_by_trainer = True
        self._handle = None

    def _is_ramping(self) -> bool:
        """Say whether the weights are still being drawn into a constraint's set."""
        clock = self._run.clock
        return self._run.mode.has_constraint and clock.progress(clock.steps - 1) < 1

    def _finish(self) -> None:
        """Make the weights that will be saved exact."""
        for optimizer in self._averaging:
            optimizer.eval()
        self._regularizer.finish()

    def _end(self) -> None:
        self._finish()
        self._detach()
        if self._is_ramping():
            warn_caller(
                f"The final weights are those of step {self._regularizer.steps}, before the end of "
                f"ramp={self._options.ramp}, so {self._regularizer.penalty!r} was imposed at once. "
                "Shorten the ramp, or neither stop nor choose the best model until it has ended."
            )

    @torch.no_grad()
    def _scalars(self) -> dict[str, float]:
        """Return the last step's alpha and Σ penalty(W), or the distance from a constraint."""
        regularizer, prefix = self._regularizer, f"penalty/{self._in_use[self._keys[0]]}/"
        penalty, terms = regularizer.penalty, self._run.selection.current()
        if traits_of(penalty).is_constraint:
            distances = [distance(term.adapted(penalty), term.matrix()) for term in terms]
            return {prefix + "distance": math.hypot(*distances)}
        return {
            prefix + "value": float(total_value(without_constraints(penalty), terms)),
            prefix + "alpha": self._run.clock.for_last_step(),
        }

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_handle": None, "_in_use": {}, "_averaging": []}
