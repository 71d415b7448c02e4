"""Whether a regularizer's count of steps keeps up with what happens to the weights."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torchortho._core.numerics import widest
from torchortho._model.shards import is_sharded
from torchortho.training._terms import Term

# A sharpness-aware optimizer shows two sets of weights before its first step, so this is a third.
_UNCOUNTED = 3
# This many weights show whether the model moves.
_SAMPLE = 8


class Owner(Protocol):
    """What `Progress` uses of its regularizer."""

    _steps: int

    def _current_terms(self) -> Sequence[Term]: ...

    def _attached(self) -> bool: ...

    def _rewind(self, steps: int) -> None: ...


class Progress:
    """Warns when the weights move and no step is counted, and rewinds when they are put back.

    A rate or batch-size finder trains for a while, and then loads the model and the optimizer as
    they were. The weights are known again by their sums, which are taken before the first step
    and whenever the optimizer is saved. No step after the first reads anything.
    """

    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)
        self._marks: list[tuple[int, list[float]]] = []
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hook: RemovableHandle | None = None
        self._seen: set[tuple[float, ...]] = set()
        self._expected = self._loaded = False

    def expect(self) -> None:
        """Look at the weights in each backward pass, until there is a step."""
        self.stop()
        self._expected = True
        for parameter in self._trainable()[:1]:
            if parameter.is_leaf:
                look = torch.compiler.disable(self._look)
                self._hook = parameter.register_post_accumulate_grad_hook(look)

    def stop(self) -> None:
        """Stop looking at backward passes."""
        if self._hook is not None:
            self._hook.remove()
            self._hook, self._seen = None, set()

    def forget(self) -> None:
        """Take the count, which has just been assigned, for the truth."""
        self._marks, self._seen, self._loaded = [], set(), False

    def before_loss(self) -> None:
        """Note that a scheduled ``reg()`` is being added to a loss."""
        if not self._expected:
            self.expect()
        if self._loaded:
            self._rewind()

    def before_step(self, optimizer: Optimizer) -> None:
        """Note a step of an optimizer to which the regularizer is attached."""
        if self._loaded or optimizer not in self._optimizers:
            self._rewind()
        if not self._marks:
            self._mark()
        self.follow(optimizer)

    def follow(self, optimizer: Optimizer) -> None:
        """Note that this optimizer's steps are counted."""
        self.stop()
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            optimizer.register_state_dict_pre_hook(self._mark)
            optimizer.register_load_state_dict_post_hook(self._rewind)

    def _trainable(self) -> list[Tensor]:
        owner = self._owner()
        terms = [] if owner is None else owner._current_terms()
        return [p for term in terms for p in term.parameters() if not p.is_meta]

    def _sums(self) -> list[float]:
        """Leave out shards, on which the ranks might disagree."""
        return [_sum(p) for p in self._trainable() if not is_sharded(p)]

    def _mark(self, _: object = None) -> None:
        """Keep the first mark and the latest."""
        if self._loaded:
            self._rewind()
        if (owner := self._owner()) is not None:
            self._marks[1:] = [(owner._steps, self._sums())]

    def _rewind(self, loaded: Optimizer | None = None) -> None:
        # The model may be loaded after the optimizer, so the next use looks again.
        self._loaded = loaded is not None
        owner, sums = self._owner(), self._sums() if self._marks else []
        found = [steps for steps, marked in self._marks if marked == sums and any(sums)]
        if owner is not None and found and found[-1] < owner._steps:
            owner._rewind(found[-1])

    def _look(self, _: Tensor) -> None:
        if (owner := self._owner()) is None:
            self.stop()
            return
        if not self._marks:
            self._mark()
        self._seen.add(tuple(map(_sum, self._trainable()[:_SAMPLE])))
        if len(self._seen) < _UNCOUNTED:
            return
        self.stop()
        effect = (
            "the penalty has never acted, as the optimizer that it is attached to has not run its "
            "step(). Attach it to the optimizer that does; or if the update is made in the "
            "backward pass or by other methods, add `reg()` to the loss instead."
            if owner._attached()
            else "alpha's schedule stands still, as no optimizer has run its step() on them. Add 1 "
            "to `reg.steps` after each update."
        )
        warnings.warn(f"The weights are being trained, but {effect}", stacklevel=1)


def _sum(parameter: Any) -> float:
    """Return the sum of the entries that this rank holds."""
    part = (parameter.to_local() if is_sharded(parameter) else parameter).detach()
    return part.sum(-1).sum(dtype=widest(part.device)).nan_to_num().item()
