"""The summands of a regularizer, and their evaluation in batches of bounded size."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from torchortho._core.numerics import full_precision
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of
from torchortho.training._weight import Weight

# The most entries that are stacked into one batch; a larger weight goes alone, with no copy. A
# processor gains from batching only while the calls cost more than the copy, a GPU for far longer.
_CPU_ENTRIES = 2**20
_DEVICE_ENTRIES = 2**25


def stack(matrices: Sequence[Tensor]) -> Tensor:
    """Join matrices of one shape along a new first axis; a single one is returned as it is."""
    if len(matrices) == 1:
        return matrices[0]
    if matrices[0].stride(-1) != 1:
        # Copy in the order of storage, which is several times faster than transposing.
        return torch.stack([matrix.mT for matrix in matrices]).mT
    return torch.stack(list(matrices))


def unstack(stacked: Tensor, count: int) -> Sequence[Tensor]:
    """Invert :func:`stack` for ``count`` matrices."""
    return stacked.unbind() if count > 1 else [stacked]


class Term:
    """The penalty of one weight. A subclass may be any function of several."""

    def __init__(self, name: str, weights: Sequence[Weight]) -> None:
        self.name = name
        self.weights = tuple(weights)

    @classmethod
    def total(cls, penalty: Penalty, terms: Sequence["Term"]) -> Tensor:
        """Return the differentiable sum of ``terms``, which have one :meth:`key`."""
        return penalty(stack([term.weights[0].rows() for term in terms]))

    def matrix(self) -> Tensor:
        """Return the rows ``(..., T, d)`` that a report describes."""
        return self.weights[0].rows()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of :meth:`matrix`."""
        return self.weights[0].shape

    def condensed(self) -> Tensor:
        """Return rows with the Gram matrix of :meth:`matrix`, shorter ones if that is cheaper."""
        return self.matrix()

    def key(self) -> Hashable:
        """Return what the terms of one batch have in common."""
        return type(self).__qualname__, *[weight.key() for weight in self.weights]

    def entries(self) -> int:
        """Count the entries that the term adds to a batch."""
        return sum([math.prod(weight.shape) for weight in self.weights])

    def parameters(self) -> list[Tensor]:
        """Return the parameters that the term's gradient reaches."""
        return [p for weight in self.weights for p in weight.parameters() if p.requires_grad]


def batches(
    penalty: Penalty, terms: Sequence[Term], entries: int | None = None
) -> list[list[Term]]:
    """Group like terms into batches of at most ``entries`` entries, the same on every rank."""
    # A user's `forward` may not treat a leading axis as a batch, and would be silently wrong.
    if "forward" not in traits_of(penalty).batched:
        return [[term] for term in terms]
    groups: dict[Hashable, list[Term]] = {}
    for term in terms:
        groups.setdefault(term.key(), []).append(term)
    result = []
    for group in groups.values():
        on_cpu = group[0].weights[0].parameters()[0].device.type == "cpu"
        limit = entries or (_CPU_ENTRIES if on_cpu else _DEVICE_ENTRIES)
        count = max(1, limit // group[0].entries())
        result += [group[start : start + count] for start in range(0, len(group), count)]
    return result


def evaluate(penalty: Penalty, batch: Sequence[Term]) -> Tensor:
    """Return the sum of a batch's terms, whatever autocast is set to."""
    with full_precision(batch[0].weights[0].parameters()[0].device):
        try:
            value = type(batch[0]).total(penalty, batch)
        except (ValueError, TypeError) as error:
            error.add_note(f"This arose in the penalty of {batch[0].name}.")
            raise
    if value.ndim != 0:
        raise ValueError(
            f"{type(penalty).__name__} gave a value of shape {tuple(value.shape)} for "
            f"{batch[0].name}; its `forward` must sum to a scalar."
        )
    return value


def differentiate(penalty: Penalty, batch: Sequence[Term]) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Return a batch's value, and its gradient for each parameter; ``.grad`` is left alone."""
    parameters = list(dict.fromkeys(p for term in batch for p in term.parameters()))
    with torch.enable_grad():
        value = evaluate(penalty, batch)
    if not parameters:
        return value.detach(), {}
    gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
    return value.detach(), dict(zip(parameters, gradients, strict=True))
