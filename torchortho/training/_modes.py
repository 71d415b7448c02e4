"""The three ways in which an attached penalty joins an optimizer's step."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchortho.optim import _prox_step
from torchortho.training._sharding import is_sharded, shard_like
from torchortho.training._state import Names
from torchortho.training._terms import Term, batches, differentiate, evaluate, stack, unstack

_HALF = (torch.float16, torch.bfloat16)
# The most entries in a batch of the prox, which works in float64 and makes several copies.
_PROX_ENTRIES = 2**22


def _signs(optimizer: Optimizer) -> dict[int, float]:
    """Map each parameter's id to −1 if the optimizer climbs its gradient, and otherwise to 1."""
    return {
        id(p): -1.0 if group.get("maximize") else 1.0
        for group in optimizer.param_groups
        for p in group["params"]
    }


def _accumulate(optimizer: Optimizer, parameter: Tensor, gradient: Tensor, factor: float) -> None:
    """Add ``factor * gradient`` to ``.grad``. A sparse one stays so, as the optimizer expects."""
    held = parameter.grad
    sparse = isinstance(optimizer, torch.optim.SparseAdam) if held is None else held.is_sparse
    if held is None or sparse:
        # Fused optimizers need the parameter's own strides.
        dense = torch.zeros_like(parameter)
        held = parameter.grad = dense if held is None else dense.add_(held)
    held.add_(gradient, alpha=factor)
    if sparse:
        parameter.grad = held.to_sparse(1)


class Mode:
    """What the modes share: the count of steps, and the weights that a step acts on."""

    def __init__(self, regularizer: Any, optimizer: Optimizer, every: int) -> None:
        self.regularizer, self.every = regularizer, every
        self.check(optimizer, self.terms(optimizer))

    def check(self, optimizer: Optimizer, terms: Sequence[Term]) -> None:
        """Raise now, before any weight has moved, whatever a step would raise."""
        if not terms:
            raise ValueError(
                "Every selected weight has been frozen since the Regularizer was made. Make it "
                "after freezing the model or adding adapters to it."
            )
        with torch.no_grad():
            for term in {term.key(): term for term in terms}.values():
                evaluate(self.regularizer.penalty, [term])

    def terms(self, optimizer: Optimizer) -> list[Term]:
        """Return the terms that can be trained at present."""
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        terms = [term for term in self.regularizer._current_terms() if term.parameters()]
        for term in terms:
            if not all(id(p) in held for p in term.parameters()):
                raise ValueError(
                    f"The optimizer does not hold {term.name}, so the penalty could not act on "
                    "it. Make the optimizer after `fully_shard` or anything else that replaces "
                    "parameters; with several optimizers, give each a Regularizer of its own."
                )
        return terms

    @property
    def due(self) -> bool:
        """Say whether the step under way is an n-th one."""
        return (self.regularizer.steps + 1) % self.every == 0

    def strength(self) -> float:
        """Return n·alpha on every n-th step, and otherwise 0."""
        return self.every * self.regularizer._alpha_now() if self.due else 0.0

    def begin(self, optimizer: Optimizer) -> None:
        self._alpha = self.strength()

    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        return []

    def observe(self, scale: float) -> None:
        pass

    def finish(self, optimizer: Optimizer) -> None:
        self.regularizer._steps += 1


class Gradient(Mode):
    """Adds alpha·∇penalty to the gradient."""

    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        alpha, penalty, values = self._alpha, self.regularizer.penalty, []
        signs = _signs(optimizer)
        for batch in batches(penalty, self.terms(optimizer)) if alpha else []:
            total, gradients = differentiate(penalty, batch)
            with torch.no_grad():
                for parameter, gradient in gradients.items():
                    sign = signs[id(parameter)]
                    _accumulate(optimizer, parameter, gradient, sign * alpha * scale)
            if value:
                values.append(sign * alpha * total)
        return values


class Decoupled(Mode):
    """Takes W −= lr·alpha·∇penalty after the step."""

    def check(self, optimizer: Optimizer, terms: Sequence[Term]) -> None:
        super().check(optimizer, terms)
        if any(group.get("lr") is None for group in optimizer.param_groups):
            raise ValueError(
                f"mode='decoupled' scales the penalty by the learning rate, and this "
                f"{type(optimizer).__name__} has none; use mode='grad'."
            )

    def begin(self, optimizer: Optimizer) -> None:
        super().begin(optimizer)
        self._terms = self.terms(optimizer) if self._alpha else []

    def finish(self, optimizer: Optimizer) -> None:
        rates = {id(p): group["lr"] for group in optimizer.param_groups for p in group["params"]}
        for batch in batches(self.regularizer.penalty, self._terms):
            gradients = differentiate(self.regularizer.penalty, batch)[1]
            for term in batch:
                for index, parameter in enumerate(term.parameters()):
                    if parameter in gradients:
                        size = rates[id(parameter)] * self._alpha
                        self._descend(f"{term.name}:{index}", parameter, gradients, size)
        super().finish(optimizer)

    @torch.no_grad()
    def _descend(
        self, name: str, parameter: Tensor, gradients: dict[Tensor, Tensor], size: float | Tensor
    ) -> None:
        gradient = gradients.pop(parameter)
        if parameter.dtype not in _HALF:
            if isinstance(size, Tensor):
                parameter.sub_(gradient * size.to(gradient.device).reshape(()))
            else:
                parameter.sub_(gradient, alpha=size)
            return
        # Rounding would swallow most such steps, so what it drops is carried to the next.
        state = self.regularizer._state.held.setdefault((name,), {})
        change = gradient.float() * -size
        if "remainder" in state:
            kept = state["remainder"]
            change += kept if is_sharded(kept) else shard_like(kept.to(change.device), parameter)
        old = parameter.float()
        parameter.copy_(old + change)
        state["remainder"] = change - (parameter - old)


