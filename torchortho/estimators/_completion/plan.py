"""From an estimator's parameters to a fit: check them, validate what is open, and refit."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from torch import Tensor

from torchortho._core import checks
from torchortho.estimators._completion.cut import cut
from torchortho.estimators._completion.data import Data, Fit, Options, Setting
from torchortho.estimators._completion.entries import Entries
from torchortho.estimators._completion.norms import Family
from torchortho.estimators._completion.search import Search, stated_strength


@dataclass(frozen=True)
class Solution:
    """A fit, with float64 arrays in the user's units. The triplets are those that the cut keeps."""

    data: Data
    fit: Fit
    penalty: Any
    threshold: float
    path: list[dict[str, Any]]
    left: np.ndarray
    spectrum: np.ndarray
    right: np.ndarray
    biases: tuple[np.ndarray, np.ndarray]
    design: np.ndarray  # the uncut V, on which each row is a regression
    ridges: np.ndarray  # of that regression

    @classmethod
    def of(
        cls, data: Data, fit: Fit, penalty: Any, threshold: float, path: list[dict[str, Any]]
    ) -> "Solution":
        def array(part: Tensor) -> np.ndarray:
            return part.double().cpu().numpy()

        factors, (left, spectrum, right) = fit.factors, cut(data, fit, threshold)
        rows, columns = (side.occupied[:, None] for side in data.sides)
        b, c = (data.scale * array(bias) for bias in factors.biases)
        triplets = array(left * rows), spectrum, array(right * columns)
        regression = array(factors.vectors[1] * columns), array(factors.ridges)
        return cls(data, fit, penalty, threshold, path, *triplets, (b, c), *regression)


def _auto_or_number(name: str, value: object, *, strict: bool = True) -> float | None:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"{name} must be 'auto' or a number; got {value!r}.")
        return None
    return checks.number(name, value, strict=strict)


class Plan:
    """The checked parameters of an estimator. The defaults leave out what only ratings need."""

    def __init__(
        self,
        penalties: list[Any],
        device: torch.device,
        *,
        alpha: object,
        max_rank: object,
        tol: object,
        max_iter: object,
        validation_fraction: object,
        random_state: object,
        radius: object = None,
        biases: object = False,
        bias_alpha: object = "auto",
        threshold: object = 0.0,
        clip: object = False,
        metric: object = "rmse",
    ) -> None:
        self.penalties = penalties
        self.families = [Family.of(penalty) for penalty in self.penalties]
        self.alpha = _auto_or_number("alpha", alpha)
        self.radius = None if radius is None else checks.number("radius", radius, strict=True)
        if self.radius and self.alpha:
            raise ValueError(
                f"Got alpha={self.alpha:g} and radius={self.radius:g}; give alpha to penalise "
                "the norm or radius to constrain it, but not both."
            )
        self.bias_alpha = _auto_or_number("bias_alpha", bias_alpha)
        self.threshold = _auto_or_number("threshold", threshold, strict=False)
        self.clip = checks.flag("clip", clip)
        self.metric = checks.choice("metric", metric, ("rmse", "mae"))
        self.fraction = checks.number("validation_fraction", validation_fraction, strict=True)
        if self.fraction >= 1:
            raise ValueError(f"validation_fraction must be below 1; got {self.fraction:g}.")
        self.random = check_random_state(random_state)
        self.options = Options(
            biases=checks.flag("biases", biases),
            max_rank=None if max_rank is None else checks.integer("max_rank", max_rank),
            tol=checks.number("tol", tol),
            max_iter=checks.integer("max_iter", max_iter),
            device=device,
        )

    def _setting(self, family: Family, strength: float) -> Setting:
        if self.radius is not None:
            return Setting(family, "ball", strength, self.bias_alpha)
        return Setting(family, "squared" if family.squared else "plain", strength, self.bias_alpha)

    def _hold_out(self, entries: Entries) -> tuple[Entries, Entries]:
        count = min(max(round(self.fraction * len(entries)), 1), len(entries) - 1)
        held = self.random.permutation(len(entries)) < count
        return entries.where(~held), entries.where(held)

    def run(self, entries: Entries, validation: Entries | None = None) -> Solution:
        """Fit ``entries``. Without ``validation``, a random part of them validates first."""
        with torch.no_grad(), torch.autocast(self.options.device.type, enabled=False):
            solution = self._run(entries, validation)
        fit, limit = solution.fit, self.options.max_rank
        if not fit.converged and (fit.factors.rank != limit or fit.n_iter >= self.options.max_iter):
            warnings.warn(
                f"Stopped after {fit.n_iter} iterations with a gap of {fit.gap:.3g} on an "
                f"objective of {fit.objective:.3g}; raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return solution

    def _run(self, entries: Entries, validation: Entries | None) -> Solution:
        data = Data(entries, self.options)
        strength = self.radius or self.alpha
        settled = strength and len(self.families) == 1 and self.threshold is not None
        if settled or (validation is None and len(entries) < 2):
            fit = data.fit(self._setting(self.families[0], strength or 1.0))
            return Solution.of(data, fit, self.penalties[0], self.threshold or 0.0, [])

        training = data
        if validation is None:
            kept, validation = self._hold_out(entries)
            training = Data(kept, self.options, like=data)
        search = Search(
            training, validation, metric=self.metric, threshold=self.threshold, clip=self.clip
        )
        if strength:
            best = search.best_setting([self._setting(f, strength) for f in self.families])
        else:
            best = search.best_path(self.families, self.bias_alpha)
        start, setting = best.fit, best.fit.setting
        if setting.form == "squared" and not setting.family.squared:
            if training is not data:
                start = data.fit(setting, start, rough=True)
            setting = replace(setting, form="plain", strength=stated_strength(start))
        fit = data.fit(setting, start)
        penalty = self.penalties[best.candidate]
        return Solution.of(data, fit, penalty, best.threshold, search.records)
