"""What the modes share, and the two that use the penalty's gradient."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchortho._core import checks
from torchortho._core.warn import warn_caller
from torchortho._model.shards import is_sharded, shard_like
from torchortho._prox_step.checks import ZeroWatch, check_fixed
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of
from torchortho.training._graphs import Replay
from torchortho.training._state import StateStore
from torchortho.training._step.plan import Plan, accumulate, fingerprint
from torchortho.training._step.ranks import check_group
from torchortho.training._terms import Term, differentiate, evaluate, operands, per_parameter

HALF = (torch.float16, torch.bfloat16)


class Options(NamedTuple):
    """The checked keyword arguments of ``attach``."""

    every: int = 1
    ramp: int = 0
    process_group: Any = None

    @classmethod
    def checked(cls, every: int, ramp: int | None, process_group: Any) -> "Options":
        ramp = checks.integer("ramp", 0 if ramp is None else ramp, 0)
        return cls(checks.integer("every", every), ramp, check_group(process_group))

    def ramped(self, steps: int) -> float:
        """Return how far the ramp has come, from 0 to 1, in the step that follows ``steps``."""
        return min(1.0, (steps + 1) / self.ramp) if self.ramp else 1.0


class Owner(Protocol):
    """What a mode uses of its regularizer."""

    _penalty: Penalty
    _steps: int
    _state: StateStore
    _zeros: ZeroWatch

    def _alpha_at(self, steps: int) -> float: ...

    def _current_terms(self) -> Sequence[Term]: ...

    def _before_step(self, optimizer: Optimizer) -> None: ...


def last_alpha(owner: Owner, options: Options) -> float:
    """Return the strength of the step that was taken last, with the ramp."""
    steps = max(owner._steps - 1, 0)
    return owner._alpha_at(steps) * options.ramped(steps)


def _rows_of(term: Term) -> Hashable:
    """Return what is equal for two terms that read the same rows."""
    return tuple((w.module, w.attribute, w.layout, w.reference is None) for w in term.weights)


class Mode:
    """Counts the steps, and keeps a plan of the weights that a step acts on."""

    plan: Plan

    def __init__(self, owner: Owner, options: Options) -> None:
        self.owner, self.options, self.penalty = owner, options, owner._penalty
        self._fingerprint: list[Any] = []
        #: For each term's name, the index of the optimizer's group that holds it.
        self._group_of: dict[str, int] = {}

    def check(self, optimizer: Optimizer) -> None:
        """Raise now, before any weight has moved, whatever a step would raise."""
        self.follow(optimizer)
        if not self.plan.batches:
            raise ValueError(
                "Every selected weight has been frozen since the Regularizer was made. Make it "
                "after freezing the model or adding adapters to it."
            )
        with torch.no_grad():
            for term in {batch[0].key(): batch[0] for batch in self.plan.batches}.values():
                self._check_term(term)

    def warn_of_twin(self, others: Sequence[object]) -> None:
        """Warn if an attached rule gives the same rows a penalty of this class.

        That is what running a notebook's cell again leaves behind.
        """
        own = set(map(_rows_of, self.owner._current_terms()))
        for other in others:
            if not isinstance(other, Mode) or type(other.penalty) is not type(self.penalty):
                continue
            if shared := [t.name for t in other.owner._current_terms() if _rows_of(t) in own]:
                warn_caller(
                    f"An earlier Regularizer still applies {other.penalty!r} to {shared[0]} in "
                    "this optimizer's steps, so both will act. To replace it, call remove() on the "
                    "handle that its attach returned, or make a new optimizer."
                )
                return

    def _check_term(self, term: Term) -> None:
        if traits_of(self.penalty).is_constraint:
            raise ValueError(traits_of(self.penalty).no_gradient())
        evaluate(self.penalty, [term])

    def follow(self, optimizer: Optimizer) -> None:
        """Plan again if a weight has moved or been frozen, or the optimizer has changed."""
        terms = self.owner._current_terms()
        now = [self.owner._state, *fingerprint(self.penalty, terms, optimizer)]
        if now == self._fingerprint:
            return
        held = {id(p): i for i, group in enumerate(optimizer.param_groups) for p in group["params"]}
        terms = [term for term in terms if term.parameters()]
        for term in terms:
            if not all(id(p) in held for p in term.parameters()):
                raise ValueError(
                    f"The optimizer does not hold {term.name}, so the penalty could not act on "
                    "it. Make both for the same model, and the optimizer after `fully_shard` or "
                    "anything else that replaces parameters; with several optimizers, give each a "
                    "Regularizer of its own. If it steps on copies, as DeepSpeed's do, add `reg()` "
                    "to the loss instead."
                )
        check_fixed(self.penalty)
        self._group_of = {term.name: held[id(term.parameters()[0])] for term in terms}
        self._replan(terms)
        self._fingerprint, self.replay = now, Replay()

    def _replan(self, terms: Sequence[Term]) -> None:
        self.plan = Plan(self.penalty, terms, self.options.process_group)

    @property
    def due(self) -> bool:
        """Whether the step under way is an n-th one."""
        return (self.owner._steps + 1) % self.options.every == 0

    def alpha(self) -> float:
        """Return the strength for the step under way."""
        return self.owner._alpha_at(self.owner._steps) * self.options.ramped(self.owner._steps)

    def group(self, optimizer: Optimizer, index: int) -> dict[str, Any]:
        """Return the optimizer's group that holds the first parameter of a batch."""
        return optimizer.param_groups[self._group_of[self.plan.batches[index][0].name]]

    def sign(self, optimizer: Optimizer) -> float:
        """Return −1 if the optimizer climbs the closure's value, and otherwise 1."""
        return -1.0 if self.group(optimizer, 0).get("maximize") else 1.0

    def before_step(self, optimizer: Optimizer) -> None:
        self.owner._before_step(optimizer)
        self._alpha = self.options.every * self.alpha() if self.due else 0.0
        if self._alpha:
            self.follow(optimizer)

    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        return []

    def observe(self, scale: float) -> None:
        pass

    def after_step(self, optimizer: Optimizer) -> None:
        self.owner._steps += 1

    def _gradients(self, values: list[Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each parameter after a name for it, with its gradient; collect the ``values``."""
        plan = self.plan

        def compute(_: object = None) -> Iterator[tuple[Tensor, list[tuple[str, Tensor, Tensor]]]]:
            for index, (value, *stacks) in plan.map(
                lambda index: operands(plan.batches[index]),
                lambda index, inputs: differentiate(self.penalty, plan.batches[index], inputs),
            ):
                yield value, per_parameter(plan.batches[index], stacks)

        results = (
            self.replay(lambda _: [*compute()], [], plan.device) if plan.graphable else compute()
        )
        for value, gradients in results:
            values.append(value)
            yield from gradients


class Gradient(Mode):
    """Adds alpha·∇penalty to the gradient."""

    @torch.no_grad()
    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        if not self._alpha:
            return []
        values: list[Tensor] = []
        pairs = ((parameter, gradient) for _, parameter, gradient in self._gradients(values))
        accumulate(optimizer, pairs, self._alpha * scale)
        return [self.sign(optimizer) * self._alpha * own for own in values if value]


class Decoupled(Mode):
    """Takes W −= lr·alpha·∇penalty after the step."""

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
        state = self.owner._state.held.setdefault((name,), {})
        change = gradient.float() * -size
        if "remainder" in state:
            kept = state["remainder"]
            change += kept if is_sharded(kept) else shard_like(kept.to(change.device), parameter)
        old = parameter.float()
        parameter.copy_(old + change)
        state["remainder"] = change - (parameter - old)
