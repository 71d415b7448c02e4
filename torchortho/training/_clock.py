"""A regularizer's count of steps, and the strength that goes with each."""

import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from torchortho._core import checks

Alpha = float | Tensor | Callable[[int], float | Tensor]


class Clock:
    """Counts the updates, and gives alpha and the ramp's progress for any of them."""

    def __init__(self, alpha: Alpha | None) -> None:
        self.steps = self.ramp = 0
        #: The count at the ramp's first step; None until then.
        self.ramp_start: int | None = None
        #: Whether the count is what a trainer's callback left, rather than one that the user set.
        self.left_by_trainer = False
        #: The counts at which the run was saved, by the signature that its weights had then.
        self.marks: dict[Hashable, int] = {}
        self.set_alpha(1.0 if alpha is None else alpha)
        self.is_chosen = alpha is not None

    def set_alpha(self, alpha: Alpha) -> None:
        now = _strength(alpha, self.steps)
        self.alpha: Alpha = alpha if callable(alpha) else now
        #: False while alpha is the default, which an attached penalty does not accept.
        self.is_chosen = True
        self._publish(now)

    def set_steps(self, steps: int) -> None:
        """Take a count from the user or from a saved state, which no earlier mark may undo."""
        steps = checks.integer("steps", steps, 0)
        self._publish(_strength(self.alpha, steps))
        self.steps, self.marks, self.left_by_trainer = steps, {}, False

    def update_schedule(self) -> None:
        """Bring the alpha that a compiled ``reg()`` reads up to the count."""
        if callable(self.alpha):
            try:
                self._publish(_strength(self.alpha, self.steps))
            except (LookupError, ValueError):  # A schedule may end with the last step.
                self._publish(math.nan)

    def for_loss(self) -> float | Tensor:
        """Return alpha for ``reg()``. A tensor keeps its graph."""
        if not torch.compiler.is_compiling():
            return _strength(self.alpha, self.steps)
        if not callable(self.alpha):
            return self.alpha
        return self.alpha(self.steps) if self._published is None else self._published

    def for_step(self, steps: int) -> float:
        """Return alpha, with the ramp, for the attached step that follows ``steps`` others."""
        alpha = _strength(self.alpha, steps)
        if isinstance(alpha, Tensor) and alpha.requires_grad:
            raise ValueError(
                "alpha requires a gradient, which an attached Regularizer cannot give it. Add "
                "reg() to the loss in place of attaching, or pass alpha.detach()."
            )
        return float(alpha) * self.progress(steps)

    def for_last_step(self) -> float:
        return self.for_step(max(self.steps - 1, 0))

    def progress(self, steps: int) -> float:
        """Return how far the ramp has come, from 0 to 1, in the step that follows ``steps``."""
        start = self.steps if self.ramp_start is None else self.ramp_start
        return min(1.0, max(1, steps + 1 - start) / self.ramp) if self.ramp else 1.0

    def _publish(self, alpha: float | Tensor) -> None:
        """Keep a scheduled alpha in a tensor, so that a compiled ``reg()`` need not recompile.

        An alpha that requires a gradient is not kept: the compiler must trace the schedule for it.
        """
        self._published: Tensor | None = None
        if not getattr(alpha, "requires_grad", False):
            self._published = torch.tensor(float(alpha), dtype=torch.float64, device="cpu")


def _strength(alpha: Alpha, steps: int) -> float | Tensor:
    """Return alpha after ``steps``, checked. A tensor keeps its graph, even under ``no_grad``."""
    if type(alpha) is float:
        return checks.number("alpha", alpha)
    name = f"alpha({steps})" if callable(alpha) else "alpha"
    with torch.enable_grad():
        value = alpha(steps) if callable(alpha) else alpha
    if not (isinstance(value, Tensor) and value.numel() == 1):
        return checks.number(name, value)
    checks.number(name, value.item())
    return value
