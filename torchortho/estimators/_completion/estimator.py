"""What the two completion estimators share: their parameters, the validation and the last fit."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning

from torchortho._core.products import tf32_off
from torchortho.estimators._completion.cut import Triplets, cut
from torchortho.estimators._completion.observations import Observations
from torchortho.estimators._completion.search import Trial, validated
from torchortho.estimators._settings import Penalised


@dataclass(eq=False, repr=False)
class Completer(Penalised):
    """An estimator that completes a matrix.

    What it learns is kept as arrays, numbers and built-in containers, besides ``penalty_``, so that
    a pickle outlives changes to the solver.
    """

    penalty: Any = None
    alpha: float | str = "auto"
    _: KW_ONLY
    max_rank: int | str | None = "auto"
    tol: float = 1e-3
    max_iter: int = 2000
    validation_fraction: float = 0.1
    random_state: int | np.random.RandomState | None = 0
    device: str | torch.device | None = None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "rank_")

    @property
    def max_rank_(self) -> int:
        """The least ``max_rank`` that admits the fitted W, both before and after its threshold."""
        return max(len(self._ridges), self.rank_, 1)

    def _complete(self, data: Observations, validation: csr_array | None) -> tuple[Trial, Triplets]:
        """Fit ``data``, record the shared attributes, and return the fit with W after its cut."""
        options = data.options
        with torch.no_grad(), tf32_off(), torch.autocast(options.device.type, enabled=False):
            best, path = validated(data, validation)
            fit, triplets = best.fit, cut(data, best.fit, best.threshold)
        refuted = fit.gap < -2 * fit.rounding
        # Under a limit that binds, the solver stops before max_iter only if the objective stalls.
        converged = fit.converged or (fit.at_limit and fit.n_iter < options.max_iter)
        if refuted:
            warnings.warn(
                f"The lower bound lies {-fit.gap:.3g} above the objective, {fit.objective:.6g}, so "
                "there is no gap. This is a fault in torchortho; try a smaller tol.",
                RuntimeWarning,
                stacklevel=3,
            )
        elif not converged:
            warnings.warn(
                f"Stopped after {fit.n_iter} iterations with a gap of {fit.gap:.3g} on an "
                f"objective of {fit.objective:.3g}; raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )
        self.singular_values_, self.rank_ = triplets.spectrum, len(triplets.spectrum)
        self.penalty_ = options.penalties[best.candidate]
        self.alpha_ = None if options.radius else fit.setting.strength
        self.objective_, self.gap_ = fit.objective, None if refuted else abs(fit.gap) + fit.rounding
        self.converged_, self.n_iter_, self.path_ = converged and not refuted, fit.n_iter, path
        self._ridges = fit.factors.ridges.numpy()
        return best, triplets
