"""Linear models for many tasks at once, coupled by a penalty on their weights."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse, special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array

from torchortho import solvers
from torchortho._core import checks
from torchortho._core.arrays import missing, on_host
from torchortho._core.warn import warn_caller
from torchortho.estimators import _inputs
from torchortho.estimators._ids import check_spellings
from torchortho.estimators._linear import Fold, LinearModel
from torchortho.estimators._settings import check_device, own_penalty
from torchortho.losses._data import Design, as_tensor
from torchortho.losses._least_squares import Squares
from torchortho.losses._linear import Linear
from torchortho.losses._logistic import LogOdds

#: The ratio of two tasks' standard deviations from which a fit warns.
_MOST_UNEQUAL = 50


def _numbers(y: np.ndarray) -> np.ndarray:
    y = np.where(missing(y), np.nan, y) if y.dtype == object else y
    matrix = y.reshape(len(y), -1)
    return check_array(matrix, dtype=np.float64, ensure_all_finite="allow-nan", input_name="y")


def _scores(X: Any, tasks: np.ndarray | None, W: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return x·w_t + b_t for every task, or in one column for each row's own task."""
    if tasks is None:
        return X @ W.T + b
    if not sparse.issparse(X):
        return (np.einsum("ij,ij->i", X, W[tasks]) + b[tasks])[:, None]
    X = X.tocoo()
    products = np.bincount(X.row, X.data * W[tasks[X.row], X.col], X.shape[0])
    return (products + b[tasks])[:, None]


def _summed_error(held: Linear, fit: solvers.Solution) -> float:
    """Return the held-out logistic loss, or the squared error, which is twice its loss."""
    return (2 if held.quadratic else 1) * held.design.n * held.at(fit.weight, fit.intercept).item()


def _warn_of_unequal_scales(design: Design, names: np.ndarray) -> None:
    means = design.mean(design.targets)
    spreads = on_host(design.mean((design.targets - design.expand(means)).square()).sqrt())
    # Skip constant tasks, and those with too few targets to estimate a spread.
    tasks = np.flatnonzero(on_host(design.observed >= 5) & (spreads > 1e-12 * abs(on_host(means))))
    tasks = tasks[spreads[tasks].argsort()]
    if len(tasks) and (ratio := spreads[tasks[-1]] / spreads[tasks[0]]) > _MOST_UNEQUAL:
        low, high = names[tasks[[0, -1]]].tolist()
        warn_caller(
            f"The targets of task {high!r} have {ratio:.3g} times the scale of task {low!r}'s, "
            "so they decide alpha and the shared directions alone. Divide each task's targets "
            "by their standard deviation, unless that is meant."
        )


