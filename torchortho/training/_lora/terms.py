"""The two summands that LoRA adds: a product of factors, and a factor against earlier ones."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchortho._core.numerics import is_plain
from torchortho._core.stacks import stack
from torchortho._linalg import root
from torchortho._model.weight import Weight
from torchortho.penalties._base import Penalty
from torchortho.training._lora.product import product_values
from torchortho.training._terms import Term


class Product(Term):
    """A spectral penalty of scaling · B A. PEFT may change the scaling, so each use reads it.

    With references B₀ and A₀ the matrix is scaling · (B A − B₀ A₀). It is factored as
    [B − B₀, B₀] [A; A − A₀], in which nothing large cancels, and which is exactly 0 at first.
    """

    is_product = True

    def __init__(self, name: str, B: Weight, A: Weight, layer: Any, adapter: str) -> None:
        super().__init__(name, [B, A])
        self.layer, self.adapter = layer, adapter

    @property
    def scaling(self) -> float:
        return self.layer.scaling[self.adapter]

    @classmethod
    def operands(cls, terms: Sequence[Term], repeated: bool) -> list[Tensor]:
        stacks = super().operands(terms, repeated)
        if terms[0].weights[0].reference is not None:
            for weights in zip(*[term.weights for term in terms], strict=True):
                stacks.append(stack([w.as_rows(w.origin(w.tensor())) for w in weights]))
        return stacks

    def total(self, penalty: Penalty, *stacks: Tensor) -> Tensor:
        return product_values(penalty, *_factors(*stacks), self.scaling).sum()

    def rounding(self) -> None:
        return None

    def fingerprint(self) -> Hashable:
        return super().fingerprint(), self.scaling

    def key(self) -> Hashable:
        return super().key(), self.scaling

    def matrix(self) -> Tensor:
        B, A = _factors(*self.operands([self], False))
        return self.scaling * B @ A.to(B.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.weights[0].shape[:-1], self.weights[1].shape[-1])

    def condensed(self) -> Tensor:
        B, A = _factors(*self.operands([self], False))
        of_A = root(A)
        return (self.scaling * B.to(of_A.dtype) @ of_A.mT).to(B.dtype)


def _factors(B: Tensor, A: Tensor, *references: Tensor) -> tuple[Tensor, Tensor]:
    """Return the update's factors. Where there are references, B and A are the changes."""
    if not references:
        return B, A
    return torch.cat([B, references[0]], -1), torch.cat([A + references[1], A], -2)


class _EarlierRows(NamedTuple):
    """The earlier adapters' rows for a whole batch, with what shows that they are current."""

    rows: Tensor
    fingerprint: list[object]
    #: Holding the memory keeps its addresses, which are in the fingerprint, from being used again.
    sources: list[Tensor]


class Crossed(Term):
    """Σ |a·v|^power between the rows of the first weight and those of the others, held fixed.

    Reading the earlier rows takes most of the time, so they are concatenated once and cached.
    """

    _cached: _EarlierRows | None = None

    @classmethod
    def operands(cls, terms: Sequence[Any], repeated: bool) -> list[Tensor]:
        rows = stack([term.weights[0].rows() for term in terms])
        return [rows, _earlier(terms, rows, repeated)]

    def total(self, penalty: Penalty, *stacks: Tensor) -> Tensor:
        return penalty(stacks[0], other=stacks[1])

    def variables(self) -> Sequence[Weight]:
        return self.weights[:1]

    def key(self) -> Hashable:
        return Crossed, self.weights[0].key(), sum([w.shape[-2] for w in self.weights[1:]])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached": None}


def _frozen(terms: Sequence[Crossed]) -> list[Tensor]:
    """Return the earlier adapters' tensors if all are frozen, plain and whole; otherwise none."""
    if torch.compiler.is_compiling():
        return []
    found: list[Any] = [
        weight.shard is None and weight.module._parameters.get(weight.attribute)
        for term in terms
        for weight in term.weights[1:]
    ]
    plain = all(
        type(p) is nn.Parameter and not (p.requires_grad or p.is_inference()) for p in found
    )
    return found if plain else []


def _earlier(terms: Sequence[Crossed], like: Tensor, repeated: bool) -> Tensor:
    """Return the earlier rows, joined again only if one of them has been written or replaced."""
    sources = _frozen(terms) if is_plain(like) else []
    fingerprint: list[object] = [like.shape, like.device]
    fingerprint += [(p.data_ptr(), p.dtype, p._version) for p in sources]
    cached = terms[0]._cached
    if sources and cached is not None and cached.fingerprint == fingerprint:
        return cached.rows
    # A report takes the terms one at a time, and should not displace a training step's batches.
    keep = sources and repeated
    for term in terms if keep else []:
        term._cached = None
    with torch.no_grad():
        earlier = [[w.rows().to(like.device) for w in term.weights[1:]] for term in terms]
        rows = stack([torch.cat(parts, -2) for parts in earlier])
    if keep:
        terms[0]._cached = _EarlierRows(rows, fingerprint, [p.detach() for p in sources])
    return rows
