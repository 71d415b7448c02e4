"""Classification on a class tree by orthogonal transfer."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d

from torchortho import couplings, solvers
from torchortho._core import checks
from torchortho._core.arrays import missing, on_host
from torchortho._core.tree import lineage, read_tree
from torchortho.estimators import _inputs
from torchortho.estimators._linear import Fold, LinearModel
from torchortho.estimators._settings import check_device, own_penalty
from torchortho.losses._base import Datafit
from torchortho.losses._columns import measure
from torchortho.losses._data import as_tensor
from torchortho.losses._hinge import Hinge
from torchortho.penalties._orthogonality import Orthogonality

# The constant feature, relative to the rows' spread. A larger one would slow the solver on text.
_CONSTANT = 0.25


def _tree_penalty(parents: Any) -> Orthogonality:
    """Couple the tree with strength 1 if that is strictly convex, and otherwise nearly as much."""
    coupling = couplings.tree(parents)
    if coupling.least_eigenvalue(comparison=True) > 0:
        return Orthogonality(coupling)
    # With K = D + A, the matrix D − s·A is positive definite while s·λmax(D^-½ A D^-½) < 1.
    K = coupling.dense().numpy()
    root = np.sqrt(K.diagonal())
    limit = 1 / (np.linalg.eigvalsh(K / np.outer(root, root))[-1] - 1)
    return Orthogonality(couplings.tree(parents, strength=0.9 * limit))


def _read_tree(parents: Any, classes: np.ndarray) -> tuple[list[Any], list[int], np.ndarray]:
    """Return the nodes, each node's parent by row (−1 for the root), and each class's row."""
    if parents is None:
        parents = dict.fromkeys(classes.tolist())
    if not isinstance(parents, Mapping):
        raise TypeError(
            'parents must map each child to its parent, as in {"cat": "animal", "animal": "root"}, '
            f"but got {type(parents).__name__}."
        )
    rows, above = read_tree(parents)
    inner = set(parents.values())
    for label in classes.tolist():
        if label in inner:
            raise ValueError(
                f"y holds {label!r}, which is not a leaf of the tree. Give its examples a leaf of "
                "their own beneath it."
            )
        if label not in rows:
            raise ValueError(f"y holds {label!r}, which is not in the tree; add it to parents.")
    return list(rows), above, np.array([rows[label] for label in classes.tolist()])


def _margins(scores: np.ndarray, above: list[int], leaves: np.ndarray) -> np.ndarray:
    """Return, for each leaf, the least lead of a node on its path over that node's siblings.

    Only nodes on a path to one of ``leaves`` compete. The greedy descent ends at the one leaf whose
    margin is positive.
    """
    paths, families = [list(lineage(above, leaf)) for leaf in leaves.tolist()], defaultdict(set)
    for path in paths:
        for node in path:
            families[above[node]].add(node)
    leads = np.full(scores.shape, np.inf)
    for family in map(list, families.values()):
        if len(family) > 1:
            own = scores[:, family]
            second, best = np.partition(own, -2, axis=1)[:, -2:].T[..., None]
            leads[:, family] = own - np.where(own == best, second, best)
    return np.column_stack([leads[:, path].min(1) for path in paths])


@dataclass(eq=False, repr=False, kw_only=True)
class HierarchicalClassifier(ClassifierMixin, LinearModel):
    """Classification on a class tree by orthogonal transfer (Zhou, Xiao and Wu, 2010).

    It minimises ``losses.HierarchicalHinge`` plus `alpha·penalty(W)`, with a vector for each node.

    The other arguments and attributes are those of ``MultiTaskRegressor``, less ``task_column``
    and ``tasks_``. ``validation_errors_`` holds error rates.

    Args:
        penalty: A penalty on one row per key of ``parents``, in order. The default is
            ``Orthogonality(couplings.tree(parents))``. Where that is not strictly convex, its
            strength is lowered to nine tenths of the convex limit, so that there is always a gap.
        parents: Maps each child to its parent; the one parent that is no key is the root. By
            default every class hangs from the root, which gives Crammer and Singer's machine.
        fit_intercept: Give each node an intercept. The features are then centred, without making
            them dense, and joined by a constant whose weight is penalised like theirs. It is a
            quarter of the root mean square length of the centred rows.
        cv: For ``alpha="auto"``: None holds out a fifth of each class. Otherwise a number of
            folds, a scikit-learn splitter, or a list of (training rows, validation rows).
        class_weight: A dict from leaves to factors on their examples' weights, or ``"balanced"``.

    Attributes:
        classes_: The sorted leaves seen in ``fit``. No other leaf is ever predicted.
        nodes_: The node of each row of ``coef_``, as a list.
        coef_: W, of shape (nodes, d).
        intercept_: Of shape (nodes,).

    >>> parents = {"animal": "root", "stone": "root", "cat": "animal", "dog": "animal"}
    >>> model = HierarchicalClassifier(alpha=0.01, parents=parents)
    >>> model.fit(np.eye(3), ["cat", "dog", "stone"]).predict([[0.1, 0.9, 0.0]]).tolist()
    ['dog']
    """

    parents: Mapping[Any, Any] | None = None
    cv: Any = None
    tol: float = 1e-3
    class_weight: Any = None

    _search_tol, _search_iterations = 1e-2, 100

    def set_params(self, **params: Any) -> Self:
        nested = any(name.startswith("penalty__") for name in params)
        if nested and params.get("penalty", self.penalty) is None:
            raise ValueError(
                "The default penalty is built from the tree in fit, so it has no parameters to "
                "set. Pass one, such as Orthogonality(couplings.tree(parents, strength=0.5))."
            )
        return super().set_params(**params)

    def _negligible(self, count: float) -> float:
        return count**-0.5  # Two standard errors of an error rate, at most.

    def _settled(self, loss: Datafit, fit: solvers.Solution) -> bool:
        # The hinge's minimiser stops moving once the margin is hard, or the penalty hardly counts.
        value = loss.value(fit.weight)
        return fit.objective < 0.5 and not 0.02 * fit.objective < value < 0.98 * fit.objective

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit as ``MultiTaskRegressor`` does, with each example's leaf in ``y``."""
        penalty = None if self.penalty is None else own_penalty(self.penalty)
        device, features = check_device(self.device), _inputs.features(X)
        y = column_or_1d(_inputs.targets(y, features.shape[0], self), warn=True)
        if missing(y).any():
            raise ValueError("y holds NaN or None; drop the rows that have no label.")
        weights = _inputs.sample_weights(sample_weight, len(y))
        weights = _inputs.class_weights(self.class_weight, y, weights, _inputs.classes(y))
        classes = _inputs.classes(y[weights > 0])
        codes = np.searchsorted(classes, y)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {_inputs.listing(classes)}; it needs two.")
        nodes, above, leaves = _read_tree(self.parents, classes)
        penalty = _tree_penalty(above) if penalty is None else penalty
        d = features.shape[1]
        shift = np.zeros(d)
        if checks.flag("fit_intercept", self.fit_intercept):
            columns = measure(as_tensor("X", features), as_tensor("X", weights), None, 1, True)
            mean = on_host(columns.centre + columns.means)[0]
            spread = columns.variances.sum().sqrt().item()
            # The loss subtracts `shift` from each row, which turns this column into the constant.
            both = [features, np.zeros((len(y), 1))]
            features = sparse.hstack(both, "csr") if sparse.issparse(features) else np.hstack(both)
            shift = np.append(mean, -(_CONSTANT * spread or 1.0))

        def loss(rows: np.ndarray) -> Hinge:
            design, labels = as_tensor("X", features[rows]).to(device), leaves[codes[rows]]
            extra = (torch.tensor(part, device=device) for part in (shift, weights[rows]))
            return Hinge(design, labels, above, *extra)

        def error(held: np.ndarray, fit: solvers.Solution) -> float:
            W = on_host(fit.weight)
            margins = _margins(features[held] @ W.T - W @ shift, above, leaves)
            return float(weights[held] @ (margins.argmax(1) != codes[held]))

        def folds() -> Iterator[Fold]:
            splits = self._splits(features, y, codes, weights, groups)
            for train, held in splits[-1:] if self.cv is None else splits:
                if len(train) and len(held):
                    yield Fold(loss(train), functools.partial(error, held), weights[held].sum())

        fit = self._minimise(X, loss(np.flatnonzero(weights)), penalty, folds(), weights)
        W = on_host(fit.weight)
        self.coef_, self.intercept_ = W[:, :d].copy(), W @ -shift
        self.classes_, self.nodes_, self._above, self._leaves = classes, nodes, above, leaves
        return self

    def _decision(self, X: Any) -> np.ndarray:
        scores = _inputs.features(self._table(X)) @ self.coef_.T + self.intercept_
        return _margins(scores, self._above, self._leaves)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return each class's least lead over a sibling along its path: (n, classes), or (n,).

        Only the predicted class has a positive one. With two classes it is that of the second.
        """
        margins = self._decision(X)
        return margins[:, 1] if len(self.classes_) == 2 else margins

    def predict(self, X: Any) -> np.ndarray:
        """Return the leaves reached by descending greedily from the root."""
        best = self._decision(X).argmax(1)
        return self.classes_[best]
