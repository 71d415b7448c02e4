"""Predict the missing entries of a sparsely observed matrix."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from torchortho._core import checks
from torchortho.estimators import _ids
from torchortho.estimators._completion.entries import Entries, sampled
from torchortho.estimators._completion.estimator import Completer
from torchortho.estimators._completion.observations import Observations
from torchortho.estimators._completion.pairs import column_names, read_pairs, read_values
from torchortho.estimators._completion.rows import regress_rows
from torchortho.estimators._settings import check_device


@dataclass(eq=False, repr=False, kw_only=True)
class MatrixCompletion(RegressorMixin, Completer):
    """Minimise ½Σ(y − μ − bᵢ − cⱼ − Wᵢⱼ)² + (bias_alpha/2)(‖b‖² + ‖c‖²) + alpha·penalty(W).

    The sum runs over the observed entries, and μ is their mean. W is kept as factors, so a step
    costs O(entries × rank). A repeated pair counts once, with the mean of its values. A pair whose
    row or column is unknown or empty gets the baseline: μ plus the bias that is known.

    Args:
        penalty: A ``TraceNorm``, ``SpectralKSupportNorm`` or ``SpectralBoxNorm``, or a list of
            them to choose from by validation. None is ``SpectralKSupportNorm(2, squared=True)``.
        alpha: The penalty's strength, or ``"auto"`` to validate it along a warm-started path.
        radius: If given, W is constrained to ``penalty.norm(W) <= radius`` and not penalised.
        biases: Whether to fit μ, b and c. If False, the values are not centred either.
        bias_alpha: The biases' ridge. ``"auto"`` estimates it from the data, and validates it too
            when ``alpha`` is validated.
        threshold: W's singular values up to this level are dropped after the fit; or ``"auto"``.
        clip: Whether predictions are clipped to the range of the observed values.
        max_rank: A limit on the rank of the factors, which otherwise grows as needed.
        tol: Stop when the gap is at most this share of the objective. Below 1e-4 the solver works
            in float64, and otherwise in float32.
        max_iter: The most steps in one fit. A step updates either the rows or the columns.
        metric: The validation error, ``"rmse"`` or ``"mae"``.
        validation_fraction: The share of the entries that validates, unless ``fit`` gets ``X_val``.
        random_state: Chooses those entries.
        device: Where to compute. Inputs can be anywhere, and results are NumPy arrays.

    Attributes:
        row_ids_, column_ids_: The ids, in the order of the arrays below.
        row_factors_, column_factors_: U diag(σ) and V, after thresholding.
        singular_values_, rank_: σ and its length, after thresholding.
        mean_, row_biases_, column_biases_: μ, b and c.
        penalty_, alpha_, bias_alpha_, threshold_: The settings used, or None if they do not apply.
        norm_, objective_, gap_: The norm of W, the objective, and a bound on its excess over the
            optimum, all before thresholding.
        converged_, n_iter_: Whether the gap met ``tol``, and the steps of the last fit.
        path_: One dict for each validated fit: ``candidate`` (the penalty's place in the list),
            ``alpha``, ``bias_alpha``, ``threshold``, ``rank`` (after thresholding) and ``error``.

    >>> pairs = [("ann", "alien"), ("ann", "brazil"), ("bo", "alien"), ("cy", "brazil")]
    >>> model = MatrixCompletion(alpha=0.1).fit(pairs, [5, 2, 4, 1])
    >>> model.recommend(["bo", "cy"], n=1)
    [array(['brazil'], dtype=object), array(['alien'], dtype=object)]
    """

    radius: float | None = None
    biases: bool = True
    bias_alpha: float | str = "auto"
    threshold: float | str = 0.0
    clip: bool = True
    metric: str = "rmse"
    tol: float = 0.01

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the two columns of ``X``, if ``fit`` got a frame that names them."""
        if not (self._names and all(isinstance(name, str) for name in self._names)):
            raise AttributeError("feature_names_in_ needs a fit on a frame with named columns.")
        return np.array(self._names, dtype=object)

    def fit(self, X: Any, y: Any = None, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Fit the values ``y`` at the (row id, column id) pairs ``X``, or a sparse matrix ``X``.

        Whatever is left to validation is chosen on ``X_val`` and ``y_val``, which are never
        trained on. Without them, it is chosen on a random part of ``X``, and all of ``X`` is refit.
        """
        radius = None if self.radius is None else checks.number("radius", self.radius, strict=True)
        options = self._options(
            radius=radius,
            biases=checks.flag("biases", self.biases),
            bias_alpha=checks.auto_or_number("bias_alpha", self.bias_alpha, strict=True),
            threshold=checks.auto_or_number("threshold", self.threshold),
            clip=checks.flag("clip", self.clip),
            metric=checks.choice("metric", self.metric, ("rmse", "mae")),
        )
        if radius and options.alpha:
            raise ValueError("Give alpha to penalise or radius to constrain, but got both.")
        pairs = read_pairs("X", X)
        values = read_values(("X", "y"), pairs, y)
        ids = pairs.rows.distinct, pairs.columns.distinct
        indices = _ids.index_of(ids[0]), _ids.index_of(ids[1])
        shape = len(ids[0]), len(ids[1])
        entries = Entries.averaged(pairs.rows.codes, pairs.columns.codes, values, shape)
        del pairs
        names = column_names(X)
        validation = None
        if X_val is not None:
            validation = _validation_entries(X_val, y_val, indices, names)
        elif y_val is not None:
            raise ValueError("Got y_val without X_val; give both, or neither.")

        data = Observations(entries, options)
        best, (left, spectrum, right) = self._complete(data, validation)
        fit, (rows, columns) = best.fit, data.sides
        self.row_ids_, self.column_ids_ = ids
        self.row_factors_, self.column_factors_ = (
            rows.on_host(left) * spectrum,
            columns.on_host(right),
        )
        biases = (data.scale * bias.double().cpu().numpy() for bias in fit.factors.biases)
        self.mean_, (self.row_biases_, self.column_biases_) = data.mean, biases
        self.bias_alpha_, self.threshold_, self.norm_ = fit.bias_alpha, best.threshold, fit.norm
        self.n_features_in_ = 2
        self._names, self._indices = names, indices
        self._range, self._baseline = data.range, data.baseline
        self._design = columns.on_host(fit.factors.vectors[1])  # V before the cut
        self._bias_ridge, self._share = fit.bias_ridge, fit.share
        self._occupied = tuple(count > 0 for count in entries.counts())
        self._entries = entries.compressed()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the (row id, column id) pairs ``X``, or the entries of ``X.tocoo()`` in order."""
        check_is_fitted(self)
        pairs = read_pairs("X", X, self._names)
        rows, columns = self._positions(0, pairs.rows), self._positions(1, pairs.columns)
        predicted = self._offsets(rows, columns)
        known = np.flatnonzero((rows >= 0) & (columns >= 0))
        predicted[known] += sampled(
            self.row_factors_, self.column_factors_, rows[known], columns[known]
        )
        if self._share and not self.threshold_ and len(known):
            # Uncut, the box norm's W also has a sparse part, at the observed entries.
            numbered = self._observed()
            observed, numbered.data = numbered.data, np.arange(1, numbered.nnz + 1)
            places = numbered[rows[known], columns[known]]
            seen, values = known[places > 0], observed[places[places > 0] - 1]
            predicted[seen] += self._share * (values - predicted[seen])
        return self._clipped(predicted)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R² of the predictions for the pairs ``X``, or for the entries of a sparse matrix."""
        X = list(X) if isinstance(X, Iterator) else X  # It is read twice.
        values = read_values(("X", "y"), read_pairs("X", X), y)
        return super().score(X, values, sample_weight)

    def recommend(
        self, rows: Any = None, n: int = 10, *, return_scores: bool = False
    ) -> list[np.ndarray] | tuple[list[np.ndarray], list[np.ndarray]]:
        """For each row id, the ids of the ``n`` unobserved columns predicted highest, best first.

        ``rows=None`` stands for ``row_ids_``. A row with fewer such columns gets a shorter array.
        The order follows the unclipped predictions; ``return_scores`` adds those of ``predict``.
        """
        check_is_fitted(self)
        n = min(checks.integer("n", n), len(self.column_ids_))
        return_scores = checks.flag("return_scores", return_scores)
        positions = self._positions(
            0, _ids.read_ids("rows", self.row_ids_ if rows is None else rows)
        )
        device = check_device(self.device)
        # Extra columns make one product yield the biases and the baseline too.
        ones = np.ones(len(self.column_ids_))
        extra = np.stack([ones, self.column_biases_, self._occupied[1]], axis=1)
        right = torch.as_tensor(np.hstack([self.column_factors_, extra]), device=device)
        observed, ids, scores = self._observed(), [], []
        batch = max(1, 2**22 // len(right))
        for part in np.split(positions, range(batch, len(positions), batch)):
            known = part >= 0
            level = self._baseline + known * self.row_biases_[part]
            extra = np.stack([level, np.ones(len(part)), known * (self.mean_ - self._baseline)], 1)
            left = np.hstack([self.row_factors_[part] * known[:, None], extra])
            predicted = torch.as_tensor(left, device=device) @ right.mT
            seen = observed[part[known]].tocoo()
            cells = np.stack([np.flatnonzero(known)[seen.row], seen.col])
            predicted[tuple(torch.as_tensor(cells, device=device))] = -torch.inf
            best = (found.cpu().numpy() for found in predicted.topk(n))
            for values, columns in zip(*best, strict=True):
                unseen = values > -np.inf
                ids.append(self.column_ids_[columns[unseen]])
                scores.append(self._clipped(values[unseen]))
        return (ids, scores) if return_scores else ids

    def fold_in(self, X: Any, y: Any = None) -> Self:
        """Add rows to the model by fitting their factors and biases, with all else fixed.

        A row that the model has already is refit to its old and new values, the new replacing the
        old at the same column. Values in unknown columns are ignored. In a sparse ``X`` the ids are
        the positions, so the new rows stand below the old ones.
        """
        check_is_fitted(self)
        pairs = read_pairs("X", X, self._names)
        values = read_values(("X", "y"), pairs, y)
        added = pairs.rows.distinct[
            [key not in self._indices[0] for key in _ids.keys(pairs.rows.distinct)]
        ]
        if pairs.values is not None and len(pairs.rows.distinct) < len(self.row_ids_):
            raise ValueError(
                f"A sparse X numbers its rows from 0, so its {X.shape[0]} rows would change the "
                f"first of the model's {len(self.row_ids_)}; stack the new rows below as many "
                "empty ones, or pass (row id, column id) pairs."
            )
        row_ids = _ids.joined(self.row_ids_, added)
        index = _ids.index_of(row_ids)
        rows, columns = pairs.rows.positions(index), self._positions(1, pairs.columns)
        known, shape = columns >= 0, (len(row_ids), len(self.column_ids_))
        new = Entries.averaged(rows[known], columns[known], values[known], shape)
        old = self._observed().tocoo()
        merged = Entries(old.row, old.col, old.data, shape).updated(new)
        touched = new.counts()[0] > 0
        factors, biases = self._fitted_rows(merged.rows_at(touched))

        self.row_factors_ = np.pad(self.row_factors_, ((0, len(added)), (0, 0)))
        self.row_biases_ = np.pad(self.row_biases_, (0, len(added)))
        self.row_factors_[touched], self.row_biases_[touched] = factors, biases
        self.row_ids_, self._indices = row_ids, (index, self._indices[1])
        self._entries = merged.compressed()
        self._occupied = merged.counts()[0] > 0, self._occupied[1]
        return self

    def _fitted_rows(self, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
        """The factors and the bias of each row of ``entries``, with the columns' held fixed."""
        design, ridges, width = self._design, self._ridges, len(self._ridges)
        if self._bias_ridge:
            design = np.hstack([design, np.ones((len(design), 1))])
            ridges = np.append(ridges, self._bias_ridge)
        offsets = self.mean_ + self.column_biases_[entries.columns]
        entries = replace(entries, values=entries.values - offsets)
        solved = regress_rows(entries, design, ridges, check_device(self.device))
        factors = solved[:, :width] @ (self._design.T @ self.column_factors_)
        if self._share and self.threshold_:
            # The cut projects the sparse part of the box norm's W too.
            fitted = sampled(solved, design, entries.rows, entries.columns)
            factors += self._share * (entries.csr(entries.values - fitted) @ self.column_factors_)
        return factors, solved[:, width:].sum(axis=1)

    def _observed(self) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array(self._entries, (len(self.row_ids_), len(self.column_ids_)))

    def _positions(self, axis: int, ids: _ids.Ids) -> np.ndarray:
        """Where the ids are in the model, with −1 for those that are unknown or have no value."""
        positions = ids.positions(self._indices[axis])
        if len(positions) and (positions < 0).all():
            name, own = (("row", self.row_ids_), ("column", self.column_ids_))[axis]
            warnings.warn(
                f"None of the {name} ids is known, so only the baseline applies. Got ids such as "
                f"{_ids.keys(ids.distinct[ids.codes[:1]])[0]!r}, and the model has ids such as "
                f"{_ids.keys(own[:1])[0]!r}.",
                UserWarning,
                stacklevel=3,
            )
        return np.where(self._occupied[axis][positions], positions, -1)

    def _offsets(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        level = np.where((rows >= 0) & (columns >= 0), self.mean_, self._baseline)
        level += (rows >= 0) * self.row_biases_[rows]
        return level + (columns >= 0) * self.column_biases_[columns]

    def _clipped(self, predicted: np.ndarray) -> np.ndarray:
        return predicted.clip(*self._range) if self.clip else predicted


def _validation_entries(X: Any, y: Any, indices: tuple[dict, dict], names: Any) -> Entries:
    """The validation entries whose row and column occur in training; no setting sways the rest."""
    pairs = read_pairs("X_val", X, names)
    values = read_values(("X_val", "y_val"), pairs, y)
    rows, columns = pairs.rows.positions(indices[0]), pairs.columns.positions(indices[1])
    known = (rows >= 0) & (columns >= 0)
    if not known.any():
        raise ValueError(
            "No pair in X_val has both its ids in X; check that the two use the same kind of id."
        )
    shape = len(indices[0]), len(indices[1])
    return Entries.averaged(rows[known], columns[known], values[known], shape)
