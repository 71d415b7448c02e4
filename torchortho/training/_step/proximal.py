"""``mode="prox"``: the step of ``_prox_step``, on batches of a model's weights."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchortho._core.numerics import accumulator
from torchortho._core.stacks import stack, unstack
from torchortho._model.shards import is_sharded, spread, whole
from torchortho._model.weight import Weight
from torchortho._prox_step.checks import check_prox
from torchortho._prox_step.driver import Driver, Target
from torchortho._prox_step.finish import finish_together, sharing
from torchortho._prox_step.state import Entries, ProxState, adapted, in_turn
from torchortho._prox_step.step import ProxStep
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import parts_of, traits_of
from torchortho.training._step.modes import Attached
from torchortho.training._step.plan import Plan, accumulate
from torchortho.training._terms import Joined, Term, value_of

# The most entries in a batch on the CPU, where a prox's copies should stay in the cache.
_PROX_ENTRIES = 2**21


class Batch(Target):
    """Terms of one shape, dtype and device under one part of a penalty, as one stack."""

    def __init__(
        self, step: ProxStep, terms: Sequence[Term], suffix: str, saved: dict[str, Entries]
    ) -> None:
        """``saved`` has the entries of each term under its name and ``suffix``, all of one form."""
        self.step, self.terms, self.suffix = step, terms, suffix
        self.weights = [weight for term in terms for weight in term.weights]
        self.names, self.source = {term.name: term.name for term in terms}, terms[0].source()
        self.parameters = [weight.parameters()[0] for weight in self.weights]
        first = self.weights[0]
        self.device, self.is_sharded = first.device(), first.mesh() is not None
        self.is_update = first.reference is not None
        home = self.device, self.parameters[0].dtype
        states = [saved.pop(term.name + suffix, {}) for term in terms]
        entries = {key: stack([adapted(key, x[key], *home) for x in states]) for key in states[0]}
        self.keep(ProxState.of(entries))

    def rows(self) -> Tensor:
        return stack([term.matrix() for term in self.terms])

    def gradient_length(self, scale: float) -> Tensor:
        rows = [term.join([w.gradient_rows() for w in term.weights]) for term in self.terms]
        if len(rows) > 1 and rows[0].shape == self.step.item:  # This spares a copy of them all.
            lengths = torch._foreach_norm(rows, 2, accumulator(rows[0].dtype))
            length = torch.stack(lengths).view(-1, 1, 1)
        else:
            length = self.step.length(stack(rows))
        return length if scale == 1 else length / scale

    def parts(self, rows: Tensor, store: Callable[[Weight, Tensor], Tensor]) -> list[Tensor]:
        """Return what ``store`` makes of each weight's part of ``rows``."""
        is_joined = len(self.weights) > len(self.terms)
        parts = self.terms[0].split(rows) if is_joined else unstack(rows, len(self.terms))
        return list(map(store, self.weights, parts))

    def write(self, rows: Tensor) -> None:
        values = self.parts(rows, Weight.from_rows)
        if self.is_sharded:
            for parameter, value in zip(self.parameters, values, strict=True):
                parameter.copy_(value)
        else:
            torch._foreach_copy_(self.parameters, values)

    def whole_state(self) -> ProxState:
        if not self.is_sharded:
            return self.state
        return ProxState.of({key: whole(value) for key, value in self.state.entries().items()})

    def keep(self, state: ProxState) -> None:
        if self.is_sharded:  # Each rank keeps only a part.
            like = self.parameters[0]
            state = ProxState.of({key: spread(x, like) for key, x in state.entries().items()})
        self.state = state

    def saved(self) -> dict[str, Entries]:
        """Return each term's entries, so that a saved state does not depend on the batches."""
        parts = {}
        for key, x in self.state.entries().items():
            # All that is gathered from the ranks would not fit on one device.
            parts[key] = unstack(whole(x).cpu() if is_sharded(x) else x, len(self.terms))
        names = [term.name + self.suffix for term in self.terms]
        return {name: {k: x[i] for k, x in parts.items()} for i, name in enumerate(names)}


