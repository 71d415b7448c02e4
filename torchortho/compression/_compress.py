"""A copy of a model with thin factors, and the choice of each weight's rank and cut."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from torchortho._core import checks
from torchortho._model.factorize import Basis
from torchortho._model.names import Selector
from torchortho._model.thin import Factored, slot_of
from torchortho.compression import _budget, _layers
from torchortho.compression._batches import Loss, moved, progress, started
from torchortho.compression._cuts import Cut, weighted_cut
from torchortho.compression._huggingface import stamp
from torchortho.compression._layers import Matrix, count, summary
from torchortho.compression._recorder import Recorder

#: The dampings of the gradients' second moment that are tried, beside the cut that ignores it.
DAMPINGS = (1.0, 0.1)
#: Without a loss, ranks are judged by the squared error of the model's output, a rough measure.
#: So uneven ranks are taken only if their error is under this share of that of one ratio for all.
CLEARLY_NEARER = 0.5
#: The modules of torch's own losses, which take (output, target).
_CRITERIA = ("torch.nn.modules.loss", "torch.nn.functional")

Cuts = Mapping[Matrix, Cut]
#: The full rank stands for a weight that stays dense.
Ranks = Mapping[Matrix, int]


def compress(
    model: nn.Module,
    select: Selector = None,
    *,
    keep: float | None = None,
    tol: float | None = None,
    data: Iterable | None = None,
    loss: Loss | None = None,
    exclude: Selector = None,
    verbose: bool = True,
) -> Any:
    """Return a copy of the model in which weights are pairs of thin factors, and print a summary.

    With neither ``keep`` nor ``tol`` only rounding errors are dropped, which suits a model trained
    by a prox or under ``constraints.Rank``. The model itself is left as it is. An approximate cut
    of a weight whose sides are 128 or more prefers ranks that are multiples of 8, which run faster.

    Args:
        model: Any module. Wrappers of DDP and ``torch.compile`` are left out of the copy.
        select: Which weights, as for a ``Regularizer``; by default all, frozen ones too.
        keep: The most that the whole model's parameter count may be, as a share. The result is
            within 2% of it, unless a lossless cut is smaller or one rank is a larger step.
        tol: Or drop each weight's singular values up to ``tol`` times its largest; with ``data``,
            those of its outputs.
        data: For ``keep`` or ``tol``, batches like those that the model will see. A layer or
            expert that no batch reaches is cut by plain SVD.
        loss: ``loss(model, batch)``, a scalar. The cut then keeps what matters to it.
        exclude: Which weights to leave dense.
        verbose: False prints nothing, and shows no progress bar.

    >>> model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> model[0].weight = nn.Parameter(torch.randn(32, 3) @ torch.randn(3, 64))
    >>> small = compress(model)
    weight    shape   rank  saved
    0.weight  32x64      3  1,760
    2.weight   2x32  dense      0
    2,146 parameters became 386 (18.0%).
    """
    _budget.check_limits(keep=keep, tol=tol)
    lossless = keep is None and tol is None
    if data is not None and lossless:
        raise ValueError("Got data, which a lossless cut would ignore; pass keep= or tol= as well.")
    is_criterion = getattr(loss, "__module__", "") in _CRITERIA
    if is_criterion or not (loss is None or callable(loss)):
        found = getattr(loss, "__name__", f"a {type(loss).__name__}")
        raise TypeError(
            f"loss must be a function of (model, batch), but got {found}. For "
            "example: lambda model, batch: cross_entropy(model(batch[0]), batch[1])."
        )
    if loss is not None and data is None:
        raise ValueError("Got a loss but no data; pass the batches to evaluate it on as data=.")
    data = None if data is None else started(data)[1]
    model, verbose = _layers.copyable(model), checks.flag("verbose", verbose)
    matrices, reasons = _layers.find_matrices(model, select, exclude)
    listed = "".join(f" {name}: {why}." for name, why in list(reasons.items())[:3])
    if not matrices:
        raise ValueError(
            "No selected weight can be factored; that takes a linear layer, a convolution, an "
            f"embedding, an attention projection or fused experts.{listed}"
        )
    others = count(model) - sum(matrix.size for matrix in matrices)
    least = others + sum(min(matrix.size_per_rank, matrix.size) for matrix in matrices)
    budget = None if keep is None else math.floor(keep * count(model)) - others
    if budget is not None and others + budget < least:
        raise ValueError(
            f"keep={keep} is out of reach: with every selected weight at rank 1, the model still "
            f"has {math.ceil(1e4 * least / count(model)) / 1e4} of its parameters, "
            f"{others / count(model):.1%} being in other weights. Raise keep, which is a share of "
            f"the whole model, or select more.{listed}"
        )

    # Tensors made in inference mode could neither be differentiated here nor fine-tuned later.
    with torch.inference_mode(False):
        planner = Planner(model, matrices, budget, tol, verbose)
        if data is None:
            cuts, ranks = planner.from_weights()
        else:
            cuts, ranks = planner.from_loss(data, loss) if loss else planner.from_outputs(data)
        small = stamp(planner.build(cuts, ranks))
    if verbose:
        rows = [("weight", "shape", "rank", "saved"), *map(_row, ranks, ranks.values())]
        print(summary(rows, reasons, model, small))
    if verbose and lossless and count(small) == count(model):
        print(
            "No weight has a low enough rank to shrink exactly. After training with mode='prox', "
            "call reg.finish() first; otherwise pass keep= or tol= to approximate."
        )
    return small


def _row(matrix: Matrix, rank: int) -> tuple[str, ...]:
    saved = max(0, matrix.size - rank * matrix.size_per_rank)
    name = matrix.names[0] + (" (tied)" if len(matrix.names) > 1 else "")
    return name, "x".join(map(str, matrix.shape)), str(rank) if saved else "dense", f"{saved:,}"


class Planner:
    """Chooses the cuts of one model, to meet a budget or ``tol``, or else to lose nothing."""

    def __init__(
        self, model: nn.Module, matrices: list, budget: int | None, tol: float | None, verbose: bool
    ) -> None:
        self.model, self.budget, self.tol, self.verbose = model, budget, tol, verbose
        self.fixed = count(model) - sum(matrix.size for matrix in matrices)
        shown = progress(matrices, "Decomposing", verbose)
        self.bases = {m: Basis(m.weights(model)[0].rows()) for m in shown}
        self.options = {m: _budget.RankOptions(m, b.rank()) for m, b in self.bases.items()}
        self.one_ratio = _budget.one_ratio(self.options.values())

    def from_weights(self) -> tuple[Cuts, Ranks]:
        """Truncate each SVD, and give less of the budget to a weight that has nearly low rank."""
        cuts = {matrix: Cut(basis.sigma.square()) for matrix, basis in self.bases.items()}
        return cuts, self._by_spectra(cuts)

    def from_outputs(self, data: Iterable) -> tuple[Cuts, Ranks]:
        """Cut by each layer's outputs. All keep the same share, unless uneven ranks do far better.

        That happens, for example, when the share leaves a classifier a rank far below its classes.
        """
        recorder = Recorder(self.model, self.bases, None)
        held, _ = recorder.feed(data, self.verbose)
        cuts = self._cuts(recorder, None)
        divisions = self._ranks(cuts, self.one_ratio), self._by_spectra(cuts)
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
        even = self._ranks(cuts, self.one_ratio)
        results: list[tuple[float, float | None, Ranks]] = [(total(cuts, even), None, even)]
        for damping in progress(DAMPINGS, "Comparing cuts", self.verbose):
            cuts = self._cuts(recorder, damping)
            results += [(total(cuts, r), damping, r) for r in self._divisions(cuts, even)]
        del cuts
        _, damping, ranks = min(results, key=lambda result: result[0])
        for batch in held if spared else ():
            recorder.add(batch)
        return self._cuts(recorder, damping), ranks

    def _by_spectra(self, cuts: Cuts) -> Ranks:
        """Minimise the sum, over the weights, of size times the share of the gains that is lost."""
        mean = np.mean([matrix.size for matrix in cuts])  # Added, so that small weights count too.
        errors = []
        for matrix, cut in cuts.items():
            gains = cut.summed_gains()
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
            gains = cuts[matrix].summed_gains()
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
        small = _layers.install(_layers.copy_sharing(self.model, replaced), ranks)
        for matrix, rank in ranks.items():
            exact = rank == self.options[matrix].lossless
            sides = () if exact else (cuts[matrix].outward, cuts[matrix].inward)
            thin, attribute = slot_of(small, matrix.names[0])
            assert isinstance(thin, Factored)
            thin.fill(attribute, *self.bases[matrix].factors(rank, *sides))
        return small
