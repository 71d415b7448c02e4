"""Fill the gaps of a table by matrix completion."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from torchortho._core import checks
from torchortho._core.arrays import as_numbers, on_host
from torchortho.estimators._completion.entries import averaged
from torchortho.estimators._completion.estimator import Completer
from torchortho.estimators._completion.linalg import regress_rows
from torchortho.estimators._completion.observations import Observations, Options
from torchortho.estimators._settings import check_device

#: A value this many standard deviations from its column's mean says nothing about the others.
_OUTLYING = 1e3


@dataclass(eq=False, repr=False, kw_only=True)
class SpectralImputer(OneToOneFeatureMixin, TransformerMixin, Completer):
    """A transformer that fills the NaN of a table by matrix completion.

    ``fit`` completes the table with each column standardised, and with no biases. Every row, seen
    in ``fit`` or not, is filled by folding it in, and keeps its observed values. An empty row gets
    the columns' means, and a column that was empty in ``fit`` gets 0.

    The other arguments mean what they do in ``MatrixCompletion``. So do ``singular_values_``,
    ``rank_``, ``max_rank_``, ``penalty_``, ``alpha_``, ``objective_``, ``gap_``, ``converged_``,
    ``n_iter_`` and ``path_``, for the standardised table.

    Args:
        add_indicator: Append a column for each one that had a gap in ``fit``, with 1 at its gaps.
        min_value: The least value to fill in: one number, or one for each column.
        max_value: The greatest, likewise.

    Attributes:
        mean_: The mean of each column.
        scale_: Its standard deviation.
        components_: W's right singular vectors, with shape ``(rank_, n_features_in_)``.

    >>> table = [[1, 100], [2, 200], [3, np.nan], [4, 400], [5, 500]]
    >>> SpectralImputer(alpha=0.01).fit_transform(table).round()[2]
    array([  3., 300.])
    """

    add_indicator: bool = False
    min_value: Any = -np.inf
    max_value: Any = np.inf

    _indicated = np.zeros(0, int)  # the columns that get an indicator; format 1 stored none

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the columns' scales and factors from ``X``; ``y`` is ignored."""
        table = _table(X, copy=False)
        self._limits(table.shape[1])
        indicate = checks.flag("add_indicator", self.add_indicator)
        observed = ~np.isnan(table)
        if not observed.any():
            raise ValueError("X holds only NaN; at least one observed value is needed.")
        mean, scale = _moments(table, observed)
        entries = _standardised(table, mean, scale)
        options = Options(self, (len(table), int(np.count_nonzero(scale))))
        if not entries.nnz:  # Every column is constant, and W = 0.
            entries = averaged(np.zeros(1, int), np.zeros(1, int), np.zeros(1), entries.shape)
        validate_data(self, X, skip_check_array=True)
        data = Observations(entries, options)
        right = data.sides[1].on_host(self._complete(data, None)[1].right)
        self.mean_, self.scale_, self.components_ = mean, scale, right.T
        self._indicated = np.flatnonzero(~observed.all(axis=0) & indicate)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return a copy of ``X`` with its NaN filled, followed by any indicators."""
        check_is_fitted(self)
        table = _table(X, copy=True)
        validate_data(self, X, reset=False, skip_check_array=True)
        gaps, indicators = np.isnan(table).any(axis=1), np.isnan(table[:, self._indicated])
        part = table[gaps]
        entries = _standardised(part, self.mean_, self.scale_)
        factors = regress_rows(entries, self.components_.T, self._ridges, check_device(self.device))
        estimate = self.mean_ + self.scale_ * (factors @ self.components_)
        table[gaps] = np.where(np.isnan(part), estimate.clip(*self._limits(table.shape[1])), part)
        return np.hstack([table, indicators]) if len(self._indicated) else table

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the columns' names, and those of the indicators as scikit-learn spells them."""
        names = super().get_feature_names_out(input_features)
        return np.append(names, "missingindicator_" + names[self._indicated])

    def _limits(self, width: int) -> list[np.ndarray]:
        limits = []
        for name, default in ("min_value", -np.inf), ("max_value", np.inf):
            given = getattr(self, name)
            limit = as_numbers(name, default if given is None else given)
            if limit.shape not in ((), (width,)) or np.isnan(limit).any():
                raise ValueError(f"{name} is {given!r}; give one number, or {width} of them.")
            limits.append(limit)
        if (limits[0] > limits[1]).any():
            raise ValueError(f"min_value is {self.min_value}, above max_value, {self.max_value}.")
        return limits


def _table(X: Any, *, copy: bool) -> np.ndarray:
    """``X`` as a float array, with NaN in its masked cells."""
    if issparse(X := on_host(X)):
        raise TypeError(
            "X is sparse, but SpectralImputer needs a dense table with NaN in its gaps. If the "
            "entries that X does not store are the gaps, use MatrixCompletion."
        )
    dtypes = [np.float64, np.float32]
    return check_array(X, dtype=dtypes, ensure_all_finite="allow-nan", copy=copy, input_name="X")


def _standardised(table: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> csr_array:
    """The observed cells of the columns that vary; the others say nothing about the rest."""
    rows, columns = np.nonzero(~np.isnan(table) & (scale > 0))
    values = (table[rows, columns] - mean[columns]) / scale[columns]
    kept = abs(values) < _OUTLYING
    return averaged(rows[kept], columns[kept], values[kept], table.shape)


def _moments(table: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means, and their standard deviations or 0 for mere rounding, at any scale."""
    filled = np.where(observed, table, 0).astype(np.float64)
    # Dividing by a power of two is exact, and a second pass removes the first's rounding error.
    unit = np.ldexp(1.0, np.frexp(np.abs(filled).max(axis=0))[1] - 1)
    filled /= unit
    counts = np.maximum(observed.sum(axis=0), 1)
    mean = filled.sum(axis=0) / counts
    mean += (filled - mean).sum(axis=0, where=observed) / counts
    scale = np.sqrt(np.square(filled - mean).sum(axis=0, where=observed) / counts)
    return unit * mean, unit * scale * (scale > 2 * np.finfo(table.dtype).eps * np.abs(mean))
