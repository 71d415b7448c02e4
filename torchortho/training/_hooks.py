"""The step hooks of one optimizer, shared by every regularizer attached to it."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook


class Rule(Protocol):
    """What one attached regularizer does around a step."""

    def before_step(self, optimizer: Optimizer) -> None:
        """Prepare for a step, raising any error while the weights are still untouched."""

    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        """Add to the gradients, which carry the factor ``scale``.

        If ``value``, return the terms that this adds to the objective.
        """

    def observe(self, scale: float) -> None:
        """Look at the weights and the complete gradients, just before the step."""

    def after_step(self, optimizer: Optimizer) -> None:
        """Act on the weights after a step that was really taken."""


def unwrap(optimizer: Any) -> Optimizer:
    """Return the torch optimizer inside Accelerate's, Lightning's or Fabric's wrapper."""
    inner = optimizer
    while isinstance(getattr(inner, "optimizer", None), Optimizer):
        if isinstance(inner, torch.optim.lr_scheduler.LRScheduler):
            break
        inner = inner.optimizer
    if not isinstance(inner, Optimizer) or not hasattr(inner, "_optimizer_step_pre_hooks"):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, or a wrapper with one as `.optimizer`, "
            f"but got {type(optimizer).__name__}. Adding `reg()` to the loss needs no optimizer."
        )
    return inner


def _overflowed(optimizer: Optimizer) -> bool:
    """Say whether GradScaler has told a fused optimizer to skip this step."""
    return bool(getattr(optimizer, "found_inf", False))


def _stepping() -> list[Any] | None:
    """Return the optimizers whose ``step`` is under way, from the innermost out.

    None stands for the dummy step by which distributed checkpointing fills an empty optimizer
    state. The stack is read because a counter would stay wrong after an interrupted step.
    """
    found = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper":
            found.append(frame.f_locals.get("self"))
        elif frame.f_code.co_qualname == "_init_optim_state":
            return None
        frame = frame.f_back
    return found


def _spurious(optimizer: Optimizer) -> bool:
    """Say whether the hooks are running for a dummy step, or a subclass's ``super().step()``."""
    stepping = _stepping()
    return stepping is None or sum(one is optimizer for one in stepping) > 1


class Hooks:
    """Runs the attached rules, in order, around each step of one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.rules: list[Rule] = []
        self._skipped = False
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
        ]

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Hooks":
        """Return the optimizer's hooks, registering them on first use."""
        hooks = _REGISTERED.get(optimizer, lambda: None)()
        if hooks is None or not hooks.rules:
            hooks = cls(optimizer)
            _REGISTERED[optimizer] = weakref.ref(hooks)
        return hooks

    def remove(self, rule: Rule) -> None:
        """Drop a rule, and with the last one the hooks themselves."""
        self.rules.remove(rule)
        if not self.rules:
            for handle in self._handles:
                handle.remove()

    def _before(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if _spurious(optimizer):
            return None
        self._skipped = _overflowed(optimizer)
        if self._skipped:
            return None
        for rule in self.rules:
            rule.before_step(optimizer)
        # A closure computes the gradients afresh, so the penalty's must be added after each call.
        if kwargs.get("closure") is not None:
            return args, {**kwargs, "closure": self._wrap(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._wrap(optimizer, args[1]), *args[2:]), kwargs
        self._add(optimizer, None)
        return None

    def _wrap(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        return torch.compiler.disable(lambda: self._add(optimizer, closure()), recursive=False)

    def _add(self, optimizer: Optimizer, loss: Any) -> Any:
        """Complete the gradients, and the loss too: a line search needs the two to agree."""
        scale = getattr(optimizer, "grad_scale", None)
        scale = 1.0 if scale is None else float(scale)
        scalar = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1)
        for rule in self.rules:
            for term in rule.add_gradient(optimizer, scale, scalar):
                loss = loss + (term.to(loss.device) if isinstance(loss, Tensor) else float(term))
        for rule in self.rules:
            rule.observe(scale)
        return loss

    def _after(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if not self._skipped and not _spurious(optimizer):
            for rule in self.rules:
                rule.after_step(optimizer)


# The optimizer owns its hooks; nothing here keeps either alive.
_REGISTERED: "weakref.WeakKeyDictionary[Optimizer, Callable[[], Hooks | None]]" = (
    weakref.WeakKeyDictionary()
)


class Listener(Protocol):
    def _stepped(self, optimizer: Optimizer, around: list[Optimizer]) -> None:
        """Note a step of ``optimizer``, taken within the steps of those ``around`` it."""


_LISTENERS: "weakref.WeakSet[Listener]" = weakref.WeakSet()
_LISTENING: list[object] = []


def listen(listener: Listener) -> None:
    """Tell ``listener``, for as long as it lives, of each step that any optimizer takes.

    This is how a schedule advances when the penalty is added to the loss: the regularizer is then
    given no optimizer, and counting its own calls would go wrong under gradient accumulation.
    """
    _LISTENERS.add(listener)
    if not _LISTENING:
        _LISTENING.append(register_optimizer_step_post_hook(torch.compiler.disable(_announce)))


def _announce(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    if _LISTENERS and not _spurious(optimizer) and not _overflowed(optimizer):
        around = [one for one in _stepping() or [] if one is not None and one is not optimizer]
        for listener in list(_LISTENERS):
            listener._stepped(optimizer, around)
