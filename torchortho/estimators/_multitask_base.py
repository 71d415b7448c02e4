"""What the multitask estimators share: the two layouts of the data, the folds and the fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import Tags, check_consistent_length, column_or_1d

from torchortho import losses, solvers
from torchortho._core import checks
from torchortho.estimators import _inputs
from torchortho.estimators._linear import Fold, LinearModel, numpy, on_device
from torchortho.estimators._settings import check_device, check_penalty


def _scores(X: Any, tasks: np.ndarray | None, W: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return x·w_t + b_t for every task, or in one column for each row's own task."""
    if tasks is None:
        return X @ W.T + b
    if not sparse.issparse(X):
        return (np.einsum("ij,ij->i", X, W[tasks]) + b[tasks])[:, None]
    X = X.tocoo()
    products = np.bincount(X.row, X.data * W[tasks[X.row], X.col], X.shape[0])
    return (products + b[tasks])[:, None]


class _Data(NamedTuple):
    """Y is (n, T), or (n, 1) with each row's task in ``tasks``. NaN is a missing target."""

    X: Any
    Y: np.ndarray
    tasks: np.ndarray | None
    n_tasks: int

    def take(self, rows: np.ndarray) -> "_Data":
        tasks = None if self.tasks is None else self.tasks[rows]
        return _Data(self.X[rows], self.Y[rows], tasks, self.n_tasks)

    def owners(self) -> np.ndarray:
        """Return the task of each entry of Y."""
        owners = np.arange(self.n_tasks) if self.tasks is None else self.tasks[:, None]
        return np.broadcast_to(owners, self.Y.shape)

    def seen(self) -> np.ndarray:
        """Mark the tasks that have a target."""
        return np.bincount(self.owners()[~np.isnan(self.Y)], minlength=self.n_tasks) > 0


@dataclass(eq=False, repr=False, kw_only=True)
class MultiTask(LinearModel):
    """The two data layouts and the fit. A subclass gives the loss and reads the targets."""

    task_column: int | str | None = None

    _loss_type: ClassVar[type[losses.LeastSquares] | type[losses.Logistic]]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.task_column is None
        return tags

    def _encode(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the targets as a float matrix, and any classes, in a row for each column of y."""
        raise NotImplementedError

    def _keep(self, classes: Any) -> None:
        """Record what ``_encode`` found, once the fit has succeeded."""

    def _errors(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the validation error of each target."""
        raise NotImplementedError

    def _link(self, mean: float) -> float:
        """Return the constant score that best fits targets with this mean."""
        raise NotImplementedError

    def _patterns(self, Y: np.ndarray) -> np.ndarray:
        """Return what the folds should share out evenly, besides the tasks."""
        return np.isnan(Y)

    def _loss(self, data: _Data, device: torch.device) -> losses.Loss:
        return self._loss_type(
            on_device(data.X, device),
            data.Y,
            tasks=data.tasks,
            n_tasks=data.n_tasks,
            intercept=checks.flag("fit_intercept", self.fit_intercept),
        )

    def _folds(self, data: _Data, y: np.ndarray, device: torch.device) -> Iterator[Fold]:
        keys = self._patterns(data.Y)
        keys = keys if data.tasks is None else np.column_stack([data.tasks, keys])
        strata = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        for rows in self._splits(data.X, y, strata):
            train, held = map(data.take, rows)
            scored = ~np.isnan(held.Y) & train.seen()[held.owners()]

            def error(
                fit: solvers.Solution, held: _Data = held, scored: np.ndarray = scored
            ) -> float:
                scores = _scores(held.X, held.tasks, *_weights(fit))
                return float(self._errors(scores[scored], held.Y[scored]).sum())

            if scored.any():
                yield Fold(self._loss(train, device), error, int(scored.sum()))

    def fit(self, X: Any, y: Any) -> Self:
        """Fit every task's weights.

        Args:
            X: (n, d), dense, sparse or a DataFrame; (n, d + 1) with a ``task_column``.
            y: (n, T) or (n,), with NaN for a missing target; (n,) with a ``task_column``.
        """
        penalty, device = check_penalty(self.penalty), check_device(self.device)
        place = tasks = None
        if self.task_column is None:
            features = _inputs.features(X, " If it holds task ids, name it as task_column.")
        else:
            X = _inputs.table(X)
            place = _inputs.position(X, self.task_column)
            features, ids = _inputs.split_tasks(X, place)
            names, tasks = _inputs.distinct("The task column", ids)
        targets = self._targets(y, features.shape[0], long=tasks is not None)
        if _inputs.missing(targets).all():
            raise ValueError("Every target in y is NaN, so there is nothing to fit.")
        Y, classes = self._encode(targets)
        against_rest = Y.size > targets.size
        flat = targets.ndim == 1 or against_rest
        columns = None if flat else getattr(y, "columns", None)
        if against_rest:
            names = classes[0]
        elif tasks is None:
            names = np.arange(Y.shape[1]) if columns is None else np.array(columns)
        data = _Data(features, Y, tasks, len(names))

        fit = self._minimise(
            X, self._loss(data, device), penalty, lambda: self._folds(data, targets, device)
        )
        self.coef_, self.intercept_ = _weights(fit)
        if self.fit_intercept and (unseen := ~data.seen()).any():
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
        weights = weights[:, None] * ~_inputs.missing(actual)
        if not weights.any():
            raise ValueError(
                "Every target in y is NaN or has no weight; there is nothing to score."
            )
        return predicted, actual, weights


def _weights(fit: solvers.Solution) -> tuple[np.ndarray, np.ndarray]:
    W = numpy(fit.weight)
    return W, np.zeros(len(W)) if fit.intercept is None else numpy(fit.intercept)
