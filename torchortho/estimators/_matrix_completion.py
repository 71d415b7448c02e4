"""Predict the missing entries of a sparsely observed matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from torchortho._core import checks
from torchortho.estimators import _ids
from torchortho.estimators._completion.entries import averaged, counts, sampled, with_values
from torchortho.estimators._completion.estimator import Completer
from torchortho.estimators._completion.linalg import regress_rows
from torchortho.estimators._completion.observations import Observations, Options
from torchortho.estimators._completion.pairs import column_names, read_entries, read_pairs
from torchortho.estimators._settings import check_device

_AXES = "row", "column"
#: The fitted arrays that have an item for each id, the rows' before the columns'.
_BY_ID = [f"{axis}_{item}_" for item in ("ids", "factors", "biases") for axis in _AXES]


@dataclass(eq=False, repr=False, kw_only=True)
class MatrixCompletion(RegressorMixin, Completer):
    """A model of a sparsely observed matrix, such as ratings, which predicts its other entries.

    It minimises `½Σ(y − μ − bᵢ − cⱼ − Wᵢⱼ)² + (bias_alpha/2)(‖b‖² + ‖c‖²) + alpha·penalty(W)` over
    the observed entries, whose mean is μ.

    Args:
        penalty: A ``TraceNorm``, ``SpectralKSupportNorm`` or ``SpectralBoxNorm``, or a list of
            them to choose from by validation. None is ``SpectralKSupportNorm(2, squared=True)``,
            or k = 1 where one direction dominates and that validates better.
        alpha: The penalty's strength, or ``"auto"`` to validate it along a warm-started path.
        radius: If given, W is constrained to ``penalty.norm(W) <= radius`` and not penalised.
        biases: Whether to fit μ, b and c. If False, the values are not centred either.
        bias_alpha: The biases' ridge. ``"auto"`` estimates it from the data, and validates it too
            when ``alpha`` is validated.
        threshold: W's singular values up to this level are dropped after the fit; or ``"auto"``.
            A very low level also keeps those of the box norm's sparse part, up to ``max_rank``.
        clip: Whether predictions are clipped to the range of the observed values.
        max_rank: A limit on the rank of the factors, or None to let it grow as needed. ``"auto"``
            validates a limit when ``alpha`` is validated, and otherwise sets none.
        tol: Stop when the gap is at most this share of the objective. Below 1e-4 the solver works
            in float64, and otherwise in float32.
        max_iter: The most steps in one fit. A step updates either the rows or the columns.
        metric: The validation error, ``"rmse"`` or ``"mae"``.
        validation_fraction: The share of the entries that validates, unless ``fit`` gets ``X_val``.
        random_state: Chooses those entries.
        device: Where to compute. Inputs can be anywhere, and results are NumPy arrays.

    Attributes:
        row_ids_: The rows' ids, in the order of the arrays below.
        column_ids_: The columns' ids, likewise.
        row_factors_: `U diag(σ)`, where `W = U diag(σ) Vᵀ` after thresholding.
        column_factors_: V.
        singular_values_: σ.
        rank_: The length of σ.
        mean_: μ.
        row_biases_: b.
        column_biases_: c.
        penalty_: The penalty that was used.
        alpha_: The strength that was used; None with ``radius``.
        bias_alpha_: The biases' ridge that was used; None without biases.
        threshold_: The threshold that was used.
        norm_: The norm of W, before thresholding.
        objective_: The objective, before thresholding.
        gap_: A bound on its excess over the optimum. It is loose where a rank limit binds. Unless
            the matrix has a short side, it rests on Lanczos's estimates, and is not a proof.
        converged_: Whether the gap met ``tol``, or the objective stalled at the rank limit.
        n_iter_: The steps of the last fit.
        path_: One dict for each validated fit: ``candidate`` (the penalty's place in the list),
            ``alpha``, ``bias_alpha``, ``max_rank``, ``threshold``, ``rank`` (after thresholding)
            and ``error``.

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

    @staticmethod
    def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
        return {"_spans": [0, 0], "_packed": {}, **state}

    @property
    def _held(self) -> dict[str, Any]:
        """Where the `_BY_ID` arrays are: with the other attributes, unless they are packed."""
        return self._packed or self.__dict__

    def __getattr__(self, name: str) -> Any:
        # A packed array omits the empty rows or columns, which are put back when the user reads it.
        if name not in vars(self).get("_packed", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        axis = _BY_ID.index(name) % 2
        ids, places = _ids.unpacked(self._packed[_BY_ID[axis]], self._spans[axis])
        if name in _BY_ID[:2]:
            return ids
        whole = np.zeros((len(ids), *self._packed[name].shape[1:]))
        whole[places] = self._packed[name]
        return whole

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
        """Fit the observed entries, and return the estimator.

        Args:
            X: (row id, column id) pairs: an array or DataFrame of shape (n, 2), a ``MultiIndex`` or
                a list. Ids are any hashable values. Or a sparse matrix, whose ids are positions.
                Where most of over 1,000 positions are empty, they are not stored or recommended.
            y: The value at each pair; None for a sparse ``X``.
            X_val: Pairs on which to choose the settings that are left to validation, and which are
                never trained on. By default a random part of ``X`` serves, and all of it is refit.
            y_val: Their values.
        """
        pairs, values = read_entries(X, y)
        # The solver never sees the empty rows or columns of a sparse matrix that is mostly those.
        given = pairs.rows, pairs.columns
        kept = [ids if pairs.values is None else _ids.packed(ids) for ids in given]
        # An axis that was packed keeps its full length as its span; any other has a span of 0.
        spans = [0 if a is b else len(a.distinct) for a, b in zip(given, kept, strict=True)]
        ids = kept[0].distinct, kept[1].distinct
        indices, shape = (_ids.index_of(ids[0]), _ids.index_of(ids[1])), (len(ids[0]), len(ids[1]))
        _ids.check_spellings("row", ids[0])
        _ids.check_spellings("column", ids[1])
        options = Options(self, shape)
        entries = averaged(kept[0].codes, kept[1].codes, values, shape)
        del pairs, given, kept
        names, validation = column_names(X), None
        if X_val is not None:
            pairs, values = read_entries(X_val, y_val, names, "_val")
            i, j = map(_ids.find, _AXES, (pairs.rows, pairs.columns), ids, indices, spans)
            known = (i >= 0) & (j >= 0)  # W cannot predict the others.
            validation = averaged(i[known], j[known], values[known], shape)
            if not validation.nnz:
                raise ValueError("No pair in X_val has both its ids in X; use the same kind of id.")
        elif y_val is not None:
            raise ValueError("Got y_val without X_val; give both, or neither.")

        data = Observations(entries, options)
        best, (left, spectrum, right) = self._complete(data, validation)
        fit, (rows, columns) = best.fit, data.sides
        factors = rows.on_host(left) * spectrum, columns.on_host(right)
        biases = (data.scale * bias.double().cpu().numpy() for bias in fit.factors.biases)
        for name in _BY_ID:
            self.__dict__.pop(name, None)
        arrays = dict(zip(_BY_ID, [*ids, *factors, *biases], strict=True))
        self._spans, self._packed = spans, arrays if any(spans) else {}
        self._held.update(arrays)
        self.mean_ = data.mean
        self.n_features_in_ = 2
        self.bias_alpha_, self.threshold_, self.norm_ = fit.bias_alpha, best.threshold, fit.norm
        self._names, self._indices = names, indices
        self._range, self._baseline = data.range, data.baseline
        self._design = columns.on_host(fit.factors.vectors[1])  # V before the cut
        self._bias_ridge, self._share = fit.bias_ridge, fit.share
        self._occupied = tuple(count > 0 for count in counts(entries))
        self._entries = entries.data, entries.indices, entries.indptr
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the (row id, column id) pairs ``X``, or the entries of ``X.tocoo()`` in order."""
        check_is_fitted(self)
        pairs = read_pairs("X", X, self._names)
        rows, columns = self._positions(0, pairs.rows), self._positions(1, pairs.columns)
        predicted = np.where((rows >= 0) & (columns >= 0), self.mean_, self._baseline)
        predicted += (rows >= 0) * self._held["row_biases_"][rows]
        predicted += (columns >= 0) * self._held["column_biases_"][columns]
        known = np.flatnonzero((rows >= 0) & (columns >= 0))
        factors = self._held["row_factors_"], self._held["column_factors_"]
        predicted[known] += sampled(*factors, rows[known], columns[known])
        if self._share and not self.threshold_ and len(known):
            # Uncut, the box norm's W also has a sparse part, at the observed entries.
            observed = self._observed()
            places = with_values(observed, np.arange(observed.nnz) + 1)[rows[known], columns[known]]
            seen, values = known[places > 0], observed.data[places[places > 0] - 1]
            predicted[seen] += self._share * (values - predicted[seen])
        return self._clipped(predicted)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R² of the predictions for the pairs ``X``, or for the entries of a sparse matrix."""
        X = list(X) if isinstance(X, Iterator) else X  # It is read twice.
        pairs, values = read_entries(X, y)
        check_is_fitted(self)
        if pairs.values is not None and X.shape[0] < 0.75 * len(self.row_ids_):
            raise ValueError(
                f"The sparse X has {X.shape[0]} rows and the model {len(self.row_ids_)}, as if a "
                "split had renumbered them. Give X the model's shape, or pass pairs and values."
            )
        return super().score(X, values, sample_weight)

    def recommend(
        self,
        rows: Any = None,
        n: int = 10,
        *,
        return_scores: bool = False,
        candidates: Any = None,
        min_ratings: int = 0,
    ) -> list[np.ndarray] | tuple[list[np.ndarray], list[np.ndarray]]:
        """For each row id, the ids of the ``n`` unobserved columns predicted highest, best first.

        Args:
            rows: Row ids; by default ``row_ids_``.
            n: How many columns. A row that has fewer left gets a shorter array.
            return_scores: Return the predictions too, as a second list. The order is that of the
                unclipped ones.
            candidates: The only column ids to choose from. Unknown ones are left out.
            min_ratings: Leave out the columns that have fewer observed values.
        """
        check_is_fitted(self)
        n, least = checks.integer("n", n), checks.integer("min_ratings", min_ratings, 0)
        return_scores = checks.flag("return_scores", return_scores)
        held, observed, device = self._held, self._observed(), check_device(self.device)
        rows = self.row_ids_ if rows is None else rows
        positions = self._positions(0, _ids.read_ids("rows", rows))
        offered = np.flatnonzero(counts(observed)[1] >= least)
        if candidates is not None:
            listed = list(candidates) if isinstance(candidates, (set, frozenset)) else candidates
            listed = self._positions(1, _ids.read_ids("candidates", listed))
            offered = np.intersect1d(offered, listed)
        if np.ptp(observed.data) <= 1e-15 * abs(self._baseline):
            raise ValueError(
                f"All observed values equal {self._baseline:g}, so there is nothing to rank by. "
                "For clicks or purchases, use a model of implicit feedback, or add zeros."
            )
        # Extra columns make one product yield the biases and the baseline too.
        extra = [np.ones(observed.shape[1]), held["column_biases_"], self._occupied[1]]
        right = np.column_stack([held["column_factors_"], *extra])[offered]
        transposed = torch.as_tensor(right, device=device).mT
        ids, scores, batch = [], [], max(1, 2**22 // max(len(offered), 1))
        for part in np.split(positions, range(batch, len(positions), batch)):
            known = part >= 0
            level = self._baseline + known * held["row_biases_"][part]
            extra = [level, np.ones(len(part)), known * (self.mean_ - self._baseline)]
            left = np.column_stack([held["row_factors_"][part] * known[:, None], *extra])
            predicted = torch.as_tensor(left, device=device) @ transposed
            seen = observed[part[known]][:, offered].tocoo()
            cells = np.stack([np.flatnonzero(known)[seen.row], seen.col])
            predicted[tuple(torch.as_tensor(cells, device=device))] = -torch.inf
            best = (found.cpu().numpy() for found in predicted.topk(min(n, len(offered))))
            for values, columns in zip(*best, strict=True):
                unseen = values > -np.inf
                ids.append(held["column_ids_"][offered[columns[unseen]]])
                scores.append(self._clipped(values[unseen]))
        return (ids, scores) if return_scores else ids

    def fold_in(self, X: Any, y: Any = None) -> Self:
        """Add rows to the model by fitting their factors and biases, with all else fixed.

        A row that the model has already is refit to its old and new values, the new replacing the
        old at the same column. Values in unknown columns are ignored. In a sparse ``X`` the ids are
        the positions, so the new rows stand below the old ones. ``X`` and ``y`` are otherwise as in
        ``fit``. The estimator is changed in place, and returned.
        """
        check_is_fitted(self)
        pairs, values = read_entries(X, y, self._names)
        held, given = self._held, pairs.rows
        if pairs.values is not None and X.shape[0] < len(self.row_ids_):
            raise ValueError(
                f"A sparse X numbers its rows from 0, so its {X.shape[0]} rows would change the "
                f"first of the model's {len(self.row_ids_)}; stack the new rows below as many "
                "empty ones, or pass (row id, column id) pairs."
            )
        distinct = given.distinct
        if pairs.values is not None:  # Empty rows within the span have their places already.
            distinct = np.union1d(distinct[self._spans[0] :], given.codes)
        added = distinct[[key not in self._indices[0] for key in _ids.keys(distinct)]]
        _ids.check_spellings("row", added, held["row_ids_"])
        row_ids = _ids.joined(held["row_ids_"], added)
        index = _ids.index_of(row_ids)
        rows, columns = pairs.rows.positions(index), self._positions(1, pairs.columns)
        known, shape = columns >= 0, (len(row_ids), len(held["column_ids_"]))
        new, old = (rows[known], columns[known], values[known]), self._observed().tocoo()
        replaced = np.ravel_multi_index(new[:2], shape)
        kept = ~np.isin(np.ravel_multi_index(old.coords, shape), replaced)
        i, j, values = map(np.append, (old.row[kept], old.col[kept], old.data[kept]), new)
        merged, touched = averaged(i, j, values, shape), np.unique(rows[known])
        factors, biases = self._fitted_rows(merged[touched])

        held["row_factors_"] = np.pad(held["row_factors_"], ((0, len(added)), (0, 0)))
        held["row_biases_"] = np.pad(held["row_biases_"], (0, len(added)))
        held["row_factors_"][touched], held["row_biases_"][touched] = factors, biases
        held["row_ids_"], self._indices = row_ids, (index, self._indices[1])
        self._entries = merged.data, merged.indices, merged.indptr
        self._occupied = np.diff(merged.indptr) > 0, self._occupied[1]
        return self

    def _fitted_rows(self, entries: csr_array) -> tuple[np.ndarray, np.ndarray]:
        """The factors and the bias of each row of ``entries``, with the columns' held fixed."""
        design, ridges, width = self._design, self._ridges, len(self._ridges)
        if self._bias_ridge:
            design = np.hstack([design, np.ones((len(design), 1))])
            ridges = np.append(ridges, self._bias_ridge)
        offsets = self.mean_ + self._held["column_biases_"][entries.indices]
        entries = with_values(entries, entries.data - offsets)
        solved = regress_rows(entries, design, ridges, check_device(self.device))
        factors = solved[:, :width] @ (self._design.T @ self._held["column_factors_"])
        if self._share and self.threshold_:
            # The cut projects the sparse part of the box norm's W too.
            fitted = sampled(solved, design, *entries.tocoo().coords)
            residual = with_values(entries, entries.data - fitted)
            factors += self._share * (residual @ self._held["column_factors_"])
        return factors, solved[:, width:].sum(axis=1)

    def _observed(self) -> csr_array:
        shape = len(self._held["row_ids_"]), len(self._held["column_ids_"])
        return csr_array(self._entries, shape)

    def _positions(self, axis: int, ids: _ids.Ids) -> np.ndarray:
        """Where the ids are in the model, with −1 for those that are unknown or have no value."""
        known = self._held[_BY_ID[axis]]
        positions = _ids.find(_AXES[axis], ids, known, self._indices[axis], self._spans[axis])
        return np.where(self._occupied[axis][positions], positions, -1)

    def _clipped(self, predicted: np.ndarray) -> np.ndarray:
        return predicted.clip(*self._range) if self.clip else predicted
