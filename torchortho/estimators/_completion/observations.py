"""Fits of one set of observed entries under any supported norm, in the user's units.

‖W‖²_box is the least ‖E‖²_F/a + ‖L‖²_(k)/(b − a) over W = E + L. Under the squared penalty the
best E is a share a/(α + a) of L's residual at the observed entries, and 0 elsewhere. What remains
is α/(α + a) times a k-support problem for L, of strength (α + a)/(b − a): the `Reduced` problem.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.utils import check_random_state

from torchortho._core import checks
from torchortho.estimators._completion.entries import counts, sides, with_values
from torchortho.estimators._completion.linalg import inner
from torchortho.estimators._completion.problem import Factors, Form, Reduced, Shrinkage
from torchortho.estimators._completion.solver import minimise
from torchortho.estimators._settings import check_device, own_penalty
from torchortho.penalties._base import Penalty
from torchortho.penalties._spectral import SpectralKSupportNorm
from torchortho.penalties._traits import Family, traits_of


def _family(penalty: Penalty) -> Family:
    traits = traits_of(penalty)
    if traits.family is None or traits.item_axes != 2 or traits.family.mean_weight is not None:
        raise TypeError(
            "penalty must be a TraceNorm, SpectralKSupportNorm or SpectralBoxNorm, a Spectral of a "
            "KSupportNorm or BoxNorm, or a list of those, with no overridden forward; "
            f"got {penalty!r}."
        )
    return traits.family


class Options:
    """An estimator's checked parameters, with None for "auto", for a matrix of ``shape``."""

    def __init__(self, model: Any, shape: tuple[int, int]) -> None:
        # The imputer lacks the parameters that are read with a default.
        radius, ridge = getattr(model, "radius", None), getattr(model, "bias_alpha", "auto")
        self.radius = None if radius is None else checks.number("radius", radius, strict=True)
        self.biases = checks.flag("biases", getattr(model, "biases", False))
        self.bias_alpha = checks.auto_or_number("bias_alpha", ridge, strict=True)
        self.threshold = checks.auto_or_number("threshold", getattr(model, "threshold", 0.0))
        self.clip = checks.flag("clip", getattr(model, "clip", False))
        self.metric = checks.choice("metric", getattr(model, "metric", "rmse"), ("rmse", "mae"))
        self.alpha = checks.auto_or_number("alpha", model.alpha, strict=True)
        if self.radius and self.alpha:
            raise ValueError("Give alpha to penalise or radius to constrain, but got both.")
        self.search_rank = model.max_rank == "auto"
        unlimited = self.search_rank or model.max_rank is None
        self.max_rank = None if unlimited else checks.integer("max_rank", model.max_rank)
        self.tol = checks.number("tol", model.tol)
        self.max_iter = checks.integer("max_iter", model.max_iter)
        self.fraction = checks.number("validation_fraction", model.validation_fraction, strict=True)
        if self.fraction >= 1:
            raise ValueError(f"validation_fraction must be below 1; got {self.fraction:g}.")
        self.random = check_random_state(model.random_state)
        self.device = check_device(model.device)

        listed = model.penalty if isinstance(model.penalty, (list, tuple)) else [model.penalty]
        if not listed:
            raise ValueError("penalty is an empty list; give at least one penalty, or None.")
        self.penalties = [own_penalty(item) for item in listed]
        #: Whether the second penalty is the default's fallback, for when one direction dominates.
        self.fallback = model.penalty is None and not (self.alpha or self.radius)
        if model.penalty is None and min(shape) <= 2:  # k = 2 would be a ridge, and predict 0.
            self.penalties = [SpectralKSupportNorm(1, squared=True)]
        elif self.fallback:
            self.penalties.append(SpectralKSupportNorm(1, squared=True))
        self.families = [_family(penalty) for penalty in self.penalties]


@dataclass(frozen=True)
class Setting:
    """One problem to solve. A ``bias_alpha`` of None is estimated from the data."""

    family: Family
    form: Form
    strength: float
    bias_alpha: float | None
    max_rank: int | None


