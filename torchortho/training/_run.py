"""The parts of a regularizer, and how it passes from one mode to another."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchortho._core import checks
from torchortho._prox_step.state import Entries
from torchortho.penalties._base import Penalty
from torchortho.training._clock import Alpha, Clock
from torchortho.training._selection import Selection
from torchortho.training._step.gradient import Decoupled, Gradient
from torchortho.training._step.modes import Attached, Options
from torchortho.training._step.proximal import Proximal
from torchortho.training._step.schedule import Scheduled
from torchortho.training._step.watcher import Watcher
from torchortho.training._step.wrappers import unwrap, warn_of_averages

MODES: dict[str, type[Attached]] = {"grad": Gradient, "prox": Proximal, "decoupled": Decoupled}


class Handle(AbstractContextManager["Handle"]):
    """What ``attach`` returns. It ends the attachment by ``remove()``, or as a context manager."""

    def __init__(self, run: "Run", number: int) -> None:
        self._run, self._number = run, number

    def remove(self) -> None:
        """Stop acting on the optimizer's steps. A second call does nothing."""
        self._run.detach(self._number)

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Run:
    """A penalty, a selection, a clock and the latest mode: all that a `Regularizer` is made of."""

    def __init__(self, penalty: Penalty, selection: Selection, clock: Clock) -> None:
        self.penalty, self.selection, self.clock = penalty, selection, clock
        #: The latest mode. It is kept after detaching, so that it can still be finished and saved.
        self.mode: Attached = Proximal(penalty, selection, clock, Options())
        self._attachments: dict[int, tuple[weakref.ref[Optimizer], Attached]] = {}
        # Attachments are numbered. One that came with a copy is replaced by the next `attach`.
        self._latest = self._inherited = 0
        self._scheduled: Scheduled | None = None
        # The mode and the ramp of the last attachment. With any other, the ramp starts again.
        self._ramped: tuple[type, int] | None = None
        self._follow_schedule()

    def set_alpha(self, alpha: Alpha) -> None:
        self.clock.set_alpha(alpha)
        self._follow_schedule()

    def _follow_schedule(self) -> None:
        if callable(self.clock.alpha) and self._scheduled is None:
            held = weakref.ref(self)

            def wanted() -> bool:
                run = held()
                return run is not None and callable(run.clock.alpha) and not run.is_attached()

            self._scheduled = Scheduled(self.selection, self.clock, wanted)

    def attach(self, optimizer: Optimizer, name: str, options: Options) -> Handle:
        inner = unwrap(optimizer)
        kind = MODES[checks.choice("mode", name, MODES)]
        if any(one is inner for n, one in self.optimizers().items() if n != self._inherited):
            raise ValueError(
                "This Regularizer is attached to that optimizer already, and would count twice; "
                "call remove() on the first handle."
            )
        mode = kind(self.penalty, self.selection, self.clock, options)
        mode.check(inner)
        self.detach(self._inherited)
        if name == "prox":
            warn_of_averages(optimizer)
        if self._ramped not in (None, (kind, options.ramp)):
            self.clock.ramp_start = None
        self._ramped = kind, options.ramp
        mode.load(self.mode.saved())
        self.mode.load({})
        if self._scheduled is not None:
            self._scheduled.leave()
            self._scheduled.stop_expecting()
        self._latest += 1
        self._watch(inner, mode)
        mode.warn_of_leftover([one for one in mode.peers if one is not mode])
        mode.expect_a_step(
            "the penalty has never acted, as the optimizer that it is attached to has not run its "
            "step(). Attach it to the optimizer that does; or if the update is made in the "
            "backward pass or by other methods, add `reg()` to the loss instead."
        )
        return Handle(self, self._latest)

    def _watch(self, optimizer: Optimizer, mode: Attached) -> None:
        Watcher.of(optimizer).add(mode)
        self._attachments[self._latest] = weakref.ref(optimizer), mode
        self.mode, self.clock.ramp = mode, mode.options.ramp

    def detach(self, number: int) -> None:
        if number in self._attachments:
            held, mode = self._attachments.pop(number)
            if (optimizer := held()) is not None:
                Watcher.of(optimizer).remove(mode)
            mode.stop_expecting()
            self.clock.update_schedule()

    def optimizers(self) -> dict[int, Optimizer]:
        """Return the attached optimizers that still exist, by the numbers of their attachments."""
        return {n: one for n, (held, _) in self._attachments.items() if (one := held()) is not None}

    def is_attached(self) -> bool:
        return any(held() is not None for held, _ in self._attachments.values())

    def before_loss(self) -> None:
        """Note that the penalty is about to be computed while it is not attached."""
        self.selection.join_unfrozen(None)
        training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if training and self._scheduled is not None and callable(self.clock.alpha):
            self._scheduled.before_loss()

    def after_loss(self, value: Tensor) -> None:
        """Drop an earlier prox's state once the weights are trained by ``value`` instead."""
        if value.requires_grad and self.mode.has_state() and not torch.compiler.is_compiling():
            value.register_hook(lambda _: self.mode.load({}))

    def load(self, saved: dict[str, Entries]) -> None:
        """Take a saved state. While detached, `finish` is for the prox that the state may hold."""
        if not (self.is_attached() or isinstance(self.mode, Proximal)):
            self.mode = Proximal(self.penalty, self.selection, self.clock, self.mode.options)
        self.mode.load(saved)
        self._ramped = None

    def restart(self, steps: int) -> None:
        """Go to this count, with no state."""
        self.clock.set_steps(steps)
        self.clock.ramp_start = self.clock.ramp_start if steps else None
        self.mode.load({})

    def within(self, rebuilt: nn.Module) -> None:
        """Select the same weights in a model that was built anew."""
        if (selection := self.selection.within(rebuilt)) is not self.selection:
            self.clock.marks = {}
            Run.__init__(self, self.penalty, selection, self.clock)

    def __getstate__(self) -> dict[str, Any]:
        """Include the optimizer, so that a copy of the two together stays attached.

        If nothing else holds the copied optimizer, it is freed at once and the copy is detached.
        """
        return {
            "parts": (self.penalty, self.selection, self.clock),
            "mode": (type(self.mode), self.mode.options, self.mode.saved()),
            "latest": (self._latest, self.optimizers().get(self._latest)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Run.__init__(self, *state["parts"])
        kind, options, saved = state["mode"]
        self.mode = kind(*state["parts"], options)
        self.mode.load(saved)
        self._latest, optimizer = state["latest"]
        if optimizer is not None:
            self._inherited = self._latest
            self._watch(optimizer, self.mode)
