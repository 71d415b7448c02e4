"""Plots, drawn with matplotlib. Each takes ``ax=`` and returns the axes that it drew on."""

from torchortho.plot._solvers import convergence, path
from torchortho.plot._weights import gram, spectrum, support

__all__ = ["convergence", "gram", "path", "spectrum", "support"]
