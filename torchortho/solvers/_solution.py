"""What a solver returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchortho._core.storage import Versioned


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached ``tol``."""


class Record(NamedTuple):
    """One entry of ``history``: the least ``objective`` so far, and its proved ``gap`` or None.

    ``iteration`` and ``seconds`` count from the beginning of the run, over all starts.
    """

    iteration: int
    seconds: float
    objective: float
    gap: float | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution(Versioned):
    """The best point that ``solve`` found, with the evidence for it.

    Attributes:
        weight: W, of the loss's shape, dtype and device.
        intercept: One per task, or None if the loss has none.
        objective: loss + alpha·penalty at ``weight``; the loss alone under a constraint.
        gap: A proved bound on objective − optimum, or None if there is no proof.
        converged: Whether the gap reached ``tol``·objective. Where no gap need close, as in a
            non-convex problem, it is enough that ``weight`` is stationary to that tolerance.
        n_iter: The iterations of all starts together.
        history: A ``Record`` for each iteration at which the run was checked.
        solver: The method that ran.
        alpha: The penalty's strength, or None if a radius was given.
        radius: The bound on the norm, or None if there was none.
        pairwise_bound: The lower bound on the optimum that ``pairwise=`` asks for, or None.
    """

    weight: Tensor = field(repr=False)
    intercept: Tensor | None = field(repr=False)
    objective: float
    gap: float | None
    converged: bool
    n_iter: int
    history: tuple[Record, ...] = field(repr=False)
    solver: str
    alpha: float | None
    radius: float | None
    pairwise_bound: float | None = field(default=None, repr=False)
    # Multipliers and step sizes for ``init=``. Only ever hints, so any key may be absent.
    _warm: dict[str, Any] = field(default_factory=dict, repr=False)


def copied(warm: Any, device: torch.device) -> Any:
    """Copy a warm start, so that using it leaves its solution as it was."""
    if isinstance(warm, dict):
        return {key: copied(value, device) for key, value in warm.items()}
    return warm.to(device, copy=True) if isinstance(warm, Tensor) else warm


def warm_start(solution: Solution, device: torch.device) -> dict[str, Any]:
    return copied(solution._warm, device)
