"""The sizes of the loss's and the penalty's gradients, alike on every rank."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchortho._core import checks
from torchortho._model.shards import fsdp_shards, is_sharded, whole, world_size
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of
from torchortho.training import _terms
from torchortho.training._clock import Alpha
from torchortho.training._selection import Selection
from torchortho.training._terms import Term, batches, without_constraints


def calibrated(
    penalty: Penalty, selection: Selection, alpha: Alpha, loss: Tensor | None, ratio: float
) -> float:
    """Return ratio · ‖∇loss‖ / ‖∇penalty‖, which is to replace ``alpha``."""
    ratio = checks.number("ratio", ratio, strict=True)
    if traits_of(penalty).is_constraint:
        raise ValueError(
            f"{penalty!r} is a constraint, on which alpha has no effect; there is "
            'nothing to calibrate. Attach it with mode="prox".'
        )
    if not isinstance(alpha, float):
        raise ValueError(
            f"calibrate would replace the {'schedule' if callable(alpha) else 'tensor alpha'}. "
            "Calibrate first, as in `peak = reg.calibrate(loss)`, and then set `reg.alpha` from it."
        )
    if loss is not None and not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a scalar tensor, but got {type(loss).__name__}.")
    if loss is not None and (loss.numel() != 1 or not loss.requires_grad):
        raise ValueError(
            f"loss must be a scalar with a graph, but has shape {tuple(loss.shape)} and "
            f"requires_grad={loss.requires_grad}; reduce it, outside torch.no_grad()."
        )
    terms = [term for term in selection.current() if term.parameters()]
    soft = without_constraints(penalty)
    own = math.hypot(*(_penalty_gradient_length(soft, batch) for batch in batches(soft, terms)))
    if not 0 < own < math.inf:
        raise ValueError(
            f"The penalty's gradient has length {own}, which fixes no alpha. Weights that "
            "start at zero, orthogonal or at their reference have none: calibrate after a few "
            "steps."
        )
    task = _loss_gradient_length(loss, selection.model, terms)
    if not 0 < task < math.inf:
        raise ValueError(
            f"The loss's gradient on the selected weights has length {task}, which fixes no "
            "alpha. Pass a finite loss that depends on them, or call this after backward()."
        )
    return ratio * task / own


def _length(gradients: Iterable[Tensor]) -> float:
    lengths = (torch.linalg.vector_norm(whole(g).to_dense().float()) for g in gradients)
    return math.hypot(*map(float, lengths))


def _penalty_gradient_length(penalty: Penalty, batch: Sequence[Term]) -> float:
    gradients = _terms.differentiate(penalty, batch, _terms.operands(batch))[1:]
    return _length(gradient for *_, gradient in _terms.per_parameter(batch, gradients))


def _loss_gradient_length(loss: Tensor | None, model: nn.Module, terms: Sequence[Term]) -> float:
    """Return ‖∇loss‖ over the terms' parameters; with no ``loss``, read it from ``.grad``."""
    parameters = list(dict.fromkeys(p for term in terms for p in term.parameters()))
    if loss is None:
        return _length(p.grad for p in parameters if p.grad is not None)
    if any(map(is_sharded, parameters)):
        return _through_backward(loss, model, parameters)
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return _length(map(_average, gradients))


def _average(gradient: Tensor) -> Tensor:
    """Average over the ranks, as DDP does in ``backward`` but not in ``autograd.grad``."""
    if world_size() == 1:
        return gradient
    share = (gradient.to_dense().float() / world_size()).contiguous()
    dist.all_reduce(share)
    return share


def _through_backward(loss: Tensor, model: nn.Module, parameters: Sequence[Tensor]) -> float:
    """Run a real backward pass, the only way to FSDP2's shards, and then restore ``.grad``."""
    everything = [*model.parameters(), *fsdp_shards(model).values()]
    saved = {p: p.grad for p in everything}
    for parameter in saved:
        parameter.grad = None
    try:
        loss.backward(retain_graph=True)
        return _length(p.grad for p in parameters if p.grad is not None)
    finally:
        for parameter, gradient in saved.items():
            parameter.grad = gradient