@dataclass(frozen=True)
class Fit:
    """A solution. ``factors`` describes (values − mean)/scale; all else is in the user's units."""

    setting: Setting
    factors: Factors
    bias_alpha: float | None
    bias_ridge: float | None  # bias_alpha as the reduced problem has it
    share: float  # the share of the residual that the box norm adds to W at the observed entries
    norm: float
    objective: float
    gap: float  # objective − bound, which rounding can make negative
    rounding: float  # the rounding error of the objective and the gap
    converged: bool  # whether the gap has closed
    n_iter: int
    at_limit: bool  # whether the rank has reached the setting's max_rank


class Observations:
    """Observed entries on a device, centred and scaled so that float32 suffices in any unit."""

    def __init__(
        self, entries: csr_array, options: Options, scale: float = 0.0, precise: bool = False
    ) -> None:
        """Given the ``scale`` of other observations, their fits can warm-start these."""
        self.entries, self.options = entries, options
        self.range = float(entries.data.min()), float(entries.data.max())
        self.baseline = float(np.clip(entries.data.mean(), *self.range))
        self.mean = self.baseline if options.biases else 0.0
        values = entries.data - self.mean
        self.scale = scale or float(np.abs(values).max()) or 1.0
        values /= self.scale
        dtype = torch.float64 if precise or options.tol < 1e-4 else torch.float32
        self.sides = sides(entries, torch.as_tensor(values, dtype=dtype, device=options.device))
        rows, columns = (count / entries.nnz for count in counts(entries))
        #: The loss's curvature along the best observed rows and columns: if all are alike, the
        #: share of the entries that is observed. A squared penalty of this strength halves W there.
        self.curvature = float(rows @ with_values(entries, np.ones(entries.nnz, bool)) @ columns)

    @cached_property
    def estimated_bias_ridge(self) -> float:
        """The noise's variance over the biases', by MacKay's updates in the model with W = 0."""
        residual, ridge = self.sides[0].values, 3.0
        biases = [torch.zeros_like(side.occupied) for side in self.sides]
        for _ in range(4):
            freedom = 0.0
            for side, bias in zip(self.sides, biases, strict=True):
                sizes = side.offsets.diff().to(bias)
                change = (side.row_sums(residual) - ridge * bias) / (sizes + ridge)
                bias += change
                residual = side.transposed(residual - change.index_select(0, side.rows))
                freedom += float((sizes / (sizes + ridge)).sum())
            noise = inner(residual, residual) / max(len(residual) - freedom, 1.0)
            spread = sum(inner(bias, bias) for bias in biases) / freedom
            ridge = min(max(noise / spread, 0.01), 1000.0) if spread else 1000.0
        return ridge

    def final_fit(self, setting: Setting, start: Fit | None = None) -> Fit:
        """Solve one problem, and go on in float64 if float32 cannot resolve its gap."""
        fit = self.fit(setting, start)
        resolved = 4 * fit.rounding < self.options.tol * fit.objective
        if resolved or self.sides[0].values.dtype == torch.float64:
            return fit
        precise = Observations(self.entries, self.options, self.scale, precise=True)
        return precise.fit(setting, replace(fit, factors=fit.factors.double()))

    def fit(self, setting: Setting, start: Fit | None = None, *, rough: bool = False) -> Fit:
        """Solve one problem. A ``rough`` fit is for validation, and its gap is only an estimate."""
        family, form, strength = setting.family, setting.form, setting.strength
        tol = max(self.options.tol, 0.01) if rough else self.options.tol
        if form == "squared":
            return self._reduced_fit(setting, strength, start, tol, rough)
        if family.a == 0:
            return self._reduced_fit(setting, None, start, tol, rough)

        # Only the squared box norm reduces, so find the squared penalty that has the same solution,
        # by the secant method. In logarithms the equation's slope lies between 0 and 1.
        alpha = family.b * self.curvature
        if start and 0 < start.share < 1:
            alpha = family.a * (1 / start.share - 1)
        slope, n_iter, before = 0.5, 0, None
        for _ in range(60):
            start = fit = self._reduced_fit(setting, alpha, start, tol / 4, rough)
            n_iter += fit.n_iter
            if fit.converged or not fit.norm or fit.n_iter == self.options.max_iter:
                break
            ratio = alpha * fit.norm / strength if form == "plain" else strength / fit.norm
            excess = math.log(ratio)
            if before is not None:
                slope = min(max((excess - before[0]) / before[1], slope / 4, 1e-3), 1.0)
            move = min(max(-excess / slope, -2.0), 2.0)
            if abs(move) <= tol**2:
                break
            alpha, before = alpha * math.exp(move), (excess, move)
        norm = min(fit.norm, strength) if form == "ball" else fit.norm
        return replace(fit, n_iter=n_iter, norm=norm)

    def _reduced_fit(
        self, setting: Setting, alpha: float | None, start: Fit | None, tol: float, rough: bool
    ) -> Fit:
        """Solve the squared problem at ``alpha``, or with None the setting's own, for a = 0."""
        family, max_iter = setting.family, self.options.max_iter
        if alpha is None:
            unit = family.b**0.5 if setting.form == "ball" else family.b**-0.5
            shrinkage = Shrinkage(family, setting.form, setting.strength * unit / self.scale)
        else:
            shrinkage = Shrinkage(family, "squared", (alpha + family.a) / (family.b - family.a))
        kept = 1.0 if alpha is None else alpha / (alpha + family.a)
        ridge = None
        if self.options.biases:
            ridge = setting.bias_alpha / kept if setting.bias_alpha else self.estimated_bias_ridge
        problem = Reduced(self.sides, ridge, shrinkage, setting.max_rank)
        initial = start.factors if start else None
        result = minimise(problem, initial, tol=tol, max_iter=max_iter, certify=not rough)
        return self._report(setting, problem, kept, *result)

    def _report(
        self, setting: Setting, problem: Reduced, kept: float, factors: Factors, dual: float, n: int
    ) -> Fit:
        """Judge what `minimise` found in n steps by the objective and the dual of ``setting``."""
        family, side, share = setting.family, self.sides[0], 1 - kept
        strength = setting.strength / (1.0 if setting.form == "squared" else self.scale)
        shrinkage = Shrinkage(family, setting.form, strength)
        residual = factors.residual(side)
        squares = inner(residual, residual)
        norm = shrinkage.norm(factors.spectrum) / math.sqrt(family.b - family.a)
        norm = math.hypot(norm, share * math.sqrt(squares / family.a)) if family.a else norm
        left_over = kept * residual
        if setting.form == "ball" and family.a and norm > strength:
            shrink = strength / norm
            factors = replace(factors, spectrum=shrink * factors.spectrum)
            # Both parts of W shrink alike, though the sparse one follows the new residual.
            after = factors.residual(side)
            share *= shrink * math.sqrt(squares / (inner(after, after) or 1.0))
            left_over = (1 - share) * after
        ridge = kept * (problem.bias_ridge or 0) * sum(inner(b, b) for b in factors.biases)
        objective = (inner(left_over, left_over) + ridge) / 2 + shrinkage.value(norm)

        linear, quadratic = problem.dual_coefficients(residual)
        dual = math.sqrt(family.a * squares + (family.b - family.a) * dual**2)
        quadratic = squares + max(quadratic - squares, 0.0) / kept
        gap = objective - shrinkage.lower_bound(linear, quadratic, dual)
        return Fit(
            setting,
            factors,
            problem.bias_ridge and (setting.bias_alpha or kept * problem.bias_ridge),
            problem.bias_ridge,
            share,
            norm=norm * self.scale,
            objective=objective * self.scale * self.scale,
            gap=gap * self.scale * self.scale,
            rounding=side.rounding * self.scale * self.scale,
            # The solver stopped on another way of summing the gap, which rounds differently.
            converged=gap <= problem.slack(objective, self.options.tol) + side.rounding,
            n_iter=n,
            at_limit=factors.rank == setting.max_rank,
        )
