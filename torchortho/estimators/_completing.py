"""The parameters and fitted attributes that the two completion estimators share."""

from typing import Any

import numpy as np
import torch

from torchortho.estimators._completion.plan import Plan, Solution
from torchortho.estimators._settings import Penalised, check_device, check_penalty
from torchortho.penalties._base import Penalty


class Completing(Penalised):
    """An estimator that completes a matrix.

    What it learns is kept as arrays, numbers and built-in containers, besides ``penalty_``, so that
    a pickle outlives changes to the solver.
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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "rank_")

    def _plan(self) -> Plan:
        params = self.get_params(deep=False)
        penalty, device = params.pop("penalty"), params.pop("device")
        listed = penalty if isinstance(penalty, (list, tuple)) else [penalty]
        if not listed:
            raise ValueError("penalty is an empty list; give at least one penalty, or None.")
        return Plan([check_penalty(item) for item in listed], check_device(device), **params)

    def _keep(self, solution: Solution) -> None:
        fit = solution.fit
        self.singular_values_, self.rank_ = solution.spectrum, len(solution.spectrum)
        self.penalty_ = solution.penalty
        self.alpha_ = None if fit.setting.form == "ball" else fit.setting.strength
        self.objective_, self.gap_ = fit.objective, fit.gap
        self.converged_, self.n_iter_, self.path_ = fit.converged, fit.n_iter, solution.path
        self._ridges = solution.ridges
