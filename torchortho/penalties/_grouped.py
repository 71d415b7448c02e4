"""Vector penalties lifted to the lengths of a matrix's rows."""

from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.numerics import peak, widest
from torchortho._linalg.rows import lengths, rescaled
from torchortho.penalties._base import Penalty, reduce
from torchortho.penalties._k_support import L1Norm
from torchortho.penalties._lifted import Lifted, base_values, check_base, each
from torchortho.penalties._norm import Goal, as_penalty
from torchortho.penalties._traits import Traits, traits_of


def grouped(W: Tensor, base: Penalty, *, reduction: str = "sum") -> Tensor:
    """Return ``Grouped(base, ...)(W)`` for rows ``(..., T, d)``."""
    check_base(base)
    return reduce(base_values(base, lengths(checks.penalised("W", W, 2))), reduction)


def group_lasso(W: Tensor, *, squared: bool = False, reduction: str = "sum") -> Tensor:
    """Return ``GroupLasso(...)(W)`` for rows ``(..., T, d)``."""
    return as_penalty(lengths(checks.penalised("W", W, 2)).sum(-1), squared, reduction)


class Grouped(Lifted):
    """A penalty on vectors, applied to the rows' lengths of ``(..., T, d)``: it removes whole rows.

    It has each operator that ``base`` has, and those only rescale the rows. ``base`` is any penalty
    on vectors that grows with its entries' magnitudes: ``KSupportNorm(k)`` for about k live rows,
    and ``KSparse(k)`` or ``constraints.Sparse(k)`` for at most k.

    >>> from torchortho import KSparse
    >>> Grouped(KSparse(1)).prox(torch.tensor([[3.0, 4.0], [1.0, 1.0]]), 1.0)
    tensor([[3., 4.],
            [0., 0.]])
    """

    def __init__(self, base: Penalty, *, reduction: str = "sum") -> None:
        super().__init__(base=base, reduction=reduction)

    def _derive(self, **settings: Any) -> Any:
        check_base(settings["base"])

    def _traits(self) -> Traits:
        base, stated = traits_of(self.base), super()._traits()
        if (distance := base.distance) is None:
            return stated
        soft = base.soft_penalty and f"Grouped({base.soft_penalty})"
        return stated._replace(
            is_constraint=True, soft_penalty=soft, distance=lambda W: distance(lengths(W))
        )

    def _values(self, W: Tensor) -> Tensor:
        return base_values(self.base, lengths(W))

    def _norm(self, W: Tensor) -> Tensor:
        return each(self.base, "norm", lengths(W))

    def _dual(self, G: Tensor) -> Tensor:
        return each(self.base, "dual", lengths(G))

    def _atom(self, G: Tensor) -> Tensor:
        old = lengths(G)
        return rescaled(G, old, -each(self.base, "lmo", old))

    def _shrink(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        old = lengths(W).to(widest(W.device))
        # A zero row counts as a very short one, so that its derivative is the limit of new/old.
        old = old + (old == 0) * (torch.finfo(old.dtype).eps ** 2 * peak(old, 1))
        return rescaled(W, old, self._shrink_values(old, amount, goal))


class GroupLasso(Grouped):
    """The sum of the rows' lengths of ``(..., T, d)``, also called the ℓ₂,₁ norm.

    ``squared`` gives half the square of the norm.

    >>> GroupLasso()(torch.tensor([[3.0, 4.0], [0.0, 1.0]]))
    tensor(6.)
    """

    def __init__(self, *, squared: bool = False, reduction: str = "sum") -> None:
        Lifted.__init__(self, squared=squared, reduction=reduction)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        return {"base": L1Norm(**settings)}
