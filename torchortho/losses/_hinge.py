"""The hierarchical hinge loss of Zhou, Xiao and Wu."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.numerics import dot, fixed_noise
from torchortho._core.tree import Parents, lineage, read_tree
from torchortho.losses._base import Datafit, Loss
from torchortho.losses._columns import measure
from torchortho.losses._data import Matrix, design_matrix, result_dtype


def _contests(above: list[int]) -> list[list[tuple[int, int]]]:
    """List, for each node, the rows (v, u) with v on its path and u a sibling of v."""
    children = defaultdict(list)
    for row, parent in enumerate(above):
        children[parent].append(row)
    return [
        [(v, u) for v in lineage(above, row) for u in children[above[v]] if u != v]
        for row in range(len(above))
    ]


class Hinge(Datafit):
    """The hinge of weighted examples, on the rows of X less ``shift``. A sparse X stays sparse."""

    smooth, piecewise = False, True

    def __init__(
        self, X: Any, y: Any, parents: Parents, shift: Tensor | None, weights: Tensor | None
    ) -> None:
        rows, self._above = read_tree(parents)
        X, labels = design_matrix(X), checks.listed("y", y)
        if len(labels) != len(X) or not labels:
            raise ValueError(f"y has {len(labels)} labels and X has {len(X)} rows; give one each.")
        for label in labels:
            if isinstance(label, list) or label not in rows:
                raise ValueError(f"y holds {label!r}, which is not a node with a parent.")
        self.shape, self.dtype, self.device = (len(rows), X.shape[1]), result_dtype(X), X.device
        X = X.double()
        weights = torch.ones(len(X), dtype=X.dtype, device=X.device) if weights is None else weights
        columns, self._shift = measure(X, weights, None, 1, shift is not None), shift
        #: Each example's share of the loss, as a column.
        self.weights = (weights / weights.sum())[:, None]
        self.scales, self.blur = columns.squares.sqrt(), columns.blur
        if shift is not None:
            shift = shift - columns.centre[0]
            self.scales = (columns.variances + (columns.means[0] - shift).square()).sqrt()
        self._matrix = Matrix(columns.X, shift)
        self._labels = [rows[label] for label in labels]
        contests = _contests(self._above)
        width = max(1, *map(len, contests))
        # A node against itself pads the table. Its threshold of 0 makes it the hinge's floor.
        padded = [pairs + [(0, 0)] * (width - len(pairs)) for pairs in contests]
        table = torch.tensor(padded, device=X.device)[self._labels]
        self._winners, self._rivals = table[..., 0].contiguous(), table[..., 1].contiguous()
        self.thresholds = (self._winners != self._rivals).double()

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:  # type: ignore[override]
        X = self._matrix.rows
        X = X.to_sparse_coo() if X.is_sparse_csr else X
        return {"X": X, "y": self._labels, "parents": self._above}

    def margins(self, W: Tensor) -> Tensor:
        scores = self._matrix.predict(W)
        return scores.gather(1, self._winners) - scores.gather(1, self._rivals)

    def slope(self, shares: Tensor) -> Tensor:
        """Return the gradient of the mean of Σ shares·(threshold − margin)."""
        scores = shares.new_zeros(len(shares), self.shape[0])
        scores.scatter_add_(1, self._rivals, shares).scatter_add_(1, self._winners, -shares)
        return self._matrix.adjoint(scores.mul_(self.weights))

    @functools.cached_property
    def gain(self) -> float:
        return self.gain_in(1.0)

    def gain_in(self, metric: Tensor | float) -> float:
        """Return 1.1 times the norm of W ↦ slope(margins(W))/metric, by power iteration."""
        W, gain, root = fixed_noise(self.shape, self.weights), 0.0, metric**0.5
        for count in range(200):
            W = self.slope(self.margins(W / W.norm() / root)) / root
            before, gain = gain, W.norm().item()
            if gain == 0 or (count >= 10 and gain <= 1.001 * before):
                break
        return 1.1 * gain or 1.0

    def __call__(self, W: Tensor) -> Tensor:
        return (self.thresholds - self.margins(W)).amax(1).relu() @ self.weights[:, 0]

    def as_returned(self, W: Tensor) -> tuple[float, Tensor | None, float]:
        # The caller rounds the intercepts, −W·shift, and each margin has the error of two.
        offset = 0.0 if self._shift is None else (W.abs() @ self._shift.abs()).max().item()
        return self(W).item(), None, 2 * torch.finfo(W.dtype).eps * offset

    def value_and_gradient(self, W: Tensor) -> tuple[float, Tensor]:
        violations = self.thresholds - self.margins(W)
        worst = violations.amax(1, keepdim=True).relu_()
        # Tied contests share the example, so that the order of the nodes does not matter.
        shares = ((violations == worst) & (worst > 0)).double()
        shares /= shares.sum(1, keepdim=True).clamp_min_(1)
        return dot(worst, self.weights), self.slope(shares)


class HierarchicalHinge(Loss):
    """The mean over examples of the largest hinge ``max(0, 1 − w_v·x + w_u·x)`` on a class tree.

    v ranges over the path from the root to the example's label, and u over the siblings of v. This
    is the loss of orthogonal transfer (Zhou, Xiao and Wu, 2010). On a tree of depth one it is the
    multiclass hinge of Crammer and Singer. For an intercept, append a constant column to X.

    Args:
        X: (n, d), dense or sparse, as a tensor or a NumPy or SciPy array.
        y: Each example's node, usually a leaf.
        parents: The tree, as ``couplings.tree`` takes it: a mapping from child to parent, or each
            row's parent by index. W has one row per key, in order.

    >>> tree = {"animal": "root", "stone": "root", "cat": "animal", "dog": "animal"}
    >>> loss = HierarchicalHinge(torch.eye(2), ["cat", "stone"], tree)
    >>> loss.shape, loss(torch.zeros(4, 2))
    ((4, 2), tensor(1.))
    """

    def __init__(self, X: Any, y: Any, parents: Parents) -> None:
        self._adopt(Hinge(X, y, parents, shift=None, weights=None))
