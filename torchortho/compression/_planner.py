"""Choosing each weight's rank and cut, and building the model that has them."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from torch import nn

from torchortho._model.factorize import Basis
from torchortho._model.thin import Factored, slot_of
from torchortho.compression import _budget
from torchortho.compression._batches import Loss, moved, progress
from torchortho.compression._cuts import Cut, weighted_cut
from torchortho.compression._layers import Matrix, copy_sharing, count, install
from torchortho.compression._recorder import Recorder

#: The dampings of the gradients' second moment that are tried, beside the cut that ignores it.
DAMPINGS = (1.0, 0.1)
#: The distance from the dense model's outputs only approximates quality. So without a loss, uneven
#: ranks replace one ratio for all weights only if their squared error is under this share of its.
CLEARLY_NEARER = 0.5

Cuts = Mapping[Matrix, Cut]
#: The full rank stands for a weight that stays dense.
Ranks = Mapping[Matrix, int]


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
        shown = progress(matrices, "Decomposing", verbose)
        self.bases = {m: Basis(m.weights(model)[0].rows()) for m in shown}
        self.options = {m: _budget.RankOptions(m, b.rank()) for m, b in self.bases.items()}

    def from_weights(self) -> tuple[Cuts, Ranks]:
        """Truncate each SVD, and give less of the budget to a weight that has nearly low rank."""
        cuts = {matrix: Cut(basis.sigma.square()) for matrix, basis in self.bases.items()}
        return cuts, self._by_spectra(cuts)

    def from_outputs(self, data: Iterable) -> tuple[Cuts, Ranks]:
        """Cut by each layer's outputs, keeping one share of all unless uneven ranks are better.

        They are, for example, when one share leaves a classifier a rank far below its classes.
        """
        recorder = Recorder(self.model, self.bases, None)
        held, _ = recorder.feed(data, self.verbose)
        cuts = self._cuts(recorder, None)
        divisions = self._one_ratio(cuts), self._by_spectra(cuts)
        trials = [self.build(cuts, ranks).eval() for ranks in divisions]
        # If no batch could be spared, this records them all again, which only doubles every sum.
        even, uneven = np.sum([recorder.add_and_compare(b, trials) for b in held], axis=0)
        del cuts, trials
        return self._cuts(recorder, None), divisions[int(uneven < CLEARLY_NEARER * even)]

    def from_loss(self, data: Iterable, loss: Loss) -> tuple[Cuts, Ranks]:
        """Take the cut and the division whose loss is least on held-back batches."""
        recorder = Recorder(self.model, self.bases, loss)
        held, spared = recorder.feed(data, self.verbose)

        def total(cuts: Cuts, ranks: Ranks) -> float:
            trial = self.build(cuts, ranks).eval().requires_grad_(False)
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
        return self._cuts(recorder, damping), ranks

    def _one_ratio(self, cuts: Cuts) -> Ranks:
        return self._ranks(cuts, _budget.one_ratio(self.options.values()))

    def _by_spectra(self, cuts: Cuts) -> Ranks:
        """Minimise the shares of their gains that the weights lose, weighted by their sizes."""
        mean = np.mean([matrix.size for matrix in cuts])  # Added, so that small weights count too.
        errors = []
        for matrix, cut in cuts.items():
            gains = _gains(cut)
            shares = gains / (gains.sum() or 1.0)
            errors.append((matrix.size + mean) * self.options[matrix].tails(shares))
        return self._ranks(cuts, errors)

    def _cuts(self, recorder: Recorder, damping: float | None) -> Cuts:
        return {m: weighted_cut(b, recorder.moments(m), damping) for m, b in self.bases.items()}

    def _ranks(self, cuts: Cuts, errors: _budget.Curves) -> Ranks:
        """Return the ranks of least error in the budget, or else those that ``tol`` leaves."""
        if self.budget is not None:
            divided = _budget.divide(self.options.values(), errors, self.budget, self.fixed)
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
            errors.append(options.tails(gains) if gains.any() else pinned)
        by_loss = self._ranks(cuts, errors)
        shares = {o: (o.share(even[m]) + o.share(by_loss[m])) / 2 for m, o in self.options.items()}
        halfway = self._ranks(cuts, [o.near(share) for o, share in shares.items()])
        return list({tuple(r.values()): r for r in (even, halfway, by_loss)}.values())

    def build(self, cuts: Cuts, ranks: Ranks) -> nn.Module:
        """Return a copy of the model with the chosen cuts and ranks."""
        ranks = {m: rank for m, rank in ranks.items() if rank < self.options[m].full}
        replaced = [p for matrix in ranks for p in matrix.weights(self.model)[0].parameters()]
        small = install(copy_sharing(self.model, replaced), ranks)
        for matrix, rank in ranks.items():
            exact = rank == self.options[matrix].lossless
            sides = () if exact else (cuts[matrix].outward, cuts[matrix].inward)
            thin, attribute = slot_of(small, matrix.names[0])
            assert isinstance(thin, Factored)
            thin.fill(attribute, *self.bases[matrix].factors(rank, *sides))
        return small


def _gains(cut: Cut) -> np.ndarray:
    """Return what each rank saves in all the matrices of a stack, which share one rank."""
    return cut.gains.reshape(-1, cut.gains.shape[-1]).sum(0).cpu().numpy()
