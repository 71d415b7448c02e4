"""What the estimators built on ``solve`` share: folds, the search for alpha, and the last fit."""

import functools
import numbers
import warnings
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, PredefinedSplit, check_cv
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm import tqdm

from torchortho import solvers
from torchortho._core import checks
from torchortho.estimators import _inputs
from torchortho.estimators._ids import read_ids
from torchortho.estimators._settings import Penalised
from torchortho.losses._base import Datafit
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of
from torchortho.solvers import Solution
from torchortho.solvers._path import ranges

#: Rows to train on, and rows to validate on.
Split = tuple[np.ndarray, np.ndarray]

_STEPS = 9  # the length of the coarse grid of alpha
_SLIGHT = 1e-2  # a relative change in the validation loss that is too small to act on


class Fold(NamedTuple):
    """The loss on the training rows; a fit's summed error on the others; their total weight."""

    loss: Datafit
    error: Callable[[Solution], float]
    size: float


def stratified(strata: np.ndarray, count: int, random_state: Any) -> list[Split]:
    """Deal the shuffled rows of each stratum in turn to ``count`` folds.

    Unlike ``StratifiedKFold`` it takes strata of any size, such as a task with a single row.
    """
    order = check_random_state(random_state).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    fold = order.argsort() % count
    return list(PredefinedSplit(fold).split())


