"""A penalty on chosen weights of a model."""

# This keeps the aliases' names in the signatures that help() prints.
from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchortho._core import checks
from torchortho._core.warn import warn_caller
from torchortho._model.names import Selector
from torchortho._model.select import Layouts, select_weights
from torchortho.penalties._base import Penalty, check_penalty
from torchortho.penalties._traits import traits_of
from torchortho.training import _state
from torchortho.training._calibrate import calibrated
from torchortho.training._clock import Alpha, Clock
from torchortho.training._reference import Reference, refer
from torchortho.training._report import Report, describe
from torchortho.training._run import Handle, Run
from torchortho.training._selection import Chosen, Selection, in_order
from torchortho.training._step.modes import Options
from torchortho.training._step.watcher import note_clipping
from torchortho.training._terms import Joined, Term, bound_of, total_value


class Regularizer:
    """`alpha · Σ penalty(W)` over chosen weights W of a model, each read as one row per unit.

    Either add ``reg()`` to the loss, or ``attach`` it to the optimizer. Attaching keeps the
    strength right under any trainer, and needs less memory. The model is not modified.

    Args:
        model: Any module, bare or wrapped by DDP, ``torch.compile`` or ``fully_shard``.
        penalty: A ``Penalty`` with ``reduction="sum"``, a constraint, or a sum of those.
        select: A glob on module or weight names, a module, a module type, a function of
            ``(name, module)``, or a list of those. All but a function also cover what lies within.
            The default is every weight of a known layout, except embeddings and weights tied to
            them. A frozen weight joins when it is unfrozen, and a tied weight counts once. For a
            penalty on vectors, a selector that covers no matrix takes one-axis weights, such as a
            batch norm's scales, each as one row.
        alpha: The strength, or a function from the number of steps taken to the strength. It
            must be given, calibrated or loaded before a penalty's first attached step; until then
            it reads as 1. A tensor that requires a gradient gets one from ``reg()``, and cannot be
            attached.
        exclude: A selector of weights to leave out. A tied weight is left out if any name of it is.
        layout: A layout of ``as_matrix``, in place of each layer's own; ``"columns"`` to transpose
            each layer's own; ``"wide"`` to do so only where there are more rows than columns;
            ``"blocks:n"`` to split each layer's own into matrices of n rows, such as heads; or a
            dict from selectors to those, in which the first match wins. An embedding's padding row
            is left out while it is zero, so that it stays zero. It counts as a row if an output
            layer shares the table, or under blocks or ``"embedding"``.
        reference: Weights W₀, so that the penalty acts on W − W₀: ``"initial"`` for the model's
            present ones, another model, or a state dict. They are copied now, so load them first.
        joined: Read the rows of all the selected weights, in the model's order, as one matrix. A
            coupling can then act between layers. The matrix includes frozen weights, which
            ``mode="prox"`` refuses.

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
        alpha: Alpha | None = None,
        exclude: Selector = None,
        layout: Layouts = None,
        reference: Reference = None,
        joined: bool = False,
    ) -> None:
        check_arguments(model, penalty)
        choose = partial(
            _choose,
            joined=checks.flag("joined", joined),
            is_bound=bound_of(penalty) is not None,
            takes_vectors=traits_of(penalty).least_axes == 1,
        )
        chosen = Selection(
            model, choose, select=select, exclude=exclude, layout=layout, reference=reference
        )
        self._run = Run(penalty, chosen, Clock(alpha))

    @property
    def penalty(self) -> Penalty:
        """The penalty that each weight is given."""
        return self._run.penalty

    @property
    def names(self) -> tuple[str, ...]:
        """The selected weights' names, in the model's order."""
        return tuple(name for term in self._run.selection.terms for name in term.name.split(" + "))

    @property
    def alpha(self) -> Alpha:
        """The strength or its schedule, which may be replaced at any time."""
        return self._run.clock.alpha

    @alpha.setter
    def alpha(self, alpha: Alpha) -> None:
        self._run.set_alpha(alpha)

    @property
    def steps(self) -> int:
        """The optimizer steps taken while attached or on a schedule, which may be assigned.

        Schedules, ``every`` and ``ramp`` follow this count. Skipped steps are not in it.
        """
        return self._run.clock.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._run.clock.set_steps(steps)

    def __call__(self) -> Tensor:
        """Return `alpha · Σ penalty(W)`, a differentiable scalar to add to the loss.

        While attached, call it only under ``torch.no_grad()``, to log the value.
        """
        run, training = self._run, torch.is_grad_enabled()
        attached = run.is_attached()
        if not attached:
            run.before_loss()
        terms = run.selection.current()
        if training and attached:
            warn_caller(
                "This Regularizer is attached to an optimizer, so adding reg() to the loss would "
                "count the penalty twice. To log its value, call it under torch.no_grad().",
            )
        elif training and not any(term.parameters() for term in terms):
            warn_caller(
                "Every selected weight has been frozen since the Regularizer was made, so reg() "
                "has no gradient. To log its value, call it under torch.no_grad()."
            )
        total, alpha = total_value(run.penalty, terms), run.clock.for_loss()
        if not attached:
            run.after_loss(total)
        if isinstance(alpha, Tensor):
            alpha = alpha.reshape(()).to("cpu" if alpha.is_cpu else total.device, total.dtype)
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
        """Apply the penalty in each ``optimizer.step()``, after any accumulation.

        Args:
            optimizer: Any torch optimizer that holds the selected weights, bare or wrapped by
                Accelerate, Lightning or Fabric.
            mode: ``"grad"`` adds `alpha·∇penalty` to the gradient. ``"prox"`` minimises the same
                objective, and reaches exact zeros, rank or orthogonality; a constraint needs it.
                ``"decoupled"`` takes `W −= lr·alpha·∇penalty` after the step, as AdamW decays.
            every: Compute the penalty on every n-th step only, with n times the strength. In
                ``"prox"`` mode the objective stays the same; call ``finish`` after the last step.
            ramp: Over the first n attached steps, raise alpha evenly from 0, or draw the
                weights gradually into a constraint's set. All weights share the one ramp.
            process_group: A group whose ranks hold equal weights, as under DDP, and will divide
                the matrices between them. DTensor weights are divided without it.

        Returns:
            A handle, which ends the attachment by ``remove()`` or as a context manager.
        """
        return self._run.attach(optimizer, mode, Options.checked(every, ramp, process_group))

    def clipped(self, norm: float | Tensor, max_norm: float) -> None:
        """Say that the gradients have just been clipped, so that the penalty is scaled with them.

        Call it between clipping and ``optimizer.step()``. Otherwise a step that is clipped to half
        has a penalty twice as strong. One call serves all regularizers on the same optimizer, and
        the callbacks make it for you.

        Args:
            norm: What ``clip_grad_norm_`` returned: the gradients' norm before clipping.
            max_norm: The norm that they were clipped to.
        """
        max_norm = checks.number("max_norm", max_norm, strict=True, finite=False)
        for optimizer in self._run.optimizers().values():
            note_clipping(optimizer, norm, max_norm)

    def finish(self) -> None:
        """Apply the pending prox in full, so that the structure is exact whichever step was last.

        All the structures on a weight are settled together, also those of other regularizers on
        the same optimizer. Every constraint then holds, even if its ramp has not ended, and a
        warning names any zeros or rank that had to be given up for that. Training may go on, and a
        second call changes nothing. In the other modes there is nothing to do. In a distributed
        run every rank calls this.

        Raises:
            ValueError: If the constraints on a weight cannot all hold. It is left as it was.
        """
        self._run.mode.finish()

    def calibrate(self, loss: Tensor | None = None, ratio: float = 0.1) -> float:
        """Set `alpha = ratio · ‖∇loss‖ / ‖∇penalty‖`, over the selected weights, and return it.

        In a distributed run every rank calls this, and all get the same alpha.

        Args:
            loss: The task's loss alone, before any loss scaling. Its graph and every ``.grad`` are
                left as they were. By default the gradients already in ``.grad`` are used.
            ratio: How long the penalty's gradient is to be, relative to the loss's.
        """
        alpha = calibrated(self.penalty, self._run.selection, self.alpha, loss, ratio)
        self.alpha = alpha
        return alpha

    @torch.no_grad()
    def report(self, *, tol: float | None = None, each: bool = False) -> Report:
        """Describe each weight: its shape, value, cosines, rank, gain, sparsity and dead rows.

        This costs one SVD a matrix. Under FSDP2 every rank calls it.

        Args:
            tol: The rank leaves out singular values up to ``tol`` times the largest, and by
                default those that rounding explains.
            each: Give every expert, head or group a row of its own.
        """
        tol = None if tol is None else checks.number("tol", tol)
        each, terms = checks.flag("each", each), self._run.selection.current()
        return Report(row for term in terms for row in describe(self.penalty, term, tol, each))

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs: alpha, the steps, any reference and the mode's state.

        It is a copy, made of CPU tensors and plain values, which ``torch.load`` reads with
        ``weights_only=True``. The penalty, and a schedule or a tensor that was given as alpha, are
        not in it. Under FSDP2 every rank calls this.

        A deep copy or pickle of the model, optimizer and regularizer together stays attached, until
        the copied handle or a new ``attach`` ends that. A copy without the optimizer is detached.
        """
        return _state.save(self._run)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from ``state_dict()``, before or after attaching.

        The state may come from another device, dtype or number of ranks, or an earlier release.
        One of other weights or layouts raises ``ValueError``, and nothing is loaded.
        """
        _state.load(self._run, type(self), state_dict)

    def __repr__(self) -> str:
        count = f"{len(self.names)} weight{'s' * (len(self.names) != 1)}"
        return f"{type(self).__name__}({self.penalty!r}, {count}, alpha={self.alpha!r})"


def check_arguments(model: object, penalty: object) -> None:
    """Raise unless these are a model and a penalty that sums over a batch."""
    if not isinstance(model, nn.Module) or isinstance(model, Penalty):
        raise TypeError(
            f"model must be a torch.nn.Module with weights, but got {type(model).__name__}; "
            "the call is Regularizer(model, penalty)."
        )
    check_penalty(penalty)


def _choose(model: nn.Module, reference: Reference, joined: bool, **selectors: Any) -> Chosen:
    if joined and selectors["layout"] == "wide":
        raise ValueError("joined=True stacks rows, so 'wide' cannot serve; pass 'columns' or none.")
    weights, frozen = select_weights(model, **selectors)
    if joined:
        weights = in_order(model, [*weights, *(one.weight() for one in frozen)])
    refer(weights, model, reference)
    if joined and len(weights) > 1:
        return [Joined(weights)], []
    return [Term(weight.name, [weight]) for weight in weights], frozen


def run_of(regularizer: Regularizer) -> Run:
    """Return a regularizer's parts, for the callbacks and the plots."""
    return regularizer._run
