"""Read (row id, column id) pairs and their values from whatever holds them."""

import contextlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch


class Ids(NamedTuple):
    """A list of ids, as ``distinct[codes]``."""

    distinct: np.ndarray
    codes: np.ndarray

    def positions(self, index: dict[Hashable, int]) -> np.ndarray:
        """Each id's position according to ``index``, or −1 if it has none."""
        found = [index.get(key, -1) for key in keys(self.distinct)]
        return np.array(found, dtype=np.int64)[self.codes]


class Pairs(NamedTuple):
    rows: Ids
    columns: Ids
    values: np.ndarray | None  # what a sparse matrix stores


def keys(ids: np.ndarray) -> list[Hashable]:
    """The ids as dictionary keys. ``tolist`` would turn fine-grained times into integers."""
    return list(ids) if ids.dtype.kind in "mM" else ids.tolist()


def index_of(ids: np.ndarray) -> dict[Hashable, int]:
    return {key: position for position, key in enumerate(keys(ids))}


def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Concatenate ids without turning numbers into strings, or integers into floats."""
    if first.dtype.kind == second.dtype.kind:
        return np.concatenate([first, second])
    return _objects(keys(first) + keys(second)) if len(second) else first


def _objects(items: Any) -> np.ndarray:
    return np.fromiter(items, dtype=object, count=len(items))


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    if np.ma.is_masked(values):
        return values.astype(object).filled(np.nan)
    return np.asarray(values)


def _is_missing(key: Any) -> bool:
    try:
        return key is None or bool(key != key)
    except TypeError:  # pandas.NA has no truth value
        return True


def read_ids(name: str, ids: Any) -> Ids:
    """Number the distinct ids, in sorted order if they have one."""
    if isinstance(ids, (str, bytes)) or not hasattr(ids, "__len__") or getattr(ids, "ndim", 1) != 1:
        raise TypeError(f"{name} must be a one-dimensional list or array of ids; got {ids!r}.")
    if not hasattr(ids, "__array__"):
        kinds = set(map(type, ids))
        plain = len(kinds) == 1 and issubclass(kinds.pop(), (int, np.integer))
        array = np.array(list(ids)) if plain else None
        ids = array if array is not None and array.dtype.kind in "iu" else _objects(ids)
    ids = _array(ids)
    if ids.dtype.kind in "iu" and len(ids) and ids.min() >= 0 and ids.max() < len(ids):
        present = np.bincount(ids.astype(np.intp, copy=False)) > 0
        return Ids(np.flatnonzero(present), (present.cumsum() - 1)[ids])
    if ids.dtype != object:
        result = Ids(*np.unique(ids, return_inverse=True))
        missing = bool((result.distinct != result.distinct).any())
    else:
        try:
            distinct = list(dict.fromkeys(ids))
        except TypeError as error:
            raise TypeError(f"{name} must be hashable, like numbers or strings: {error}.") from None
        missing = any(map(_is_missing, distinct))
        with contextlib.suppress(TypeError):
            distinct = sorted(distinct)
        index = {key: code for code, key in enumerate(distinct)}
        result = Ids(_objects(distinct), np.fromiter(map(index.get, ids), np.int64, len(ids)))
    if missing:
        raise ValueError(f"{name} include a missing value (NaN or None); drop those pairs.")
    return result


def read_pairs(name: str, X: Any) -> Pairs:
    """Read a table of two columns, a sequence of pairs, or the entries a sparse matrix stores."""
    if scipy.sparse.issparse(X) or (isinstance(X, torch.Tensor) and X.layout != torch.strided):
        return _read_sparse(name, X)
    advice = (
        f"{name} must hold (row id, column id) pairs, with shape (n, 2), or be a sparse matrix."
    )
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
            columns = [X[key] for key in X.columns] if hasattr(X, "columns") else [*_array(X).T]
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
    if isinstance(X, torch.Tensor):
        # Coalescing would add repeated entries up, where we average them.
        X = X.detach().to_sparse_coo()
        (rows, columns), values = _array(X._indices()), X._values()
    else:
        X = X.tocoo()
        rows, columns, values = X.row, X.col, X.data
    return Pairs(
        Ids(np.arange(X.shape[0]), rows), Ids(np.arange(X.shape[1]), columns), _array(values)
    )


def column_names(X: Any) -> list[Any] | None:
    """The names of a frame's columns, or of an index's levels."""
    names = getattr(X, "columns", X.names if hasattr(X, "nlevels") else None)
    return None if names is None else list(names)


def check_order(name: str, X: Any, fitted: list[Any] | None) -> None:
    """Refuse a frame whose names show that its two columns were swapped since ``fit``."""
    names = column_names(X)
    if fitted is not None and names == fitted[::-1] != fitted:
        raise ValueError(
            f"{name} has the columns {names}; put them in the order {fitted}, as in fit."
        )


def read_values(names: tuple[str, str], pairs: Pairs, y: Any) -> np.ndarray:
    """The pairs' values as finite floats: ``y``, or what the sparse matrix stores."""
    X_name, name = names
    if pairs.values is not None:
        if y is not None:
            raise ValueError(f"A sparse {X_name} holds its own values, so {name} must be None.")
        y, name = pairs.values, X_name
    elif y is None:
        raise ValueError(f"{name} is None; give one value for each pair in {X_name}.")
    values = _array(y)
    try:
        if values.dtype.kind not in "biufO":
            raise TypeError
        values = values.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold real numbers, but has dtype {values.dtype}.") from None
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
    return values.reshape(count)
