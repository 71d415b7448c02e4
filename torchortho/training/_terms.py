"""The summands of a regularizer, and their evaluation in batches of bounded size."""

import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchortho._core.numerics import full_precision
from torchortho._core.stacks import batch_entries, stack, unstack
from torchortho._model.weight import Weight
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import parts_of, traits_of


class Term:
    """The penalty of one weight. A subclass may be any function of several."""

    #: Whether the matrix is a product of the weights.
    is_product = False

    def __init__(self, name: str, weights: Sequence[Weight]) -> None:
        self.name = name
        self.weights = tuple(weights)

    @classmethod
    def operands(cls, terms: Sequence["Term"], repeated: bool) -> list[Tensor]:
        """Return the stacked rows of terms that have one ``key``, a stack for each weight.

        ``repeated`` says that every step will ask for this same batch.
        """
        return [stack([t.weights[i].rows() for t in terms]) for i in range(len(terms[0].weights))]

    def total(self, penalty: Penalty, *stacks: Tensor) -> Tensor:
        """Return the differentiable sum of the terms, like this one, that gave these operands."""
        return penalty(*stacks)

    def adapted(self, penalty: Penalty) -> Penalty:
        """Return the penalty with any bound on σ₁ lowered, so that it holds for a convolution."""
        factor = max([weight.bound_factor for weight in self.weights])
        if factor == 1 or not any(bound_of(part) for _, part in parts_of(penalty)):
            return penalty
        if bound := bound_of(penalty):
            return copy.copy(penalty).set_params(bound=bound / factor)
        return _summed([(weight, self.adapted(part)) for weight, part in parts_of(penalty)])

    def variables(self) -> Sequence[Weight]:
        """Return the weights that the term's gradient reaches, which are its first operands."""
        return self.weights

    def matrix(self) -> Tensor:
        """Return the rows ``(..., T, d)`` that a report describes."""
        return self.weights[0].rows()

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Return ``matrix`` for other rows of the weights, such as their gradients'."""
        return parts[0]

    def split(self, matrix: Tensor) -> Sequence[Tensor]:
        """Invert `join`."""
        return [matrix]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``matrix``."""
        return self.weights[0].shape

    def condensed(self) -> Tensor:
        """Return rows with the Gram matrix of ``matrix``, shorter ones if that is cheaper."""
        return self.matrix()

    def rounding(self) -> Tensor | None:
        """Return each matrix's noise from rounding, where ``matrix`` alone does not show it."""
        return self.weights[0].rounding()

    def key(self) -> Hashable:
        """Return what the terms of one batch have in common."""
        return type(self).__qualname__, *[weight.key() for weight in self.weights]

    def fingerprint(self) -> Hashable:
        """Return what changes when a parameter is replaced, moved, frozen or unfrozen."""
        leaves = [p for weight in self.variables() for p in weight.parameters()]
        return tuple([(id(p), p.device, p.dtype, p.requires_grad) for p in leaves])

    def source(self) -> Hashable:
        """Return what is equal for two terms that read the same rows."""
        return tuple((w.module, w.attribute, w.layout, w.reference is None) for w in self.weights)

    def entries(self) -> int:
        """Count the entries that the term adds to a batch."""
        return sum([math.prod(weight.shape) for weight in self.variables()])

    def parameters(self) -> list[Tensor]:
        """Return the parameters that the term's gradient reaches."""
        return [p for weight in self.variables() for p in weight.parameters() if p.requires_grad]


