"""Read (row id, column id) pairs and their values from whatever holds them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

from torchortho._core.arrays import as_array, as_numbers, on_host
from torchortho.estimators._ids import Ids, read_ids


class Pairs(NamedTuple):
    rows: Ids
    columns: Ids
    values: np.ndarray | None  # what a sparse matrix stores


def read_pairs(name: str, X: Any, fitted: list[Any] | None = None) -> Pairs:
    """Read a table of two columns, a sequence of pairs, or the entries a sparse matrix stores.

    ``fitted`` holds the columns' names in ``fit``, which tell if they have been swapped since.
    """
    if fitted is not None and column_names(X) == fitted[::-1] and fitted[0] != fitted[-1]:
        raise ValueError(f"{name} has the columns {fitted[::-1]}; use fit's order, {fitted}.")
    if scipy.sparse.issparse(X) or (isinstance(X, torch.Tensor) and X.layout != torch.strided):
        return _read_sparse(name, X)
    advice = f"{name} must hold (row id, column id) pairs, of shape (n, 2), or be a sparse matrix."
    if hasattr(X, "nlevels"):  # a pandas index
        X = X.to_frame(index=False)
    if hasattr(X, "shape"):
        if len(X.shape) != 2 or X.shape[1] != 2:
            raise ValueError(
                f"Got shape {tuple(X.shape)}, but {advice} Pass a third column of values "
                "separately. For a dense table with NaN, use SpectralImputer."
            )
        if hasattr(X, "iloc"):
            columns = [X.iloc[:, 0], X.iloc[:, 1]]
        else:
            columns = [X[key] for key in X.columns] if hasattr(X, "columns") else [*as_array(X).T]
    else:
        if not isinstance(X, Iterable) or isinstance(X, (str, Mapping)):
            raise TypeError(f"Got {type(X).__name__}, but {advice}")
        X = list(X)
        for pair in X:
            if not isinstance(pair, (tuple, list, np.ndarray)) or len(pair) != 2:
                raise ValueError(f"Got the item {pair!r}, but {advice} One pair is [(i, j)].")
        columns = [[pair[0] for pair in X], [pair[1] for pair in X]]
    rows = read_ids(f"The row ids in {name}", columns[0])
    return Pairs(rows, read_ids(f"The column ids in {name}", columns[1]), None)


def _read_sparse(name: str, X: Any) -> Pairs:
    if X.ndim != 2 or (isinstance(X, torch.Tensor) and X.dense_dim()):
        raise ValueError(f"A sparse {name} must have two sparse axes; got shape {tuple(X.shape)}.")
    blocks = (torch.sparse_bsr, torch.sparse_bsc)
    if getattr(X, "layout", None) in blocks or getattr(X, "blocksize", (1, 1)) != (1, 1):
        raise ValueError(
            f"{name} is stored in blocks, whose padding would count as observed zeros; build it in "
            "the COO, CSR or CSC format."
        )
    X = on_host(X).tocoo()
    return Pairs(Ids(np.arange(X.shape[0]), X.row), Ids(np.arange(X.shape[1]), X.col), X.data)


def column_names(X: Any) -> list[Any] | None:
    """The names of a frame's columns, or of an index's levels."""
    names = getattr(X, "columns", X.names if hasattr(X, "nlevels") else None)
    return None if names is None else list(names)


def read_entries(X: Any, y: Any, fitted: Any = None, suffix: str = "") -> tuple[Pairs, np.ndarray]:
    """The pairs, and their values as finite floats: ``y``, or what a sparse matrix stores."""
    X_name, name = f"X{suffix}", f"y{suffix}"
    pairs = read_pairs(X_name, X, fitted)
    if pairs.values is not None:
        if y is not None:
            raise ValueError(f"A sparse {X_name} holds its own values, so {name} must be None.")
        y, name = pairs.values, X_name
    elif y is None:
        raise ValueError(f"{name} is None; give one value for each pair in {X_name}.")
    values = as_numbers(name, y, ValueError).astype(np.float64, copy=False)
    count = len(pairs.rows.codes)
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(f"{X_name} has {count} pairs, but {name} has shape {values.shape}.")
    if not count:
        raise ValueError(f"{X_name} is empty; at least one observed value is needed.")
    bad = np.flatnonzero(~np.isfinite(values))
    if len(bad):
        raise ValueError(
            f"{name} has {len(bad)} non-finite value(s) (NaN or infinity), the first at position "
            f"{bad[0]}; leave out the entries that were not observed."
        )
    return pairs, values.reshape(count)