class Proximal(Mode):
    """Carries a subgradient U into each step, and applies the prox after it."""

    def check(self, optimizer: Optimizer, terms: Sequence[Term]) -> None:
        super().check(optimizer, terms)
        with torch.no_grad():
            for term in {term.key(): term for term in terms}.values():
                _prox_step.check(self.regularizer.penalty, term.matrix())
        if isinstance(optimizer, torch.optim.LBFGS) and optimizer.param_groups[0]["max_iter"] > 1:
            warnings.warn(
                "mode='prox' holds the penalty's subgradient fixed for a whole step, and LBFGS "
                "takes many iterations in one, so it can diverge where the loss is flat. Use "
                "mode='grad', or LBFGS with max_iter=1 and a line search.",
                stacklevel=4,
            )
        if any(p.dtype in _HALF for term in terms for p in term.parameters()):
            warnings.warn(
                "The weights are in half precision, where the optimizer's own rounding loses small "
                "steps, the penalty's among them. Keep them in float32 and use autocast, or use "
                "torchortho.optim.ProxSGD or ProxAdam, which hold a float32 copy.",
                stacklevel=4,
            )

    def terms(self, optimizer: Optimizer) -> list[Term]:
        terms = super().terms(optimizer)
        for term in terms:
            if type(term) is not Term or term.weights[0].source is not None:
                raise ValueError(
                    f"mode='prox' overwrites the weight, but {term.name} is computed from other "
                    "parameters (it is parametrized, pruned or a product), so that would have no "
                    "effect. Use mode='grad', or remove the parametrization."
                )
        return terms

    def _state(self, batch: Sequence[Term]) -> AbstractContextManager[dict[str, Tensor]]:
        return self.regularizer._state.lend(_names(batch), batch[0].weights[0].tensor())

    def begin(self, optimizer: Optimizer) -> None:
        # U acts on every step, so n steps apply n·alpha however seldom the prox renews it.
        self._alpha = self.regularizer._alpha_now()
        terms = self.terms(optimizer) if self._alpha else []
        self._batches = batches(self.regularizer.penalty, terms, _PROX_ENTRIES)
        self._seen: list[tuple[list[Tensor], Tensor]] = []
        self._origins: dict[Names, Tensor] = {}
        self.regularizer._state.regroup([_names(batch) for batch in self._batches])

    @torch.no_grad()
    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        penalty, signs = self.regularizer.penalty, _signs(optimizer)
        values = []
        for batch in self._batches:
            with self._state(batch) as state:
                carried = _prox_step.subgradient(penalty, partial(_rows, batch), self._alpha, state)
            for term, part in zip(batch, unstack(carried, len(batch)), strict=True):
                weight = term.weights[0]
                sign = signs[id(weight.tensor())]
                _accumulate(optimizer, weight.tensor(), weight.as_stored(part), sign * scale)
            if value:
                # U is the gradient of ⟨U, W − W₀⟩, which is 0 where the step begins.
                product = (carried * _rows(batch)).sum()
                values.append(sign * (product - self._origins.setdefault(_names(batch), product)))
        return values

    @torch.no_grad()
    def observe(self, scale: float) -> None:
        # A closure may run several times in a step, which begins where the first run found it.
        if not self.due or self._seen:
            return
        for batch in self._batches:
            weights = [term.weights[0] for term in batch]
            gradient = stack([weight.as_rows(_dense(weight.tensor().grad)) for weight in weights])
            length = _prox_step.length(self.regularizer.penalty, gradient) / scale
            self._seen.append(([weight.tensor().clone() for weight in weights], length))

    @torch.no_grad()
    def finish(self, optimizer: Optimizer) -> None:
        seen, self._seen = self._seen, []
        for batch, (copies, length) in zip(self._batches if seen else [], seen, strict=True):
            weights = [term.weights[0] for term in batch]
            before = stack([w.as_rows(copy) for w, copy in zip(weights, copies, strict=True)])
            with self._state(batch) as state:
                rows = _prox_step.prox(
                    self.regularizer.penalty,
                    before,
                    _rows(batch),
                    length,
                    self._alpha,
                    state,
                    every=self.every,
                )
            for weight, part in zip(weights, unstack(rows, len(batch)), strict=True):
                weight.tensor().copy_(weight.as_stored(part))
        super().finish(optimizer)


def _dense(gradient: Any) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _names(batch: Sequence[Term]) -> Names:
    return tuple(term.name for term in batch)


def _rows(batch: Sequence[Term]) -> Tensor:
    return stack([term.matrix() for term in batch])


MODES: dict[str, type[Mode]] = {"grad": Gradient, "prox": Proximal, "decoupled": Decoupled}
