"""Losses of a weight matrix, for ``torchortho.solve``."""

from torchortho.losses._base import Custom, Loss
from torchortho.losses._hinge import HierarchicalHinge
from torchortho.losses._least_squares import LeastSquares
from torchortho.losses._logistic import Logistic

__all__ = ["Custom", "HierarchicalHinge", "LeastSquares", "Logistic", "Loss"]
