"""Figures 1 to 3 of Vervier et al."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LightSource
from matplotlib.figure import Figure

from reproductions._common import mean_and_error
from reproductions._vervier_protocol import Result
from reproductions._vervier_regression import TASKS
from torchortho import Orthogonality


def level_sets(points: int) -> Figure:
    """Draw Ω_K(W) = 1 for W = [[x, y], [y, z]], and the two circles of atoms on it."""
    # The poles are at ±I. Rows are orthogonal on the equator x + z = 0 and on the meridian y = 0,
    # and the mesh has a line along each, which keeps the creases sharp.
    latitude = torch.linspace(0, torch.pi, 2 * points + 1, dtype=torch.float64)[:, None]
    longitude = torch.linspace(0, 2 * torch.pi, 4 * points + 1, dtype=torch.float64)
    trace, across = latitude.cos(), latitude.sin() * longitude.cos()
    x, y, z = trace + across, latitude.sin() * longitude.sin(), trace - across
    directions = torch.stack([x, y, y, z], -1).unflatten(-1, (2, 2))

    figure = Figure(figsize=(9, 3.4))
    figure.subplots_adjust(left=0.04, right=0.93, bottom=0.13, top=0.92, wspace=0.25)
    titles = {2.0: "strictly convex", 1.0: "the atomic norm", 0.5: "not convex"}
    for place, (gamma, title) in enumerate(titles.items(), 1):
        norm = Orthogonality(gamma=gamma).norm(directions)
        surface = torch.stack([x, y, z]).div(norm).numpy()
        axes: Any = figure.add_subplot(1, 3, place, projection="3d", computed_zorder=False)
        axes.view_init(34, 166)  # nearly along the line where the circles cross
        light = LightSource(azdeg=250, altdeg=35)
        axes.plot_surface(
            *surface, rstride=1, cstride=1, color="#a8d0f8", antialiased=False, lightsource=light
        )
        meridian = np.concatenate([surface[:, :, 0], surface[:, ::-1, 2 * points]], 1)
        for circle in (surface[:, points], meridian):
            axes.plot(*circle, color="C3", linewidth=1.2)
        reach = gamma**-0.5
        ticks = [-round(reach / 2, 1), round(reach / 2, 1)]
        for name in "xyz":
            axes.set(**{f"{name}lim": (-reach, reach), f"{name}ticks": ticks, f"{name}label": name})
        axes.set_box_aspect((1, 1, 1))
        axes.set_title(f"γ = {gamma:g}: {title}")
    return figure


def _curve(axes: Axes, x: Sequence[float], samples: list[np.ndarray], **style: Any) -> None:
    mean, error = mean_and_error(np.stack(samples, 1))
    axes.errorbar(x, mean, error, marker="o", markersize=3, capsize=2, **style)


def convexity(curves: Mapping[float, Mapping[float, Result]]) -> Figure:
    """Draw test error and deviation against gamma, one column for each variance of the noise."""
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    grid = figure.subplots(2, len(curves), sharex=True, squeeze=False)
    for (top, bottom), (variance, results) in zip(grid.T, curves.items(), strict=True):
        for axes, key in ((top, "error"), (bottom, "deviation")):
            _curve(axes, list(results), [result[key] for result in results.values()])
            axes.axvline(TASKS - 1, color="gray", linestyle=":")
        top.set_title(f"σ² = {variance:g}")
        bottom.set(xscale="log", ylim=(-0.01, 0.24))
    figure.supxlabel("γ (convex from the dotted line on)", fontsize="medium")
    grid[0, 0].set_ylabel("test MSE")
    grid[1, 0].set_ylabel("deviation from π/2, rad")
    return figure


def supports(curves: Mapping[str, Mapping[int, Result]]) -> Figure:
    """Draw test error against n for each method, and support recovery for the sparse ones."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    for number, (name, results) in enumerate(curves.items()):
        sizes, style = list(results), {"label": name, "color": f"C{number}"}
        _curve(left, sizes, [result["error"] for result in results.values()], **style)
        if name.startswith(("lasso", "disjoint")):
            _curve(right, sizes, [result["recovery"] for result in results.values()], **style)
    left.set(xlabel="training rows", ylabel="test MSE", xticks=sizes)
    right.set(xlabel="training rows", ylabel="features in the right task alone", ylim=(0, 1.03))
    left.legend(frameon=False, title="method, γ", ncols=2, fontsize="small")
    return figure
