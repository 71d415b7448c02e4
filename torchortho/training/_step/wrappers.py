"""Which optimizer, of those that wrap one another, really moves the weights."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchortho._core.warn import warn_caller

# The remedy where no ``step()`` sees the gradients of all the weights at once.
_USE_THE_LOSS = "Add `reg()` to the loss instead of attaching it."


def nested(optimizer: Any) -> list[Any]:
    """Return ``optimizer`` and those within it, down to the one that makes the update."""
    found = [optimizer]
    while (inner := _within(found[-1])) is not None and all(inner is not one for one in found):
        found.append(inner)
    return found


def _within(outer: Any) -> Any:
    """Return the optimizer to which ``outer`` hands its whole update, or None.

    A sharpness-aware or private optimizer rewrites the gradients first, so the penalty must go to
    the one inside. A sharding one, such as ZeroRedundancyOptimizer, gives the one inside other
    parameter groups than its own, and is itself the first to see all the weights.
    """
    if isinstance(outer, LRScheduler):
        return None
    groups = getattr(outer, "param_groups", None)
    if _is_optimizer(getattr(outer, "optimizer", None)):
        return outer.optimizer
    inner = {id(one): one for one in getattr(outer, "__dict__", {}).values() if _is_optimizer(one)}
    if _has_hooks(outer):
        inner = {key: one for key, one in inner.items() if one.param_groups is groups}
    return next(iter(inner.values())) if len(inner) == 1 else None


def _is_optimizer(thing: object) -> bool:
    return isinstance(thing, Optimizer) or (
        hasattr(type(thing), "step") and hasattr(thing, "param_groups")
    )


def _has_hooks(optimizer: object) -> bool:
    """Say whether ``Optimizer.__init__`` has run, which many wrappers leave out."""
    step = getattr(type(optimizer), "step", None)
    return hasattr(optimizer, "_optimizer_step_pre_hooks") and hasattr(step, "hooked")


def unwrap(optimizer: Any) -> Optimizer:
    """Return the torch optimizer whose ``step`` is an update of all its weights."""
    inner = nested(optimizer)[-1]
    name = type(inner).__name__
    tables = [one for one in getattr(inner, "__dict__", {}).values() if isinstance(one, dict)]
    separate = any(isinstance(next(iter(table.values()), None), Optimizer) for table in tables)
    if separate and not any(
        p.requires_grad for group in getattr(inner, "param_groups", []) for p in group["params"]
    ):
        raise ValueError(
            f"{name} updates each weight by an optimizer of its own, in the backward pass, so its "
            f"step() moves nothing. {_USE_THE_LOSS}"
        )
    if not isinstance(inner, Optimizer) or not hasattr(inner, "_optimizer_step_pre_hooks"):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, or a wrapper around exactly one, but got "
            f"{type(optimizer).__name__}. Adding `reg()` to the loss needs no optimizer."
        )
    if any(group.get("gradient_release") for group in inner.param_groups):
        raise ValueError(
            f"With gradient_release=True, {name} steps in the backward pass, once for each weight, "
            f"which would multiply the penalty. {_USE_THE_LOSS}"
        )
    return inner


def groups_by_id(optimizer: Optimizer) -> dict[int, int]:
    """Return, by the ``id`` of each parameter that the optimizer holds, the index of its group."""
    return {id(p): i for i, group in enumerate(optimizer.param_groups) for p in group["params"]}


def averaging(optimizer: Any) -> list[Any]:
    """Return the schedule-free ones, whose ``eval()`` puts an average in the weights' place."""
    return [
        one
        for one in nested(optimizer)
        if hasattr(type(one), "eval")
        and (hasattr(one, "train_mode") or "train_mode" in one.param_groups[0])
    ]


def warn_of_averages(optimizer: Any) -> None:
    """Warn if the weights that will be saved are not those that a prox has left."""
    for one in averaging(optimizer)[:1]:
        warn_caller(
            f"{type(one).__name__} is schedule-free: its eval() puts an average in the weights' "
            "place, which lacks the exact structure of mode='prox'. Call reg.finish() after the "
            "last optimizer.eval()."
        )
