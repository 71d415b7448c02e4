"""The figures of McDonald, Pontil and Stamos."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from scipy.spatial import ConvexHull

from reproductions._common import mean_and_error
from torchortho import BoxNorm, KSupportNorm

Curve = Mapping[Any, Sequence[Mapping[str, Any]]]
BALLS = {
    "k = 1: the ℓ₁ norm": KSupportNorm(1),
    "k = 2": KSupportNorm(2),
    "k = 3: the ℓ₂ norm": KSupportNorm(3),
    "k = 2, p = 1.3": KSupportNorm(2, 1.3),
    "k = 2, p = ∞": KSupportNorm(2, math.inf),
    "box: a = 0.2, k = 1": BoxNorm(0.2, 1, 1),
}


def unit_balls(points: int) -> Figure:
    """Draw the unit balls of the vector norms in three dimensions."""
    # A grid on a cube's surface has a point in the direction of every corner of these balls.
    line = torch.linspace(-1, 1, 2 * points + 1, dtype=torch.float64)
    directions = torch.cartesian_prod(line, line, line)
    directions = directions[directions.abs().amax(1) == 1]
    # Rows: right, up and toward the viewer.
    view = np.array([[-0.5, 0.866, 0], [-0.324, -0.187, 0.927], [0.803, 0.464, 0.375]])
    light = np.array([-0.45, 0.55, 0.7])

    figure = Figure(figsize=(9, 1.8), layout="constrained")
    for axes, (title, penalty) in zip(figure.subplots(1, len(BALLS)), BALLS.items(), strict=True):
        hull = ConvexHull((directions / penalty.norm(directions)[:, None]).numpy() @ view.T)
        front = hull.equations[:, 2] > 0
        colours = np.outer(0.65 + 0.35 * hull.equations[front, :3] @ light, to_rgb("#a8d0f8"))
        triangles = hull.points[hull.simplices[front], :2]
        axes.add_collection(PolyCollection(list(triangles), color=colours, linewidth=0.3))
        axes.set(xlim=(-1.4, 1.4), ylim=(-1.3, 1.3), aspect="equal")
        axes.set_title(title, fontsize="medium")
        axes.set_axis_off()
    return figure


def parameters(spectra: Mapping[str, np.ndarray], by_noise: Curve, by_rank: Curve) -> Figure:
    """Draw the spectrum for each p, the validated a against noise, and k against rank."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    style: dict[str, Any] = {"marker": "o", "markersize": 3, "capsize": 2}
    for name, values in spectra.items():
        places = np.arange(values.shape[1]) + 1
        look: dict[str, Any] = {"color": "black", "linestyle": ":"} if name == "signal" else {}
        label = name.replace("inf", "∞")
        left.errorbar(places, *mean_and_error(values), label=label, **style, **look)
    left.set(xlabel="index", ylabel="singular value", title="(5, p)-support fits")
    left.legend(frameon=False, fontsize="small")
    for axes, curve, name, key in ((middle, by_noise, "noise", "a"), (right, by_rank, "rank", "k")):
        chosen = np.array([[r[key] for r in repeats] for repeats in curve.values()])
        axes.errorbar(list(curve), *mean_and_error(chosen.T), **style)
        axes.set(xlabel=name, xticks=list(curve), ylabel=f"best {key}", title="box norm")
        axes.set_ylim(bottom=0)
    return figure