class Proximal(Attached):
    """Adds a subgradient U to each step's gradient, and applies the prox after every n-th.

    Each part of a sum has its own U and its own batches, and the parts take their proxes in turn.
    """

    def load(self, saved: dict[str, Entries]) -> None:
        super().load(saved)
        #: Each part's weight in the sum, and its batches.
        self.parts: list[tuple[float, list[Batch]]] = []
        self._driver = Driver()

    def saved(self) -> dict[str, Entries]:
        held = [batch.saved() for _, batches in self.parts for batch in batches]
        return self._entries | {name: own for one in held for name, own in one.items() if own}

    def has_state(self) -> bool:
        return bool(self._entries or self.parts)

    def check(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, torch.optim.LBFGS) and optimizer.param_groups[0]["max_iter"] > 1:
            raise ValueError(
                "mode='prox' holds the penalty's subgradient fixed for a whole step, and LBFGS "
                "takes many iterations in one, so it can diverge where the loss is flat. Use "
                "mode='grad', or LBFGS with max_iter=1 and a line search."
            )
        super().check(optimizer)

    def check_term(self, term: Term) -> None:
        for _, part in parts_of(self.penalty):
            check_prox(part, term.matrix(), term.name, term.weights[0].has_layout)
            if not traits_of(part).is_constraint:
                value_of(part, [term])

    def why_not_a_graph(self) -> str:
        return "mode='prox' decides on the host how much work each step needs"

    def replan(self, terms: Sequence[Term], singly: bool = False) -> None:
        for weight in (weight for term in terms for weight in term.weights):
            if weight.source is not None:
                raise ValueError(
                    f"mode='prox' overwrites the weight, but {weight.name} is computed from other "
                    "parameters (it is parametrized or pruned), so that would have no effect. Use "
                    "mode='grad', or remove the parametrization."
                )
        for term in terms:
            if type(term) not in (Term, Joined):
                raise ValueError(
                    "A penalty on B A, or against other adapters, has no prox in terms of the "
                    "factors; use mode='grad' or mode='decoupled'."
                )
            if 0 < len(term.parameters()) < len(term.weights):
                raise ValueError(
                    f"mode='prox' moves all the rows of {term.name}, but some of those weights are "
                    "frozen. Use mode='grad', or leave them out with exclude=."
                )
        super().replan([])
        saved, parts = self.saved(), in_turn(self.penalty)
        # What a user's prox keeps cannot be stacked.
        singly |= any("prox" not in traits_of(part).builtin_operators for *_, part in parts)

        def kind(term: Term) -> Hashable:
            """The weights of a batch share a learning rate, and have states of one form."""
            if singly:
                return term.name
            states = [saved.get(term.name + suffix, {}) for suffix, *_ in parts]
            forms = [frozenset((key, x.shape) for key, x in own.items()) for own in states]
            return self.group_of.get(term.name), *forms

        def batch(own: Sequence[Term], suffix: str, part: Penalty) -> Batch:
            step = ProxStep(traits_of(own[0].adapted(part)), own[0].shape, self.options.every)
            return Batch(step, own, suffix, saved)

        self.plan = Plan(self.penalty, terms, self.options.process_group, _PROX_ENTRIES, kind)
        self._divide = self.plan.map if self.plan.is_divided else None
        self._entries = {}  # The batches hold the state from here on.
        self.parts = [
            (weight, [batch(own, suffix, part) for own in self.plan.batches])
            for suffix, weight, part in parts
        ]

    def _active(self, alpha: float) -> list[list[Batch]]:
        """Set each batch's alpha, and return the batches of the parts whose alpha is not 0."""
        for weight, batches in self.parts:
            for batch in batches:
                batch.alpha = 1.0 if batch.step.constrains else weight * alpha
                batch.state = batch.state if batch.alpha else ProxState()
        return [batches for _, batches in self.parts if batches and batches[0].alpha]

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        self.keep_plan(optimizer)
        # U acts on every step, so n steps apply n·alpha however seldom the prox renews it.
        self._turns = self._active(self.clock.for_step(self.clock.steps))
        self._first_products: dict[Batch, Tensor] = {}
        groups = optimizer.param_groups
        # Under plain SGD the spring is applied after the step, in place of joining the gradient.
        is_sgd = isinstance(optimizer, torch.optim.SGD)
        self._implicit = is_sgd and not any(group["momentum"] for group in groups)
        for batches in self._turns:
            for batch in batches:
                lr = groups[self.group_of[batch.terms[0].name]].get("lr")
                batch.lr = lr.to(batch.device).reshape(()) if isinstance(lr, Tensor) else lr or 0.0
            self._driver.start(batches, self._divide)

    @torch.no_grad()
    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        values = []

        def pulls(batches: list[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
            for batch in batches:
                pull = self._driver.pull(batch, scale, spring=not self._implicit)
                if value and isinstance(optimizer, torch.optim.LBFGS):
                    # A line search needs the function whose gradient U is: ⟨U, W − W₀⟩.
                    product = batch.alpha * (pull * batch.rows()).sum()
                    product = product - self._first_products.setdefault(batch, product)
                    values.append(self.sign(optimizer) * product)
                yield from zip(batch.parameters, batch.parts(pull, Weight.as_stored), strict=True)

        for batches in self._turns:
            accumulate(optimizer, pulls(batches), batches[0].alpha * scale)
        return values

    @torch.no_grad()
    def observe(self, scale: float) -> None:
        for batch in itertools.chain(*self._turns):
            self._driver.observe(batch, scale)

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        # On a ramp the distance from a constraint's set falls as a cube: fast while it is large.
        slack = (1 - self.clock.progress(self.clock.steps)) ** 3
        for batches in self._turns:
            for batch in batches if self._implicit else []:
                self._driver.relax(batch)
            if self.due:
                self._driver.close(batches, self._divide, slack=slack * batches[0].step.constrains)
        super().after_step(optimizer)

    @torch.inference_mode(False)  # The state must stay fit for the steps that may follow.
    @torch.no_grad()
    def finish(self) -> None:
        """Apply what is pending of the prox, with no optimizer."""
        own, peers = self._held_weights(), self.peers or [self]
        modes = [one for one in peers if isinstance(one, Proximal) and own & one._held_weights()]
        if len(modes) == 1 and len(parts_of(self.penalty)) == 1:
            if batches := self._to_finish(singly=False):
                self._driver.close(batches, self._divide, final=True)
            return
        for group in sharing([batch for mode in modes for batch in mode._to_finish(singly=True)]):
            if any(p in own for batch in group for p in batch.parameters):
                finish_together(self._driver, group)

    def _held_weights(self) -> set[Tensor]:
        return {w.parameters()[0] for term in self.selection.current() for w in term.weights}

    def _to_finish(self, singly: bool) -> list[Batch]:
        """Plan for the terms that have had a prox or are under a constraint, and return them."""
        started = {key.partition("#")[0] for key, x in self.saved().items() if "subgradient" in x}
        terms = [
            term
            for term in self.selection.current()
            if term.name in started or (self.has_constraint and term.parameters())
        ]
        if not terms:
            return []
        self.replan(terms, singly)
        alpha = self.clock.for_last_step() if started and not self.traits.is_constraint else 0
        return list(itertools.chain(*self._active(alpha)))
