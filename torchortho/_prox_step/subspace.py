"""The prox of a spectral penalty from a basis that follows the leading singular vectors.

For an input Z of shape T × d with T ≤ d, and a basis of r rows from the last step:

1. Q is an orthonormal basis for the columns of Z·basisᵀ;
2. B = Qᵀ Z becomes the next basis, and the lengths s of its rows stand for the singular values;
3. the result is Q diag(f(s)/s) B, where f is what the penalty's prox does to singular values.

That is one step of subspace iteration, and costs three products of T·d·r. Once Z stops changing, Q
holds singular vectors and the result is the exact prox. The rank is exactly low in any case.

What lies outside the basis is the *tail*. Every prox here multiplies the small singular values by
one factor c: 0 for a low rank, 1 for a bound, and something between for the box norm. So c times
the tail joins the result. A row whose own factor is not c is *live*. The basis has spare rows
beyond the live ones, in which new directions can appear. When those run out, or the basis no
longer fits Z, one exact decomposition renews it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from torchortho._core.lockstep import Task
from torchortho._core.numerics import NOISE, certainly_on_cpu, irregular, nonzero, select
from torchortho._core.products import product
from torchortho._linalg import Decomposition, exact_method
from torchortho.penalties._base import WarmStart
from torchortho.penalties._traits import VectorProx

#: The fewest spare rows. A penalty keeps an eighth of its live rows spare, if that is more.
_SPARE = 8
#: The basis fits Z if it holds at least this share of the energy that one more iteration finds.
_FIT = 0.9
#: Noise of this relative size goes into the spare rows, so that no direction is out of their reach.
_STIR = 1e-3
#: Between steps, the largest singular value may exceed a bound by this factor.
_TOLERANCE = 1.008


class _Shrunk(NamedTuple):
    """What the prox makes of a batch's leading values."""

    #: For each value, its factor less the tail's. That is 0 unless its row is live.
    excess: Tensor
    tail: Tensor
    #: The factor for the mean row, if the penalty centres the rows.
    mean: Tensor

    def live(self) -> Tensor:
        return self.excess.abs() > 1e-5 * self.tail


def tracked_prox(
    prox: VectorProx, rows: Tensor, step: Tensor, usable: Tensor, warm: WarmStart
) -> Task[Tensor]:
    """Return the prox of ``rows``, with a step for each item. ``warm["basis"]`` is renewed.

    Items that are not ``usable`` keep their basis, and what is returned for them means nothing.
    """
    Z = rows.reshape(-1, *rows.shape[-2:])
    mean = Z.mean(1, keepdim=True) if prox.centred else None
    Z = Z if mean is None else Z - mean
    mean_length = None if mean is None else vector_norm(mean, dim=2) * Z.shape[1] ** 0.5
    is_tall = Z.shape[1] > Z.shape[2]
    Z = Z.mT if is_tall else Z
    tracker = _Tracker(prox, Z, step.reshape(-1), usable.reshape(-1, 1), mean_length)

    basis = warm.get("basis")
    if basis is not None and basis.shape[:-2] == rows.shape[:-2] and basis.shape[-1] == Z.shape[2]:
        basis = basis.reshape(len(Z), *basis.shape[-2:]).to(Z.dtype)
    else:
        basis = None
    result, basis, shrunk = yield from tracker.solve(basis)
    warm["basis"] = basis.reshape(rows.shape[:-2] + basis.shape[1:])
    result = result.mT if is_tall else result
    if mean is not None:
        result.addcmul_(mean, shrunk.mean.unsqueeze(2))
    return result.reshape(rows.shape)


