"""What the two completion estimators share: their parameters, the validation and the last fit."""

import warnings
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from torchortho._core import checks
from torchortho._core.products import tf32_off
from torchortho.estimators._completion.cut import Triplets, cut
from torchortho.estimators._completion.entries import where
from torchortho.estimators._completion.observations import Observations, Options, Setting
from torchortho.estimators._completion.problem import Form
from torchortho.estimators._completion.search import Search, Trial, stated_strength
from torchortho.estimators._settings import Penalised, check_device, own_penalty
from torchortho.penalties._base import Penalty
from torchortho.penalties._spectral import SpectralKSupportNorm
from torchortho.penalties._traits import Family, traits_of


def _family(penalty: Penalty) -> Family:
    traits = traits_of(penalty)
    if traits.family is None or traits.item_axes != 2 or traits.family.mean_weight is not None:
        raise TypeError(
            "penalty must be a TraceNorm, SpectralKSupportNorm or SpectralBoxNorm, a Spectral of a "
            f"KSupportNorm or BoxNorm, or a list of those, with its own forward; got {penalty!r}."
        )
    return traits.family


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

    def _options(self, shape: tuple[int, int], **own: Any) -> Options:
        """Check the shared parameters, and join them to a subclass's checked ones."""
        listed = self.penalty if isinstance(self.penalty, (list, tuple)) else [self.penalty]
        if not listed:
            raise ValueError("penalty is an empty list; give at least one penalty, or None.")
        fraction = checks.number("validation_fraction", self.validation_fraction, strict=True)
        if fraction >= 1:
            raise ValueError(f"validation_fraction must be below 1; got {fraction:g}.")
        alpha = checks.auto_or_number("alpha", self.alpha, strict=True)
        limit = None if self.max_rank == "auto" else self.max_rank
        penalties = [own_penalty(item) for item in listed]
        reserve = self.penalty is None and not (alpha or own.get("radius"))
        if self.penalty is None and min(shape) <= 2:  # k = 2 would be a ridge, and predict 0.
            penalties = [SpectralKSupportNorm(1, squared=True)]
        elif reserve:
            penalties.append(SpectralKSupportNorm(1, squared=True))
        return Options(
            penalties=penalties,
            reserve=reserve,
            alpha=alpha,
            max_rank=None if limit is None else checks.integer("max_rank", limit),
            search_rank=self.max_rank == "auto",
            tol=checks.number("tol", self.tol),
            max_iter=checks.integer("max_iter", self.max_iter),
            fraction=fraction,
            random=check_random_state(self.random_state),
            device=check_device(self.device),
            **own,
        )

    def _complete(self, data: Observations, validation: csr_array | None) -> tuple[Trial, Triplets]:
        """Fit ``data``, record the shared attributes, and return the fit with W after its cut."""
        options = data.options
        with torch.no_grad(), tf32_off(), torch.autocast(options.device.type, enabled=False):
            best, path = _validated(data, validation)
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


def _validated(data: Observations, validation: csr_array | None) -> tuple[Trial, list[Any]]:
    """Choose the "auto" settings on ``validation``, or else on random entries, and fit."""
    options, entries = data.options, data.entries
    strength, families = options.radius or options.alpha, map(_family, options.penalties)
    forms: list[Form] = ["ball", "ball"] if options.radius else ["plain", "squared"]
    shared = strength or 1.0, options.bias_alpha, options.max_rank
    settings = [Setting(family, forms[family.squared], *shared) for family in families]
    settled = strength and len(settings) == 1 and options.threshold is not None
    if settled or (validation is None and entries.nnz < 2):
        return Trial(0, data.final_fit(settings[0]), options.threshold or 0.0, np.nan), []

    training = data
    if validation is None:
        count = min(max(round(options.fraction * entries.nnz), 1), entries.nnz - 1)
        held = options.random.permutation(entries.nnz) < count
        training = Observations(where(entries, ~held), options, like=data)
        validation = where(entries, held)
    search = Search(training, validation)
    best = search.best_setting(settings) if strength else search.best_path(settings)
    start, setting = best.fit, best.fit.setting
    if setting.form == "squared" and not setting.family.squared:
        if training is not data:
            start = data.fit(setting, start, rough=True)
        setting = replace(setting, form="plain", strength=stated_strength(start))
    return replace(best, fit=data.final_fit(setting, start)), search.records
