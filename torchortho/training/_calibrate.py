"""The sizes of the loss's and the penalty's gradients, alike on every rank."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchortho.penalties._base import Penalty
from torchortho.training._sharding import fsdp_shards, is_sharded, whole, world_size
from torchortho.training._terms import Term, batches, differentiate, operands, per_parameter


def _length(gradients: Iterable[Tensor]) -> float:
    lengths = (torch.linalg.vector_norm(whole(g).to_dense().float()) for g in gradients)
    return math.hypot(*map(float, lengths))


def penalty_gradient_length(penalty: Penalty, terms: Sequence[Term]) -> float:
    """Return ‖∇penalty‖, one batch at a time."""

    def length(batch: Sequence[Term]) -> float:
        gradients = differentiate(penalty, batch, operands(batch))[1:]
        return _length(gradient for *_, gradient in per_parameter(batch, gradients))

    return math.hypot(*map(length, batches(penalty, terms)))


def loss_gradient_length(loss: Tensor | None, model: nn.Module, terms: Sequence[Term]) -> float:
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
