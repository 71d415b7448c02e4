"""Choosing each weight's rank and cut, and building the model that has them."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from torchortho._model.factorize import Basis
from torchortho._model.thin import Factored, slot_of
from torchortho.compression import _budget
from torchortho.compression._batches import Loss, moved, progress
from torchortho.compression._cuts import Cut, plain_cut, weighted_cut
from torchortho.compression._layers import Matrix, copy_sharing, count, install
from torchortho.compression._recorder import Recorder

#: The dampings of the gradients' second moment that are tried, beside the cut that ignores it.
DAMPINGS = (1.0, 0.1)
#: The distance from the dense model's outputs only approximates quality. So without a loss, uneven
#: ranks replace one ratio for all weights only if their squared error is under this share of its.
CLEARLY_NEARER = 0.5

Cuts = Mapping[Matrix, Cut]
Ranks = Mapping[Matrix, int]


class Choice(NamedTuple):
    cuts: Cuts
    #: The full rank stands for a weight that stays dense.
    ranks: Ranks


class Planner:
    """Chooses the cuts of one model, to meet ``keep`` or ``tol``, or else to lose nothing."""

    def __init__(
        self,
        model: nn.Module,
        matrices: list[Matrix],
        keep: float | None,
        tol: float | None,
        verbose: bool,
    ) -> None:
        self.model, self.tol, self.verbose = model, tol, verbose
        self.fixed = count(model) - sum(matrix.size for matrix in matrices)
        self.budget = None if keep is None else math.floor(keep * count(model)) - self.fixed
        self.bases = {m: Basis(self._rows(m)) for m in progress(matrices, "Decomposing", verbose)}
        self.options = {m: _budget.RankOptions(m, b.rank()) for m, b in self.bases.items()}

    def _rows(self, matrix: Matrix) -> Tensor:
        return matrix.weights(self.model)[0].rows().detach()

    def from_weights(self) -> Choice:
        """Truncate each SVD, and give less of the budget to a weight that has nearly low rank."""
        cuts = {matrix: plain_cut(basis) for matrix, basis in self.bases.items()}
        return Choice(cuts, self._by_spectra(cuts))

    def from_outputs(self, data: Iterable) -> Choice:
        """Cut by each layer's outputs, keeping one share of all unless uneven ranks are better.

        They are, for example, when one share leaves a classifier a rank far below its classes.
        """
        recorder = Recorder(self.model, self.bases, None)
        held, _ = recorder.feed(data, self.verbose)
        cuts = self._cuts(recorder, None)
        divisions = self._one_ratio(cuts), self._by_spectra(cuts)
        trials = [self.build(Choice(cuts, ranks)).eval() for ranks in divisions]
        # If no batch could be spared, this records them all again, which only doubles every sum.
        even, uneven = np.sum([recorder.add_and_compare(b, trials) for b in held], axis=0)
        del cuts, trials
        return Choice(self._cuts(recorder, None), divisions[int(uneven < CLEARLY_NEARER * even)])

    def from_loss(self, data: Iterable, loss: Loss) -> Choice:
        """Take the cut and the division whose loss is least on held-back batches."""
        recorder = Recorder(self.model, self.bases, loss)
        held, spared = recorder.feed(data, self.verbose)

        def total(cuts: Cuts, ranks: Ranks) -> float:
            trial = self.build(Choice(cuts, ranks)).eval().requires_grad_(False)
            batches = (moved(batch, trial) for batch in held)
            value = sum(loss(trial, batch).item() for batch in batches)
            return value if math.isfinite(value) else math.inf

        # The cut by outputs at one ratio comes first, so another must do better to be taken.
        cuts = self._cuts(recorder, None)
        even = self._one_ratio(cuts)
        results: list[tuple[float, float | None, Ranks]] = [(total(cuts, even), None, even)]
        for damping in progress(DAMPINGS, "Comparing cuts", self.verbose):
            cuts = self._cuts(recorder, damping)
            results += [(total(cuts, r), damping, r) for r in self._divisions(cuts, even)]
        del cuts
        _, damping, ranks = min(results, key=lambda result: result[0])
        for batch in held if spared else ():
            recorder.add(batch)
        return Choice(self._cuts(recorder, damping), ranks)

    def _one_ratio(self, cuts: Cuts) -> Ranks:
        return self._ranks(cuts, _budget.one_ratio(list(self.options.values())))

    def _by_spectra(self, cuts: Cuts) -> Ranks:
        """Minimise the shares of their gains that the weights lose, weighted by their sizes."""
        mean = np.mean([matrix.size for matrix in cuts])  # Added, so that small weights count too.
        errors = []
        for matrix, cut in cuts.items():
            gains = _gains(cut)
            shares = gains / (gains.sum() or 1.0)
            errors.append((matrix.size + mean) * _budget.tails(self.options[matrix], shares))
        return self._ranks(cuts, errors)

    def _cuts(self, recorder: Recorder, damping: float | None) -> Cuts:
        return {m: weighted_cut(b, recorder.moments(m), damping) for m, b in self.bases.items()}

    def _ranks(self, cuts: Cuts, errors: _budget.Curves) -> Ranks:
        """Return the ranks of least error in the budget, or else those that ``tol`` leaves."""
        options = list(self.options.values())
        if self.budget is not None:
            divided = _budget.divide(options, errors, self.budget, self.fixed)
            return dict(zip(self.options, divided, strict=True))
        ranks = {matrix: o.lossless for matrix, o in self.options.items()}
        if self.tol is not None:
            for matrix, cut in cuts.items():
                above = int((cut.gains > self.tol**2 * cut.gains[..., :1]).sum(-1).max())
                ranks[matrix] = self.options[matrix].rounded(above)
        return ranks

    def _divisions(self, cuts: Cuts, even: Ranks) -> list[Ranks]:
        """Return one ratio, the division by estimated loss, and the one halfway between them."""
        if self.budget is None:
            return [even]
        errors = []
        for matrix, options in self.options.items():
            gains = _gains(cuts[matrix])
            # With no gradient to judge a weight by, it keeps its share.
            pinned = np.where(options.ranks == even[matrix], 0.0, np.inf)
            errors.append(_budget.tails(options, gains) if gains.any() else pinned)
        by_loss = self._ranks(cuts, errors)
        shares = [(o.share(even[m]) + o.share(by_loss[m])) / 2 for m, o in self.options.items()]
        halfway = self._ranks(cuts, _budget.near(list(self.options.values()), shares))
        return list({tuple(r.values()): r for r in (even, halfway, by_loss)}.values())

    def build(self, choice: Choice) -> nn.Module:
        """Return a copy of the model with the chosen cuts and ranks."""
        ranks = {m: rank for m, rank in choice.ranks.items() if rank < self.options[m].full}
        replaced = [p for matrix in ranks for p in matrix.weights(self.model)[0].parameters()]
        small = install(copy_sharing(self.model, replaced), ranks)
        for matrix, rank in ranks.items():
            basis, exact = self.bases[matrix], rank == self.options[matrix].lossless
            cut = plain_cut(basis) if exact else choice.cuts[matrix]
            thin, attribute = slot_of(small, matrix.names[0])
            assert isinstance(thin, Factored)
            thin.fill(attribute, *basis.factors(self._rows(matrix), rank, cut.outward, cut.inward))
        return small


def _gains(cut: Cut) -> np.ndarray:
    """Return what each rank saves in all the matrices of a stack, which share one rank."""
    return cut.gains.reshape(-1, cut.gains.shape[-1]).sum(0).cpu().numpy()
