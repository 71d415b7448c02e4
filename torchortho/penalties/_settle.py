"""Several structures on one weight, made to hold together by alternating projections."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from torchortho._core.numerics import NOISE, full_precision, nonzero, widest, working
from torchortho._linalg import Decomposition, exact_method
from torchortho._linalg.anderson import Anderson
from torchortho._linalg.decomposition import spectral_shrink
from torchortho._linalg.rank import numerical_rank
from torchortho._linalg.rows import lengths
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of

#: The rounds allowed for the sets' disagreement to halve: with constraints alone, and with more.
_PATIENCE, _LITTLE_PATIENCE = 300, 30
#: To keep a structure, the rows may move by this share of their length, or by this many times
#: their distance from the structure. A longer move would reach a different solution.
_SHARE, _DETOUR = 0.02, 3.0
#: Where not all of a penalty's zeros can stay, each attempt frees this share of those that remain.
_FREED = (0.03, 0.03, 0.05, 0.05, 0.1, 0.1, 0.2, 0.4)


class _Set(NamedTuple):
    name: str
    project: Callable[[Tensor], Tensor]
    #: The place in a round. A decomposition fills zeros in, so the sets that need one go first.
    order: int
    #: The entries that are zero, in a set of scattered zeros.
    zeros: Tensor | None = None


class Settled(NamedTuple):
    """The new rows, and a phrase such as ``"the zeros of L1Norm()"`` for each structure lost."""

    rows: Tensor
    given_up: list[str]


@torch.no_grad()
def settle(
    W: Tensor, constraints: Sequence[Penalty], kept: Sequence[tuple[Penalty, Tensor]] = ()
) -> Settled:
    """Return rows near W on which every constraint holds, with the penalties' structures.

    Each matrix is settled alone, and one that is not finite stays as it is. Where the structures
    cannot all be kept, zeros come before a rank or orthogonal rows. Constraints that do not meet
    near W raise a ``ValueError``.

    W is rows ``(..., T, d)`` or one vector, and is left as it is. ``constraints`` holds no sums.
    ``kept`` pairs each penalty with the point, of W's shape, that its last prox left.
    """
    sets = [_set_of(constraint) for constraint in sorted(constraints, key=repr)]
    rows, given_up = working(W).clone(), []
    for index in itertools.product(*map(range, W.shape[:-2])):
        if rows[index].isfinite().all():
            with full_precision(W.device):
                found = [x for penalty, point in kept for x in _structures(penalty, point[index])]
                rows[index], lost = _settled(rows[index], sets, found)
            given_up += lost
    return Settled(rows.to(W.dtype), sorted(set(given_up)))


def lacking(W: Tensor, penalty: Penalty, point: Tensor) -> list[str]:
    """Name the structures that a penalty's prox left in ``point``, and that W does not have."""
    found = set()
    for X, P in zip(*(working(x).reshape(-1, *x.shape[-2:]) for x in (W, point)), strict=True):
        noise = NOISE * torch.finfo(W.dtype).eps * _length(X)
        found |= {s.name for s in _structures(penalty, P) if _length(s.project(X) - X) > noise}
    return sorted(found)


def _set_of(constraint: Penalty) -> _Set:
    traits = traits_of(constraint)
    order = 0 if traits.vector_prox or traits.multipliers else 1 if traits.item_axes == 2 else 2
    return _Set(repr(constraint), partial(constraint.prox, step=1.0), order)


def _structures(penalty: Penalty, point: Tensor) -> list[_Set]:
    """Return the sets of matrices that have the rank, zeros or orthogonal rows of ``point``."""
    if not point.isfinite().all():
        return []
    if (spectral := traits_of(penalty).vector_prox) and not spectral(point.shape).centred:
        wide = point if len(point) <= point.shape[1] else point.mT
        sigma = Decomposition(wide, exact_method("auto", wide), vectors=False).sigma
        rank = numerical_rank(sigma, point.shape, point.dtype)
        live = torch.arange(len(sigma), device=sigma.device) < rank
        name = f"the rank of {penalty!r}"
        cut = _Set(name, lambda X: spectral_shrink(X, "auto", live.mul)[0].to(X.dtype), 0)
        return [] if live.all() else [cut]
    if traits_of(penalty).pairs == "products":
        units = torch.nn.functional.normalize(point.to(widest(point.device)), dim=1)
        pairs = (units @ units.mT).abs() <= NOISE * torch.finfo(point.dtype).eps
        name = f"the orthogonal rows of {penalty!r}"
        return [_Set(name, partial(_orthogonal, pairs), 0)] if pairs.any() else []
    # A constraint on the rows' lengths may forbid the zero rows, and allow the other zeros.
    dead = ~point.any(-1, keepdim=True)
    masks = {"zero rows": dead, "zeros": (point == 0) & ~dead}
    return [_zero_at(mask, f"the {n} of {penalty!r}") for n, mask in masks.items() if mask.any()]


