"""Pictures of weights: the products of their rows, their singular values and their zeros."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchortho._core import checks
from torchortho._core.layouts import Layout, LayoutName
from torchortho._core.numerics import nonzero, peak
from torchortho._linalg.rank import numerical_rank
from torchortho._model.kinds import derives_from
from torchortho._model.select import all_weights
from torchortho.solvers import Solution
from torchortho.training._regularizer import Regularizer, run_of
from torchortho.training._report import item_name

_MOST_PANELS, _MOST_LABELS = 64, 10
#: An image has at most this many cells a side. Beyond that, a cell stands for a block of entries.
_CELLS = 256


class _Panel(NamedTuple):
    """A matrix that is read only when it is drawn, so that one is in memory at a time."""

    name: str
    shape: tuple[int, ...]
    rows: Callable[[], Tensor]
    #: Rows with the same Gram matrix, which may be far shorter.
    condensed: Callable[[], Tensor]
    #: For an update W − W₀, the noise that the rounding of W leaves in it.
    rounding: Callable[[], Tensor | None] = lambda: None
    #: The matrix's place in the batch that those return.
    item: tuple[int, ...] = ()


def gram(
    source: object, *, layout: LayoutName = None, normalize: bool = True, ax: Any = None
) -> Any:
    """Draw the cosines between the rows, or their products W Wᵀ if not ``normalize``.

    Orthogonal rows leave only the diagonal. Above 256 rows, a cell shows the entry of largest
    magnitude in its block.

    Args:
        source: A tensor or array ``(..., T, d)``, a layer or model, a ``Regularizer``, a
            ``Solution``, an estimator with a ``coef_``, or a dict from titles to those. Each matrix
            gets a panel, up to 64.
        layout: For a tensor, its layout as in ``as_matrix``, by default a batch.
            For a layer, a layout in place of its own, ``"columns"`` or ``"blocks:n"``.
        normalize: Draw cosines. A zero row has cosine 0 with every row.
        ax: Matplotlib axes, one for each matrix; by default those of a new figure. They are
            returned, as a flat array if there are several.
    """
    normalize = checks.flag("normalize", normalize)

    def draw(ax: Any, panel: _Panel) -> None:
        rows = _exact(panel.name, panel.condensed()[panel.item])
        if normalize:
            rows = rows / peak(rows, 1)
            rows = rows / nonzero(rows.norm(dim=-1, keepdim=True))
        count, block = len(rows), _block(rows.shape)[0]
        cells = torch.cat([_extremes(strip @ rows.mT, block) for strip in rows.split(block)])
        limit = 1.0 if normalize else float(nonzero(cells.abs().max()))
        image = _image(ax, cells, (count, count), cmap="RdBu_r", clim=(-limit, limit))
        ax.figure.colorbar(image, ax=ax, shrink=0.8, label="cosine" if normalize else "product")
        ax.set(xlabel="row", ylabel="row", aspect="equal")

    return _figure(source, layout, ax, draw)


@torch.no_grad()
def spectrum(
    source: object, *, layout: LayoutName = None, log: bool = False, ax: Any = None
) -> Any:
    """Draw each matrix's singular values as a curve, labelled with its rank, and return the axes.

    ``source`` and ``layout`` are as for ``gram``, and all the curves share ``ax``. The rank is the
    one that a regularizer's report gives. ``log`` makes the axis logarithmic, with a floor far
    below the rounding of the weight's dtype.
    """
    log, curves = checks.flag("log", log), []
    for panel in _limited(_panels(source, layout)):
        rows, count = panel.condensed()[panel.item], min(panel.shape[-2:])
        sigma = torch.linalg.svdvals(_exact(panel.name, rows))[:count]
        noise = None if (noises := panel.rounding()) is None else noises[panel.item]
        found = numerical_rank(sigma, rows.shape, rows.dtype, noise=noise)
        rank = f"rank {int(found)} of {count}"
        floor = sigma[0] * torch.finfo(rows.dtype).eps / count if log else 0.0
        curves.append((sigma.clamp_min(floor), f"{_title(panel.name)}: {rank}".removeprefix(": ")))
    ax = ax or new_axes()[0]
    for sigma, label in curves:
        style = ".-" if len(sigma) <= 64 else "-"
        ax.plot(range(1, len(sigma) + 1), sigma.numpy(), style, label=label)
    if log and any(sigma[0] > 0 for sigma, _ in curves):
        ax.set_yscale("log")
    elif ax.get_yscale() == "linear":
        ax.update_datalim([(1, 0)])
        ax.autoscale_view()
    ax.set(xlabel="index", ylabel="singular value")
    ax.locator_params("x", integer=True, min_n_ticks=1)
    if len(curves) <= _MOST_LABELS:
        ax.legend(fontsize="small")
    return ax


def support(source: object, *, layout: LayoutName = None, tol: float = 0.0, ax: Any = None) -> Any:
    """Draw in black the entries whose magnitude is above ``tol`` times the largest.

    The other arguments and the result are as for ``gram``. Along a side longer than 256, a cell
    stands for a block, and its grey is the share of the block's entries that count.
    """
    tol = checks.number("tol", tol)

    def draw(ax: Any, panel: _Panel) -> None:
        sizes = _exact(panel.name, panel.rows()[panel.item]).abs()
        used = (sizes > tol * sizes.max()).float()
        cells = nn.functional.avg_pool2d(used[None], _block(used.shape), ceil_mode=True)[0]
        _image(ax, cells, used.shape, cmap="Greys", clim=(0, 1))
        ax.set(xlabel=f"column ({1 - float(used.mean()):.1%} zeros)", ylabel="row")

    return _figure(source, layout, ax, draw)


def _block(shape: tuple[int, ...]) -> list[int]:
    """Return the sides of the block that a cell stands for."""
    return [math.ceil(side / _CELLS) for side in shape]


def _extremes(strip: Tensor, block: int) -> Tensor:
    """Return, as a row, the entry of largest magnitude in each square block of a strip of rows."""
    sizes, window = strip.abs()[None], (len(strip), block)
    _, places = nn.functional.max_pool2d(sizes, window, ceil_mode=True, return_indices=True)
    return strip.take(places[0])


def _image(ax: Any, cells: Tensor, shape: tuple[int, ...], **colours: Any) -> Any:
    """Show cells that each cover a block, on axes that count the matrix's own rows and columns."""
    height, width = np.multiply(cells.shape, _block(shape)) - 0.5
    # Where the cells outnumber the pixels, picking the nearest would drop some.
    blend = "nearest" if max(cells.shape) <= _CELLS // 2 else "antialiased"
    extent = -0.5, width, height, -0.5
    image = ax.imshow(cells.numpy(), extent=extent, aspect="auto", interpolation=blend, **colours)
    ax.set(xlim=(-0.5, shape[1] - 0.5), ylim=(shape[0] - 0.5, -0.5))
    ax.locator_params(integer=True, min_n_ticks=1)
    return image


