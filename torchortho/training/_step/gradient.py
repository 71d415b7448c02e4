"""The two modes that use the penalty's gradient: ``"grad"`` and ``"decoupled"``."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchortho._core.capture import RefuseWaits, is_capturing
from torchortho._model.shards import is_sharded, shard_like
from torchortho._prox_step.checks import check_gradient
from torchortho.training._step.modes import HALF, Attached
from torchortho.training._step.plan import accumulate
from torchortho.training._terms import Term, differentiate, operands, per_parameter, value_of


class _ByGradient(Attached):
    _has_stepped = False

    def check_term(self, term: Term) -> None:
        check_gradient(self.penalty)
        value_of(self.penalty, [term])

    def why_not_a_graph(self) -> str | None:
        if self.options.every > 1:
            return f"every={self.options.every} acts on some steps only, and each replay is alike"
        if not isinstance(self.clock.alpha, float) or self.clock.progress(self.clock.steps) < 1:
            return "alpha is a schedule or a tensor, or is on its ramp, and a replay keeps it fixed"
        return None if self._has_stepped else "it must take one ordinary step first"

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        self._alpha = self.options.every * self.clock.for_step(self.clock.steps) if self.due else 0
        self._has_stepped = True
        if self._alpha:
            self.keep_plan(optimizer)

    def _gradients(self, values: list[Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each parameter after a name for it, with its gradient; collect the ``values``."""
        batches, capturing = self.plan.batches, is_capturing(self.device)

        def compute(index: int, stacks: list[Tensor]) -> list[Tensor]:
            with RefuseWaits(self.device) if capturing else nullcontext():
                return differentiate(self.penalty, batches[index], stacks)

        for index, (value, *stacks) in self.plan.map(lambda i: operands(batches[i]), compute):
            values.append(value)
            yield from per_parameter(batches[index], stacks)


class Gradient(_ByGradient):
    """Adds alpha·∇penalty to the gradient."""

    @torch.no_grad()
    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        self._entries = {}
        if not self._alpha:
            return []
        values: list[Tensor] = []
        pairs = ((parameter, gradient) for _, parameter, gradient in self._gradients(values))
        accumulate(optimizer, pairs, self._alpha * scale)
        return [self.sign(optimizer) * self._alpha * own for own in values if value]


class Decoupled(_ByGradient):
    """Takes W −= lr·alpha·∇penalty after the step."""

    goes_through_optimizer = False

    def check(self, optimizer: Optimizer) -> None:
        super().check(optimizer)
        if any(group.get("lr") is None for group in optimizer.param_groups):
            raise ValueError(
                f"mode='decoupled' scales the penalty by the learning rate, and this "
                f"{type(optimizer).__name__} has none; use mode='grad'."
            )

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        rates = {id(p): group["lr"] for group in optimizer.param_groups for p in group["params"]}
        # Its own entries are named "weight:index", and any others are a prox's.
        self._entries = {name: own for name, own in self._entries.items() if ":" in name}
        for name, parameter, gradient in self._gradients([]) if self._alpha else []:
            self._descend(name, parameter, gradient, rates[id(parameter)] * self._alpha)
        super().after_step(optimizer)

    def _descend(
        self, name: str, parameter: Tensor, gradient: Tensor, size: float | Tensor
    ) -> None:
        if parameter.dtype not in HALF:
            if isinstance(size, Tensor):
                parameter.sub_(gradient * size.to(gradient.device).reshape(()))
            else:
                parameter.sub_(gradient, alpha=size)
            return
        # Rounding would swallow most such steps, so what it drops is added to the next.
        change, old = gradient.float() * -size, parameter.float()
        kept = self._entries[name]["remainder"] if name in self._entries else 0 * change
        kept = kept if is_sharded(kept) else shard_like(kept.to(change.device), parameter)
        parameter.copy_(old + change.add_(kept))
        # In place, so that each replay of a user's CUDA graph reads what the last one left.
        self._entries[name] = {"remainder": kept.copy_(change - (parameter - old))}