def _zero_at(mask: Tensor, name: str) -> _Set:
    scattered = mask if mask.shape[-1] > 1 else None  # A mask of one column marks whole rows.
    return _Set(name, partial(Tensor.masked_fill, mask=mask, value=0), 3, scattered)


def _orthogonal(pairs: Tensor, W: Tensor) -> Tensor:
    """Make these pairs of rows orthogonal, by Newton steps that take each pair by itself."""
    X = W.to(widest(W.device))
    for _ in range(3):
        gram = X @ X.mT
        X = X - (pairs * gram / nonzero(gram.diagonal() + gram.diagonal().unsqueeze(1))) @ X
    return X.to(W.dtype)


def _settled(W: Tensor, constraints: list[_Set], structures: list[_Set]) -> Settled:
    """Try all the structures at once, and failing that, add them one by one."""
    start = _meet(W, constraints, _PATIENCE)
    if start is None:
        raise ValueError(
            f"The constraints {' and '.join(one.name for one in constraints)} have no point in "
            f"common near this weight of shape {tuple(W.shape)}. Loosen one, or leave it out."
        )
    structures = sorted(structures, key=lambda one: (-one.order, one.name))
    distances = [_length(one.project(start) - start) for one in structures]
    reach = max(_SHARE * _length(start), _DETOUR * sum(distances), _length(start - W))

    def keeping(chosen: list[_Set]) -> Tensor | None:
        return _meet(start, constraints + chosen, _LITTLE_PATIENCE, reach)

    if (best := keeping(structures) if structures else start) is not None:
        return Settled(best, [])
    best, chosen, lost = start, list[_Set](), []
    for one, distance in zip(structures, distances, strict=True):
        if len(chosen) + 1 < len(structures) and (X := keeping([*chosen, one])) is not None:
            best, chosen = X, [*chosen, one]
            continue
        near = distance <= _SHARE * _length(start)
        for fewer in _fewer_zeros(start, one, constraints + chosen) if near else ():
            if (X := keeping([*chosen, fewer])) is not None:
                best, chosen, one = X, [*chosen, fewer], fewer
                break
        lost.append(one.name)
    return Settled(best, lost)


def _fewer_zeros(X: Tensor, structure: _Set, others: list[_Set]) -> Iterator[_Set]:
    """Yield ever fewer of a structure's zeros, freeing those that the other sets fill most."""
    if (mask := structure.zeros) is None:
        return
    for share in _FREED:
        for _ in range(10):
            X = reduce(lambda Y, one: one.project(Y), others, X.masked_fill(mask, 0))
        filled = X[mask].abs().sort().values
        mask = mask & (X.abs() <= filled[int((1 - share) * (len(filled) - 1))])
        yield _zero_at(mask, f"some of {structure.name}")


def _meet(W: Tensor, sets: list[_Set], patience: int, reach: float = math.inf) -> Tensor | None:
    """Return a point within ``reach`` of W that is in every set to rounding, if one is found."""
    sets, eps = sorted(sets, key=lambda one: one.order), torch.finfo(W.dtype).eps
    anderson = cache(lambda: Anderson(W, memory=5))
    X = best = W
    least = halved = last = math.inf
    safe, stale = None, 0
    while least > 4 * eps and stale < patience:
        Y, apart = X, 0.0
        for i, one in enumerate(sets):
            before, Y = Y, one.project(Y)
            apart += _length(Y - before) / (_length(Y) or _length(before) or 1.0) if i else 0.0
        if apart < least and _length(Y - W) <= reach:
            best, least = Y, apart
        halved, stale = (least, 0) if least < halved / 2 else (halved, stale + 1)
        if safe is not None and not _length(Y - X) <= last:  # The extrapolation did harm.
            X, safe, anderson().count = safe, None, 0
        elif least > 4 * eps:
            last, X = _length(Y - X), anderson().next(Y, Y - X)
            safe = None if X is Y else Y
    return best if least <= NOISE / 2 * eps else None


def _length(W: Tensor) -> float:
    return lengths(W.flatten()).item()
