"""Linear models for many tasks at once, coupled by a penalty on their weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse, special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from torchortho import _checks, losses, solvers
from torchortho.estimators import _tasks
from torchortho.estimators._linear import Fold, LinearModel, numpy, on_device
from torchortho.estimators._settings import check_device, check_penalty
from torchortho.penalties._base import Penalty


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


class _MultiTask(LinearModel):
    """The two data layouts and the fit. A subclass gives the loss and reads the targets."""

    _loss_type: type[losses.LeastSquares] | type[losses.Logistic]

    def __init__(
        self,
        penalty: Penalty | None = None,
        alpha: float | str = "auto",
        *,
        task_column: int | str | None = None,
        fit_intercept: bool = True,
        cv: Any = 5,
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int = 10_000,
        random_state: Any = 0,
        verbose: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        self.penalty = penalty
        self.alpha = alpha
        self.task_column = task_column
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.task_column is None
        return tags

    def _encode(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the targets as a float matrix, and the classes if there are any."""
        raise NotImplementedError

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
            intercept=_checks.flag("fit_intercept", self.fit_intercept),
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
            features = _tasks.features(X)
        else:
            X = _tasks.table(X)
            place = _tasks.position(X, self.task_column)
            features, ids = _tasks.split_tasks(X, place)
            names, tasks = _tasks.distinct("The task column", ids)
        targets = self._targets(y, features.shape[0], long=tasks is not None)
        if _tasks.missing(targets).all():
            raise ValueError("Every target in y is NaN, so there is nothing to fit.")
        Y, classes = self._encode(targets)
        against_rest = Y.size > targets.size
        flat = targets.ndim == 1 or against_rest
        columns = None if flat else getattr(y, "columns", None)
        if against_rest:
            names = classes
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
        if classes is not None:
            self.classes_ = classes
        return self

    def _targets(self, y: Any, rows: int, *, long: bool) -> np.ndarray:
        targets = _tasks.targets(y, rows, self)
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
        check_is_fitted(self, "coef_")
        X = validate_data(self, _tasks.table(X), reset=False, skip_check_array=True)
        if self._place is None:
            features, tasks = _tasks.features(X), None
        else:
            features, ids = _tasks.split_tasks(X, self._place)
            tasks = _tasks.task_rows(ids, self.tasks_)
        scores = _scores(features, tasks, self.coef_, self.intercept_)
        return scores[:, 0] if self._flat and scores.shape[1] == 1 else scores

    def _compare(
        self, predicted: np.ndarray, y: Any, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the predictions, the targets and their weights as matrices of one shape."""
        n = len(predicted)
        predicted, actual = predicted.reshape(n, -1), _tasks.targets(y, n, self).reshape(n, -1)
        if actual.shape != predicted.shape:
            raise ValueError(f"y has {actual.shape[1]} columns, but fit saw {predicted.shape[1]}.")
        if self._named and list(getattr(y, "columns", self.tasks_)) != list(self.tasks_):
            raise ValueError(
                f"y has the columns {_tasks.listing(y.columns)}, but fit saw "
                f"{_tasks.listing(self.tasks_)}; pass the same tasks in the same order."
            )
        weights = np.ones(n) if sample_weight is None else column_or_1d(sample_weight, dtype=float)
        check_consistent_length(actual, weights)
        weights = weights[:, None] * ~_tasks.missing(actual)
        if not weights.any():
            raise ValueError(
                "Every target in y is NaN or has no weight; there is nothing to score."
            )
        return predicted, actual, weights


def _weights(fit: solvers.Solution) -> tuple[np.ndarray, np.ndarray]:
    W = numpy(fit.weight)
    return W, np.zeros(len(W)) if fit.intercept is None else numpy(fit.intercept)


def _numbers(y: np.ndarray) -> np.ndarray:
    y = np.where(_tasks.missing(y), np.nan, y) if y.dtype == object else y
    return check_array(
        y.reshape(len(y), -1), dtype=np.float64, ensure_all_finite="allow-nan", input_name="y"
    )


class MultiTaskRegressor(RegressorMixin, _MultiTask):
    """Minimise ‖Y − X Wᵀ − b‖²/(2n) + alpha·penalty(W) over the observed targets.

    W has one row per task, the intercepts b are not penalised, and n is the number of rows of X.
    Give each task a column of ``y``, with NaN where a target is missing; or give one ``y`` and
    name the column of X that holds each row's task.

    Args:
        penalty: A penalty on the (T, d) weights; by default
            ``SpectralKSupportNorm(2, squared=True)``. It is copied, never changed.
        alpha: The penalty's strength. ``"auto"`` cross-validates along a warm-started path.
        task_column: The name or position of X's column of task ids, which are numbers or strings.
        fit_intercept: Give each task an intercept.
        cv: For ``alpha="auto"``: a number of shuffled folds, each with its share of every task; a
            scikit-learn splitter; or a list of (training rows, validation rows).
        solver, tol, max_iter: As in :func:`torchortho.solve`.
        random_state: Seeds the folds.
        verbose: Show progress bars.
        device: Where to fit; by default the CPU. Results are NumPy arrays on any device.

    Attributes:
        coef_: (T, d). The task column has no weight.
        intercept_: (T,). A task with no targets is centred on the mean of all the targets.
        tasks_: The task of each row of ``coef_``: its id, or its column's name or position.
        penalty_, alpha_: What was used.
        alphas_, validation_errors_: The search's values, and the mean squared error of each. They
            are empty when ``alpha`` is a number.
        objective_, gap_, n_iter_: The last fit's objective, a proved bound on its distance from
            the optimum (or None), and its iterations.

    >>> X = [["ann", 0], ["ann", 1], ["ann", 2], ["bob", 0], ["bob", 2]]
    >>> model = MultiTaskRegressor(alpha=1e-4, task_column=0).fit(X, [1, 3, 5, 10, 8])
    >>> model.predict([["ann", 3], ["bob", 1]]).round(2)
    array([7., 9.])
    """

    _loss_type = losses.LeastSquares

    def _encode(self, y: np.ndarray) -> tuple[np.ndarray, None]:
        return _numbers(y), None

    def _errors(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.square(scores - targets)

    def _link(self, mean: float) -> float:
        return mean

    def predict(self, X: Any) -> np.ndarray:
        """Return (n, T) predictions, or (n,) if ``y`` had one axis."""
        return self._decision(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the observed targets, averaged over the columns that have at least two."""
        predicted, actual, weights = self._compare(self.predict(X), y, sample_weight)
        columns = list(zip(_numbers(actual).T, predicted.T, weights.T, strict=True))
        scored = [column for column in columns if np.count_nonzero(column[2]) > 1]
        # If no column has two, scikit-learn warns that R² is undefined and gives NaN.
        scored = scored or [max(columns, key=lambda column: column[2].any())]
        values = [r2_score(a[w != 0], p[w != 0], sample_weight=w[w != 0]) for a, p, w in scored]
        return float(np.mean(values))


def _indicator(values: np.ndarray, label: Any) -> np.ndarray:
    """Return 1 for ``label``, 0 for any other label, and NaN where there is none."""
    result, present = np.full(values.shape, np.nan), ~_tasks.missing(values)
    result[present] = values[present] == label
    return result


class MultiTaskClassifier(ClassifierMixin, _MultiTask):
    """Minimise Σ log(1 + exp(−y·(x·w_t + b_t)))/n + alpha·penalty(W) over the observed labels.

    Each task is binary, with any two labels; NaN or None is a missing one. A single ``y`` with
    more than two classes, and no ``task_column``, makes one task of each class against the rest.

    The arguments, layouts and attributes are those of :class:`MultiTaskRegressor`. The folds also
    share out the labels, and ``validation_errors_`` holds the mean logistic loss.

    Attributes:
        classes_: The sorted labels, or a list of each task's two if the tasks' labels differ. Of
            two, the second is the positive one.

    >>> X = [[-2.0, 1.0], [-1.0, -1.0], [1.0, 1.0], [2.0, -1.0]]
    >>> y = [["no", "up"], ["no", "down"], ["yes", None], ["yes", "down"]]
    >>> MultiTaskClassifier(alpha=0.01).fit(X, y).predict([[3.0, -2.0]]).tolist()
    [['yes', 'down']]
    """

    _loss_type = losses.Logistic
    _search_tol = 1e-3

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        wide = self.task_column is None
        tags.classifier_tags.multi_label = tags.classifier_tags.multi_class = wide
        return tags

    def _encode(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        y = y.reshape(len(y), -1)
        own = [_tasks.classes(column) for column in y.T]
        shared = {label for labels in own for label in labels.tolist()}
        if len(shared) == 1:
            raise ValueError(f"y has only one class, {shared.pop()!r}; a classifier needs two.")
        if len(shared) == 2:
            classes = _tasks.classes(y)
            return _indicator(y, classes[1]), classes
        if len(own) == 1:
            if self.task_column is not None:
                raise ValueError(
                    "Only binary classification is supported with a task_column, but y has the "
                    f"classes {_tasks.listing(own[0])}."
                )
            return np.hstack([_indicator(y, label) for label in own[0]]), own[0]
        for column, labels in enumerate(own):
            if len(labels) != 2:
                raise ValueError(
                    f"Each task must be binary, but column {column} of y has the labels "
                    f"[{_tasks.listing(labels)}]. Give each class its own column of 0 and 1, or "
                    "pass a single multiclass task as a y of shape (n,)."
                )
        columns = [_indicator(column, pair[1]) for column, pair in zip(y.T, own, strict=True)]
        return np.column_stack(columns), own

    def _errors(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, np.where(targets > 0, -scores, scores))

    def _link(self, mean: float) -> float:
        return special.logit(np.clip(mean, 1e-13, 1 - 1e-13))

    def _negligible(self, count: int) -> float:
        return 5e-3  # On separable data the logistic loss falls towards zero for ever.

    def _patterns(self, Y: np.ndarray) -> np.ndarray:
        return np.nan_to_num(Y, nan=-1)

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
        if self._flat and scores.ndim == 2:
            return self.classes_[scores.argmax(1)]
        if not isinstance(self.classes_, list):
            return self.classes_[(scores > 0).astype(int)]
        alike = len({pair.dtype.kind for pair in self.classes_}) == 1
        pairs = np.array(self.classes_, dtype=None if alike else object)
        return np.where(scores > 0, pairs[:, 1], pairs[:, 0])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the observed labels that are predicted correctly, over all tasks."""
        predicted, actual, weights = self._compare(self.predict(X), y, sample_weight)
        scored = weights != 0
        return float(np.average(predicted[scored] == actual[scored], weights=weights[scored]))
