"""Ids of tasks, rows and columns: numbering them, and finding them again."""

import contextlib
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from torchortho._core.arrays import as_array, missing
from torchortho._core.warn import warn_caller


class Ids(NamedTuple):
    """A list of ids, as ``distinct[codes]``."""

    distinct: np.ndarray
    codes: np.ndarray

    def used(self) -> "Ids":
        """The same list, without the distinct ids that it does not hold."""
        if len(self.distinct) > len(self.codes):
            kept, codes = np.unique(self.codes, return_inverse=True)
            return Ids(self.distinct[kept], codes)
        present = np.bincount(self.codes, minlength=len(self.distinct)) > 0
        return Ids(self.distinct[present], (present.cumsum() - 1)[self.codes])

    def positions(self, index: dict[Hashable, int]) -> np.ndarray:
        """Each id's position according to ``index``, or −1 if it has none."""
        distinct, codes = self.used() if len(self.distinct) > len(self.codes) else self
        return np.array([index.get(key, -1) for key in keys(distinct)], dtype=np.int64)[codes]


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


def packed(ids: Ids) -> Ids:
    """A sparse matrix's positions, without the empty ones if most of over 1,000 are empty."""
    used = ids.used() if len(ids.distinct) > 1000 else ids
    return used if len(ids.distinct) > 2 * len(used.distinct) else ids


def within(ids: np.ndarray, span: int) -> np.ndarray:
    """Mark the ids that are among the whole numbers below ``span``."""
    if not span:
        return np.zeros(len(ids), bool)
    if ids.dtype.kind in "iu":
        return (ids >= 0) & (ids < span)
    whole = [isinstance(k, numbers.Real) and k % 1 == 0 and 0 <= k < span for k in keys(ids)]
    return np.array(whole, bool)


def unpacked(ids: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """All whole numbers below ``span`` followed by the other ids, and the place of each id."""
    inside = within(ids, span)
    places = span + (~inside).cumsum() - 1
    places[inside] = ids[inside]
    return joined(np.arange(span), ids[~inside]), places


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
        return Ids(np.arange(int(ids.max()) + 1), ids.astype(np.intp, copy=False)).used()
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
    floats = result.distinct
    if floats.dtype == object:
        floats = np.array([key for key in floats if isinstance(key, (float, np.floating))])
    if floats.dtype.kind == "f" and np.spacing(largest := abs(floats).max(initial=0)) > 1:
        raise ValueError(
            f"{name} are floats as large as {largest:.3g}, where neighbouring whole numbers are "
            "rounded to one. Keep ids as integers or strings, in a column of their own."
        )
    return result


def _spelling(key: Any) -> Any:
    """An id as a CSV file would hold it, without padding or the ".0" of a cast to float."""
    key = key.decode(errors="replace") if isinstance(key, bytes) else key
    return str(key).strip().removesuffix(".0") if isinstance(key, (str, numbers.Real)) else key


def check_spellings(name: str, new: np.ndarray, known: np.ndarray | None = None) -> None:
    """Refuse a ``new`` id that differs from another, or a ``known`` one, only in its spelling."""
    groups = [new] if known is None else [known, new]
    if not len(new) or all(ids.dtype.kind in "biufmM" for ids in groups):
        return
    first: dict[Any, Any] = {}
    for ids in groups:
        for key in keys(ids):
            other = first.setdefault(_spelling(key), key)
            if ids is new and other is not key:
                raise ValueError(
                    f"The {name} ids {other!r} and {key!r} look like one id. If they are, give all "
                    "ids one type and strip their whitespace; if not, rename one of them."
                )


def find(name: str, ids: Ids, known: np.ndarray, index: dict, span: int) -> np.ndarray:
    """The ids' positions, or −1. It refuses another spelling, and warns if most are unknown."""
    positions = ids.positions(index)
    unknown = (positions < 0) & ~within(ids.distinct, span)[ids.codes]
    strangers = ids.distinct[np.unique(ids.codes[unknown])]
    check_spellings(name, strangers, known)
    if 2 * unknown.sum() > len(unknown) and 2 * len(strangers) > len(ids.used().distinct):
        warn_caller(
            f"{unknown.sum()} of {len(unknown)} {name} ids are unknown. Got ids such as "
            f"{keys(strangers[:1])[0]!r}, and the model has ids such as {keys(known[:1])[0]!r}."
        )
    return positions
