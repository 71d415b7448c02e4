"""What all modes share: following the run's updates, and keeping a plan of the weights."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from torchortho._core import checks
from torchortho._core.capture import is_capturing, refuse_capture
from torchortho._core.warn import warn_caller
from torchortho._prox_step.checks import check_fixed
from torchortho._prox_step.state import Entries
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import parts_of, traits_of
from torchortho.training._clock import Clock
from torchortho.training._reference import check_initial
from torchortho.training._selection import Selection
from torchortho.training._step.plan import Plan
from torchortho.training._step.ranks import check_group
from torchortho.training._step.wrappers import groups_by_id
from torchortho.training._terms import Term

HALF = (torch.float16, torch.bfloat16)
#: If backward passes see this many different values of the weights with no step, something else
#: trains them. Two would be too few: a sharpness-aware optimizer has two before its first step.
_UNCOUNTED = 3
#: The number of weights that are checked for such changes.
_SAMPLE = 8


class Options(NamedTuple):
    """The checked keyword arguments of ``attach``."""

    every: int = 1
    ramp: int = 0
    process_group: Any = None

    @classmethod
    def checked(cls, every: int, ramp: int | None, process_group: Any) -> "Options":
        ramp = checks.integer("ramp", 0 if ramp is None else ramp, 0)
        return cls(checks.integer("every", every), ramp, check_group(process_group))

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group cannot be copied. Without it, every rank computes the same results.
        return Options, (self.every, self.ramp)


class Mode:
    """Keeps a clock in time with an optimizer. A subclass also applies a penalty in its steps.

    The optimizer's `Watcher` calls `before_step`, `add_gradient`, `observe` and `after_step`, in
    that order, for each real update.
    """

    has_constraint = False
    #: The modes, this one included, that were on its optimizer when it was last used.
    peers: Sequence["Mode"] = ()

    def __init__(self, selection: Selection, clock: Clock) -> None:
        self.selection, self.clock = selection, clock
        # Whether the weights may have been put back to an earlier step since this mode last looked.
        self._may_be_rolled_back = True
        self._backward_hook: RemovableHandle | None = None
        self.load({})

    def saved(self) -> dict[str, Entries]:
        """Return the mode's state, whole, by the names of the weights."""
        return self._entries

    def load(self, saved: dict[str, Entries]) -> None:
        """Take what any mode has `saved`. The next step drops the entries of other modes."""
        self._entries = saved

    def has_state(self) -> bool:
        return bool(self._entries)

    def finish(self) -> None:
        """Apply whatever is pending."""

    def mark(self) -> None:
        """Record the count under a checksum of the weights, so that a rollback is recognised."""
        self.catch_up()
        self.clock.marks[self.selection.signature()] = self.clock.steps

    def restored(self) -> None:
        """Note that the optimizer has been loaded, as a rate finder or a rollback does."""
        self._may_be_rolled_back = True
        self.catch_up()
        self._may_be_rolled_back = True  # The model may be loaded next.

    def catch_up(self) -> None:
        """If the weights are those of an earlier mark, go back to its count and start afresh."""
        if self._may_be_rolled_back and self.clock.marks:
            signature = self.selection.signature()
            steps = self.clock.marks.get(signature, self.clock.steps)
            if steps < self.clock.steps and any(signature):
                self.clock.steps = steps
                self.clock.update_schedule()
                self.load({})
        self._may_be_rolled_back = False

    def expect_a_step(self, otherwise: str) -> None:
        """Warn with ``otherwise`` if backward passes see the weights move before any step."""
        seen: set[Hashable] = set()
        counted = self.clock.steps

        def look(_: Tensor) -> None:
            nonlocal counted
            if counted != self.clock.steps:  # The user has assigned the count.
                counted = self.clock.steps
                seen.clear()
            seen.add(self.selection.signature(_SAMPLE))
            if len(seen) >= _UNCOUNTED:
                self.stop_expecting()
                warn_caller(f"The weights are being trained, but {otherwise}")

        first = self.selection.first_parameter()
        if first is not None and first.is_leaf and not first.is_meta:
            hook = torch.compiler.disable(look)
            self._backward_hook = first.register_post_accumulate_grad_hook(hook)

    def stop_expecting(self) -> None:
        if self._backward_hook is not None:
            self._backward_hook.remove()
            self._backward_hook = None

    def before_step(self, optimizer: Optimizer) -> None:
        """Prepare for a step, and raise any error while the weights are still untouched."""
        self.stop_expecting()
        self.catch_up()
        if not self.clock.marks:
            self.mark()  # A rate finder may have saved the optimizer before this mode was added.

    def add_gradient(self, optimizer: Optimizer, scale: float, value: bool) -> list[Tensor]:
        """Add to the gradients, which carry the factor ``scale``.

        If ``value``, return the terms that this adds to the objective.
        """
        return []

    def observe(self, scale: float) -> None:
        """Look at the weights and at the gradients, which every mode has now completed."""

    def after_step(self, optimizer: Optimizer) -> None:
        self.clock.steps += 1


