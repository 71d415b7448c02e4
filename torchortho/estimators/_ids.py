"""Ids of tasks, rows and columns: numbering them, and finding them again."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from torchortho._core.arrays import as_array, missing


class Ids(NamedTuple):
    """A list of ids, as ``distinct[codes]``."""

    distinct: np.ndarray
    codes: np.ndarray

    def positions(self, index: dict[Hashable, int]) -> np.ndarray:
        """Each id's position according to ``index``, or −1 if it has none."""
        found = [index.get(key, -1) for key in keys(self.distinct)]
        return np.array(found, dtype=np.int64)[self.codes]


def keys(ids: np.ndarray) -> list[Hashable]:
    """The ids as dictionary keys. ``tolist`` would turn fine-grained times into integers."""
    return list(ids) if ids.dtype.kind in "mM" else ids.tolist()


def index_of(ids: np.ndarray) -> dict[Hashable, int]:
    return {key: position for position, key in enumerate(keys(ids))}


def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Concatenate ids without turning numbers into strings, or integers into floats."""
    if first.dtype.kind == second.dtype.kind:
        return np.concatenate([first, second])
    return np.fromiter(keys(first) + keys(second), object) if len(second) else first


def read_ids(name: str, ids: Any) -> Ids:
    """Number the distinct ids, in sorted order if they have one."""
    if isinstance(ids, (str, bytes)) or not hasattr(ids, "__len__") or getattr(ids, "ndim", 1) != 1:
        raise TypeError(f"{name} must be a one-dimensional list or array of ids; got {ids!r}.")
    if not hasattr(ids, "__array__"):
        kinds = set(map(type, ids))
        whole = len(kinds) == 1 and issubclass(kinds.pop(), (int, np.integer))
        array = np.array(list(ids)) if whole else None
        ids = array if array is not None and array.dtype.kind in "iu" else np.fromiter(ids, object)
    ids = as_array(ids)
    if ids.dtype.kind in "iu" and len(ids) and ids.min() >= 0 and ids.max() < len(ids):
        present = np.bincount(ids.astype(np.intp, copy=False)) > 0
        return Ids(np.flatnonzero(present), (present.cumsum() - 1)[ids])
    if ids.dtype != object:
        result = Ids(*np.unique(ids, return_inverse=True))
    else:
        try:
            distinct = list(dict.fromkeys(ids))
        except TypeError as error:
            raise TypeError(f"{name} must be hashable, like numbers or strings: {error}.") from None
        with contextlib.suppress(TypeError):
            distinct = sorted(distinct)
        index = {key: code for code, key in enumerate(distinct)}
        result = Ids(np.fromiter(distinct, object), np.fromiter(map(index.get, ids), np.int64))
    if missing(result.distinct).any():
        raise ValueError(
            f"{name} include a missing value (NaN or None) in row {missing(ids).argmax()}; drop "
            "the rows that have no id."
        )
    return result
