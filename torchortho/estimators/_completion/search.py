"""Choose the penalty, its strength, the rank, the biases' ridge and the threshold by validation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from torchortho.estimators._completion.cut import Triplets, cut, remainder_bound
from torchortho.estimators._completion.entries import where
from torchortho.estimators._completion.observations import Fit, Observations, Setting
from torchortho.estimators._completion.problem import Form, Shrinkage
from torchortho.penalties._traits import Family

_RATIO = 2.0  # between neighbouring strengths on a path
_BIAS_RATIO = 4.0
_PATH_LENGTH = 20
_CLIPPED = 0.9  # the share of the unclipped error below which a trial's guide does not fall
_STRONGEST = 1e8  # a strength at which W vanishes, and only the biases predict
_GAIN = 5e-4  # the least share of the error that a move must save for a walk to go on
_FIRST_RANK = 8
_RANK_GAIN = 5e-3  # the least share of the error that a lower limit on the rank must save
_RANK_NOISE = 10  # With n held-out entries it must also save 10/n, as less can be chance.
_ERROR = attrgetter("error")


@dataclass(frozen=True)
class Trial:
    candidate: int
    fit: Fit
    threshold: float
    error: float
    #: What a walk descends: the error, unless clipping has made that flat.
    guide: float = math.nan


class Search:
    """Fits of the training entries, each started from a near one and scored on ``held_out``.

    A ``threshold`` of None is chosen afresh for each fit.
    """

    def __init__(self, data: Observations, held_out: csr_array) -> None:
        self.data, self.options = data, data.options
        like, places = data.sides[0].values, held_out.tocoo().coords
        self.rows, self.columns = (torch.as_tensor(index, device=like.device) for index in places)
        self.values = like.new_tensor((held_out.data - data.mean) / data.scale)
        self.records: list[dict[str, Any]] = []

    def _errors(self, fit: Fit, triplets: Triplets, ranks: Sequence[int]) -> np.ndarray:
        """The error and the unclipped error, when only each rank's ``triplets`` are kept."""
        data, factors = self.data, fit.factors
        left, spectrum, right = triplets
        left = left * left.new_tensor(spectrum / data.scale)
        # Column r of this matrix adds up the first ranks[r] terms of a product.
        keep = left.new_tensor(np.arange(len(spectrum))[:, None] < np.array(ranks))
        low, high, baseline = ((x - data.mean) / data.scale for x in (*data.range, data.baseline))
        total = left.new_zeros(2, len(ranks), dtype=torch.float64)
        parts = (part.split(2**12) for part in (self.rows, self.columns, self.values))
        for rows, columns, values in zip(*parts, strict=True):
            known = data.sides[0].occupied[rows] * data.sides[1].occupied[columns]
            offset = factors.biases[0][rows] + factors.biases[1][columns] + (1 - known) * baseline
            terms = left.index_select(0, rows) * right.index_select(0, columns)
            predicted = torch.addmm(offset[:, None], terms, keep)
            clipped = predicted.clamp(low, high) if self.options.clip else predicted
            errors = torch.stack([clipped, predicted]) - values[:, None]
            total += (errors.abs_() if self.options.metric == "mae" else errors.square_()).sum(1)
        mean = total.cpu().numpy() / len(self.values)
        return data.scale * (mean if self.options.metric == "mae" else np.sqrt(mean))

    def _cuts(self, fit: Fit, level: float) -> Iterator[tuple[float, float, int, float]]:
        """The error, level, rank and unclipped error of this cut, and of higher ones to try."""
        triplets = cut(self.data, fit, level)
        levels, spectrum = [level], triplets.spectrum
        if self.options.threshold is None and (level or not fit.share):
            levels += np.sqrt(spectrum[1:] * spectrum[:-1])[::-1].tolist()  # one in each gap
        ranks = [int((spectrum > level).sum()) for level in levels]
        errors, unclipped = self._errors(fit, triplets, ranks).tolist()
        return zip(errors, levels, ranks, unclipped, strict=True)

    def trial(self, candidate: int, setting: Setting, start: Trial | None) -> Trial:
        fit = self.data.fit(setting, start.fit if start else None, rough=True)
        cuts = list(self._cuts(fit, self.options.threshold or 0.0))
        if self.options.threshold is None and fit.share and fit.factors.rank:
            # Cut halfway between R⊥ and W's least leading value, so that a refit drops R⊥ too.
            last = self.data.scale * float(fit.factors.spectrum[-1])
            cuts += self._cuts(fit, remainder_bound(self.data, fit) + last / 2)
        error, threshold, rank, unclipped = min(cuts)
        self.records.append(
            {
                "candidate": candidate,
                "alpha": stated_strength(fit) if setting.form != "ball" else None,
                "bias_alpha": fit.bias_alpha,
                "max_rank": setting.max_rank,
                "threshold": threshold,
                "rank": rank,
                "error": error,
            }
        )
        return Trial(candidate, fit, threshold, error, max(error, _CLIPPED * unclipped))

    def _first_strength(self, family: Family, near: Trial | None) -> float:
        """The reduced problem's strength that shrinks as ``near`` does, or else a strong one."""
        if near is None or not near.fit.factors.rank:
            return self.data.curvature
        factors, shrinkage = near.fit.factors, Shrinkage(family, "squared", 1.0)
        dual = shrinkage.dual(factors.subgradient, min(self.data.sides[0].shape))
        return dual / shrinkage.norm(factors.spectrum) or self.data.curvature

    def path(self, candidate: int, setting: Setting, near: Trial | None) -> Trial:
        """Walk along the strengths while the error falls, then try the vertex of a parabola.

        It fits the squared penalty whatever the form of ``setting``. That has the same path of
        solutions as the plain one, and a strength that is free of the data's units.
        """
        family = setting.family
        floor = 1.01 * family.a / (family.b - family.a)  # just above alpha = 0
        origin = max(self._first_strength(family, near), floor)

        def visit(place: float, start: Trial | None) -> Trial:
            alpha = max(origin * _RATIO**place, floor) * (family.b - family.a) - family.a
            return self.trial(candidate, replace(setting, form="squared", strength=alpha), start)

        best = here = visit(0, near)
        place, guides = 0, {0: here.guide}
        # Upwards first: a stronger penalty has a lower rank, and so costs less to try.
        for direction in (1, -1):
            while len(guides) < _PATH_LENGTH and place + direction not in guides:
                if direction < 0 and origin * _RATIO**place <= floor:
                    break
                trial = visit(place + direction, here)
                guides[place + direction], best = trial.guide, min(best, trial, key=_ERROR)
                gain = here.guide - trial.guide
                if gain > 0:
                    here, place = trial, place + direction
                if gain <= _GAIN * here.guide:
                    break
        if place - 1 in guides and place + 1 in guides:
            below, above = guides[place - 1] - here.guide, guides[place + 1] - here.guide
            offset = (below - above) / (2 * (below + above)) if below + above else 0.0
            if (below + above) * offset**2 / 2 > _GAIN / 5 * here.guide:
                best = min(best, visit(place + offset, here), key=_ERROR)
        return best

    def rank_walk(self, first: Setting) -> Trial:
        """Validate the strength under a rank limit, and double the limit for as long as it binds.

        A lower limit must win by a margin, because the gap closes only where no limit binds, and
        because a refit on all entries can support a higher rank.
        """
        margin = 1 + max(_RANK_GAIN, _RANK_NOISE / len(self.values))
        # The ridge comes first, or a weakly penalised W spends two of its ranks on the biases.
        best = widest = self.bias_walk(self.path(0, replace(first, max_rank=_FIRST_RANK), None))
        lowest = best.error
        while best is widest and best.fit.at_limit:
            doubled = replace(best.fit.setting, max_rank=2 * best.fit.factors.rank)
            widest = self.path(0, doubled, best)
            if widest.error <= margin * lowest:
                best, lowest = widest, min(lowest, widest.error)
        # The best truncation of the widest fit suggests a limit between the powers of two.
        ranks = range(widest.fit.factors.rank + 1)
        rank = int(self._errors(widest.fit, cut(self.data, widest.fit, 0.0), ranks)[0].argmin())
        if rank not in (0, best.fit.factors.rank, widest.fit.factors.rank):
            truncated = self.path(0, replace(best.fit.setting, max_rank=rank), widest)
            if truncated.error * (margin if rank < best.fit.factors.rank else 1) < best.error:
                best = truncated
        return best

    def bias_walk(self, best: Trial) -> Trial:
        """Move the biases' ridge, if it is left to validation, while that lowers the error."""
        if not self.options.biases or self.options.bias_alpha:
            return best
        for ratio in (1 / _BIAS_RATIO, _BIAS_RATIO):
            for _ in range(4):
                ridge = (best.fit.bias_alpha or math.nan) * ratio
                trial = self.trial(0, replace(best.fit.setting, bias_alpha=ridge), best)
                if trial.error >= best.error * (1 - _GAIN):
                    break
                best = trial
        return best

    def best_path(self, settings: Sequence[Setting]) -> Trial:
        """Validate each setting's strength, and on the first one the rank and the biases' ridge."""
        first = settings[0]
        best = self.rank_walk(first) if self.options.search_rank else self.path(0, first, None)
        best = last = self.bias_walk(best)
        # k = 2 puts a plain ridge on a singular value that exceeds the sum of the rest, and so
        # draws that direction's unobserved entries to 0. Only then is the fallback, k = 1, tried.
        spectrum = best.fit.factors.spectrum
        if self.options.fallback and 2 * spectrum[:1].sum() <= spectrum.sum():
            settings = settings[:1]
        for candidate, setting in enumerate(settings[1:], 1):
            last = self.path(candidate, replace(best.fit.setting, family=setting.family), last)
            best = min(best, last, key=_ERROR)
        if not self.options.biases:
            return best
        alone = self.trial(0, replace(first, form="squared", strength=_STRONGEST), None)
        if alone.error < 1.01 * best.error:
            alone = self.bias_walk(alone)
        return min(best, alone, key=_ERROR)

    def best_setting(self, settings: Sequence[Setting]) -> Trial:
        trials: list[Trial] = []
        for candidate, setting in enumerate(settings):
            trials.append(self.trial(candidate, setting, trials[-1] if trials else None))
        return min(trials, key=_ERROR)