class Joined(Term):
    """The penalty of one matrix, made of the rows of several weights in order."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__(" + ".join(weight.name for weight in weights), weights)
        first = weights[0]
        for other in weights:
            if _form(other) != _form(first):
                raise ValueError(
                    f"joined=True needs rows of one length, dtype and device, but {first.name} has "
                    f"rows {first.shape} and {other.name} has {other.shape}, in "
                    f"{_form(first)[0]} and {_form(other)[0]}. Select only layers that read the "
                    "same inputs, or pass layout='columns' if they have the same outputs."
                )

    @classmethod
    def operands(cls, terms: Sequence[Term], repeated: bool) -> list[Tensor]:
        return [weight.rows() for weight in terms[0].weights]  # It is alone in its batch.

    def total(self, penalty: Penalty, *stacks: Tensor) -> Tensor:
        return penalty(self.join(stacks))

    def matrix(self) -> Tensor:
        return self.join([weight.rows() for weight in self.weights])

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -2)

    def split(self, matrix: Tensor) -> Sequence[Tensor]:
        return matrix.split([weight.shape[-2] for weight in self.weights], -2)

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, _, width = self.weights[0].shape
        return *batch, sum(weight.shape[-2] for weight in self.weights), width

    def rounding(self) -> Tensor | None:
        parts = [noise for weight in self.weights if (noise := weight.rounding()) is not None]
        return torch.stack(parts).norm(dim=0) if parts else None


def _form(weight: Weight) -> tuple[Hashable, ...]:
    """Return what must be equal for weights whose rows are joined, the dtype first."""
    leaf = weight.parameters()[0]
    return leaf.dtype, leaf.device, weight.mesh(), weight.shape[:-2], weight.shape[-1]


def bound_of(penalty: Penalty) -> float | None:
    """Return the limit on σ₁, if that is the penalty."""
    spectral = traits_of(penalty).vector_prox
    return spectral((1, 1)).bound if spectral else None


def without_constraints(penalty: Penalty) -> Penalty:
    """Return the part of a sum that alpha multiplies. It must have one."""
    parts = [(w, part) for w, part in parts_of(penalty) if not traits_of(part).is_constraint]
    return penalty if len(parts) == len(parts_of(penalty)) else _summed(parts)


def _summed(parts: Sequence[tuple[float, Penalty]]) -> Penalty:
    return functools.reduce(operator.add, itertools.starmap(operator.mul, parts))


def batches(
    penalty: Penalty,
    terms: Sequence[Term],
    entries: int | None = None,
    kind: Callable[[Term], Hashable] = lambda term: None,
    ranks: int = 1,
) -> list[list[Term]]:
    """Group like terms of one ``kind`` into batches, enough of them for each of ``ranks``.

    ``entries`` replaces the size of a batch on the CPU. Every rank gets the same result.
    """
    # A user's `forward` may not treat a leading axis as a batch, and would be silently wrong.
    if not traits_of(penalty).is_builtin:
        return [[term] for term in terms]
    groups: dict[Hashable, list[Term]] = {}
    for term in terms:
        groups.setdefault((term.key(), kind(term)), []).append(term)
    result = []
    for group in groups.values():
        device = group[0].weights[0].device()
        limit = entries if entries and device.type == "cpu" else batch_entries(device)
        count = max(1, min(limit // group[0].entries(), len(group) // ranks))
        result += [group[start : start + count] for start in range(0, len(group), count)]
    return result


def operands(batch: Sequence[Term]) -> list[Tensor]:
    """Return a batch's operands for a step, as constants. Under FSDP2 every rank calls this."""
    with torch.no_grad(), full_precision(batch[0].weights[0].device()):
        return type(batch[0]).operands(batch, True)


def value_of(
    penalty: Penalty, batch: Sequence[Term], stacks: Sequence[Tensor] | None = None
) -> Tensor:
    """Return the sum of a batch's terms, whatever autocast is set to."""
    penalty = batch[0].adapted(penalty)
    with full_precision(batch[0].weights[0].device()):
        try:
            stacks = stacks or type(batch[0]).operands(batch, torch.is_grad_enabled())
            value = batch[0].total(penalty, *stacks)
        except (ValueError, TypeError) as error:
            error.add_note(f"This arose in the penalty of {batch[0].name}.")
            raise
    if value.ndim != 0:
        raise ValueError(
            f"{type(penalty).__name__} gave a value of shape {tuple(value.shape)} for "
            f"{batch[0].name}; its `forward` must sum to a scalar."
        )
    if batch[0].weights[0].reference is not None and (distance := traits_of(penalty).distance):
        # A constraint allows for the rounding of W − W₀, but that of W is larger.
        stored = stack([t.join([w.as_rows(w.tensor()) for w in t.weights]) for t in batch])
        allowed = torch.finfo(stored.dtype).eps * stored.detach().float().norm()
        value = value.where(~(distance(batch[0].join(stacks)).norm() <= allowed), 0.0)
    return value


def total_value(penalty: Penalty, terms: Sequence[Term]) -> Tensor:
    """Return the differentiable sum of all the terms."""
    values = []
    for batch in batches(penalty, terms):
        if torch.is_grad_enabled() and batch[0].weights[0].mesh() is not None:
            # Gather again in the backward pass, rather than hold the whole model until then.
            values.append(checkpoint(value_of, penalty, batch, use_reentrant=False))
        else:
            values.append(value_of(penalty, batch))
    return torch.stack([value.to(values[0].device) for value in values]).sum()


def differentiate(penalty: Penalty, batch: Sequence[Term], stacks: list[Tensor]) -> list[Tensor]:
    """Return a batch's value, and then its gradient for each variable among its operands."""
    count = len(batch[0].variables())
    leaves = [stacked.detach().requires_grad_() for stacked in stacks[:count]]
    with torch.enable_grad():
        # Views, as the module hooks of torch's profilers fail on a leaf under autograd.grad.
        value = value_of(penalty, batch, [*[x.view_as(x) for x in leaves], *stacks[count:]])
    return [value.detach(), *torch.autograd.grad(value, leaves, materialize_grads=True)]


def per_parameter(
    batch: Sequence[Term], gradients: Sequence[Tensor]
) -> list[tuple[str, Tensor, Tensor]]:
    """Turn stacked gradients into a name, a trainable parameter and its gradient, for each."""
    found = []
    for term, *parts in zip(batch, *[unstack(g, len(batch)) for g in gradients], strict=True):
        pairs = itertools.chain(*map(Weight.backward, term.variables(), parts))
        found += [(f"{term.name}:{index}", p, g) for index, (p, g) in enumerate(pairs)]
    return found
