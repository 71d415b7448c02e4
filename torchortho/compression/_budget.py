"""Dividing a number of parameters between weights, each of which takes one rank or stays dense."""

from collections.abc import Collection, Sequence

import numpy as np

from torchortho._core import checks
from torchortho.compression._layers import Matrix

#: Matrix products are fastest when the rank is a multiple of this.
MULTIPLE = 8
#: A weight's rank keeps to that multiple if its shorter side has at least this length.
WIDE = 128
#: The most that a budget may be left unspent, as a share.
SLACK = 0.02

#: For each weight, one number for each rank that it may take.
Curves = Sequence[np.ndarray]


def check_limits(*, keep: float | None = None, tol: float | None = None) -> None:
    if keep is not None and tol is not None:
        raise ValueError(f"Got both keep={keep} and tol={tol}; pass one of them, or neither.")
    if keep is not None and checks.number("keep", keep, strict=True) > 1:
        raise ValueError(f"keep is a share of the parameters, so at most 1; got {keep}.")
    if tol is not None and checks.number("tol", tol) >= 1:
        raise ValueError(f"tol is relative to the largest singular value, so below 1; got {tol}.")


class RankOptions:
    """The ranks that a weight may take, ascending, and its size at each.

    The last one loses nothing: it is the weight's own rank if that saves parameters, and otherwise
    the full rank, at which the weight stays dense.
    """

    def __init__(self, matrix: Matrix, rank: int) -> None:
        self.matrix, self.full = matrix, min(matrix.shape[-2:])
        step = MULTIPLE if self.full >= WIDE else 1
        self.lossless = top = rank if rank * matrix.size_per_rank < matrix.size else self.full
        shrinking = (matrix.size - 1) // matrix.size_per_rank
        self.ranks = np.append(np.arange(1, min(top, shrinking + 1)), top)
        self.sizes = np.minimum(self.ranks * matrix.size_per_rank, matrix.size)
        self.aligned = (self.ranks % step == 0) | (self.ranks == top)

    def rounded(self, rank: int) -> int:
        """Round a rank up to the weight's multiple, or to the rank that loses nothing."""
        return int(self.ranks[self.aligned & (self.ranks >= min(rank, self.lossless))][0])

    def share(self, rank: int) -> float:
        return min(1.0, rank * self.matrix.size_per_rank / self.matrix.size)

    def near(self, share: float) -> np.ndarray:
        """Return errors for which ``divide`` keeps this share, plus an amount common to all."""
        return self.matrix.size * (1 + share - self.sizes / self.matrix.size) ** 2 / 2

    def tails(self, gains: np.ndarray) -> np.ndarray:
        """Return, for each rank, the sum of the gains of the directions that it drops."""
        return np.append(gains[::-1].cumsum()[::-1], 0.0)[self.ranks]


def one_ratio(options: Collection[RankOptions]) -> list[np.ndarray]:
    """Return errors for which ``divide`` keeps the same share of every weight.

    A tiny weight, such as a classifier's, matters much and would save nothing. To keep it whole,
    any cut pays a toll: the error of halving a weight that has a hundredth of the mean size.
    """
    toll = np.mean([o.matrix.size for o in options]) / 100 * 0.5**2 / 2
    return [o.near(0.0) + toll * (o.ranks < o.lossless) for o in options]


def divide(options: Collection[RankOptions], errors: Curves, budget: int, fixed: int) -> list[int]:
    """Return the ranks with about the least total error whose sizes sum to at most ``budget``.

    An infinite error rules a rank out. ``fixed`` counts the model's other parameters. Ranks keep
    to their multiples unless the budget is then out of reach, or missed by more than ``SLACK`` of
    the dense model.
    """
    sizes = [o.sizes for o in options]
    aligned = [np.where(o.aligned, e, np.inf) for o, e in zip(options, errors, strict=True)]
    least = [min(s[np.isfinite(e)], default=np.inf) for s, e in zip(sizes, aligned, strict=True)]
    allowed = aligned if sum(least) <= budget else errors
    picks = _topped_up(_at_one_price(sizes, allowed, budget), sizes, allowed, budget)
    picks = _traded(picks, sizes, allowed, budget, SLACK * (budget + fixed))
    if budget - _spent(picks, sizes) > SLACK * (fixed + sum(o.matrix.size for o in options)):
        picks = _topped_up(picks, sizes, errors, budget)
        picks = _traded(picks, sizes, errors, budget, SLACK * (budget + fixed))
    return [int(o.ranks[pick]) for o, pick in zip(options, picks, strict=True)]


def _spent(picks: Sequence[int], curves: Curves) -> float:
    return sum(curve[pick] for curve, pick in zip(curves, picks, strict=True))


def _at_one_price(sizes: Curves, errors: Curves, budget: int) -> list[int]:
    """Let each weight minimise error + price · size, at the lowest price that fits the budget."""

    def picks(log_price: float) -> list[int]:
        price = 2.0**log_price
        return [int((e + price * s).argmin()) for e, s in zip(errors, sizes, strict=True)]

    low, high = -900.0, 900.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if _spent(picks(middle), sizes) <= budget else (middle, high)
    return picks(high)


def _topped_up(
    picks: Sequence[int], sizes: Curves, errors: Curves, budget: int, held: int | None = None
) -> list[int]:
    """Spend what is left, each time where it saves most for its size; not on weight ``held``."""
    picks = list(picks)
    while True:
        left, moves = budget - _spent(picks, sizes), []
        for index, (pick, size, error) in enumerate(zip(picks, sizes, errors, strict=True)):
            extra = size - size[pick]
            (fitting,) = np.nonzero((extra > 0) & (extra <= left) & np.isfinite(error))
            if len(fitting) and index != held:
                rates = (error[pick] - error[fitting]) / extra[fitting]
                moves.append((rates.max(), index, int(fitting[rates.argmax()])))
        if not moves:
            return picks
        _, index, higher = max(moves)
        picks[index] = higher


def _traded(
    picks: list[int], sizes: Curves, errors: Curves, budget: int, slack: float
) -> list[int]:
    """If over ``slack`` is unspent, lower one weight's rank so that the others can use it all."""
    lossless = all(pick == len(size) - 1 for pick, size in zip(picks, sizes, strict=True))
    if lossless or budget - _spent(picks, sizes) <= slack:
        return picks
    trials = [picks]
    for index, pick in enumerate(picks):
        for lower in np.flatnonzero(np.isfinite(errors[index][:pick]))[-4:]:
            start = [*picks[:index], int(lower), *picks[index + 1 :]]
            trials.append(_topped_up(start, sizes, errors, budget, held=index))
    traded = [trial for trial in trials if budget - _spent(trial, sizes) <= slack]
    return min(traded, key=lambda trial: _spent(trial, errors), default=picks)
