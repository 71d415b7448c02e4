"""Non-convex penalties that are zero on k-sparse vectors, or on matrices of rank k."""

from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.numerics import NOISE, accumulator
from torchortho._linalg.decomposition import of_singular_values
from torchortho.penalties._base import Penalty, WarmStart, reduce
from torchortho.penalties._box import shrink_box
from torchortho.penalties._builtin import Builtin, on_unit_scale
from torchortho.penalties._spectral import NamedSpectral, check_method
from torchortho.penalties._traits import Traits


def _values(w: Tensor, k: int) -> Tensor:
    """Return Σ |wᵢ|·(τ − |wᵢ|)₊/2. It is piecewise quadratic, so autograd is enough."""
    z = w.abs().to(accumulator(w.dtype))
    if k >= z.shape[-1]:
        return (0 * z).sum(-1)
    top, index = z.topk(k)
    rest = z.scatter(-1, index, 0.0)
    beyond = rest.sum(-1, keepdim=True)
    # τ is the least, over r < k, of the sum of all but the r largest over k − r.
    places = torch.arange(1, k + 1, device=z.device)
    levels = (beyond + top.flip(-1).cumsum(-1)) / places
    best = levels.argmin(-1, keepdim=True)
    tau, small = levels.gather(-1, best), top.flip(-1) * (places <= best + 1)
    value = ((small * (tau - small)).sum(-1) + (rest * (tau - rest)).sum(-1)) / 2
    return value * (beyond[..., 0] != 0)


def _prox(z: Tensor, step: Tensor, k: int) -> Tensor:
    """Below a step of 1, ½‖·‖²_(k)'s prox at z/(1 − step); from there, the k largest entries."""
    rest = (1 - step).where(step < 1, 1.0)
    shrunk = shrink_box(z, step / rest, "squared", 0, 1, k) / rest.unsqueeze(-1)
    largest = torch.zeros_like(z).scatter(-1, z.abs().topk(min(k, z.shape[-1])).indices, 1.0)
    return torch.where(step.unsqueeze(-1) < 1, shrunk, z * largest)


def _low_ranks(W: Tensor, k: int, method: str) -> Tensor:
    noise = NOISE * torch.finfo(accumulator(W.dtype)).eps
    return of_singular_values(lambda s: _values(s * (s > noise * s[..., :1]), k), W, method)


def k_sparse(w: Tensor, k: int, *, reduction: str = "sum") -> Tensor:
    """Return ``KSparse(k, ...)(w)`` for vectors ``(..., d)``."""
    return reduce(_values(checks.penalised("w", w, 1), checks.integer("k", k)), reduction)


def low_rank(W: Tensor, k: int, *, method: str = "auto", reduction: str = "sum") -> Tensor:
    """Return ``LowRank(k, ...)(W)`` for matrices ``(..., T, d)``."""
    W, k = checks.penalised("W", W, 2), checks.integer("k", k)
    return reduce(_low_ranks(W, k, check_method(method)), reduction)


class KSparse(Builtin):
    """A penalty on vectors ``(..., d)`` that is 0 exactly on those with at most k non-zeros.

    It is ``½(‖w‖²_(k) − ‖w‖²)`` for the k-support norm ``‖·‖_(k)``. The gradient is
    ``sign(w)·(τ − |w|)₊`` for that norm's threshold τ, so the large entries are not shrunk. It is
    not convex, but ``prox`` is the global minimum: from a step of 1 on, it keeps the k largest
    entries. ``k`` is a positive integer.

    >>> KSparse(2)(torch.tensor([10.0, 1.0, 1.0]))
    tensor(1.)
    >>> KSparse(2).prox(torch.tensor([3.0, -2.0, 0.5]), 0.5)
    tensor([ 3., -2.,  0.])
    """

    _item_axes = 1

    def __init__(self, k: int, *, reduction: str = "sum") -> None:
        super().__init__(k=k, reduction=reduction)

    def _derive(self, **settings: Any) -> None:
        checks.integer("k", settings["k"])

    def _traits(self) -> Traits:
        return super()._traits()._replace(critical_step=lambda T: 1.0)

    def _values(self, W: Tensor) -> Tensor:
        return _values(W, int(self.k))

    def prox(self, W: Tensor, step: float | Tensor, *, state: WarmStart | None = None) -> Tensor:
        def shrink(W: Tensor, step: Tensor) -> Tensor:
            return on_unit_scale(W, step, 0, lambda z, t: _prox(z, t, int(self.k)))

        return self._operate(self._checked("W", W), "step", step, shrink)


class LowRank(NamedSpectral):
    """A penalty on matrices ``(..., T, d)`` that is 0 exactly on those of rank at most k.

    It is ``KSparse`` of the singular values, of which those below 32·eps·σ₁ count as 0. Unlike the
    trace norm it leaves the k leading directions unshrunk, and with enough alpha the rank is k. It
    is not convex, and its only operator is ``prox``.

    ``k`` is a positive integer. ``method`` is as for ``Spectral``, but must be an exact method.

    >>> LowRank(1)(torch.tensor([[3.0, 0.0], [0.0, 0.5]]))
    tensor(1.5000)
    """

    _base_class = KSparse
    # These raise errors that name this class, where the inherited ones would name ``KSparse``.
    norm, dual, lmo, project = Penalty.norm, Penalty.dual, Penalty.lmo, Penalty.project

    def __init__(self, k: int, *, method: str = "auto", reduction: str = "sum") -> None:
        Builtin.__init__(self, k=k, method=method, reduction=reduction)

    def _values(self, W: Tensor) -> Tensor:
        return _low_ranks(W, int(self.k), self.method)