def _exact(name: str, rows: Tensor) -> Tensor:
    if rows.is_meta or not rows.isfinite().all():
        raise ValueError(f"{name or 'The matrix'} must hold finite values to be drawn.")
    return rows.detach().cpu().double()


def _panels(source: object, layout: LayoutName) -> list[_Panel]:
    if isinstance(source, Mapping):
        return [
            panel._replace(name=f"{title} {panel.name}".strip())
            for title, part in source.items()
            for panel in _panels(part, layout)
        ]
    source = source.weight if isinstance(source, Solution) else getattr(source, "coef_", source)
    if isinstance(source, Regularizer):
        if layout is not None:
            raise ValueError("A Regularizer has its own layouts; pass layout= to it instead.")
        terms = run_of(source).selection.current()
        found = [_Panel(t.name, t.shape, t.matrix, t.condensed, t.rounding) for t in terms]
    elif isinstance(source, nn.Module):
        if derives_from(source, "BaseTunerLayer", "peft"):
            raise ValueError(
                "A PEFT layer has several weights. Draw its .base_layer, one of its factors, or a "
                "LoRARegularizer for the product B A."
            )
        found = [_Panel(w.name, w.shape, w.rows, w.rows) for w in all_weights(source, layout)]
    elif isinstance(source, (Tensor, np.ndarray)):
        tensor = source if isinstance(source, Tensor) else torch.from_numpy(source.copy())
        tensor = tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()
        given = Layout.parse(layout)
        rows = replace(given, name=given.name or "batch").rows(checks.weights("source", tensor, 2))
        found = [_Panel("", tuple(rows.shape), lambda: rows, lambda: rows)]
    else:
        raise TypeError(
            "source must be a tensor, an array, a layer, a Regularizer, a Solution, a fitted "
            f"linear estimator or a dict of those, but got {type(source).__name__}."
        )
    items = [(whole, item) for whole in found for item in np.ndindex(*whole.shape[:-2])]
    return [whole._replace(name=item_name(whole.name, item), item=item) for whole, item in items]


def _title(name: str) -> str:
    return name if len(name) <= 36 else "…" + name[-35:]


def _limited(panels: list[_Panel]) -> list[_Panel]:
    if not 1 <= len(panels) <= _MOST_PANELS:
        raise ValueError(
            f"Got {len(panels)} matrices, but a figure takes from 1 to {_MOST_PANELS}. Pass one "
            "layer or a narrower Regularizer; a convolution's weight tensor needs layout='conv'."
        )
    return panels


def new_axes(count: int = 1) -> list[Any]:
    """Return the axes of a new figure, in a grid. Only this imports matplotlib."""
    from matplotlib import pyplot

    columns = count if count <= 3 else math.ceil(count**0.5)
    lines = math.ceil(count / columns)
    size = (4.4 * columns, 3.6 * lines) if count > 1 else None
    figure = pyplot.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(lines, columns, index + 1) for index in range(count)]


@torch.no_grad()
def _figure(
    source: object, layout: LayoutName, ax: Any, draw: Callable[[Any, _Panel], None]
) -> Any:
    panels = _limited(_panels(source, layout))
    if ax is not None and np.size(ax) != len(panels):
        raise ValueError(
            f"Got {len(panels)} matrices and {np.size(ax)} axes; pass one for each, or no ax."
        )
    grid = np.ravel(np.array(new_axes(len(panels)) if ax is None else ax, dtype=object))
    for one, panel in zip(grid, panels, strict=True):
        draw(one, panel)
        if panel.name:
            one.set_title(_title(panel.name), fontsize="medium")
    return grid if len(grid) > 1 else grid[0]