def stated_strength(fit: Fit) -> float:
    """The alpha at which the penalty as the user wrote it, squared or not, has this solution."""
    setting = fit.setting
    if setting.form == "squared" and not setting.family.squared and fit.norm:
        return setting.strength * fit.norm
    return setting.strength


def validated(data: Observations, validation: csr_array | None) -> tuple[Trial, list[Any]]:
    """Choose the "auto" settings on ``validation``, or else on random entries, and fit."""
    options, entries = data.options, data.entries
    strength = options.radius or options.alpha
    settings = []
    for family in options.families:
        form: Form = "ball" if options.radius else "squared" if family.squared else "plain"
        settings += [Setting(family, form, strength or 1.0, options.bias_alpha, options.max_rank)]
    settled = strength and len(settings) == 1 and options.threshold is not None
    if settled or (validation is None and entries.nnz < 2):
        return Trial(0, data.final_fit(settings[0]), options.threshold or 0.0, np.nan), []

    training = data
    if validation is None:
        count = min(max(round(options.fraction * entries.nnz), 1), entries.nnz - 1)
        held = options.random.permutation(entries.nnz) < count
        training = Observations(where(entries, ~held), options, data.scale)
        validation = where(entries, held)
    search = Search(training, validation)
    best = search.best_setting(settings) if strength else search.best_path(settings)
    start, setting = best.fit, best.fit.setting
    if setting.form == "squared" and not setting.family.squared:
        if training is not data:
            start = data.fit(setting, start, rough=True)
        setting = replace(setting, form="plain", strength=stated_strength(start))
    return replace(best, fit=data.final_fit(setting, start)), search.records
