"""The sizes of a design's columns, measured so that no offset hides a column's spread."""

from typing import NamedTuple

import torch
from torch import Tensor

_EPS = torch.finfo(torch.float64).eps
#: A column is *far* if its spread is below this share of its size, and *flat* below the second.
_FAR, _FLAT = 1e-2, 1e-12


class Columns(NamedTuple):
    """A design as ``X + centre``, where ``centre`` and ``means`` have a row for each task."""

    X: Tensor
    centre: Tensor
    means: Tensor
    #: Each column's variance within the tasks, and its mean square.
    variances: Tensor
    squares: Tensor
    #: The largest spread that rounding hides from the solvers, in the units of X.
    blur: float


def measure(X: Tensor, weights: Tensor, tasks: Tensor | None, T: int, movable: bool) -> Columns:
    """Return the weighted moments of X, after moving its far columns to 0 if it is ``movable``.

    X is movable if an intercept can take up the shift. The subtraction is exact, and a column that
    is constant up to rounding becomes 0. The given tensor is left as it is.
    """
    groups = torch.zeros_like(weights, dtype=torch.long) if tasks is None else tasks
    totals = weights.new_zeros(T, 1).index_add_(0, groups, weights[:, None])
    shares, pooled = weights / totals.clamp_min(1e-300)[groups, 0], totals[:, 0] / totals.sum()

    def mean(A: Tensor) -> Tensor:
        sums = shares.new_zeros(T, A.shape[1])
        if A.is_sparse:
            rows, columns = A.indices()
            return sums.index_put_((groups[rows], columns), shares[rows] * A.values(), True)
        return shares[None] @ A if T == 1 else sums.index_add_(0, groups, shares[:, None] * A)

    means, squares = mean(X), pooled @ mean(X.square())
    variances = (squares - pooled @ means.square()).clamp_min_(0)
    far, centre = variances < _FAR**2 * squares, torch.zeros_like(means)
    if X.is_sparse:  # Shifting a column that has zeros would make it dense.
        far &= X.indices()[1].bincount(minlength=len(far)) == len(X)
    if not far.any():
        return Columns(X, centre, means, variances, squares, 0.0)

    level = means[:, far]
    block = X.values()[far[X.indices()[1]]].view(len(X), -1) if X.is_sparse else X[:, far]
    block = block - level[groups]
    spreads = mean((block - mean(block)[groups]).square()).sqrt()
    hidden = spreads < (2 * _EPS if movable else _FLAT) * level.abs()
    if movable:
        block.masked_fill_(hidden[groups], 0.0)
        X, centre[:, far], means[:, far] = X.clone(), level, mean(block)
        if X.is_sparse:
            X.values()[far[X.indices()[1]]] = block.flatten()
        else:
            X[:, far] = block
        squares[far] = pooled @ mean(block.square())
    else:  # One flat column acts as an intercept, but rounding hides how two of them differ.
        hidden &= hidden.sum(1, keepdim=True) > 1
    variances[far] = pooled @ (spreads * ~hidden).square()
    return Columns(X, centre, means, variances, squares, (spreads * hidden).max().item())