class _Tracker(NamedTuple):
    """One prox of a batch of wide matrices."""

    prox: VectorProx
    Z: Tensor
    step: Tensor
    usable: Tensor
    mean_length: Tensor | None

    def solve(self, basis: Tensor | None) -> Task[tuple[Tensor, Tensor, _Shrunk]]:
        """Return the result, the next basis, and the factors that gave the result."""
        # A bound that does not hold yet gets a second iteration, before the decomposition.
        for _ in range(0 if basis is None else 1 if self.prox.bound is None else 2):
            assert basis is not None
            Y = torch.bmm(basis, self.Z.mT)
            held = vector_norm(Y, dim=2) / nonzero(vector_norm(basis, dim=2))
            Qt, failed = _orthonormal(Y)
            found = yield from self._in_basis(Qt, basis, held, failed)
            if found is None:
                break
            if self.prox.bound is None or not (yield self._exceeds_bound(found[0]))[0]:
                return found
            basis = found[1]
        left = Decomposition(self.Z, exact_method("auto", self.Z), shrinking=True).left
        found = yield from self._in_basis(left.mT.to(self.Z.dtype))
        assert found is not None
        return found

    def _in_basis(
        self,
        Qt: Tensor,
        old: Tensor | None = None,
        held: Tensor | None = None,
        failed: Tensor | bool = False,
    ) -> Task[tuple[Tensor, Tensor, _Shrunk] | None]:
        """Shrink the rows of Qᵀ Z. Return None if Q came from an ``old`` basis that will not do.

        ``held`` is the length of Z along each row of that basis.
        """
        B = torch.bmm(Qt, self.Z)
        lengths = vector_norm(B, dim=2)
        shrunk = self._shrink(lengths)
        energies = (lengths * (shrunk.excess + shrunk.tail)).square()
        fits = 1.0 if held is None else (held / nonzero(lengths)).clamp_max_(1).square_()
        unfit = (energies * (fits - _FIT)).sum(1, keepdim=True) < 0
        facts = [unfit | failed, shrunk.live().sum(1, keepdim=True), shrunk.tail != 0]
        is_unfit, live, has_tail = yield (torch.cat(facts, 1) * self.usable).amax(0)
        size, side = B.shape[1], self.Z.shape[1]
        if is_unfit or (self.prox.rank is None and size - 2 < live and size < side):
            return None
        result = self._compose(Qt, B, lengths, shrunk, bool(has_tail))

        wanted = self.prox.rank + _SPARE if self.prox.rank else int(live + max(_SPARE, live / 8))
        wanted = min(side, -(-wanted // 8) * 8)  # Tensor cores want multiples of 8.
        # Inside a norm's ball no row is live, and a smaller basis would overestimate the norm.
        is_inside = has_tail and not live and self.prox.bound is None
        keeps = is_inside or (old is not None and wanted <= size <= wanted + _SPARE)
        basis = self._next_basis(B, old, lengths, shrunk.live(), size if keeps else wanted)
        return result, basis, shrunk

    def _shrink(self, lengths: Tensor) -> _Shrunk:
        """Apply the vector prox to these values, followed by equal ones that stand for the tail."""
        count, side = lengths.shape[1], self.Z.shape[1]
        # A value of 0 would have no factor. A user's prox may refuse NaN.
        floor = torch.finfo(lengths.dtype).eps * lengths.amax(1, keepdim=True)
        values = lengths.maximum(floor).nan_to_num_(0.0, 0.0)
        if self.prox.rank is None and count < side:
            rest = vector_norm(self.Z, dim=(1, 2)).square_() - values.square().sum(1)
            typical = (rest.unsqueeze(1) / (side - count)).sqrt_().fmax(floor).nan_to_num_(0.0, 0.0)
            typical = typical.minimum(values.amin(1, keepdim=True))
            values = torch.cat([values, typical.expand(-1, side - count)], 1)
        smallest = values.argmin(1, keepdim=True)
        if self.mean_length is not None:
            values = torch.cat([values, self.mean_length.nan_to_num(0.0, 0.0)], 1)
        factors = self.prox.shrink(values, self.step.nan_to_num(0.0)) / nonzero(values)
        factors = factors.to(values.dtype)
        tail = factors.gather(1, smallest) * (self.prox.rank is None)
        return _Shrunk(factors[:, :count] - tail, tail, factors[:, -1:])

    def _compose(
        self, Qt: Tensor, B: Tensor, lengths: Tensor, shrunk: _Shrunk, has_tail: bool
    ) -> Tensor:
        if self.prox.bound is None:
            left = Qt * shrunk.excess.unsqueeze(2)
        else:
            left = torch.bmm(_clipping(B, lengths, shrunk, self.prox.bound), Qt)
        # The result has Z's order of strides, so that the passes over it that follow are quick.
        result = torch.bmm(left.mT, B) if self.Z.stride(2) == 1 else torch.bmm(B.mT, left).mT
        return result.addcmul_(self.Z, shrunk.tail.unsqueeze(2)) if has_tail else result

    def _next_basis(
        self, B: Tensor, old: Tensor | None, lengths: Tensor, live: Tensor, size: int
    ) -> Tensor:
        """Return ``size`` rows: those of B as unit vectors, longest first, and then new ones."""
        lengths, order = lengths.sort(descending=True, stable=True)
        starts = torch.arange(0, order.numel(), B.shape[1], device=B.device).unsqueeze(1)
        B = B.flatten(0, 1).index_select(0, (starts + order).flatten()).view_as(B)
        B = B.div_(nonzero(lengths).unsqueeze(2))
        stirred = ~(live.gather(1, order) & (lengths > 0))
        if old is None:  # Even an item that is not usable needs a basis in which no row is zero.
            B.nan_to_num_(0.0, 0.0, 0.0)
        else:
            B, stirred = select(self.usable.unsqueeze(2), B, old), stirred & self.usable
        if more := size - B.shape[1]:
            B, stirred = pad(B, (0, 0, 0, more)), pad(stirred, (0, more), value=True)
        # Overlapping windows of one vector are independent rows, which take no memory.
        noise = irregular(sum(B.shape[1:]) - 1, B).unfold(0, B.shape[2], 1)
        return B.addcmul_(noise, stirred.unsqueeze(2), value=_STIR / B.shape[2] ** 0.5)

    def _exceeds_bound(self, W: Tensor) -> Tensor:
        """Say whether any item has σ₁ > b, as b²·I − W Wᵀ then has no Cholesky factor."""
        assert self.prox.bound is not None
        room = product(W, W.mT, -1.0)
        room.diagonal(dim1=1, dim2=2).add_((_TOLERANCE * self.prox.bound) ** 2)
        return ((torch.linalg.cholesky_ex(room).info > 0) & self.usable[:, 0]).any(0, keepdim=True)


def _orthonormal(Y: Tensor) -> tuple[Tensor, Tensor]:
    """Return orthonormal rows by two rounds of Cholesky QR, and whether that failed for an item.

    The cosines are first shrunk by more than their rounding error, so that the factor exists even
    for dependent rows. Those come out short, and orthogonal rows are not affected.
    """
    damping = 1 - NOISE * torch.finfo(Y.dtype).eps * Y.shape[1] ** 0.5
    for _ in range(2):
        Y = Y / nonzero(vector_norm(Y, dim=2, keepdim=True))
        cosines = product(Y, Y.mT, damping)
        cosines.diagonal(dim1=1, dim2=2).fill_(1)
        factor, info = torch.linalg.cholesky_ex(cosines)
        Y = torch.linalg.solve_triangular(factor, Y, upper=False)
        if certainly_on_cpu(factor.diagonal(dim1=1, dim2=2) > 0.9):
            break  # The rows were nearly orthogonal, so one round has lost no digits.
    return Y, info.unsqueeze(1) > 0


def _clipping(B: Tensor, lengths: Tensor, shrunk: _Shrunk, bound: float) -> Tensor:
    """Return the matrix that takes the place of diag(excess) when values are clipped at a bound.

    Many values then lie close together, so B's rows become orthogonal only slowly, and scaling each
    row would leave σ₁ above the bound. The exact matrix is a function of B Bᵀ, and this is its
    expansion to first order in the entries off the diagonal.
    """
    s, g, clipped = lengths.unsqueeze(2), shrunk.excess.unsqueeze(2), (lengths > bound).unsqueeze(2)
    slopes = torch.where(clipped & clipped.mT, -bound / (s * s.mT), (g - g.mT) / (s - s.mT))
    matrix = torch.bmm(B, B.mT).mul_(slopes.div_(s + s.mT).nan_to_num_(0.0, 0.0, 0.0))
    matrix.diagonal(dim1=1, dim2=2).copy_(shrunk.excess)
    return matrix
