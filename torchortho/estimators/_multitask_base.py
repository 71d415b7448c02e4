"""What the multitask estimators share: the two layouts of the data, the folds and the fit."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.utils import Tags, check_consistent_length, column_or_1d

from torchortho import solvers
from torchortho._core import checks
from torchortho._core.arrays import missing, on_host
from torchortho.estimators import _inputs
from torchortho.estimators._linear import Fold, LinearModel
from torchortho.estimators._settings import check_device, own_penalty
from torchortho.losses._data import as_tensor
from torchortho.losses._linear import LinearLoss


def _scores(X: Any, tasks: np.ndarray | None, W: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return x·w_t + b_t for every task, or in one column for each row's own task."""
    if tasks is None:
        return X @ W.T + b
    if not sparse.issparse(X):
        return (np.einsum("ij,ij->i", X, W[tasks]) + b[tasks])[:, None]
    X = X.tocoo()
    products = np.bincount(X.row, X.data * W[tasks[X.row], X.col], X.shape[0])
    return (products + b[tasks])[:, None]


@dataclass(eq=False, repr=False, kw_only=True)
class MultiTask(LinearModel):
    """The two data layouts and the fit. A subclass gives the loss and reads the targets."""

    task_column: int | str | None = None

    _loss_type: ClassVar[type[LinearLoss]]
    #: A target's validation error, as a multiple of its loss.
    _error_unit = 1.0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.task_column is None
        return tags

    def _encode(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the targets as a float matrix, and any classes, in a row for each column of y."""
        raise NotImplementedError

    def _keep(self, classes: Any) -> None:
        """Record what ``_encode`` found, once the fit has succeeded."""

    def _link(self, mean: float) -> float:
        """Return the constant score that best fits targets with this mean."""
        raise NotImplementedError

    def _patterns(self, Y: np.ndarray) -> np.ndarray:
        """Return what the folds should share out evenly, besides the tasks."""
        return np.isnan(Y)

    def _folds(
        self,
        X: Any,
        y: np.ndarray,
        Y: np.ndarray,
        tasks: np.ndarray | None,
        loss: Callable[..., LinearLoss],
    ) -> Iterator[Fold]:
        keys = self._patterns(Y) if tasks is None else np.column_stack([tasks, self._patterns(Y)])
        strata = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        owners = np.indices(Y.shape)[1] if tasks is None else tasks[:, None]
        for train, held in self._splits(X, y, strata):
            # A task that has no target to train on is not validated either.
            scored = np.isin(owners[held], owners[train][~np.isnan(Y[train])]) & ~np.isnan(Y[held])
            if scored.any():
                held_loss = loss(held, np.where(scored, Y[held], np.nan))
                error = functools.partial(self._error, held_loss, len(held))
                yield Fold(loss(train, Y[train]), error, int(scored.sum()))

    def _error(self, held: LinearLoss, rows: int, fit: solvers.Solution) -> float:
        return self._error_unit * rows * held(fit.weight, fit.intercept).item()

    def fit(self, X: Any, y: Any) -> Self:
        """Fit every task's weights.

        Args:
            X: (n, d), dense, sparse or a DataFrame; (n, d + 1) with a ``task_column``.
            y: (n, T) or (n,), with NaN for a missing target; (n,) with a ``task_column``.
        """
        penalty, device = own_penalty(self.penalty), check_device(self.device)
        place = tasks = None
        if self.task_column is None:
            features = _inputs.features(X, " If it holds task ids, name it as task_column.")
        else:
            X = _inputs.table(X)
            place = _inputs.position(X, self.task_column)
            features, ids = _inputs.split_tasks(X, place)
            names, tasks = _inputs.distinct("The task column", ids.distinct), ids.codes
        targets = self._targets(y, features.shape[0], long=tasks is not None)
        if missing(targets).all():
            raise ValueError("Every target in y is NaN, so there is nothing to fit.")
        Y, classes = self._encode(targets)
        against_rest = Y.size > targets.size
        flat = targets.ndim == 1 or against_rest
        columns = None if flat else getattr(y, "columns", None)
        if against_rest:
            names = classes[0]
        elif tasks is None:
            names = np.arange(Y.shape[1]) if columns is None else np.array(columns)
        intercept = checks.flag("fit_intercept", self.fit_intercept)

        def loss(rows: np.ndarray | slice, Y: np.ndarray) -> LinearLoss:
            design = as_tensor("X", features[rows]).to(device)
            ids = None if tasks is None else tasks[rows]
            return self._loss_type(design, Y, tasks=ids, n_tasks=len(names), intercept=intercept)

        folds = self._folds(features, targets, Y, tasks, loss)
        fit = self._minimise(X, loss(slice(None), Y), penalty, folds)
        self.coef_ = on_host(fit.weight)
        self.intercept_ = np.zeros(len(names)) if fit.intercept is None else on_host(fit.intercept)
        present = ~np.isnan(Y)
        unseen = ~present.any(0) if tasks is None else np.bincount(tasks, present[:, 0]) == 0
        if intercept and unseen.any():
            centre = np.asarray(features.mean(0)).ravel()
            self.intercept_[unseen] = self._link(np.nanmean(Y)) - self.coef_[unseen] @ centre
        self.tasks_, self._place, self._named = names, place, columns is not None
        self._flat = flat
        self._keep(classes)
        return self

    def _targets(self, y: Any, rows: int, *, long: bool) -> np.ndarray:
        targets = _inputs.targets(y, rows, self)
        if not long or targets.ndim == 1:
            return targets
        if targets.shape[1] != 1:
            raise ValueError(
                f"With task_column, y has one target per row, but it has {targets.shape[1]} "
                "columns. Leave out task_column for one column of y per task."
            )
        return targets[:, 0]

    def _decision(self, X: Any) -> np.ndarray:
        """Return the scores, without their second axis if y had none and one task scores a row."""
        X = self._table(X)
        if self._place is None:
            features, tasks = _inputs.features(X), None
        else:
            features, ids = _inputs.split_tasks(X, self._place)
            tasks = _inputs.task_rows(ids, self.tasks_)
        scores = _scores(features, tasks, self.coef_, self.intercept_)
        return scores[:, 0] if self._flat and scores.shape[1] == 1 else scores

    def _compare(
        self, predicted: np.ndarray, y: Any, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the predictions, the targets and their weights as matrices of one shape."""
        n = len(predicted)
        predicted, actual = predicted.reshape(n, -1), _inputs.targets(y, n, self).reshape(n, -1)
        if actual.shape != predicted.shape:
            raise ValueError(f"y has {actual.shape[1]} columns, but fit saw {predicted.shape[1]}.")
        if self._named and list(getattr(y, "columns", self.tasks_)) != list(self.tasks_):
            raise ValueError(
                f"y has the columns {_inputs.listing(y.columns)}, but fit saw "
                f"{_inputs.listing(self.tasks_)}; pass the same tasks in the same order."
            )
        weights = np.ones(n) if sample_weight is None else column_or_1d(sample_weight, dtype=float)
        check_consistent_length(actual, weights)
        weights = weights[:, None] * ~missing(actual)
        if not weights.any():
            raise ValueError(
                "Every target in y is NaN or has no weight; there is nothing to score."
            )
        return predicted, actual, weights
