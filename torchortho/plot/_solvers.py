"""Plots of solvers' convergence and of paths over alpha."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchortho._core import checks
from torchortho.plot._weights import new_axes
from torchortho.solvers import Solution

Fits = Solution | Sequence[Solution] | Mapping[str, Solution]


def _solutions(fits: Any) -> list[Solution]:
    if isinstance(fits, Solution):
        return [fits]
    if not isinstance(fits, Sequence) or not all(isinstance(fit, Solution) for fit in fits):
        raise TypeError(f"fits must be what solve or path returns, but got {type(fits).__name__}.")
    if not fits:
        raise ValueError("fits is empty, so there is nothing to draw.")
    return list(fits)


def convergence(fits: Fits, *, x: str = "iteration", ax: Any = None) -> Any:
    """Draw each run's excess objective (solid) and proved gap (dashed), and return the axes.

    The excess is measured from the least objective among the runs with the same alpha or radius.
    ``fits`` is a solution, several, or a mapping from labels to solutions, and ``x`` is
    ``"iteration"`` or ``"seconds"``.
    """
    checks.choice("x", x, ("iteration", "seconds"))
    runs = _solutions(list(fits.values()) if isinstance(fits, Mapping) else fits)
    labels = list(fits) if isinstance(fits, Mapping) else [fit.solver for fit in runs]
    ax, drawn = ax or new_axes()[0], False
    for label, fit in zip(labels, runs, strict=True):
        peers = [run for run in runs if (run.alpha, run.radius) == (fit.alpha, fit.radius)]
        best = min(run.history[-1].objective for run in peers)
        when = [getattr(record, x) for record in fit.history]
        curves = np.array([(record.objective - best, record.gap) for record in fit.history], float)
        curves[~(np.isfinite(curves) & (curves > 0))] = np.nan
        (line,) = ax.plot(when, curves[:, 0], marker=".", label=label)
        if fit.gap is not None:
            ax.plot(when, curves[:, 1], "--", marker=".", c=line.get_color(), label=f"{label}: gap")
        drawn |= not np.isnan(curves).all()
    ax.set(xscale="log", yscale="log" if drawn else "linear")
    ax.set(xlabel=x, ylabel="objective − best objective")
    ax.legend()
    return ax


def _cosines(W: Tensor) -> Tensor:
    unit = torch.nn.functional.normalize(W, dim=-1, eps=1e-300)
    i, j = torch.triu_indices(len(W), len(W), 1, device=W.device)
    return (unit @ unit.T)[i, j]


_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "weights": torch.flatten,
    "singular values": torch.linalg.svdvals,
    "row norms": lambda W: W.norm(dim=-1),
    "cosines": _cosines,
}
_MAX_LINES = 500


def path(fits: Sequence[Solution], show: str = "singular values", *, ax: Any = None) -> Any:
    """Draw how the solution changes with alpha, or with the radius, and return the axes.

    Args:
        fits: What ``torchortho.solvers.path`` returns.
        show: ``"singular values"``, ``"weights"``, ``"row norms"``, or the ``"cosines"`` between
            rows. Of more than 500 curves, the 500 that stray furthest from 0 are drawn.
    """
    view, runs = _VIEWS[checks.choice("show", show, _VIEWS)], _solutions(fits)
    if len({(fit.weight.shape, fit.alpha is None) for fit in runs}) > 1:
        raise ValueError("fits must share one weight shape, and all have alpha or all a radius.")
    name = "radius" if runs[0].alpha is None else "alpha"
    runs.sort(key=lambda fit: getattr(fit, name))
    strengths = [getattr(fit, name) for fit in runs]
    weights = [fit.weight.cpu().double().reshape(-1, fit.weight.shape[-1]) for fit in runs]
    curves = torch.stack([view(W) for W in weights])
    if curves.shape[1] > _MAX_LINES:
        curves = curves[:, curves.abs().amax(0).topk(_MAX_LINES).indices]
    ax = ax or new_axes()[0]
    if curves.numel():
        ax.plot(strengths, curves.numpy(), linewidth=1, marker="." if len(runs) == 1 else None)
    if strengths[0] > 0:
        ax.set_xscale("log")
    elif strengths[-1] > 0:
        ax.set_xscale("symlog", linthresh=min(value for value in strengths if value > 0))
    ax.set(xlabel=name, ylabel=show)
    return ax
