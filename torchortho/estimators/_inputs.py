"""Features, task ids and targets, read from arrays, sparse matrices and data frames."""

import numbers
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import check_array
from torch import Tensor


def plain(values: Any) -> Any:
    """Turn a tensor into an array, and masked entries into NaN. Leave anything else as it is."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        if values.layout != torch.strided and values.ndim == 2:
            values = values.to_sparse_coo().coalesce()
            places = tuple(values.indices().numpy())
            return sparse.csr_array((plain(values.values()), places), shape=tuple(values.shape))
        return (values.double() if values.is_floating_point() else values).numpy()
    if np.ma.isMA(values):
        return np.ma.filled(values.astype(float if values.dtype.kind in "biuf" else object), np.nan)
    return values


def features(X: Any, hint: str = "") -> Any:
    """Return X as a finite float64 array or CSR matrix, which may share the caller's memory."""
    try:
        return check_array(plain(X), accept_sparse="csr", dtype=np.float64, input_name="X")
    except ValueError as error:
        if "could not convert string" not in str(error):
            raise
        raise ValueError(f"X has a column that is not numeric ({error}).{hint}") from error


def missing(values: np.ndarray) -> np.ndarray:
    """Mark NaN, NaT, None and pandas' NA."""
    if values.dtype != object:
        return values != values
    marks = [v is None or type(v).__name__ == "NAType" or v != v for v in values.flat]
    return np.array(marks, dtype=bool).reshape(values.shape)


def as_array(values: Any) -> np.ndarray:
    """Return an array, without turning the numbers of a mixed list into strings."""
    array = np.asarray(plain(values))
    if array.dtype.kind in "US" and isinstance(values, (list, tuple)):
        mixed = np.array(values, dtype=object)
        return array if all(isinstance(v, (str, bytes)) for v in mixed.flat) else mixed
    return array


def distinct(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values, and each value's place among them."""
    try:
        return np.unique(values, return_inverse=True)
    except TypeError as error:
        kinds = " and ".join(sorted({type(value).__name__ for value in values.flat}))
        raise TypeError(f"{name} mixes {kinds} values; use one type for them all.") from error


def classes(values: np.ndarray) -> np.ndarray:
    """Return the sorted labels among the values that are not missing."""
    labels = distinct("y", values[~missing(values)])[0]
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
        raise ValueError(
            f"{type(owner).__name__} requires y to be passed, but the target y is None."
        )
    if sparse.issparse(plain(y)):
        raise TypeError("y is sparse; pass a dense array, with NaN wherever a target is missing.")
    y = as_array(y)
    if y.ndim not in (1, 2) or y.size == 0:
        raise ValueError(f"y has shape {y.shape}, but must be ({rows},) or ({rows}, n_tasks).")
    if len(y) != rows:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: X has {rows} rows and y has {len(y)}."
        )
    return y


def _position(X: Any, column: object) -> int:
    width = X.shape[1]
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
    X = plain(X)
    if not hasattr(X, "columns") and not sparse.issparse(X):
        X = as_array(X)
    if len(X.shape) != 2:
        raise ValueError(f"X has shape {X.shape}. Reshape your data to (n_samples, n_features).")
    return X


def position(X: Any, column: object) -> int:
    """Return where ``task_column`` lies in a table."""
    place = _position(X, column)
    if X.shape[1] == 1:
        raise ValueError("X holds only the task column; it needs at least one feature as well.")
    return place


def split_tasks(X: Any, place: int) -> tuple[Any, np.ndarray]:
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
    absent = missing(ids)
    if absent.any():
        raise ValueError(
            f"The task column of X is NaN or missing in row {absent.argmax()}; every row needs a "
            "task id."
        )
    return features(rest), ids


def task_rows(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return each id's place among the tasks seen in ``fit``."""
    places = {task: place for place, task in enumerate(known.tolist())}
    listed = ids.astype(known.dtype).tolist() if ids.dtype.kind in "mM" else ids.tolist()
    try:
        return np.array([places[task] for task in listed])
    except KeyError as error:
        raise ValueError(
            f"X holds the unknown task {error.args[0]!r}; fit saw the tasks {listing(known)}. Ids "
            "must keep their type, and a cross-validation must train on every task: use "
            "StratifiedKFold on the task ids."
        ) from None
