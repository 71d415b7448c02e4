"""Solvers for loss(W) + alpha·penalty(W) that say how far their answer is from the optimum."""

from torchortho.solvers._path import alpha_grid, path
from torchortho.solvers._solution import ConvergenceWarning, Record, Solution
from torchortho.solvers._solve import solve

__all__ = ["ConvergenceWarning", "Record", "Solution", "alpha_grid", "path", "solve"]
