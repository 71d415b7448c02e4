"""Plots, drawn with matplotlib. Each takes ``ax=`` and returns the axes that it drew on."""

from torchortho.plot._solvers import convergence, path

__all__ = ["convergence", "path"]
