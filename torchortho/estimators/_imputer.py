"""Fill the gaps of a table by matrix completion."""

from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from torchortho._core.arrays import on_host
from torchortho.estimators._completion.entries import Entries
from torchortho.estimators._completion.estimator import Completer
from torchortho.estimators._completion.observations import Observations
from torchortho.estimators._completion.rows import regress_rows
from torchortho.estimators._settings import check_device


class SpectralImputer(OneToOneFeatureMixin, TransformerMixin, Completer):
    """Fill NaN from the W that minimises ½Σ(Zᵢⱼ − Wᵢⱼ)² + alpha·penalty(W).

    Z is the table with each column standardised, and the sum runs over its observed cells. Every
    row, seen in ``fit`` or not, is filled by the ridge regression on W's column factors that its
    own values imply. Observed values and the table's shape are kept. An empty row gets the
    columns' means, and a column that was empty in ``fit`` gets 0.

    The arguments mean what they do in :class:`MatrixCompletion`.

    Attributes:
        mean_, scale_: The mean and the standard deviation of each column.
        components_: W's right singular vectors, with shape ``(rank_, n_features_in_)``.
        singular_values_, rank_, penalty_, alpha_, objective_, gap_, converged_, n_iter_, path_:
            As in :class:`MatrixCompletion`, for the standardised table.

    >>> table = [[1, 100], [2, 200], [3, np.nan], [4, 400], [5, 500]]
    >>> SpectralImputer(alpha=0.01).fit_transform(table).round()[2]
    array([  3., 300.])
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the columns' scales and factors from ``X``; ``y`` is ignored."""
        options = self._options()
        table = _table(X, copy=False)
        observed = ~np.isnan(table)
        if not observed.any():
            raise ValueError("X holds only NaN; at least one observed value is needed.")
        mean, scale = _moments(table, observed)
        entries = _standardised(table, mean, scale)
        if not len(entries):  # Every column is constant, and W = 0.
            entries = Entries(np.zeros(1, int), np.zeros(1, int), np.zeros(1), entries.shape)
        validate_data(self, X, skip_check_array=True)
        data = Observations(entries, options)
        right = data.sides[1].on_host(self._complete(data, None)[1].right)
        self.mean_, self.scale_, self.components_ = mean, scale, right.T
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return a copy of ``X`` with its NaN filled."""
        check_is_fitted(self)
        table = _table(X, copy=True)
        validate_data(self, X, reset=False, skip_check_array=True)
        gaps = np.isnan(table).any(axis=1)
        part = table[gaps]
        entries = _standardised(part, self.mean_, self.scale_)
        factors = regress_rows(entries, self.components_.T, self._ridges, check_device(self.device))
        estimate = self.mean_ + self.scale_ * (factors @ self.components_)
        table[gaps] = np.where(np.isnan(part), estimate, part)
        return table


def _table(X: Any, *, copy: bool) -> np.ndarray:
    """``X`` as a float array, with NaN in its masked cells."""
    if scipy.sparse.issparse(X := on_host(X)):
        raise TypeError(
            "X is sparse, but SpectralImputer needs a dense table with NaN in its gaps. If the "
            "entries that X does not store are the gaps, use MatrixCompletion."
        )
    dtypes = [np.float64, np.float32]
    return check_array(X, dtype=dtypes, ensure_all_finite="allow-nan", copy=copy, input_name="X")


def _standardised(table: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> Entries:
    """The observed cells of the columns that vary; the others say nothing about the rest."""
    rows, columns = np.nonzero(~np.isnan(table) & (scale > 0))
    values = (table[rows, columns] - mean[columns]) / scale[columns]
    return Entries(rows, columns, values, (table.shape[0], table.shape[1]))


def _moments(table: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means and standard deviations, at any scale; both are 0 for an empty column."""
    filled = np.where(observed, table, 0).astype(np.float64)
    peak = np.abs(filled).max(axis=0)
    filled /= np.where(peak > 0, peak, 1)
    counts = np.maximum(observed.sum(axis=0), 1)
    mean = filled.sum(axis=0) / counts
    variance = np.square(filled - mean).sum(axis=0, where=observed) / counts
    return peak * mean, peak * np.sqrt(variance)
