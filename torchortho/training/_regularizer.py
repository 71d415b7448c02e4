"""A penalty on chosen weights of a model."""

# This keeps the aliases' names in the signatures that help() prints.
from __future__ import annotations

import copy
import math
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from torchortho._core import checks, storage
from torchortho._model.names import Selector
from torchortho._model.select import Layouts, select_weights
from torchortho._model.shards import is_sharded
from torchortho._prox_step.checks import ZeroWatch
from torchortho.penalties._base import Penalty
from torchortho.training._alpha import Alpha, fixed, requires_grad, strength
from torchortho.training._calibrate import calibrated
from torchortho.training._progress import Progress
from torchortho.training._reference import Reference, refer, split_references, with_references
from torchortho.training._report import Report, describe
from torchortho.training._selection import Chosen, Selection
from torchortho.training._state import StateStore, check_saved, shapes_of
from torchortho.training._step.modes import Decoupled, Gradient, Mode, Options
from torchortho.training._step.proximal import Proximal
from torchortho.training._step.watcher import Handle, Hooks, listen
from torchortho.training._step.wrappers import unwrap, warn_of_averages
from torchortho.training._terms import Term, batches, evaluate

MODES: dict[str, type[Mode]] = {"grad": Gradient, "prox": Proximal, "decoupled": Decoupled}
_STATE_KEYS = {"alpha", "steps", "shapes", "state"}


