"""The step hooks of one optimizer, shared by every regularizer attached to it."""

import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchortho._model.shards import whole

# The code that torch puts around every optimizer's `step`, and that runs the hooks.
_STEP = Optimizer.profile_hook_step(lambda: None).__code__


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


class Handle:
    """What ``attach`` returns. It ends the attachment by ``remove()``, or as a context manager."""

    def __init__(self, undo: Callable[[], None]) -> None:
        self._undo: Callable[[], None] | None = undo

    def remove(self) -> None:
        """Stop acting on the optimizer's steps. A second call does nothing."""
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _overflowed(optimizer: Optimizer) -> bool:
    """Say whether GradScaler has told a fused optimizer to skip this step."""
    return bool(getattr(optimizer, "found_inf", False))


def _gradients(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from (p.grad for p in group["params"] if p.grad is not None)


def _has_gradient(optimizer: Optimizer) -> bool:
    return next(_gradients(optimizer), None) is not None


def _is_dummy(optimizer: Optimizer, args: tuple, kwargs: dict) -> bool:
    """Say whether this is the step by which distributed checkpointing fills an empty state.

    That is ``step(None)`` with learning rates and gradients of 0. The gradients are read last.
    """
    rates = (group.get("lr") for group in optimizer.param_groups)
    return (
        (len(args) > 1 or "closure" in kwargs)
        and not optimizer.state
        and all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates)
        and _has_gradient(optimizer)
        and not any(g.is_sparse or g.is_meta or whole(g.norm()) for g in _gradients(optimizer))
    )


def _closure(args: tuple, kwargs: dict) -> Callable[[], Any] | None:
    return args[1] if len(args) > 1 and callable(args[1]) else kwargs.get("closure")


def _stepping() -> list[Optimizer]:
    """Return the optimizers whose ``step`` is under way, from the innermost out."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is _STEP]
    return [
        next(x for x in frame.f_locals.values() if isinstance(x, Optimizer)) for frame in frames
    ]


def _depth(optimizer: Optimizer) -> int:
    """Count the calls of this optimizer's ``step`` under way; ``super().step()`` makes two."""
    return max(1, sum(one is optimizer for one in _stepping()))


class Hooks:
    """Runs the attached rules, in order, around each step of one optimizer that is an update."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.rules: list[Rule] = []
        self._depth = 0
        # Whether the step under way is an update, and whether any step has been given a gradient.
        self._updating = self._fed = False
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
        # A step that has not ended either encloses this one or was interrupted; the stack tells.
        self._depth = _depth(optimizer) if self._depth else 1
        if self._depth > 1:
            return None
        self._updating, closure = False, _closure(args, kwargs)
        if _overflowed(optimizer):
            return None
        if closure is None:
            # A loop that has never had a gradient minimises the penalty alone, and skips nothing.
            fed = _has_gradient(optimizer)
            if (self._fed and not fed) or _is_dummy(optimizer, args, kwargs):
                return None
            self._fed |= fed
        for rule in self.rules:
            rule.before_step(optimizer)
        if closure is None:
            self._add(optimizer, None)
            return None

        # A closure computes the gradients afresh, so the penalty's must be added after each call.
        def complete() -> Any:
            loss, fed = closure(), _has_gradient(optimizer)
            self._fed |= fed
            skipped = not fed and (self._fed or loss is None)
            return loss if skipped else self._add(optimizer, loss)

        wrapped = torch.compiler.disable(complete, recursive=False)
        if kwargs.get("closure") is closure:
            return args, {**kwargs, "closure": wrapped}
        return (args[0], wrapped, *args[2:]), kwargs

    def _add(self, optimizer: Optimizer, loss: Any) -> Any:
        """Complete the gradients, and the loss too: a line search needs the two to agree."""
        self._updating = True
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
        self._depth = _depth(optimizer) - 1 if self._depth > 1 else 0
        if self._updating and not self._depth:
            for rule in self.rules:
                rule.after_step(optimizer)


# The optimizer owns its hooks; nothing here keeps either alive.
_REGISTERED: "weakref.WeakKeyDictionary[Optimizer, Callable[[], Hooks | None]]" = (
    weakref.WeakKeyDictionary()
)


class Listener(Protocol):
    def _stepped(self, optimizer: Optimizer, moves: Callable[[Tensor], bool]) -> None:
        """Note a step of ``optimizer``; ``moves`` says whether it is the update of a parameter."""


_LISTENERS: "weakref.WeakSet[Listener]" = weakref.WeakSet()
_LISTENING: list[object] = []
# For each step under way: whether it is a dummy, and whether it began with its gradients.
_BEGUN: "weakref.WeakKeyDictionary[Optimizer, tuple[bool, bool]]" = weakref.WeakKeyDictionary()


def listen(listener: Listener) -> None:
    """Tell ``listener``, for as long as it lives, of each step that any optimizer takes.

    This is how a schedule advances when the penalty is added to the loss: the regularizer is then
    given no optimizer, and counting its own calls would go wrong under gradient accumulation.
    """
    _LISTENERS.add(listener)
    if not _LISTENING:
        _LISTENING.append(register_optimizer_step_pre_hook(torch.compiler.disable(_begin)))
        _LISTENING.append(register_optimizer_step_post_hook(torch.compiler.disable(_announce)))


def _begin(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    if _LISTENERS:
        plain = _closure(args, kwargs) is None
        _BEGUN[optimizer] = (
            plain and _is_dummy(optimizer, args, kwargs),
            plain and _has_gradient(optimizer),
        )


def _announce(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    if not _LISTENERS:
        return
    # Some optimizers free the gradients as they use them, and a closure makes them in the step.
    dummy, fed = _BEGUN.get(optimizer, (False, False))
    if dummy or not (fed or _has_gradient(optimizer)):
        return

    def moves(parameter: Tensor) -> bool:
        # optimi's gradient release calls step(param=p) for each parameter in turn.
        if kwargs.get("param") is not None and kwargs["param"] is not parameter:
            return False
        # A wrapper and the optimizer within it take one step, which counts as the outer one's.
        holders = [one for one in [optimizer, *_stepping()[1:]] if _holds(one, parameter)]
        return holders == [optimizer] and not _overflowed(optimizer)

    for listener in list(_LISTENERS):
        listener._stepped(optimizer, moves)


def _holds(optimizer: Optimizer, parameter: Tensor) -> bool:
    return any(p is parameter for group in optimizer.param_groups for p in group["params"])
