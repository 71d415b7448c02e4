"""``mode="prox"``: the step of ``_prox_step``, on batches of a model's weights."""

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
from torchortho._prox_step.state import Entries, ProxState, adapted
from torchortho._prox_step.step import ProxStep
from torchortho.penalties._traits import traits_of
from torchortho.training._step.modes import Attached
from torchortho.training._step.plan import Plan, accumulate
from torchortho.training._terms import Term, value_of

# The most entries in a batch on the CPU, where a prox's copies should stay in the cache.
_PROX_ENTRIES = 2**21


class Batch(Target):
    """Weights of one shape, dtype and device, whose rows and states are stacked."""

    def __init__(self, step: ProxStep, weights: Sequence[Weight], saved: list[Entries]) -> None:
        """``saved`` has the entries of each weight, which all have the same keys."""
        self.step, self.weights = step, weights
        self.names = {weight.name: weight.name for weight in weights}
        self.parameters = [weight.parameters()[0] for weight in weights]
        self.device, self.is_sharded = weights[0].device(), weights[0].mesh() is not None
        self.is_update = weights[0].reference is not None
        home = self.device, self.parameters[0].dtype
        entries = {key: stack([adapted(key, own[key], *home) for own in saved]) for key in saved[0]}
        self.keep(ProxState.of(entries))

    def rows(self) -> Tensor:
        return stack([weight.rows() for weight in self.weights])

    def gradient_length(self, scale: float) -> Tensor:
        rows = [weight.gradient_rows() for weight in self.weights]
        if len(rows) > 1 and rows[0].shape == self.step.item:  # This spares a copy of them all.
            lengths = torch._foreach_norm(rows, 2, accumulator(rows[0].dtype))
            length = torch.stack(lengths).view(-1, 1, 1)
        else:
            length = self.step.length(stack(rows))
        return length if scale == 1 else length / scale

    def parts(self, rows: Tensor, store: Callable[[Weight, Tensor], Tensor]) -> list[Tensor]:
        """Return what ``store`` makes of each weight's part of ``rows``."""
        return list(map(store, self.weights, unstack(rows, len(self.weights))))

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
            model = self.parameters[0]
            state = ProxState.of({key: spread(x, model) for key, x in state.entries().items()})
        self.state = state

    def saved(self) -> dict[str, Entries]:
        """Return each weight's entries, so that a saved state does not depend on the batches."""
        parts = {}
        for key, x in self.state.entries().items():
            # All that is gathered from the ranks would not fit on one device.
            parts[key] = unstack(whole(x).cpu() if is_sharded(x) else x, len(self.weights))
        return {w.name: {k: x[i] for k, x in parts.items()} for i, w in enumerate(self.weights)}