@dataclass(eq=False, repr=False, kw_only=True)
class MultiTask(LinearModel):
    """The two data layouts and the fit. The classifier changes how the targets are read."""

    task_column: int | str | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.task_column is None
        return tags

    def _encode(self, y: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the targets as a float matrix, and any classes, in a row for each column of y."""
        return _numbers(y), None

    def _keep(self, classes: Any) -> None:
        """Record what ``_encode`` found, once the fit has succeeded."""

    def _weigh(self, y: np.ndarray, tasks: Any, weights: np.ndarray) -> np.ndarray:
        """Return the weight of each row, or of each target, as a matrix."""
        return weights[:, None]

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit every task's weights, and return the estimator.

        Args:
            X: (n, d), dense, sparse or a DataFrame; (n, d + 1) with a ``task_column``.
            y: (n, T) or (n,), with NaN for a missing target; (n,) with a ``task_column``.
            sample_weight: (n,). A row counts as that many copies of itself.
            groups: (n,). The folds of ``alpha="auto"`` keep each group's rows together.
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
            check_spellings("task", names)
        targets = _inputs.targets(y, features.shape[0], self)
        if tasks is not None and targets.size > len(targets):
            raise ValueError(
                f"With task_column, y has one target per row, but it has {targets.shape[1]} "
                "columns. Leave out task_column for one column of y per task."
            )
        weights = _inputs.sample_weights(sample_weight, len(targets))
        used = weights > 0
        if missing(targets[used]).all():
            raise ValueError("Every target in y is NaN or has no weight; there is nothing to fit.")
        Y, classes = self._encode(targets, used)
        against_rest = Y.size > targets.size
        flat = targets.ndim == 1 or against_rest or tasks is not None
        columns = None if flat else getattr(y, "columns", None)
        if against_rest:
            names = classes[0]
        elif tasks is None:
            names = np.arange(Y.shape[1]) if columns is None else np.array(columns)
        intercept = checks.flag("fit_intercept", self.fit_intercept)
        weights = self._weigh(targets, tasks, weights)

        def loss(rows: np.ndarray | slice, counted: Any = True) -> Linear:
            """Return the loss of the ``counted`` targets in some rows."""
            X = as_tensor("X", features[rows]).to(device)
            wanted, each = np.where(counted, Y[rows], np.nan), torch.tensor(weights[rows])
            owners = None if tasks is None else tasks[rows]
            design = Design(X, wanted, owners, len(names), intercept, each.to(device))
            return Squares(design) if classes is None else LogOdds(design)

        def folds() -> Iterator[Fold]:
            # The folds are stratified by task, by missing targets and by any labels.
            keys = np.isnan(Y) if classes is None else np.nan_to_num(Y, nan=-1)
            keys = keys if tasks is None else np.column_stack([tasks, keys])
            strata = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
            owners = np.indices(Y.shape)[1] if tasks is None else tasks[:, None]
            counted = ~np.isnan(Y) & (weights > 0)
            for train, held in self._splits(features, targets, strata, weights.sum(1), groups):
                # A task that has no target to train on is not validated either.
                scored = np.isin(owners[held], owners[train][counted[train]]) & counted[held]
                if scored.any():
                    error = functools.partial(_summed_error, loss(held, scored))
                    yield Fold(loss(train), error, float((weights[held] * scored).sum()))

        whole = loss(slice(None))
        if classes is None:
            _warn_of_unequal_scales(whole.design, names)
        fit = self._minimise(X, whole, penalty, folds(), weights)
        self.coef_ = on_host(fit.weight)
        self.intercept_ = np.zeros(len(names)) if fit.intercept is None else on_host(fit.intercept)
        if intercept and (unseen := on_host(whole.design.counts == 0)).any():
            centre = features.T @ weights.sum(1) / weights.sum()
            mean = np.average(np.nan_to_num(Y), weights=weights * ~np.isnan(Y))
            level = mean if classes is None else special.logit(np.clip(mean, 1e-13, 1 - 1e-13))
            self.intercept_[unseen] = level - self.coef_[unseen] @ centre
        self.tasks_, self._place, self._named = names, place, columns is not None
        self._flat = flat
        self._keep(classes)
        return self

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

    def _compare(self, predicted: np.ndarray, y: Any, sample_weight: Any) -> tuple[np.ndarray, ...]:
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
        weights = _inputs.sample_weights(sample_weight, n)[:, None] * ~missing(actual)
        if not weights.any():
            raise ValueError("There is nothing to score: every target is NaN or has no weight.")
        return predicted, actual, weights


class MultiTaskRegressor(RegressorMixin, MultiTask):
    """Linear regression of several tasks, coupled by a penalty on their weights.

    It minimises `‖Y − X Wᵀ − b‖²/(2n) + alpha·penalty(W)` over the observed targets. W has one row
    per task, the intercepts b are not penalised, and n is the number of rows of X, or their total
    weight. ``fit`` gives the two layouts of the data. ``solver`` and ``tol`` are as in ``solve``.

    Args:
        penalty: A penalty on the (T, d) weights; by default
            ``SpectralKSupportNorm(2, squared=True)``. It is copied, never changed.
        alpha: The penalty's strength. ``"auto"`` cross-validates along a warm-started path.
        fit_intercept: Give each task an intercept.
        cv: For ``alpha="auto"``: a number of shuffled folds, each with its share of every task; a
            scikit-learn splitter; or a list of (training rows, validation rows).
        max_iter: The most iterations of a fit. Stopping short of ``tol`` gives scikit-learn's
            ``ConvergenceWarning``.
        random_state: Seeds the folds.
        verbose: Show progress bars.
        device: Where to fit; by default the CPU. Results are NumPy arrays on any device.
        task_column: The name or position of X's column of task ids, which are numbers or strings.

    Attributes:
        coef_: W, of shape (T, d). The task column has no weight.
        intercept_: b, of shape (T,). A task with no targets is centred on the mean of all targets.
        tasks_: The task of each row of ``coef_``: its id, or its column's name or position.
        penalty_: The penalty that was used.
        alpha_: The strength that was used.
        alphas_: The strengths that the search tried; empty when ``alpha`` is a number.
        validation_errors_: The mean squared error at each of them.
        objective_: The last fit's objective.
        gap_: A proved bound on its excess over the optimum, or None.
        n_iter_: That fit's iterations.
        converged_: Whether it reached ``tol``.

    >>> X = [["ann", 0], ["ann", 1], ["ann", 2], ["bob", 0], ["bob", 2]]
    >>> model = MultiTaskRegressor(alpha=1e-4, task_column=0).fit(X, [1, 3, 5, 10, 8])
    >>> model.predict([["ann", 3], ["bob", 1]]).round(2)
    array([7., 9.])
    """

    def predict(self, X: Any) -> np.ndarray:
        """Return (n, T) predictions, or (n,) if ``y`` had one axis."""
        return self._decision(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the observed targets, averaged over the columns that have at least two."""
        predicted, actual, weights = self._compare(self.predict(X), y, sample_weight)
        columns = list(zip(_numbers(actual).T, predicted.T, weights.T, strict=True))
        scored = [column for column in columns if np.count_nonzero(column[2]) > 1]
        # If no task has two targets, scikit-learn warns that R² is undefined and gives NaN.
        scored = scored or [max(columns, key=lambda column: column[2].any())]
        values = [r2_score(a[w != 0], p[w != 0], sample_weight=w[w != 0]) for a, p, w in scored]
        return float(np.mean(values))


def _indicator(values: np.ndarray, label: Any) -> np.ndarray:
    """Return 1 for ``label``, 0 for any other label, and NaN where there is none."""
    result, present = np.full(values.shape, np.nan), ~missing(values)
    result[present] = values[present] == label
    return result


@dataclass(eq=False, repr=False, kw_only=True)
class MultiTaskClassifier(ClassifierMixin, MultiTask):
    """Logistic regression of several tasks, coupled by a penalty on their weights.

    It minimises `Σ log(1 + exp(−y·(x·w_t + b_t)))/n + alpha·penalty(W)` over the observed labels.
    Each task is binary, with any two labels; NaN or None is a missing one. A single ``y`` with
    more than two classes, and no ``task_column``, makes one task of each class against the rest.

    The other arguments and attributes, and the two layouts of the data, are those of
    ``MultiTaskRegressor``. The folds are stratified by label too, and ``validation_errors_`` holds
    the mean logistic loss.

    Args:
        class_weight: A dict from labels to factors on their weights, or a list with one for each
            column of ``y``. ``"balanced"`` gives each class of a task the same total weight.

    Attributes:
        classes_: The sorted labels of a single ``y``. Of two, the second is the positive one. With
            a column for each task it is what scikit-learn's scorers need: the columns' numbers for
            three or more columns of 0 and 1, and otherwise ``task_classes_``.
        task_classes_: (T, 2), each column's negative and positive label; None for a single ``y``.

    >>> X = [[-2.0, 1.0], [-1.0, -1.0], [1.0, 1.0], [2.0, -1.0]]
    >>> y = [["no", "up"], ["no", "down"], ["yes", None], ["yes", "down"]]
    >>> MultiTaskClassifier(alpha=0.01).fit(X, y).predict([[3.0, -2.0]]).tolist()
    [['yes', 'down']]
    """

    class_weight: Any = None

    _search_tol = 1e-3

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        wide = self.task_column is None
        tags.classifier_tags.multi_label = tags.classifier_tags.multi_class = wide
        return tags

    def _encode(self, y: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, Any]:
        y = y.reshape(len(y), -1)
        own = [_inputs.classes(column) for column in y[used].T]
        shared = {label for labels in own for label in labels.tolist()}
        if len(shared) == 1:
            raise ValueError(f"y has only one class, {shared.pop()!r}; a classifier needs two.")
        if len(shared) == 2:
            classes = _inputs.classes(y[used])
            return _indicator(y, classes[1]), np.tile(classes, (len(own), 1))
        if len(own) == 1:
            if self.task_column is not None:
                raise ValueError(
                    "Only binary classification is supported with a task_column, but y has the "
                    f"classes {_inputs.listing(own[0])}."
                )
            return np.hstack([_indicator(y, label) for label in own[0]]), np.array(own)
        for column, labels in enumerate(own):
            if len(labels) != 2:
                raise ValueError(
                    f"Each task must be binary, but column {column} of y has the labels "
                    f"[{_inputs.listing(labels)}]. Give each class its own column of 0 and 1, or "
                    "pass a single multiclass task as a y of shape (n,)."
                )
        columns = [_indicator(column, pair[1]) for column, pair in zip(y.T, own, strict=True)]
        alike = len({pair.dtype.kind for pair in own}) == 1
        return np.column_stack(columns), np.array(own, dtype=None if alike else object)

    def _weigh(self, y: np.ndarray, tasks: Any, weights: np.ndarray) -> np.ndarray:
        if self.class_weight is None:
            return weights[:, None]
        y, settings = y.reshape(len(y), -1), self.class_weight
        T = y.shape[1]
        settings = settings if isinstance(settings, (list, tuple)) else [settings] * T
        if len(settings) != T:
            raise ValueError(f"class_weight has {len(settings)} entries, but y has {T} columns.")
        known = np.fromiter(dict.fromkeys(y[~missing(y)].tolist()), object)
        result = np.empty(y.shape)
        order = np.arange(len(y)) if tasks is None else tasks.argsort()
        for rows in np.split(order, [] if tasks is None else np.bincount(tasks).cumsum()[:-1]):
            for j, setting in enumerate(settings):
                result[rows, j] = _inputs.class_weights(setting, y[rows, j], weights[rows], known)
        if not result[~missing(y)].any():
            raise ValueError("class_weight is zero for every label, so there is nothing to fit.")
        return result

    def _keep(self, classes: np.ndarray) -> None:
        self.task_classes_: Any = None if self._flat else classes
        self.classes_ = classes[0] if self._flat else classes
        # scikit-learn numbers the columns of an indicator matrix, but would take two such numbers
        # for one binary task, and score only the second column.
        if len(classes) > 2 and classes.tolist() == [[0, 1]] * len(classes):
            self.classes_ = np.arange(len(classes))

    def _negligible(self, count: float) -> float:
        return 5e-3  # On separable data the logistic loss falls towards zero for ever.

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the log-odds: (n, T), or (n,) if ``y`` had one axis and two classes."""
        return self._decision(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (n, T) probabilities of the positive labels, or (n, classes) for a single y."""
        scores = self._decision(X)
        if not self._flat:
            return special.expit(scores)
        if scores.ndim == 1:
            return special.expit(np.column_stack([-scores, scores]))
        return special.softmax(special.log_expit(scores), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable labels, with as many axes as ``y`` had."""
        scores = self._decision(X)
        if self._flat:
            return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]
        return np.where(scores > 0, self.task_classes_[:, 1], self.task_classes_[:, 0])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the observed labels that are predicted correctly, over all tasks."""
        predicted, actual, weights = self._compare(self.predict(X), y, sample_weight)
        scored = weights != 0
        return float(np.average(predicted[scored] == actual[scored], weights=weights[scored]))
