"""The two simulations of Vervier et al., section 6. Each function runs one point of a curve."""

import numpy as np
import torch
from torch import Tensor

from reproductions._vervier_regression import TASKS, Sample, audit, fit, simulate
from torchortho import Penalty

#: One entry per repeat under each key, but for the audits, which cover a sample of the fits.
Result = dict[str, np.ndarray]

FOLDS = 5
_GRID_TOL = 1e-3  # enough to choose alpha
_FINAL_TOL = 1e-5  # for the fits that are reported
_AUDITS = 4  # repeats at each point that are checked against solve


def _strengths(penalty: Penalty, count: int) -> Tensor:
    """Return a grid on which alpha·gamma, the weight on the rows' lengths, spans 0.01 to 10."""
    return torch.logspace(-2, 1, count, dtype=torch.float64) / getattr(penalty, "gamma", 1.0)


def deviation(W: Tensor) -> Tensor:
    """Return the mean of |angle − π/2| over the pairs of rows, in radians."""
    units = torch.nn.functional.normalize(W, dim=-1)
    angles = (units @ units.mT).abs().clamp_max(1).asin().triu(1)
    return angles.sum((-2, -1)) / (W.shape[-2] * (W.shape[-2] - 1) / 2)


def recovery(W: Tensor) -> Tensor:
    """Return the share of features that their own task uses and no other does."""
    return ((W != 0) == torch.eye(W.shape[-1], dtype=torch.bool)).all(-2).double().mean(-1)


def _item(sample: Sample, *index: int) -> Sample:
    return Sample(sample.X[index], sample.Y[index])


def _conclude(
    train: Sample, test: Sample, searched: Sample, penalty: Penalty, grid: Tensor, judge: Sample
) -> Result:
    """Fit ``searched`` along the grid, let ``judge`` choose alpha, and refit ``train`` at it.

    ``searched`` and ``judge`` have the leading axes (folds, repeats).
    """
    path = fit(searched, penalty, grid[:, None, None], _GRID_TOL)
    choice = judge.error(path).mean(1).argmin(0)
    W = fit(train, penalty, grid[choice], _FINAL_TOL)
    final, rough = [], []
    for i in range(0, len(W), max(1, len(W) // _AUDITS)):
        at, unseen = int(choice[i]), _item(test, i)
        alpha = grid[at].item()
        final.append(audit(_item(train, i), unseen, penalty, alpha, W[i]))
        rough.append(audit(_item(searched, 0, i), unseen, penalty, alpha, path[at, 0, i]))
    return {
        "error": test.error(W).numpy(),
        "deviation": deviation(W).numpy(),
        "recovery": recovery(W).numpy(),
        "alpha": grid[choice].numpy(),
        "at_edge": ((choice == 0) | (choice == len(grid) - 1)).numpy(),
        "final_audit": np.array(final),
        "grid_audit": np.array(rough),
    }


def convexity(penalty: Penalty, variance: float, repeats: int, strengths: int) -> Result:
    """Section 6.1: orthonormal tasks, 50 rows, and the alpha of least *test* error."""
    train, test = simulate(repeats, 5 * TASKS, variance, disjoint=False, seed=0)
    searched, judge = (Sample(X[None], Y[None]) for X, Y in (train, test))
    return _conclude(train, test, searched, penalty, _strengths(penalty, strengths), judge)


def supports(penalty: Penalty, n: int, repeats: int, strengths: int) -> Result:
    """Section 6.2: one feature per task, unit noise, and alpha by cross-validation."""
    train, test = simulate(repeats, n, 1.0, disjoint=True, seed=n)
    kept, held = train.folds(FOLDS)
    return _conclude(train, test, kept, penalty, _strengths(penalty, strengths), held)
