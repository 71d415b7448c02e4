"""Coherence: the cosines between each row and its nearest other rows.

The search walks the tiles of the cosines' upper triangle, which is half a matrix product. Value and
gradient then involve only the chosen pairs, at a cost of O(T·neighbors·d).
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.autograd import differentiate, entry_point
from torchortho._core.numerics import NOISE, accumulator, nonzero, power, power_of_two_below
from torchortho._core.products import wide_product
from torchortho.penalties._base import reduce
from torchortho.penalties._builtin import Builtin, arguments

#: The side of a tile for one matrix. A CPU's stays in its cache, and a GPU's takes 256 MiB.
_CPU_SIDE, _DEVICE_SIDE = 1024, 8192
#: A row of a tile is first reduced to the maxima of groups of this many entries.
_GROUP = 32


class _Options(NamedTuple):
    neighbors: int
    power: float
    signed: bool
    average: bool


def _check(neighbors: int, power: float, signed: bool, average: bool) -> _Options:
    return _Options(
        checks.integer("neighbors", neighbors),
        checks.number("power", power, 1.0),
        checks.flag("signed", signed),
        checks.flag("average", average),
    )


def _candidates(tile: Tensor, count: int, signed: bool) -> tuple[Tensor, Tensor]:
    """Return scores and columns of each row of a tile, among which are its ``count`` best.

    Those lie in the ``count`` groups with the largest maxima. A maximum without its position takes
    a fraction of the time of ``topk``, which is left with one entry in ``_GROUP``.
    """
    groups, ragged = divmod(tile.shape[-1], _GROUP)
    if ragged or groups <= count:
        columns = torch.arange(tile.shape[-1], device=tile.device)
        return tile if signed else tile.abs(), columns.expand(tile.shape)
    # A group takes every so-many-th column, so that the reduction runs over whole vectors.
    grouped = tile.unflatten(-1, (_GROUP, groups))
    if signed:
        maxima = grouped.amax(-2) if tile.stride(-1) == 1 else grouped.movedim(1, -1).amax(1).mT
    else:
        maxima = torch.linalg.vector_norm(grouped, torch.inf, -2)
    members = groups * torch.arange(_GROUP, device=tile.device)
    columns = (maxima.topk(count).indices.unsqueeze(-1) + members).flatten(-2)
    scores = tile.gather(-1, columns)
    return scores if signed else scores.abs_(), columns


def _nearest(rows: Tensor, scales: Tensor | None, count: int, signed: bool) -> Tensor:
    """Return the indices ``(B, T, count)`` of each row's neighbours.

    The rows have unit length, or get it from ``scales``. A row's score with itself is 0, so it is
    its own neighbour only in place of one that would add nothing.
    """
    batch, T, _ = rows.shape
    side = _CPU_SIDE if rows.is_cpu else _DEVICE_SIDE
    entries = side**2
    while side > 2 * _GROUP and batch * min(side, T) ** 2 > entries:
        side //= 2
    parts, starts = rows.split(side, 1), range(0, T, side)
    best: list[tuple[Tensor, Tensor] | None] = [None] * len(parts)

    def meet(own: int, other: int, tile: Tensor) -> None:
        # On a CPU, taking magnitudes once beats a reduction that takes them itself.
        scores, columns = _candidates(tile, count, signed or rows.is_cpu)
        columns = columns + starts[other]
        if (earlier := best[own]) is not None:
            scores = torch.cat([earlier[0], scores], -1)
            columns = torch.cat([earlier[1], columns], -1)
        scores, places = scores.topk(min(count, scores.shape[-1]))
        best[own] = scores, columns.gather(-1, places)

    for i, first in enumerate(starts):
        for j, second in enumerate(starts[i:], i):
            tile = wide_product(parts[i], parts[j].mT)
            if scales is not None:
                tile.mul_(scales[:, first : first + side])
                tile.mul_(scales[:, second : second + side].mT)
            if rows.is_cpu and not signed:
                tile.abs_()
            if i == j:
                tile.diagonal(dim1=1, dim2=2).zero_()
            else:
                meet(j, i, tile.mT)
            meet(i, j, tile)
    return torch.cat([found[1] for found in best if found is not None], 1)


def _counted(cosines: Tensor, others: Tensor, options: _Options) -> Tensor:
    """Return the cosines with 0 for those that add nothing. Multiplying keeps a NaN."""
    # Below a power of 2, the signs of rounding errors would give orthogonal rows a large gradient.
    noise = NOISE * torch.finfo(cosines.dtype).eps * (options.power < 2)
    counts = (cosines if options.signed else cosines.abs()) >= noise
    return cosines * (counts & others)


def _rule(options: _Options, needs: tuple[bool], W: Tensor) -> tuple[Tensor | None, ...]:
    *batch, T, d = W.shape
    dtype, exponent = accumulator(W.dtype), options.power
    peaks = power_of_two_below(W, 1)
    rows = (W / peaks).reshape(math.prod(batch), T, d)
    lengths = nonzero(torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=dtype))
    # Where every other row is a neighbour, a row must not displace one by choosing itself.
    count = options.neighbors if options.neighbors < T - 1 else T
    if rows.dtype == dtype:
        units = rows.div_(lengths)
        index = _nearest(units, None, count, options.signed)
    else:
        # Tensor cores take the entries as they are, where unit rows would have to be rounded.
        index = _nearest(rows, 1 / lengths, count, options.signed)
        units = rows / lengths
    del rows
    own = torch.arange(len(units) * T, device=W.device)
    flat = (index + own[::T].reshape(-1, 1, 1)).flatten(0, 1)
    units = units.flatten(0, 1)
    values, gradient = units.new_zeros(len(own)), torch.zeros_like(units) if needs[0] else None
    for chosen in flat.unbind(-1):
        partners = units.index_select(0, chosen)
        cosines = _counted(torch.linalg.vecdot(units, partners), chosen != own, options)
        slopes = cosines.sign() * cosines.abs() ** (exponent - 1)
        values += slopes * cosines
        if gradient is not None:
            slopes = exponent * slopes.unsqueeze(-1)
            gradient.addcmul_(partners, slopes)
            gradient.index_add_(0, chosen, partners.copy_(units).mul_(slopes))
    if gradient is not None:
        gradient.addcmul_(units, torch.linalg.vecdot(units, gradient).unsqueeze(-1), value=-1)
        gradient = gradient.div_(lengths.flatten(0, 1)).reshape(W.shape).div_(peaks)
    return values.reshape(*batch, T).sum(-1), gradient, index.reshape(*batch, T, count)


def _twin(options: _Options, W: Tensor, _: Tensor, index: Tensor) -> list[Tensor]:
    rows = (W / power_of_two_below(W, 1)).to(accumulator(W.dtype))
    units = rows * power(rows.square().sum(-1, keepdim=True), -0.5)
    places = index.flatten(-2).unsqueeze(-1).expand(*index.shape[:-2], -1, W.shape[-1])
    partners = units.gather(-2, places).unflatten(-2, index.shape[-2:])
    others = index != torch.arange(W.shape[-2], device=W.device).unsqueeze(-1)
    cosines = _counted((units.unsqueeze(-2) * partners).sum(-1), others, options)
    terms = cosines.square() if options.power == 2 else power(cosines.abs(), options.power)
    return [terms.sum((-2, -1))]


@entry_point
def _values(W: Tensor, neighbors: int, power: float, signed: bool, average: bool) -> Tensor:
    options, T = _Options(neighbors, power, signed, average), W.shape[-2]
    rule, twin = functools.partial(_rule, options), functools.partial(_twin, options)
    values = differentiate(rule, W, twin=twin)
    return values / max(1, T * min(neighbors, T - 1)) if average else values


def coherence(
    W: Tensor,
    neighbors: int = 1,
    *,
    power: float = 2,
    signed: bool = False,
    average: bool = False,
    reduction: str = "sum",
) -> Tensor:
    """Return ``Coherence(neighbors, ...)(W)`` for rows ``(..., T, d)``."""
    options = _check(neighbors, power, signed, average)
    return reduce(_values(checks.penalised("W", W, 2), *options), reduction)


class Coherence(Builtin):
    """The sum over rows of each row's ``neighbors`` largest ``|cosine|^power`` with other rows.

    It separates near-duplicate rows of ``(..., T, d)`` when T is far above d, as in a sparse
    autoencoder or a codebook, where a sum over all pairs is dominated by unrelated rows. It costs
    half a matrix product, is not convex, and has no prox. A zero row counts as orthogonal to every
    row, and exact duplicates give each other no gradient.

    Args:
        neighbors: How many of the other rows count for each row; above T − 1 it acts as T − 1.
        power: A number, at least 1.
        signed: Count positive cosines only, so that opposite rows cost nothing.
        average: Divide by T·neighbors.

    >>> Coherence()(torch.tensor([[1.0, 0.0, 0.0], [-3.0, 4.0, 0.0], [0.0, 0.0, 1.0]]))
    tensor(0.7200)
    """

    def __init__(
        self,
        neighbors: int = 1,
        *,
        power: float = 2,
        signed: bool = False,
        average: bool = False,
        reduction: str = "sum",
    ) -> None:
        super().__init__(**arguments(locals()))

    def _derive(self, **settings: Any) -> dict[str, Any]:
        return {"_options": _check(**settings)}

    def _values(self, W: Tensor) -> Tensor:
        return _values(W, *self._options)
