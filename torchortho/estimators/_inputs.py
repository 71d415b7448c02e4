"""Features, task ids and targets, read from arrays, sparse matrices and data frames."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from torchortho._core import checks
from torchortho._core.arrays import as_array, as_numbers, missing, on_host
from torchortho.estimators._ids import Ids, index_of, keys, read_ids


def features(X: Any, hint: str = "") -> Any:
    """Return X as a finite float64 array or CSR matrix, which may share the caller's memory."""
    try:
        return check_array(on_host(X), accept_sparse="csr", dtype=np.float64, input_name="X")
    except ValueError as error:
        if "could not convert string" not in str(error):
            raise
        raise ValueError(f"X has a column that is not numeric ({error}).{hint}") from error


def distinct(name: str, values: np.ndarray) -> np.ndarray:
    try:
        return np.unique(values)
    except TypeError as error:
        kinds = " and ".join(sorted({type(value).__name__ for value in values.flat}))
        raise TypeError(f"{name} mixes {kinds} values; use one type for them all.") from error


def classes(values: np.ndarray) -> np.ndarray:
    """Return the sorted labels among the values that are not missing."""
    labels = distinct("y", values[~missing(values)])
    if labels.dtype == object and all(isinstance(label, numbers.Number) for label in labels):
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "fc":
        odd = labels[np.isinf(labels) | (labels != labels.real.round())]
        if len(odd):
            raise ValueError(
                f"Unknown label type: y holds continuous values such as {odd[0]}. Labels are "
                "whole numbers or strings; for real targets use MultiTaskRegressor."
            )
    return labels


def listing(values: Any) -> str:
    """Show the first few values."""
    return ", ".join(map(repr, np.asarray(values)[:5].tolist())) + ", …" * (len(values) > 5)


def targets(y: Any, rows: int, owner: object) -> np.ndarray:
    """Return y as an array of one or two axes with ``rows`` rows, in its own dtype."""
    if y is None:
        name = type(owner).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    if sparse.issparse(on_host(y)):
        raise TypeError("y is sparse; pass a dense array, with NaN wherever a target is missing.")
    y = as_array(y)
    if y.ndim not in (1, 2) or y.size == 0:
        raise ValueError(f"y has shape {y.shape}, but must be ({rows},) or ({rows}, n_tasks).")
    if len(y) != rows:
        found = f"X has {rows} rows and y has {len(y)}"
        raise ValueError(f"X and y have inconsistent numbers of samples: {found}.")
    return y


def sample_weights(weights: Any, rows: int) -> np.ndarray:
    """Return a finite weight of at least 0 for each row; ones for None."""
    given = as_numbers("sample_weight", 1 if weights is None else weights).astype(float)
    if given.shape not in ((), (rows,)):
        raise ValueError(f"sample_weight has shape {given.shape}, but X has {rows} rows.")
    bad = given[~(np.isfinite(given) & (given >= 0))]
    if len(bad) or not given.any():
        found = f"holds {bad[0]}" if len(bad) else "is zero in every row"
        raise ValueError(f"sample_weight {found}; weights must be finite, and none negative.")
    return given * np.ones(rows)


def class_weights(setting: Any, labels: np.ndarray, weights: np.ndarray, known: Any) -> np.ndarray:
    """Return ``weights`` times each label's ``class_weight``. ``known`` holds the classes."""
    if setting is None:
        return weights
    present, result = ~missing(labels) & (weights > 0), weights.copy()
    seen, codes = np.unique(labels[present], return_inverse=True)
    if isinstance(setting, Mapping):
        if strangers := [label for label in setting if label not in known]:
            raise ValueError(f"class_weight names {strangers[0]!r}, but y holds {listing(known)}.")
        factors = np.array([checks.number("A class_weight", setting.get(k, 1)) for k in seen])
    else:
        checks.choice("class_weight, if not None or a dict,", setting, ["balanced"])
        totals = np.bincount(codes, weights[present])
        factors = totals.sum() / (len(seen) * totals)
    result[present] *= factors[codes]
    return result


def position(X: Any, column: object) -> int:
    """Return where ``task_column`` lies in a table."""
    width = X.shape[1]
    if width == 1:
        raise ValueError("X holds only the task column; it needs at least one feature as well.")
    if isinstance(column, str):
        if not hasattr(X, "columns"):
            raise ValueError(
                f"task_column is the name {column!r}, but X has no column names; pass a DataFrame, "
                'or give a position. In a Pipeline, call set_output(transform="pandas").'
            )
        names = list(X.columns)
        if column not in names:
            raise ValueError(f"task_column is {column!r}, but X's columns are {listing(names)}.")
        return names.index(column)
    if isinstance(column, bool) or not isinstance(column, numbers.Integral):
        raise TypeError(f"task_column must be a column's name or position, but got {column!r}.")
    if not -width <= int(column) < width:
        raise ValueError(f"task_column is {column}, but X has {width} columns.")
    return int(column) % width


def table(X: Any) -> Any:
    """Return X as something with rows and columns, whose entries need not be numbers."""
    X = on_host(X)
    if not hasattr(X, "columns") and not sparse.issparse(X):
        X = as_array(X)
    if len(X.shape) != 2:
        raise ValueError(f"X has shape {X.shape}. Reshape your data to (n_samples, n_features).")
    return X


def split_tasks(X: Any, place: int) -> tuple[Any, Ids]:
    """Return a table's features, and the task ids in the column at ``place``."""
    others = [j for j in range(X.shape[1]) if j != place]
    if sparse.issparse(X):
        X = X.tocsr()
        rest, ids = X[:, others], X[:, [place]].toarray()[:, 0]
    else:
        X = getattr(X, "iloc", X)
        rest, ids = X[:, others], np.asarray(X[:, place])
        if isinstance(rest, np.ndarray) and rest.dtype.kind in "US":
            rest = rest.astype(object)  # Stacking string ids onto numbers makes them all strings.
    return features(rest), read_ids("The task ids in X", ids)


def task_rows(ids: Ids, known: np.ndarray) -> np.ndarray:
    """Return each id's place among the tasks seen in ``fit``."""
    if ids.distinct.dtype.kind in "mM":
        ids = ids._replace(distinct=ids.distinct.astype(known.dtype))
    places = ids.positions(index_of(known))
    if places.min() < 0:
        raise ValueError(
            f"X holds the unknown task {keys(ids.distinct)[ids.codes[places.argmin()]]!r}; fit saw "
            f"the tasks {listing(known)}. Ids must keep their type, and a cross-validation must "
            "train on every task: use StratifiedKFold on the task ids."
        )
    return places
