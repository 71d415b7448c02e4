"""From an estimator's parameters to a fit: check them, validate what is open, and refit."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from torchortho import _checks
from torchortho._completion.data import Data, Fit, Options, Setting
from torchortho._completion.entries import Entries
from torchortho._completion.norms import Family
from torchortho._completion.search import Search, stated_strength


@dataclass(frozen=True)
class Outcome:
    data: Data
    fit: Fit
    penalty: Any
    threshold: float
    records: list[dict[str, Any]]


def _auto_or_number(name: str, value: object, *, strict: bool = True) -> float | None:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"{name} must be 'auto' or a number; got {value!r}.")
        return None
    return _checks.number(name, value, strict=strict)


class Plan:
    """The checked parameters of ``MatrixCompletion``."""

    def __init__(
        self, params: Mapping[str, Any], penalties: list[Any], device: torch.device
    ) -> None:
        self.penalties = penalties
        self.families = [Family.of(penalty) for penalty in self.penalties]
        self.alpha = _auto_or_number("alpha", params["alpha"])
        self.radius = params["radius"]
        if self.radius is not None:
            self.radius = _checks.number("radius", self.radius, strict=True)
            if self.alpha is not None:
                raise ValueError(
                    f"Got alpha={self.alpha:g} and radius={self.radius:g}; give alpha to penalise "
                    "the norm or radius to constrain it, but not both."
                )
        self.bias_alpha = _auto_or_number("bias_alpha", params["bias_alpha"])
        self.threshold = _auto_or_number("threshold", params["threshold"], strict=False)
        self.clip = _checks.flag("clip", params["clip"])
        self.metric = _checks.choice("metric", params["metric"], ("rmse", "mae"))
        self.fraction = _checks.number(
            "validation_fraction", params["validation_fraction"], strict=True
        )
        if self.fraction >= 1:
            raise ValueError(f"validation_fraction must be below 1; got {self.fraction:g}.")
        self.random = check_random_state(params["random_state"])
        max_rank = params["max_rank"]
        self.options = Options(
            biases=_checks.flag("biases", params["biases"]),
            max_rank=None if max_rank is None else _checks.integer("max_rank", max_rank),
            tol=_checks.number("tol", params["tol"]),
            max_iter=_checks.integer("max_iter", params["max_iter"]),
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

    def run(self, entries: Entries, validation: Entries | None = None) -> Outcome:
        """Fit ``entries``. Without ``validation``, a random part of them validates first."""
        with torch.no_grad(), torch.autocast(self.options.device.type, enabled=False):
            outcome = self._run(entries, validation)
        fit, limit = outcome.fit, self.options.max_rank
        if not fit.converged and (fit.factors.rank != limit or fit.n_iter >= self.options.max_iter):
            warnings.warn(
                f"Stopped after {fit.n_iter} iterations with a gap of {fit.gap:.3g} on an "
                f"objective of {fit.objective:.3g}; raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return outcome

    def _run(self, entries: Entries, validation: Entries | None) -> Outcome:
        data = Data(entries, self.options)
        strength = self.radius or self.alpha
        settled = strength and len(self.families) == 1 and self.threshold is not None
        if settled or (validation is None and len(entries) < 2):
            fit = data.fit(self._setting(self.families[0], strength or 1.0))
            return Outcome(data, fit, self.penalties[0], self.threshold or 0.0, [])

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
        return Outcome(data, fit, self.penalties[best.candidate], best.threshold, search.records)


def arrays(outcome: Outcome) -> tuple[np.ndarray, ...]:
    """U, σ, V, the row and column biases, and the ridges g/σ, in float64 and the user's units."""
    data, factors = outcome.data, outcome.fit.factors
    left, right = (
        part * side.occupied[:, None]
        for part, side in zip(factors.vectors, data.sides, strict=True)
    )
    scaled = (data.scale * part.double() for part in (factors.spectrum, *factors.biases))
    spectrum, b, c = scaled
    return tuple(
        part.double().cpu().numpy() for part in (left, spectrum, right, b, c, factors.ridges)
    )
