"""The one watcher of each optimizer, which tells real updates from other calls of ``step``."""

import math
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchortho._core.capture import refuse_capture
from torchortho._model.shards import whole
from torchortho.training._step.modes import Mode

# The code that torch puts around every optimizer's `step`, and that runs the hooks.
_STEP = Optimizer.profile_hook_step(lambda: None).__code__


class Watcher:
    """Runs modes, in order, around each update of an optimizer, and tells them of checkpoints.

    It has hooks on the optimizer for as long as it has a mode.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.modes: list[Mode] = []
        #: The factor by which the gradients of the coming step have been clipped.
        self.clipping = 1.0
        self._depth = 0
        # Whether the step under way is an update, and whether any step has been given a gradient.
        self._updating = self._had_gradient = False
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
            optimizer.register_state_dict_pre_hook(self._saving),
            optimizer.register_load_state_dict_post_hook(self._restored),
        ]

    @staticmethod
    def of(optimizer: Optimizer) -> "Watcher":
        """Return the optimizer's watcher, to which the caller must then `add` a mode."""
        watcher = _WATCHERS.get(optimizer, lambda: None)()
        if watcher is None or not watcher.modes:
            watcher = Watcher(optimizer)
            _WATCHERS[optimizer] = weakref.ref(watcher)
        return watcher

    def add(self, mode: Mode) -> None:
        # Only the last prox on a weight is exact between steps, and that should be a constraint's.
        self.modes = sorted([*self.modes, mode], key=lambda one: one.has_constraint)
        for one in self.modes:
            one.peers = self.modes

    def remove(self, mode: Mode) -> None:
        self.modes = [one for one in self.modes if one is not mode]
        for handle in [] if self.modes else self._handles:
            handle.remove()

    def _saving(self, _: Optimizer) -> None:
        for mode in self.modes:
            mode.mark()

    def _restored(self, _: Optimizer) -> None:
        for mode in self.modes:
            mode.restored()

    def _before(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        # An unfinished step either encloses this call or has raised. The call stack shows which.
        self._depth = max(1, steps_under_way(optimizer)) if self._depth else 1
        if self._depth > 1:
            return None
        self._updating = False
        closure = args[1] if len(args) > 1 and callable(args[1]) else kwargs.get("closure")
        # GradScaler tells a fused optimizer, through this attribute, to skip a step.
        if (overflow := getattr(optimizer, "found_inf", None)) is not None:
            refuse_capture(overflow.device, "it must read whether GradScaler skips the step")
            if overflow:
                return None
        if closure is None:
            # A step with no gradient is a skipped batch, unless the loop has never had a gradient:
            # such a loop minimises the penalty alone.
            has_any = has_gradient(optimizer)
            if (self._had_gradient and not has_any) or _is_dummy(optimizer, args, kwargs):
                return None
            self._had_gradient |= has_any
        for mode in self.modes:
            mode.peers = self.modes
            mode.before_step(optimizer)
        if closure is None:
            self._complete(optimizer, None)
            return None

        # A closure computes the gradients afresh, so the penalty's must be added after each call.
        def completed() -> Any:
            loss, has_any = closure(), has_gradient(optimizer)
            self._had_gradient |= has_any
            skipped = not has_any and (self._had_gradient or loss is None)
            return loss if skipped else self._complete(optimizer, loss)

        wrapped = torch.compiler.disable(completed, recursive=False)
        if kwargs.get("closure") is closure:
            return args, {**kwargs, "closure": wrapped}
        return (args[0], wrapped, *args[2:]), kwargs

    def _complete(self, optimizer: Optimizer, loss: Any) -> Any:
        """Complete the gradients, and the loss too: a line search needs the two to agree."""
        self._updating = True
        scale = getattr(optimizer, "grad_scale", None)
        scale = self.clipping * (1.0 if scale is None else float(scale))
        scalar = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1)
        for mode in self.modes:
            for term in mode.add_gradient(optimizer, scale, scalar):
                loss = loss + (term.to(loss.device) if isinstance(loss, Tensor) else float(term))
        for mode in self.modes:
            mode.observe(scale)
        return loss

    def _after(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        self._depth = max(0, steps_under_way(optimizer) - 1) if self._depth > 1 else 0
        self.clipping = self.clipping if self._depth else 1.0
        if self._updating and not self._depth:
            # optimi's gradient release calls step(param=p) for each parameter in turn.
            only = kwargs.get("param")
            for mode in self.modes:
                if only is None or only is mode.selection.first_parameter():
                    mode.after_step(optimizer)


# The optimizer's hooks keep its watcher alive, so this table refers to both only weakly.
_WATCHERS: "weakref.WeakKeyDictionary[Optimizer, Callable[[], Watcher | None]]" = (
    weakref.WeakKeyDictionary()
)


def note_clipping(optimizer: Optimizer, norm: float | Tensor, max_norm: float) -> None:
    """Tell the optimizer's watcher, if it has one, that gradients of ``norm`` have been clipped."""
    if watcher := _WATCHERS.get(optimizer, lambda: None)():
        if isinstance(norm, Tensor):
            refuse_capture(norm.device, "it must read how far the gradients were clipped")
        found = float(whole(norm))
        # This is torch's own formula. A loss scaler skips a step whose norm is not finite.
        watcher.clipping = min(1.0, max_norm / (found + 1e-6)) if math.isfinite(found) else 1.0


def steps_under_way(optimizer: Optimizer) -> int:
    """Count the running calls of this optimizer's ``step``; ``super().step()`` makes two."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is _STEP]
    return sum(any(x is optimizer for x in frame.f_locals.values()) for frame in frames)


def has_gradient(optimizer: Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def _is_dummy(optimizer: Optimizer, args: tuple, kwargs: dict) -> bool:
    """Say whether this is the step by which distributed checkpointing fills an empty state.

    That is ``step(None)`` with learning rates and gradients of 0. The gradients are read last.
    """
    rates = (group.get("lr") for group in optimizer.param_groups)
    gradients = (p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None)
    return (
        (len(args) > 1 or "closure" in kwargs)
        and not optimizer.state
        and all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates)
        and has_gradient(optimizer)
        and not any(g.is_sparse or g.is_meta or whole(g.norm()) for g in gradients)
    )