class Attached(Mode):
    """A mode of ``attach``, with a plan of the weights that it acts on."""

    plan: Plan
    #: Whether the penalty joins the gradient, and so shares the rounding of the optimizer's update.
    goes_through_optimizer = True

    def __init__(
        self, penalty: Penalty, selection: Selection, clock: Clock, options: Options
    ) -> None:
        self.penalty, self.options, self.traits = penalty, options, traits_of(penalty)
        self._fingerprint: list[Any] = []
        self.has_constraint = any(traits_of(part).is_constraint for _, part in parts_of(penalty))
        self._checked: set[Hashable] = set()
        #: A device of the planned weights, on which a user may be capturing a CUDA graph.
        self.device = torch.device("cpu")
        #: For each term's name, the index of the optimizer's group that holds it.
        self.group_of: dict[str, int] = {}
        super().__init__(selection, clock)

    def check(self, optimizer: Optimizer) -> None:
        """Raise now, before any weight has moved, whatever a step would raise."""
        self.clock.for_step(self.clock.steps)
        self.selection.join_unfrozen(optimizer)
        self.keep_plan(optimizer)
        if not self.plan.batches:
            raise ValueError(
                "Every selected weight has been frozen since the Regularizer was made. Make it "
                "after freezing the model or adding adapters to it."
            )
        dtypes = {batch[0].parameters()[0].dtype for batch in self.plan.batches}
        if self.goes_through_optimizer and not dtypes.isdisjoint(HALF):
            warn_caller(
                "The weights are in half precision, where the optimizer's own rounding loses small "
                "steps, the penalty's among them. Call model.float() before making the Regularizer "
                "and train under autocast, or use an optimizer that keeps what it rounds away, as "
                "one with Kahan summation does. mode='decoupled' adds its steps up in float32."
            )

    def check_term(self, term: Term) -> None:
        raise NotImplementedError

    def why_not_a_graph(self) -> str | None:
        """Say why a CUDA graph of the next step would replay wrongly, or return None."""
        raise NotImplementedError

    def warn_of_leftover(self, others: Sequence[Mode]) -> None:
        """Warn if another mode gives the same rows a penalty of the same classes.

        That is what running a notebook's cell again leaves behind.
        """
        own = {term.source() for term in self.selection.current()}
        for other in others:
            if not isinstance(other, Attached) or _classes(other.penalty) != _classes(self.penalty):
                continue
            if shared := [t.name for t in other.selection.current() if t.source() in own]:
                warn_caller(
                    f"An earlier Regularizer still applies {other.penalty!r} to {shared[0]} in "
                    "this optimizer's steps, so both will act. To replace it, call remove() on the "
                    "handle that its attach returned, or make a new optimizer."
                )
                return

    def before_step(self, optimizer: Optimizer) -> None:
        if is_capturing(self.device) and (reason := self.why_not_a_graph()):
            refuse_capture(self.device, reason)
        if not (self.clock.is_chosen or self.traits.is_constraint):
            raise ValueError(
                f"No alpha has been chosen for {self.penalty!r}, and one that is too large can "
                "zero the weights. Pass alpha= to the Regularizer, or call reg.calibrate(loss)."
            )
        if self.selection.unchecked:
            self.selection.current()
            check_initial(self.selection.unchecked)
            self.selection.unchecked.clear()
        super().before_step(optimizer)
        start = self.clock.ramp_start
        if start is None or start > self.clock.steps or not self.options.ramp:
            self.clock.ramp_start = self.clock.steps if self.options.ramp else None
        #: Whether the penalty is computed in this step, as it is once in ``every`` steps.
        self.due = (self.clock.steps + 1) % self.options.every == 0
        self.selection.join_unfrozen(optimizer)

    def keep_plan(self, optimizer: Optimizer) -> None:
        """Plan again if a weight, a setting or a group of the optimizer has changed."""
        terms, groups = self.selection.current(), optimizer.param_groups
        traits = traits_of(self.penalty)
        now: list[Any] = [id(traits), *[[*map(id, group["params"])] for group in groups]]
        now += [term.fingerprint() for term in terms]
        if now == self._fingerprint:
            return
        held, terms = groups_by_id(optimizer), [term for term in terms if term.parameters()]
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
        self.group_of = {term.name: held[id(term.parameters()[0])] for term in terms}
        self.replan(terms)
        with torch.no_grad():
            for term in terms:
                if (key := (term.key(), term.weights[0].has_layout)) not in self._checked:
                    self.check_term(term)
                    self._checked.add(key)
        self.device = terms[-1].weights[0].device() if terms else self.device
        # While the parameters are held, no others can take the ids that are in the fingerprint.
        self._fingerprint, self._held = now, [term.parameters() for term in terms]

    def replan(self, terms: Sequence[Term]) -> None:
        """Batch these terms, and clear the fingerprint so that `keep_plan` will not trust it."""
        self.traits, self._fingerprint = traits_of(self.penalty), []
        self.plan = Plan(self.penalty, terms, self.options.process_group)

    def load(self, saved: dict[str, Entries]) -> None:
        super().load(saved)
        self._fingerprint = []

    def sign(self, optimizer: Optimizer) -> float:
        """Return −1 if the optimizer climbs the closure's value, and otherwise 1."""
        first = optimizer.param_groups[self.group_of[self.plan.batches[0][0].name]]
        return -1.0 if first.get("maximize") else 1.0


def _classes(penalty: Penalty) -> set[type]:
    return {type(part) for _, part in parts_of(penalty)}
