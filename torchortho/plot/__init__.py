"""Plots, drawn with matplotlib. Each draws on ``ax=`` or a new figure, and returns the axes."""

from torchortho.plot._solvers import convergence, path
from torchortho.plot._weights import gram, spectrum, support

__all__ = ["convergence", "gram", "path", "spectrum", "support"]
