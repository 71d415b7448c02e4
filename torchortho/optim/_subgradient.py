"""The two subgradient schemes of Vervier et al., with steps that fall as 1/√t."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchortho._core.layouts import LayoutName, as_matrix, from_matrix
from torchortho.optim._base import Closure, Group, PenalizedOptimizer
from torchortho.penalties._base import Penalty, value_and_subgradient
from torchortho.penalties._disjoint import project_abs_bound
from torchortho.penalties._traits import traits_of


class Subgradient(PenalizedOptimizer):
    """Subgradient steps, ``W ← W − (lr/√t)·(∇loss + alpha·∂penalty)``.

    t counts each parameter's steps from 1. The iterates only hover near zeros, low rank or
    orthogonality: ``ProxSGD`` reaches them.

    ``params``, ``alpha`` and ``layout`` are as in ``ProxSGD``. ``penalty`` is any that has a
    gradient, or None for an unpenalised group, and ``lr`` is the length of the first step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        *,
        penalty: Penalty | None = None,
        alpha: float | None = None,
        layout: LayoutName = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "penalty": penalty, "alpha": alpha, "layout": layout})

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        """Take one step on the loss's gradient, and return the closure's loss if there is one."""
        loss, active = self._begin(closure)
        for group, params in active:
            for param in params:
                weight, gradient = self._read(param)
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                rate = float(group["lr"]) / math.sqrt(state["step"])
                if group["penalty"] is None:
                    weight.sub_(gradient, alpha=rate)
                else:
                    self._move(group, weight, gradient, rate, state)
                self._write(param, weight)
        return loss

    def _move(self, group: Group, weight: Tensor, slope: Tensor, rate: float, state: dict) -> None:
        """Step a penalised weight, given the loss's gradient as ``slope``."""
        weight.sub_(slope.add(_gradient(group, weight), alpha=group["alpha"]), alpha=rate)


class ProjectedSubgradient(Subgradient):
    """Subgradient steps for ``DisjointSupport`` that give exact zeros.

    The absolute values move into a constraint: it minimises ``loss(W) + alpha·½ Σ vᵀKv`` over
    ``|W| ≤ V``, the sum being over V's columns. W and V step by lr/√t along their gradients, and
    are projected back. V starts at ``|W|``, and is kept in ``optimizer.state[W]["bound"]``. The
    arguments are those of ``Subgradient``.
    """

    def _check_rows(self, group: Group, rows: Tensor) -> None:
        if traits_of(group["penalty"]).pairs != "magnitudes":
            raise TypeError(
                "ProjectedSubgradient needs a DisjointSupport with no overridden forward, but got "
                f"{type(group['penalty']).__name__}; use Subgradient or ProxSGD for that."
            )
        super()._check_rows(group, rows)

    def _forget(self, state: dict[str, Any]) -> None:
        state.pop("bound", None)

    def _move(self, group: Group, weight: Tensor, slope: Tensor, rate: float, state: dict) -> None:
        bound = state["bound"] if "bound" in state else weight.abs()
        # The penalty's gradient is KV at positive entries, but 0 at entries that are 0.
        pull = _gradient(group, bound.clamp_min(torch.finfo(bound.dtype).tiny))
        new, state["bound"] = project_abs_bound(
            weight.sub(slope, alpha=rate), bound.sub(pull, alpha=rate * group["alpha"])
        )
        weight.copy_(new)


def _gradient(group: Group, weight: Tensor) -> Tensor:
    """Return a subgradient of the group's penalty, shaped like ``weight``."""
    rows = value_and_subgradient(group["penalty"], as_matrix(weight, group["layout"]))[1]
    return from_matrix(rows, weight.shape, group["layout"])
