"""``mode="prox"``: the proximal step of ``optim._prox_step`` on batches of a model's weights."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchortho._core.numerics import full_precision
from torchortho._core.warn import warn_caller
from torchortho._model.weight import Weight
from torchortho._prox_step.checks import check_prox
from torchortho._prox_step.step import Entries, ProxStep
from torchortho.penalties._traits import traits_of
from torchortho.training._graphs import States
from torchortho.training._step.modes import HALF, Mode, Options, Owner, last_alpha
from torchortho.training._step.plan import Plan, accumulate
from torchortho.training._terms import Term, evaluate, stack, unstack

# The most entries in a batch on the CPU, where a prox's copies should stay in the cache.
_PROX_ENTRIES = 2**21
#: Under a CUDA graph, one prox in this many runs eagerly, to see how many Newton rounds are needed.
_LOOK_EVERY = 32


class Proximal(Mode):
    """Adds a subgradient U to each step's gradient, and applies the prox after every n-th."""

    def __init__(self, owner: Owner, options: Options) -> None:
        super().__init__(owner, options)
        self.constrains = traits_of(self.penalty).is_constraint

    def check(self, optimizer: Optimizer) -> None:
        super().check(optimizer)
        if isinstance(optimizer, torch.optim.LBFGS) and optimizer.param_groups[0]["max_iter"] > 1:
            warn_caller(
                "mode='prox' holds the penalty's subgradient fixed for a whole step, and LBFGS "
                "takes many iterations in one, so it can diverge where the loss is flat. Use "
                "mode='grad', or LBFGS with max_iter=1 and a line search."
            )
        if any(batch[0].parameters()[0].dtype in HALF for batch in self.plan.batches):
            warn_caller(
                "The weights are in half precision, where the optimizer's own rounding loses small "
                "steps, the penalty's among them. Keep them in float32 and use autocast, or use "
                "torchortho.optim.ProxSGD or ProxAdam, which hold a float32 copy."
            )

    def _check_term(self, term: Term) -> None:
        check_prox(self.penalty, term.matrix(), term.name)
        if not self.constrains:
            evaluate(self.penalty, [term])

    def _replan(self, terms: Sequence[Term]) -> None:
        for term in terms:
            if type(term) is not Term or term.weights[0].source is not None:
                raise ValueError(
                    f"mode='prox' overwrites the weight, but {term.name} is computed from other "
                    "parameters (it is parametrized, pruned or a product), so that would have no "
                    "effect. Use mode='grad', or remove the parametrization."
                )
        store = self.owner._state
        # The weights of a batch share a learning rate, and their states have the same entries.
        keys = {name: frozenset(own) for names, own in store.held.items() for name in names}
        self.plan = Plan(
            self.penalty,
            terms,
            self.options.process_group,
            _PROX_ENTRIES,
            lambda term: (self._group_of.get(term.name), keys.get(term.name)),
        )
        self._names = [tuple(term.name for term in batch) for batch in self.plan.batches]
        store.regroup(self._names)
        every = self.options.every
        self._proxes = [
            ProxStep(self.penalty, batch[0].shape, every) for batch in self.plan.batches
        ]
        self._closes = 0
        self._sizes_seen: list[float] = []
        self._rounds: deque[list[int | None]] = deque(maxlen=4)

    def _state(self, index: int) -> Entries:
        return self.owner._state.read(self._names[index], self._weight(index))

    def _rows(self, index: int) -> Tensor:
        return stack([term.matrix() for term in self.plan.batches[index]])

    def _parts(
        self, index: int, rows: Tensor, store: Callable[[Weight, Tensor], Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter of a batch, with what ``store`` makes of its part of ``rows``."""
        batch = self.plan.batches[index]
        for term, part in zip(batch, unstack(rows, len(batch)), strict=True):
            yield term.weights[0].parameters()[0], store(term.weights[0], part)

    def _weight(self, index: int) -> Weight:
        """Return a batch's first weight, whose device, dtype and sharding the others share."""
        return self.plan.batches[index][0].weights[0]

    def _read(self, index: int) -> tuple[Entries, Tensor]:
        return self._state(index), self._rows(index)

    def _keep(self, index: int, state: Entries) -> None:
        self.owner._state.keep(self._names[index], self._weight(index), state)

    def alpha(self) -> float:
        return 1.0 if self.constrains else super().alpha()

    @torch.no_grad()
    def before_step(self, optimizer: Optimizer) -> None:
        self.owner._before_step(optimizer)
        # U acts on every step, so n steps apply n·alpha however seldom the prox renews it.
        self._alpha, self._observed = self.alpha(), False
        self._first_products: dict[int, Tensor] = {}
        held = self.owner._state.held
        if not self._alpha:
            held.clear()
            return
        self.follow(optimizer)
        # Plain SGD can take the pull towards a cycle's origin implicitly, which is always stable.
        self._implicit = isinstance(optimizer, torch.optim.SGD) and not any(
            group["momentum"] for group in optimizer.param_groups
        )
        if all(
            step.is_started(held.get(n, {}))
            for step, n in zip(self._proxes, self._names, strict=True)
        ):
            return

        def start(index: int, inputs: tuple[Entries, Tensor]) -> Entries:
            with full_precision(inputs[1].device):
                self._proxes[index].start(*inputs, self._alpha, self._lr(optimizer, index))
            return inputs[0]

        for index, state in self.plan.map(self._read, start):
            self._keep(index, state)
            self.owner._zeros.see(self._names[index], self._proxes[index].length(self._rows(index)))

    def _lr(self, optimizer: Optimizer, index: int) -> float | Tensor:
        lr = self.group(optimizer, index).get("lr")
        if isinstance(lr, Tensor):
            return lr.to(self._weight(index).device()).reshape(())
        return lr or 0.0

    @torch.no_grad()
    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        values = []

        def pulls() -> Iterator[tuple[Tensor, Tensor]]:
            for index in range(len(self._proxes)):
                state = self._state(index)
                pull = state["subgradient"]
                if "spring" in state and "origin" in state and not self._implicit:
                    away = self._rows(index) - state["origin"]
                    pull = torch.addcmul(pull, state["spring"], away)
                if value and isinstance(optimizer, torch.optim.LBFGS):
                    # A line search needs the function whose gradient U is: ⟨U, W − W₀⟩.
                    product = self._alpha * (pull * self._rows(index)).sum()
                    product = product - self._first_products.setdefault(index, product)
                    values.append(self.sign(optimizer) * product)
                yield from self._parts(index, pull, Weight.as_stored)

        if self._alpha:
            accumulate(optimizer, pulls(), self._alpha * scale)
        return values

    @torch.no_grad()
    def observe(self, scale: float) -> None:
        # A closure may run several times in a step, which begins where the first run found it.
        if self._observed or not self._alpha:
            return
        self._observed = True
        for index, (step, batch) in enumerate(zip(self._proxes, self.plan.batches, strict=True)):
            if "origin" in self.owner._state.held[self._names[index]]:
                continue
            weights = [term.weights[0] for term in batch]
            gradient = stack([w.as_rows(_dense(w.parameters()[0].grad)) for w in weights])
            length, rows = step.length(gradient), self._rows(index)
            opened: Entries = {}
            step.open(
                opened,
                rows if len(batch) > 1 else rows.clone(),
                length if scale == 1 else length / scale,
            )
            self._keep(index, {**self.owner._state.held[self._names[index]], **opened})

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        if self._alpha and self._observed:
            rates = [self._lr(optimizer, index) for index in range(len(self._proxes))]
            for index in range(len(self._proxes)) if self._implicit else []:
                if "spring" in self.owner._state.held[self._names[index]]:
                    state, rows = self._read(index)
                    pull = state["spring"] * (rates[index] * self._alpha)
                    rows, origin = rows.to(pull.dtype), state["origin"].to(pull.dtype)
                    self._write(index, rows.lerp(origin, pull / (1 + pull)))
            if self.due:
                self._close(rates)
        super().after_step(optimizer)

    def _write(self, index: int, rows: Tensor) -> None:
        _copy(list(self._parts(index, rows, Weight.value)))

    def _close(self, rates: Sequence[float | Tensor]) -> None:
        """End the cycle of every batch, from a CUDA graph if no value need be looked at."""
        # A ramp lets a constraint's distance fall as a cube, fast while there is most to spare.
        slack = (1 - self.options.ramped(self.owner._steps)) ** 3 if self.constrains else 0.0
        self._closes += 1
        sizes = [1.0 if isinstance(x, Tensor) else x for x in (self._alpha, *rates)]
        rounds = self._fixed_rounds(sizes) if self.plan.graphable and not slack else None
        if rounds is None:
            self._close_eagerly(self._alpha, rates, slack=slack)
            self._sizes_seen = sizes
            self._rounds.append([step.rounds if step.multipliers else 0 for step in self._proxes])
            return

        def close(states: States) -> list[tuple[Tensor, Tensor]]:
            alpha, *lrs = states[-1]["numbers"]
            pairs: list[tuple[Tensor, Tensor]] = []
            for index, (step, state) in enumerate(zip(self._proxes, states, strict=False)):
                rows = step.close(state, self._rows(index), alpha, lrs[index], rounds=rounds[index])
                pairs += self._parts(index, rows, Weight.value)
            return pairs

        states = [self._state(index) for index in range(len(self._proxes))]
        numbers = _on_device([self._alpha, *rates], self.plan.device)
        _copy(self.replay(close, [*states, {"numbers": numbers}], self.plan.device, rounds))

    def _fixed_rounds(self, sizes: list[float]) -> tuple[int, ...] | None:
        """Return the most Newton rounds that each batch has lately needed, for a graph to run.

        None asks for an eager prox, which counts them again: the 1st, 2nd, 4th, … and every
        `_LOOK_EVERY`-th, and any after ``sizes`` (alpha and the rates) has grown by a quarter.
        """
        count, seen = self._closes, self._rounds
        if count % _LOOK_EVERY == 0 or count.bit_count() == 1 or not self.replay.possible:
            return None
        if "prox" not in self._proxes[0].traits.builtin_operators or None in seen[-1]:
            return None
        grown = any(new > 1.25 * old for new, old in zip(sizes, self._sizes_seen, strict=True))
        if grown and any(seen[-1]):
            return None
        return tuple(max(filter(None, own), default=0) for own in zip(*seen, strict=True))

    def _close_eagerly(self, alpha: float, rates: Sequence[float | Tensor], **options: Any) -> None:
        final = options.get("final", False)

        def close(index: int, inputs: tuple[Entries, Tensor]) -> tuple[Entries, Tensor | None]:
            step = self._proxes[index]
            coarse = self._weight(index).reference is not None
            if final and not step.is_pending(*inputs, coarse=coarse):
                return inputs[0], None
            step.start(*inputs, alpha, rates[index])
            return inputs[0], step.close(*inputs, alpha, rates[index], **options)

        for index, (state, rows) in self.plan.map(self._read, close):
            self._keep(index, state)
            if rows is not None:
                self._write(index, rows)
            if self._weight(index).reference is not None:
                # Adding W₀ has rounded the rows, which is no reason for another prox. Nor is an
                # update of zero a reason to warn.
                if rows is not None:
                    size = self._proxes[index].length(self._rows(index))
                    self._keep(index, {**state, "size": size})
            elif "size" in state:
                self.owner._zeros.see(self._names[index], state["size"], final)

    @torch.inference_mode(False)  # The state must stay fit for the steps that may follow.
    @torch.no_grad()
    def finish(self) -> None:
        """Apply what is pending of the prox, with no optimizer."""
        held = self.owner._state.held
        started = {name for names, own in held.items() if "subgradient" in own for name in names}
        terms = [
            term
            for term in self.owner._current_terms()
            if term.name in started or (self.constrains and term.parameters())
        ]
        if not terms:
            return
        self._replan(terms)
        alpha = 1.0 if self.constrains else last_alpha(self.owner, self.options)
        self._close_eagerly(alpha, [0.0] * len(self._proxes), final=True)


def _dense(gradient: Any) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _on_device(numbers: Sequence[float | Tensor], device: torch.device) -> Tensor:
    """Return the numbers as a vector, without waiting for the device."""
    if any(isinstance(number, Tensor) for number in numbers):
        zero = torch.zeros((), dtype=torch.float64, device=device)
        return torch.stack([zero + number for number in numbers])
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").to(device, non_blocking=True)


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if type(pairs[0][1]) is Tensor:
        torch._foreach_copy_([target for target, _ in pairs], [value for _, value in pairs])
    else:
        for parameter, value in pairs:
            parameter.copy_(value)
