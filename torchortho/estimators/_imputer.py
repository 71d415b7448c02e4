"""Fill the gaps of a table by matrix completion."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from torchortho._completion.entries import Entries
from torchortho._completion.fold import regress_rows
from torchortho._completion.plan import arrays
from torchortho.estimators._matrix_completion import MatrixCompletion
from torchortho.estimators._settings import Penalised, check_device
from torchortho.penalties._base import Penalty


class SpectralImputer(OneToOneFeatureMixin, TransformerMixin, Penalised):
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

    def __init__(
        self,
        penalty: Penalty | list[Penalty] | None = None,
        alpha: float | str = "auto",
        *,
        max_rank: int | None = None,
        tol: float = 1e-3,
        max_iter: int = 2000,
        validation_fraction: float = 0.1,
        random_state: int | np.random.RandomState | None = 0,
        device: str | torch.device | None = None,
    ) -> None:
        self.penalty: Any = penalty
        self.alpha = alpha
        self.max_rank = max_rank
        self.tol = tol
        self.max_iter = max_iter
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _table(self, X: Any, *, reset: bool) -> np.ndarray:
        if isinstance(X, torch.Tensor):
            X = X.detach().cpu()
            X = (X if X.dtype == torch.float32 else X.double()).numpy()
        elif np.ma.isMA(X):
            X = np.ma.filled(X if X.dtype == np.float32 else X.astype(np.float64), np.nan)
        dtypes = [np.float64, np.float32]
        return validate_data(
            self, X, reset=reset, dtype=dtypes, ensure_all_finite="allow-nan", copy=not reset
        )

    def _standardised(self, table: np.ndarray) -> Entries:
        """The observed cells of the columns that vary; the others say nothing about the rest."""
        rows, columns = np.nonzero(~np.isnan(table) & (self.scale_ > 0))
        values = (table[rows, columns] - self.mean_[columns]) / self.scale_[columns]
        return Entries(rows, columns, values, (table.shape[0], table.shape[1]))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the columns' scales and factors from ``X``; ``y`` is ignored."""
        model = MatrixCompletion(**self.get_params(deep=False), biases=False, clip=False)
        plan = model._plan()
        table = self._table(X, reset=True)
        observed = ~np.isnan(table)
        if not observed.any():
            raise ValueError("X holds only NaN; at least one observed value is needed.")
        self.mean_, self.scale_ = _moments(table, observed)
        entries = self._standardised(table)
        if not len(entries):  # Every column is constant, and W = 0.
            entries = Entries(np.zeros(1, int), np.zeros(1, int), np.zeros(1), entries.shape)
        outcome = plan.run(entries)
        _, self.singular_values_, right, _, _, self._ridges = arrays(outcome)
        self.components_, self.rank_ = right.T, right.shape[1]
        fit = outcome.fit
        self.penalty_, self.alpha_ = outcome.penalty, fit.setting.strength
        self.objective_, self.gap_, self.converged_ = fit.objective, fit.gap, fit.converged
        self.n_iter_, self.path_ = fit.n_iter, outcome.records
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return a copy of ``X`` with its NaN filled."""
        check_is_fitted(self)
        table = self._table(X, reset=False)
        gaps = np.isnan(table).any(axis=1)
        part = table[gaps]
        factors = regress_rows(
            self._standardised(part), self.components_.T, self._ridges, check_device(self.device)
        )
        estimate = self.mean_ + self.scale_ * (factors @ self.components_)
        table[gaps] = np.where(np.isnan(part), estimate, part)
        return table


def _moments(table: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means and standard deviations, at any scale; both are 0 for an empty column."""
    filled = np.where(observed, table, 0).astype(np.float64)
    peak = np.abs(filled).max(axis=0)
    filled /= np.where(peak > 0, peak, 1)
    counts = np.maximum(observed.sum(axis=0), 1)
    mean = filled.sum(axis=0) / counts
    variance = np.square(filled - mean).sum(axis=0, where=observed) / counts
    return peak * mean, peak * np.sqrt(variance)
