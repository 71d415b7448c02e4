"""How a schedule of alpha advances when ``reg()`` is added to the loss.

The regularizer is then given no optimizer, and counting its own calls would go wrong under gradient
accumulation. So a hook on all optimizers finds the one that updates the first selected weight.
"""

import functools
import weakref
from collections.abc import Callable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchortho._core.capture import refuse_capture
from torchortho.training._clock import Clock
from torchortho.training._selection import Selection
from torchortho.training._step.modes import Mode
from torchortho.training._step.watcher import Watcher, has_gradient, steps_under_way
from torchortho.training._step.wrappers import nested


class Scheduled(Mode):
    """Counts the updates of whichever optimizer trains the weights, while ``wanted()``."""

    def __init__(self, selection: Selection, clock: Clock, wanted: Callable[[], bool]) -> None:
        super().__init__(selection, clock)
        self._wanted, self._expecting = wanted, True
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        _scheduled().add(self)

    def before_loss(self) -> None:
        device = self.selection.terms[0].weights[0].device()
        refuse_capture(device, "a replay would keep alpha's schedule fixed")
        self.catch_up()
        if self._expecting:
            self._expecting = False
            self.expect_a_step(
                "alpha's schedule stands still, as no optimizer has run its step() on them. Add 1 "
                "to `reg.steps` after each update."
            )

    def after_step(self, optimizer: Optimizer) -> None:
        super().after_step(optimizer)
        self.clock.update_schedule()

    def meet(self, optimizer: Optimizer) -> None:
        """Follow an optimizer that is about to step, if it is the one that trains the weights."""
        followed, inner = self._optimizer(), nested(optimizer)[-1]
        if not self._wanted():
            return self.leave()
        # A sharding optimizer and the one within it take one step, which counts as the outer's.
        if inner is followed or (followed is not None and steps_under_way(followed)):
            return
        first = self.selection.first_parameter()
        if any(p is first for group in inner.param_groups for p in group["params"]):
            self.leave()
            Watcher.of(inner).add(self)
            self._optimizer = weakref.ref(inner)

    def leave(self) -> None:
        if (followed := self._optimizer()) is not None:
            Watcher.of(followed).remove(self)
        self._optimizer = lambda: None


@functools.cache
def _scheduled() -> "weakref.WeakSet[Scheduled]":
    """Return the modes that each optimizer meets before it steps. The first call adds the hook."""
    modes: weakref.WeakSet[Scheduled] = weakref.WeakSet()

    def introduce(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if modes and (len(args) > 1 or kwargs or has_gradient(optimizer)):
            for mode in list(modes):
                mode.meet(optimizer)

    register_optimizer_step_pre_hook(torch.compiler.disable(introduce))
    return modes