class Proximal(Attached):
    """Adds a subgradient U to each step's gradient, and applies the prox after every n-th."""

    def load(self, saved: dict[str, Entries]) -> None:
        super().load(saved)
        self.batches: list[Batch] = []
        self._driver = Driver()

    def saved(self) -> dict[str, Entries]:
        held = {name: own for batch in self.batches for name, own in batch.saved().items() if own}
        return self._entries | held

    def has_state(self) -> bool:
        return bool(self._entries or self.batches)

    def check(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, torch.optim.LBFGS) and optimizer.param_groups[0]["max_iter"] > 1:
            raise ValueError(
                "mode='prox' holds the penalty's subgradient fixed for a whole step, and LBFGS "
                "takes many iterations in one, so it can diverge where the loss is flat. Use "
                "mode='grad', or LBFGS with max_iter=1 and a line search."
            )
        super().check(optimizer)

    def check_term(self, term: Term) -> None:
        check_prox(self.penalty, term.matrix(), term.name, term.weights[0].has_layout)
        if not self.traits.is_constraint:
            value_of(self.penalty, [term])

    def why_not_a_graph(self) -> str:
        return "mode='prox' decides on the host how much work each step needs"

    def replan(self, terms: Sequence[Term]) -> None:
        for term in terms:
            if type(term) is not Term or term.weights[0].source is not None:
                raise ValueError(
                    f"mode='prox' overwrites the weight, but {term.name} is computed from other "
                    "parameters (it is parametrized, pruned or a product), so that would have no "
                    "effect. Use mode='grad', or remove the parametrization."
                )
        super().replan([])
        saved = self.saved()

        def kind(term: Term) -> Hashable:
            """The weights of a batch share a learning rate, and have states of one form."""
            if "prox" not in self.traits.builtin_operators:
                return term.name  # What a user's prox keeps cannot be stacked.
            form = frozenset((key, x.shape) for key, x in saved.get(term.name, {}).items())
            return self.group_of.get(term.name), form

        self.plan = Plan(self.penalty, terms, self.options.process_group, _PROX_ENTRIES, kind)
        self._divide = self.plan.map if self.plan.is_divided else None
        self._entries, self.batches = {}, []
        for batch in self.plan.batches:
            step = ProxStep(
                traits_of(batch[0].adapted(self.penalty)), batch[0].shape, self.options.every
            )
            states = [saved.pop(term.name, {}) for term in batch]
            self.batches.append(Batch(step, [term.weights[0] for term in batch], states))

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        # U acts on every step, so n steps apply n·alpha however seldom the prox renews it.
        self._alpha = 1.0 if self.traits.is_constraint else self.clock.for_step(self.clock.steps)
        self._first_products: dict[Batch, Tensor] = {}
        if not self._alpha:
            return self.load({})
        self.keep_plan(optimizer)
        groups = optimizer.param_groups
        # Under plain SGD the spring is applied after the step, in place of joining the gradient.
        self._implicit = isinstance(optimizer, torch.optim.SGD) and not any(
            group["momentum"] for group in groups
        )
        for batch in self.batches:
            lr = groups[self.group_of[batch.weights[0].name]].get("lr")
            batch.lr = lr.to(batch.device).reshape(()) if isinstance(lr, Tensor) else lr or 0.0
            batch.alpha = self._alpha
        self._driver.start(self.batches, self._divide)

    @torch.no_grad()
    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        values = []

        def pulls() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in self.batches:
                pull = self._driver.pull(batch, scale, spring=not self._implicit)
                if value and isinstance(optimizer, torch.optim.LBFGS):
                    # A line search needs the function whose gradient U is: ⟨U, W − W₀⟩.
                    product = self._alpha * (pull * batch.rows()).sum()
                    product = product - self._first_products.setdefault(batch, product)
                    values.append(self.sign(optimizer) * product)
                yield from zip(batch.parameters, batch.parts(pull, Weight.as_stored), strict=True)

        accumulate(optimizer, pulls(), self._alpha * scale)
        return values

    @torch.no_grad()
    def observe(self, scale: float) -> None:
        for batch in self.batches:
            self._driver.observe(batch, scale)

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        if self.batches:
            for batch in self.batches if self._implicit else []:
                self._driver.relax(batch)
            if self.due:
                # On a ramp the distance from the set falls as a cube: fast while it is large.
                slack = self.traits.is_constraint * (1 - self.clock.progress(self.clock.steps)) ** 3
                self._driver.close(self.batches, self._divide, slack=slack)
        super().after_step(optimizer)

    @torch.inference_mode(False)  # The state must stay fit for the steps that may follow.
    @torch.no_grad()
    def finish(self) -> None:
        """Apply what is pending of the prox, with no optimizer."""
        started = {name for name, own in self.saved().items() if "subgradient" in own}
        terms = [
            term
            for term in self.selection.current()
            if term.name in started or (self.traits.is_constraint and term.parameters())
        ]
        if terms:
            self.replan(terms)
            for batch in self.batches:
                batch.alpha = 1.0 if self.traits.is_constraint else self.clock.for_last_step()
            self._driver.close(self.batches, self._divide, final=True)