@dataclass(eq=False, repr=False)
class LinearModel(Penalised):
    """An estimator that minimises a loss of linear scores plus ``alpha * penalty(coef_)``."""

    penalty: Penalty | None = None
    alpha: float | str = "auto"
    _: KW_ONLY
    fit_intercept: bool = True
    cv: Any = 5
    solver: str = "auto"
    tol: float = 1e-6
    max_iter: int = 10_000
    random_state: Any = 0
    verbose: bool = False
    device: torch.device | str | None = None

    #: Validation needs no more accuracy, and no more warm-started iterations, than these.
    _search_tol, _search_iterations = 1e-4, 500

    #: Metadata routing passes ``groups`` to ``fit`` by default, as it does to ``GroupKFold``.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _table(self, X: Any) -> Any:
        """Return the table to predict from, if it has the columns that ``fit`` saw."""
        check_is_fitted(self, "coef_")
        return validate_data(self, _inputs.table(X), reset=False, skip_check_array=True)

    def _splits(
        self, X: Any, y: np.ndarray, strata: np.ndarray, weights: np.ndarray, groups: Any
    ) -> list[Split]:
        """Return the splits that ``cv`` asks for, less the rows that have no weight."""
        rows, cv = np.arange(len(y)), self.cv
        if groups is not None:
            groups = read_ids("groups", groups).codes
            if len(groups) != len(y):
                raise ValueError(f"groups has {len(groups)} entries, but X has {len(y)} rows.")
        if cv is None or isinstance(cv, numbers.Number):
            count, rows = 5 if cv is None else checks.integer("cv", cv, 2), rows[weights > 0]
            if groups is None:
                splits = stratified(strata[rows], count, self.random_state)
            elif (distinct := len(set(groups[rows]))) > 1:
                count = min(count, distinct)
                folds = GroupKFold(count, shuffle=True, random_state=self.random_state)
                splits = list(folds.split(rows, groups=groups[rows]))
            else:
                raise ValueError('groups has only one group, but alpha="auto" must hold one out.')
        else:
            splits = list(check_cv(cv).split(X, y, groups))
        parts = [(rows[train], rows[held]) for train, held in splits]
        return [(train[weights[train] > 0], held[weights[held] > 0]) for train, held in parts]

    def _solve(self, loss: Datafit, penalty: Penalty, alpha: float, **options: Any) -> Solution:
        with warnings.catch_warnings(action="ignore", category=solvers.ConvergenceWarning):
            return solvers.solve(loss, penalty, alpha, solver=self.solver, **options)

    def _negligible(self, count: float) -> float:
        """Return a change in the mean error of ``count`` targets that is too small to act on."""
        return 0.0

    def _settled(self, loss: Datafit, fit: Solution) -> bool:
        """Say whether a smaller alpha would leave the fit much as it is."""
        return False

    def _search(
        self, loss: Datafit, penalty: Penalty, folds: list[Fold], unit: float
    ) -> dict[float, float]:
        """Return the mean validation error of each alpha tried, from the largest down.

        All the folds descend a coarse grid together. They leave it once the error has risen or is
        zero, or go past its end while it still falls, and then try either side of the best value.
        Columns of far smaller scale matter only at far smaller alphas, and get a grid of their own.
        ``unit`` is the weight that counts as one row.
        """
        grids = [np.geomspace(*ends, _STEPS).tolist() for ends in ranges(loss, penalty)]
        ratio, count = grids[0][1] / grids[0][0], sum(fold.size for fold in folds)
        grids[-1] += [grids[-1][-1] * ratio**j for j in range(1, _STEPS)]
        tol, most = max(self.tol, self._search_tol), min(self.max_iter, self._search_iterations)
        solve = functools.partial(self._solve, tol=tol, max_iter=most, progress=False)
        errors: dict[float, float] = {}

        def attempt(alpha: float, starts: list[Any]) -> list[Solution]:
            pairs = zip(folds, starts, strict=True)
            fits = [solve(fold.loss, penalty, alpha, init=start) for fold, start in pairs]
            errors[alpha] = sum(f.error(fit) for f, fit in zip(folds, fits, strict=True)) / count
            bar.update()
            return fits

        with tqdm(desc="alpha", leave=False, disable=not self.verbose) as bar:
            best, fits = grids[0][0], attempt(grids[0][0], [None] * len(folds))
            best_fits = fits
            for grid in grids:
                for step, alpha in enumerate(grid, 1):
                    if alpha >= (last := min(errors)) * ratio**0.5:
                        continue
                    fits = attempt(alpha, fits)
                    gain = errors[best] - errors[alpha]
                    if gain > 0:
                        best, best_fits = alpha, fits
                    slight = _SLIGHT * errors[best] + self._negligible(count / unit)
                    risen = step > 2 and errors[alpha] >= errors[last] > errors[best] + slight
                    stalled = step >= _STEPS and gain <= slight
                    settled = map(self._settled, [fold.loss for fold in folds], fits)
                    if errors[best] == 0 or risen or stalled or all(settled):
                        break
            for alpha in (best / ratio**0.5, best * ratio**0.5):
                if alpha > min(errors):
                    attempt(alpha, best_fits)
        return dict(sorted(errors.items(), reverse=True))

    def _minimise(
        self, X: Any, loss: Datafit, penalty: Penalty, folds: Iterable[Fold], weights: np.ndarray
    ) -> Solution:
        """Choose alpha if need be, fit all the data, and record all but the weights."""
        alpha, tol = checks.auto_or_number("alpha", self.alpha), checks.number("tol", self.tol)
        max_iter = checks.integer("max_iter", self.max_iter)
        progress = bool(self.verbose)  # As in scikit-learn, verbose may be a number.
        errors: dict[float, float] = {}
        if alpha is None and traits_of(penalty).is_constraint:
            alpha = 1.0  # A constraint has no strength to choose.
        elif alpha is None:
            if not (usable := list(folds)):
                raise ValueError(
                    'alpha="auto" found no fold with targets both to train and to validate on, as '
                    "when each task has 1 sample. Give alpha a number, or pass more data."
                )
            # Weights that average under 1 cannot be counts of rows, so their mean counts as one.
            errors = self._search(loss, penalty, usable, min(weights[weights > 0].mean(), 1.0))
            del usable
            alpha = min(errors, key=errors.__getitem__)
        fit = self._solve(loss, penalty, alpha, tol=tol, max_iter=max_iter, progress=progress)
        if not fit.converged:
            proved = "" if fit.gap is None else f", within {fit.gap:.2g} of the optimum"
            warnings.warn(
                f"{type(self).__name__} stopped after {fit.n_iter} iterations at an objective of "
                f"{fit.objective:.6g}{proved}. Standardise the features, or raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )
        validate_data(self, X, skip_check_array=True)
        self.penalty_, self.alpha_ = penalty, alpha
        self.alphas_, self.validation_errors_ = np.array([*errors]), np.array([*errors.values()])
        self.objective_, self.gap_, self.n_iter_ = fit.objective, fit.gap, fit.n_iter
        self.converged_ = fit.converged
        return fit
