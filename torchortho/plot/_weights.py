"""Pictures of weights: the products of their rows, their singular values and their zeros."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from torchortho._core import checks
from torchortho._core.layouts import Layout, LayoutName
from torchortho._core.numerics import nonzero, peak
from torchortho._linalg.rank import numerical_rank
from torchortho._model.kinds import derives_from
from torchortho._model.select import all_weights
from torchortho.plot._figure import axes
from torchortho.solvers import Solution
from torchortho.training._regularizer import Regularizer, run_of
from torchortho.training._report import item_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Fitted(Protocol):
    """A linear model of scikit-learn's kind."""

    coef_: np.ndarray


Source = Tensor | np.ndarray | nn.Module | Regularizer | Solution | Mapping[str, Any] | Fitted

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


def gram(
    source: Source, *, layout: LayoutName = None, normalize: bool = True, ax: Any = None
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
        normalize: Draw cosines. A zero row is orthogonal to all.
        ax: Matplotlib axes, one for each matrix; by default those of a new figure.

    Returns:
        The axes, or for several matrices a flat array of them.
    """
    normalize = checks.flag("normalize", normalize)

    def draw(ax: "Axes", panel: _Panel) -> None:
        rows = _exact(panel.name, panel.condensed())
        if normalize:
            rows = rows / peak(rows, 1)
            rows = rows / nonzero(rows.norm(dim=-1, keepdim=True))
        count = len(rows)
        block = math.ceil(count / _CELLS)
        strips = (_blocks(strip @ rows.mT, block) for strip in rows.split(block))
        cells = torch.cat([s.gather(-1, s.abs().argmax(-1, keepdim=True))[..., 0] for s in strips])
        limit = 1.0 if normalize else float(nonzero(cells.abs().max()))
        image = _image(ax, cells, (count, count), (block, block), "RdBu_r", (-limit, limit))
        ax.figure.colorbar(image, ax=ax, shrink=0.8, label="cosine" if normalize else "product")
        ax.set(xlabel="row", ylabel="row", aspect="equal")

    return _figure(source, layout, ax, draw)


@torch.no_grad()
def spectrum(
    source: Source, *, layout: LayoutName = None, log: bool = False, ax: Any = None
) -> Any:
    """Draw each matrix's singular values as a curve, labelled with its rank, and return the axes.

    Args:
        source: As for ``gram``. The rank is the one that a regularizer's report gives.
        layout: As for ``gram``.
        log: Use a logarithmic axis, with a floor far below the rounding of the weight's dtype.
        ax: Matplotlib axes for all the curves; by default those of a new figure.
    """
    log, curves = checks.flag("log", log), []
    for panel in _limited(_panels(source, layout)):
        rows, count = panel.condensed(), min(panel.shape)
        sigma = torch.linalg.svdvals(_exact(panel.name, rows))[:count]
        found = numerical_rank(sigma, rows.shape, rows.dtype, noise=panel.rounding())
        rank = f"rank {int(found)} of {count}"
        floor = sigma[0] * torch.finfo(rows.dtype).eps / count if log else 0.0
        curves.append((sigma.clamp_min(floor), f"{_title(panel.name)}: {rank}".removeprefix(": ")))
    ax = axes(ax)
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


def support(source: Source, *, layout: LayoutName = None, tol: float = 0.0, ax: Any = None) -> Any:
    """Draw in black the entries whose magnitude is above ``tol`` times the largest.

    The other arguments and the result are as for ``gram``. Along a side longer than 256, a cell
    stands for a block, and its grey is the share of the block's entries that count.
    """
    tol = checks.number("tol", tol)

    def draw(ax: "Axes", panel: _Panel) -> None:
        sizes = _exact(panel.name, panel.rows()).abs()
        used = (sizes > tol * sizes.max()).float()
        block = math.ceil(used.shape[0] / _CELLS), math.ceil(used.shape[1] / _CELLS)
        cells = nn.functional.avg_pool2d(used[None], block, ceil_mode=True)[0]
        _image(ax, cells, used.shape, block, "Greys", (0, 1))
        ax.set(xlabel=f"column ({1 - float(used.mean()):.1%} zeros)", ylabel="row")

    return _figure(source, layout, ax, draw)


def _blocks(strip: Tensor, block: int) -> Tensor:
    """Return ``(1, blocks, entries)``: the entries of each square block of a strip of rows."""
    padded = nn.functional.pad(strip, (0, -strip.shape[1] % block))
    return padded.mT.reshape(1, -1, block * len(strip))


def _image(
    ax: "Axes",
    cells: Tensor,
    shape: tuple[int, ...],
    block: tuple[int, int],
    colours: str,
    limits: tuple[float, float],
) -> Any:
    """Show cells that each cover a block, on axes that count the matrix's own rows and columns."""
    height, width = (size * side - 0.5 for size, side in zip(cells.shape, block, strict=True))
    image = ax.imshow(
        cells.numpy(),
        colours,
        clim=limits,
        extent=(-0.5, width, height, -0.5),
        aspect="auto",
        # Where the cells outnumber the pixels, picking the nearest would drop some.
        interpolation="nearest" if max(cells.shape) <= _CELLS // 2 else "antialiased",
    )
    ax.set(xlim=(-0.5, shape[1] - 0.5), ylim=(shape[0] - 0.5, -0.5))
    ax.locator_params(integer=True, min_n_ticks=1)
    return image


def _exact(name: str, rows: Tensor) -> Tensor:
    if rows.is_meta or not rows.isfinite().all():
        raise ValueError(f"{name or 'The matrix'} must hold finite values to be drawn.")
    return rows.detach().cpu().double()


def _split(whole: _Panel) -> list[_Panel]:
    """Give each item of a batch a panel of its own."""

    def item(index: tuple[int, ...]) -> _Panel:
        return _Panel(
            item_name(whole.name, index),
            whole.shape[-2:],
            lambda: whole.rows()[index],
            lambda: whole.condensed()[index],
            lambda: None if (noise := whole.rounding()) is None else noise[index],
        )

    return [item(index) for index in np.ndindex(*whole.shape[:-2])]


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
        found = [
            _Panel(t.name, t.shape, t.matrix, t.condensed, t.rounding)
            for t in run_of(source).selection.current()
        ]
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
    return [panel for whole in found for panel in _split(whole)]


def _title(name: str) -> str:
    return name if len(name) <= 36 else "…" + name[-35:]


def _limited(panels: list[_Panel]) -> list[_Panel]:
    if not 1 <= len(panels) <= _MOST_PANELS:
        raise ValueError(
            f"Got {len(panels)} matrices, but a figure takes from 1 to {_MOST_PANELS}. Pass one "
            "layer or a narrower Regularizer; a convolution's weight tensor needs layout='conv'."
        )
    return panels


def _grid(count: int) -> list["Axes"]:
    """Return the axes of a new figure."""
    figure = axes().figure
    if count == 1:
        return figure.axes
    columns = count if count <= 3 else math.ceil(count**0.5)
    lines = math.ceil(count / columns)
    figure.clear()
    figure.set_size_inches(4.4 * columns, 3.6 * lines)
    return [figure.add_subplot(lines, columns, index + 1) for index in range(count)]


@torch.no_grad()
def _figure(
    source: Source, layout: LayoutName, ax: Any, draw: Callable[["Axes", _Panel], None]
) -> Any:
    panels = _limited(_panels(source, layout))
    if ax is not None and np.size(ax) != len(panels):
        raise ValueError(
            f"Got {len(panels)} matrices and {np.size(ax)} axes; pass one for each, or no ax."
        )
    grid = np.ravel(np.array(_grid(len(panels)) if ax is None else ax, dtype=object))
    for one, panel in zip(grid, panels, strict=True):
        draw(one, panel)
        if panel.name:
            one.set_title(_title(panel.name), fontsize="medium")
    return grid if len(grid) > 1 else grid[0]