class Regularizer:
    """`alpha · Σ penalty(W)` over chosen weights W of a model, each read as one row per unit.

    Either add ``reg()`` to the loss, or ``attach`` it to the optimizer. Attaching keeps the
    strength right under any trainer, and needs less memory. The model is not modified.

    Args:
        model: Any module, bare or wrapped by DDP, ``torch.compile`` or ``fully_shard``.
        penalty: A ``Penalty`` with ``reduction="sum"``, or a constraint.
        select: A glob on module or weight names, a module, a module type, a function of
            ``(name, module)``, or a list of those. All but a function also cover what lies within.
            The default is every linear and convolution weight that is not tied to an embedding.
            A frozen weight that a selector covers joins when it is unfrozen; tied ones count once.
        alpha: The strength, or a function from the number of steps taken to the strength. A
            tensor that requires a gradient gets one from ``reg()``, and cannot be attached.
        exclude: A selector of weights to leave out.
        layout: A layout of ``as_matrix``, in place of each layer's own; ``"columns"`` to transpose
            each layer's own; ``"wide"`` to do so only where there are more rows than columns;
            ``"blocks:n"`` to split each layer's own into matrices of n rows, such as heads; or a
            dict from selectors to those, in which the first match wins.
        reference: Weights W₀, so that the penalty acts on W − W₀: ``"initial"`` for the model's
            present ones, another model, or a state dict. They are copied now, so load them first.

    >>> import torch, torchortho
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> reg = torchortho.Regularizer(model, torchortho.TraceNorm(), alpha=1e-3)
    >>> handle = reg.attach(optimizer, mode="prox")
    >>> reg.names
    ('0.weight', '2.weight')
    """

    def __init__(
        self,
        model: nn.Module,
        penalty: Penalty,
        select: Selector = None,
        *,
        alpha: Alpha = 1.0,
        exclude: Selector = None,
        layout: Layouts = None,
        reference: Reference = None,
    ) -> None:
        check_arguments(model, penalty)
        chosen = Selection(
            model, _choose, select=select, exclude=exclude, layout=layout, reference=reference
        )
        self._start(chosen, penalty, alpha)

    def _start(self, selection: Selection, penalty: Penalty, alpha: Alpha) -> None:
        self._selection, self._penalty = selection, penalty
        self._steps, self._state, self._progress = 0, StateStore({}), Progress(self)
        self._prox_options, self._zeros = Options(), ZeroWatch()
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self.alpha = alpha  # Last, as a schedule makes every optimizer call this object.

    @property
    def penalty(self) -> Penalty:
        """The penalty that each weight is given."""
        return self._penalty

    @property
    def names(self) -> tuple[str, ...]:
        """The selected weights' names, in the model's order."""
        return tuple(term.name for term in self._selection.terms)

    @property
    def alpha(self) -> Alpha:
        """The strength or its schedule, which may be replaced at any time."""
        return self._alpha

    @alpha.setter
    def alpha(self, alpha: Alpha) -> None:
        now = strength(alpha, self._steps)
        if callable(alpha):
            self._publish(now)
            listen(self)
        self._alpha: Alpha = alpha if callable(alpha) else now

    @property
    def steps(self) -> int:
        """The optimizer steps taken while attached or on a schedule, which may be assigned.

        Schedules, ``every`` and ``ramp`` follow this count. Skipped steps are not in it.
        """
        return self._steps

    @steps.setter
    def steps(self, steps: int) -> None:
        steps = checks.integer("steps", steps, 0)
        if callable(self._alpha):
            self._publish(strength(self._alpha, steps))
        self._steps = steps
        self._progress.forget()

    def __call__(self) -> Tensor:
        """Return `alpha · Σ penalty(W)`, a differentiable scalar to add to the loss.

        While attached, call it only under ``torch.no_grad()``, to log the value.
        """
        training = torch.is_grad_enabled()
        if not self._attached():
            self._selection.join_unfrozen(None)
            if training and callable(self._alpha) and not torch.compiler.is_compiling():
                self._progress.before_loss()
        terms = self._current_terms()
        if training and self._attached():
            warnings.warn(
                "This Regularizer is attached to an optimizer, so adding reg() to the loss would "
                "count the penalty twice. To log its value, call it under torch.no_grad().",
                stacklevel=2,
            )
        elif training and not any(term.parameters() for term in terms):
            warnings.warn(
                "Every selected weight has been frozen since the Regularizer was made, so reg() "
                "has no gradient. To log its value, call it under torch.no_grad().",
                stacklevel=2,
            )
        values = []
        for batch in batches(self._penalty, terms):
            if training and is_sharded(batch[0].weights[0].parameters()[0]):
                # Gather again in the backward pass, rather than hold the whole model until then.
                values.append(checkpoint(evaluate, self._penalty, batch, use_reentrant=False))
            else:
                values.append(evaluate(self._penalty, batch))
        total = torch.stack([value.to(values[0].device) for value in values]).sum()
        alpha = self._alpha
        if not torch.compiler.is_compiling():
            alpha = strength(alpha, self._steps)
        elif callable(alpha):
            alpha = alpha(self._steps) if self._published is None else self._published
        if isinstance(alpha, Tensor):
            alpha = alpha.reshape(()).to(
                alpha.device if alpha.is_cpu else total.device, total.dtype
            )
        return total * alpha

    def attach(
        self,
        optimizer: Optimizer,
        mode: str = "grad",
        *,
        every: int = 1,
        ramp: int = 0,
        process_group: Any = None,
    ) -> Handle:
        """Apply the penalty in each ``optimizer.step()``, after any accumulation and clipping.

        Args:
            optimizer: Any torch optimizer that holds the selected weights, bare or wrapped by
                Accelerate, Lightning or Fabric.
            mode: ``"grad"`` adds `alpha·∇penalty` to the gradient. ``"prox"`` minimises the same
                objective, and reaches exact zeros, rank or orthogonality; a constraint needs it.
                ``"decoupled"`` takes `W −= lr·alpha·∇penalty` after the step, as AdamW decays.
            every: Compute the penalty on every n-th step only, with n times the strength. In
                ``"prox"`` mode the objective stays the same; call ``finish`` after the last step.
            ramp: Over the regularizer's first n steps, raise alpha evenly from 0, or draw the
                weights gradually into a constraint's set.
            process_group: A group whose ranks hold equal weights, as under DDP, and will divide
                the matrices between them. DTensor weights are divided without it.

        Returns:
            A handle, which ends the attachment by ``remove()`` or as a context manager.
        """
        inner = unwrap(optimizer)
        kind = MODES[checks.choice("mode", mode, MODES)]
        if any(held() is inner for held in self._optimizers):
            raise ValueError(
                "This Regularizer is attached to that optimizer already, and would count twice; "
                "call remove() on the first handle."
            )
        rule = kind(self, Options.checked(every, ramp, process_group))
        self._alpha_at(self._steps)  # Refuses a learned alpha.
        self._selection.join_unfrozen(inner)
        rule.check(inner)
        if mode == "prox":
            warn_of_averages(optimizer)
            self._prox_options = rule.options
        hooks, held = Hooks.of(inner), weakref.ref(inner)
        rule.warn_of_twin(hooks.rules)
        hooks.rules.append(rule)
        self._optimizers.append(held)
        self._progress.expect()

        def undo() -> None:
            hooks.remove(rule)
            self._optimizers.remove(held)
            self._progress.stop()
            if callable(self._alpha):
                self._publish(strength(self._alpha, self._steps))

        return Handle(undo)

    def finish(self) -> None:
        """Apply the pending prox in full, so that the structure is exact whichever step was last.

        A constraint holds from here even if its ramp has not ended. Training may go on, and a
        second call changes nothing. In the other modes there is nothing to do. In a distributed
        run every rank calls this.
        """
        Proximal(self, self._prox_options).finish()
        # The batches of an attached mode may have been regrouped, so it must plan again.
        self._state = copy.copy(self._state)

    def calibrate(self, loss: Tensor | None = None, ratio: float = 0.1) -> float:
        """Set `alpha = ratio · ‖∇loss‖ / ‖∇penalty‖`, over the selected weights, and return it.

        In a distributed run every rank calls this, and all get the same alpha.

        Args:
            loss: The task's loss alone, before any loss scaling. Its graph and every ``.grad`` are
                left as they were. By default the gradients already in ``.grad`` are used.
            ratio: How long the penalty's gradient is to be, relative to the loss's.
        """
        model, terms = self._selection.model, [t for t in self._current_terms() if t.parameters()]
        self._alpha = calibrated(model, self._penalty, terms, self._alpha, loss, ratio)
        return self._alpha

    @torch.no_grad()
    def report(self, *, tol: float | None = None, each: bool = False) -> Report:
        """Describe each weight: its shape, value, cosines, rank, sparsity and dead rows.

        This costs one SVD a matrix. Under FSDP2 every rank calls it.

        Args:
            tol: The rank leaves out singular values up to ``tol`` times the largest, and by
                default those that rounding explains.
            each: Give every expert, head or group a row of its own.
        """
        tol = None if tol is None else checks.number("tol", tol)
        each, terms = checks.flag("each", each), self._current_terms()
        return Report(row for term in terms for row in describe(self._penalty, term, tol, each))

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs: alpha, the steps, any reference and the mode's state.

        It is a copy, made of CPU tensors and plain values, which ``torch.load`` reads with
        ``weights_only=True``. The penalty, and a schedule or a tensor that was given as alpha, are
        not in it. Under FSDP2 every rank calls this.
        """
        alpha = self._alpha if isinstance(self._alpha, float) else None
        state = with_references(self._current_terms(), self._state.saved())
        saved = {"alpha": alpha, "steps": self._steps, "shapes": shapes_of(self._selection.terms)}
        # Distributed checkpointing loads a tuple whole, but a dict only at the keys it has already.
        return storage.stamped({**saved, "state": tuple(state.items())})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from ``state_dict()``, before or after attaching.

        The state may come from another device, dtype or number of ranks, or an earlier release.
        One of other weights or layouts raises ``ValueError``, and nothing is loaded.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, but got {type(state_dict).__name__}.")
        state_dict = storage.upgraded(type(self), state_dict)
        if state_dict.keys() != _STATE_KEYS:
            raise ValueError(
                f"Expected a Regularizer.state_dict(), with keys {sorted(_STATE_KEYS)}, "
                f"but got keys {list(state_dict)[:6]}."
            )
        # Weights that had been unfrozen by then join now.
        late = self._selection.waiting_terms(state_dict["shapes"])
        terms = [*self._current_terms(), *late]
        check_saved(self._penalty, terms, state_dict["shapes"], dict(state_dict["state"]))
        references, rest = split_references(terms, dict(state_dict["state"]))
        alpha, state = state_dict["alpha"], StateStore(rest)
        alpha = self._alpha if alpha is None else checks.number("The saved alpha", alpha)
        self.steps = state_dict["steps"]
        self._state = state
        self._selection.join(late)
        for weight, reference in references:
            weight.refer(reference)
        if isinstance(self._alpha, float):
            self._alpha = alpha

    def __repr__(self) -> str:
        count = f"{len(self.names)} weight{'s' * (len(self.names) != 1)}"
        return f"{type(self).__name__}({self._penalty!r}, {count}, alpha={self._alpha!r})"

    def __getstate__(self) -> dict[str, Any]:
        # An optimizer's hooks are not copied with it, so a copy starts detached.
        options = self._prox_options._replace(process_group=None)
        return {**vars(self), "_optimizers": [], "_progress": None, "_prox_options": options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _progress=Progress(self))
        if callable(self._alpha):
            listen(self)

    def _current_terms(self) -> Sequence[Term]:
        return self._selection.current()

    def _before_step(self, optimizer: Optimizer) -> None:
        self._selection.join_unfrozen(optimizer)
        if self._steps == 0:
            self._selection.check_start()
        self._progress.before_step(optimizer)

    def _rewind(self, steps: int) -> None:
        """Go back to this count, and drop the mode's state."""
        self._steps, self._state, self._zeros = steps, StateStore({}), ZeroWatch()
        if callable(self._alpha):
            self._publish(strength(self._alpha, steps))

    def _move_to(self, rebuilt: nn.Module) -> None:
        """Select the same weights in a model that was built anew."""
        if (selection := self._selection.within(rebuilt)) is not self._selection:
            self._selection, self._state, self._progress = selection, StateStore({}), Progress(self)

    def _attached(self) -> bool:
        return any(held() is not None for held in self._optimizers)

    def _alpha_at(self, steps: int) -> float:
        return fixed(strength(self._alpha, steps))

    def _publish(self, alpha: float | Tensor) -> None:
        """Keep the scheduled alpha in a tensor, so that a compiled ``reg()`` need not recompile.

        A learned one must be traced from the schedule instead.
        """
        self._published: Tensor | None = None
        if not requires_grad(alpha):
            self._published = torch.tensor(float(alpha), dtype=torch.float64, device="cpu")

    def _stepped(self, optimizer: Optimizer, moves: Callable[[Tensor], bool]) -> None:
        """Advance a schedule when the optimizer of the first trainable weight has stepped."""
        if not callable(self._alpha) or self._attached():
            return
        first = next((p for term in self._current_terms() for p in term.parameters()), None)
        if first is not None and moves(first):
            self._progress.follow(optimizer)
            self._steps += 1
            # A schedule may end at the last step, so only a use of it beyond there is an error.
            try:
                self._publish(strength(self._alpha, self._steps))
            except (LookupError, ValueError):
                self._publish(math.nan)


def check_arguments(model: object, penalty: object) -> None:
    """Raise unless these are a model and a penalty that sums over a batch."""
    if not isinstance(model, nn.Module) or isinstance(model, Penalty):
        raise TypeError(
            f"model must be a torch.nn.Module with weights, but got {type(model).__name__}; "
            "the call is Regularizer(model, penalty)."
        )
    if not isinstance(penalty, Penalty):
        raise TypeError(
            "penalty must be an instance of torchortho.Penalty, such as "
            f"torchortho.TraceNorm(), but got {penalty!r}."
        )
    if getattr(penalty, "reduction", "sum") != "sum":
        raise ValueError(
            f"Regularizer needs a penalty with reduction='sum', but got {penalty.reduction!r}; "
            "scale alpha instead."
        )


def _choose(model: nn.Module, reference: Reference, **selectors: Any) -> Chosen:
    weights, frozen = select_weights(model, **selectors)
    refer(weights, model, reference)
    return [Term(weight.name, [weight]) for weight in weights], frozen


def terms_of(regularizer: Regularizer) -> Sequence[Term]:
    """Return a regularizer's summands, for the plots."""
    return regularizer._current_terms()
