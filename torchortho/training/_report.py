"""What the selected weights look like: cosines, rank, zeros and dead rows."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchortho._core.text import table
from torchortho._linalg.rank import numerical_rank
from torchortho._model.gain import gain_factor
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of
from torchortho.training._terms import Term, value_of, without_constraints

_TILE_ENTRIES = 2**22
_FORMATS = {
    "name": "",
    "shape": "",
    "value": ".4g",
    "max_cosine": ".3g",
    "mean_cosine": ".3g",
    "rank": "",
    "gain": ".4g",
    "sparsity": ".1%",
    "dead_rows": "",
}


class Report(list[dict[str, Any]]):
    """What ``Regularizer.report`` returns: a list with a dict for each weight, printed as a table.

    | Key | Value |
    |---|---|
    | ``name`` | the weight's name in the unwrapped model; with ``each``, then ``[index]`` |
    | ``shape`` | its shape as rows, ``(..., T, d)`` |
    | ``value`` | its penalty, without alpha; for constraints alone, the distance from their set |
    | ``max_cosine`` | the largest absolute cosine between two rows that are not dead, or 0 |
    | ``mean_cosine`` | the mean of those cosines |
    | ``rank`` | the number of singular values above rounding error; the largest, in a batch |
    | ``gain`` | σ₁; for a convolution, a bound on how much it can lengthen any input |
    | ``sparsity`` | the share of entries that are exactly 0 |
    | ``dead_rows`` | the number of rows that are 0, to the rounding of the longest |

    All are plain Python values. The cosines, rank, gain and dead rows of a non-finite weight are
    NaN.
    """

    def scalars(self, prefix: str = "penalty") -> dict[str, float]:
        """Flatten to ``{"prefix/name/column": number}``, as experiment loggers take."""
        return {
            "/".join(filter(None, (prefix, row["name"], column))): float(value)
            for row in self
            for column, value in row.items()
            if column not in ("name", "shape")
        }

    def __str__(self) -> str:
        lines = [[column.replace("_", " ") for column in _FORMATS]]
        for row in self:
            shown = {**row, "shape": "x".join(map(str, row["shape"]))}
            lines.append([format(shown[column], spec) for column, spec in _FORMATS.items()])
        return table(lines)

    __repr__ = __str__


def _cosines(units: Tensor, pairs: int) -> tuple[float, float]:
    """Return the largest and the mean absolute cosine, never forming T × T."""
    if pairs == 0:
        return 0.0, 0.0
    count = units.shape[-2]
    tile = max(1, _TILE_ENTRIES // (units.numel() // units.shape[-1]))
    largest, total = units.new_zeros(()), units.new_zeros(())
    for start in range(0, count, tile):
        cosines = (units[..., start : start + tile, :] @ units[..., start:, :].mT).triu_(1).abs_()
        largest, total = largest.maximum(cosines.max()), total + cosines.sum()
    return min(1.0, float(largest)), float(total) / pairs


def item_name(name: str, index: tuple[int, ...]) -> str:
    """Name one matrix of a batch."""
    return name + (str(list(index)) if index else "")


def distance(constraint: Penalty, rows: Tensor) -> float:
    """Return the Euclidean distance of all the rows from a constraint's set."""
    of_items = traits_of(constraint).distance
    assert of_items is not None
    return float(of_items(rows).norm())


def describe(
    penalty: Penalty, term: Term, tol: float | None, each: bool
) -> Iterator[dict[str, Any]]:
    """Yield a term's row of a report, or one for ``each`` of its matrices."""
    noise, first = term.rounding(), term.weights[0]
    factor = 1.0 if term.is_product else gain_factor(first.module, first.layout)
    if first.layout.block and first.layout.name in ("conv", "conv_transpose") and not each:
        factor *= math.sqrt(term.shape[-3])  # The blocks of a layer add up.
    stacks = type(term).operands([term], False)
    if type(term) is Term:  # Its one operand is its matrix, which need not be gathered again.
        matrix = condensed = stacks[0]
    else:
        matrix, condensed = term.matrix(), term.condensed()
    for index in itertools.product(*map(range, term.shape[:-2] if each else ())):
        rows, own = matrix[index], [stacked[index] for stacked in stacks]
        if traits_of(penalty).is_constraint:
            value = distance(term.adapted(penalty), rows)
        else:
            value = float(value_of(without_constraints(penalty), [term], own))
        row: dict[str, Any] = dict.fromkeys(_FORMATS, math.nan)
        row.update(name=item_name(term.name, index), shape=tuple(rows.shape), value=value)
        row["sparsity"] = int((rows == 0).sum()) / rows.numel()
        if rows.isfinite().all():
            row.update(_geometry(condensed[index], tol, None if noise is None else noise[index]))
        yield row | {"gain": factor * row["gain"]}


def _geometry(rows: Tensor, tol: float | None, noise: Tensor | None) -> dict[str, Any]:
    """Return the cosines, rank, σ₁ and dead rows of finite rows."""
    row: dict[str, Any] = {}
    # float64 resolves a cosine of 1e-8, and is beyond the reach of autocast and TF32.
    exact = (rows.cpu() if rows.is_mps else rows).double()
    scale = exact.abs().max().clamp_min(torch.finfo(torch.float64).tiny)
    exact, noise = exact / scale, None if noise is None else noise.to(scale) / scale
    lengths = exact.norm(dim=-1, keepdim=True)
    working = torch.float64 if rows.dtype == torch.float64 else torch.float32
    live = lengths > torch.finfo(working).eps * lengths.amax(-2, keepdim=True)
    alive = live.sum((-2, -1))
    pairs = int((alive * (alive - 1) // 2).sum())
    row["max_cosine"], row["mean_cosine"] = _cosines((exact / lengths).where(live, 0.0), pairs)
    tall = exact if exact.shape[-2] >= exact.shape[-1] else exact.mT
    sigma = torch.linalg.svdvals(tall)
    row["rank"] = int(numerical_rank(sigma, rows.shape, rows.dtype, tol, noise).max())
    row["gain"] = float(sigma.max() * scale)
    row["dead_rows"] = int((~live).sum())
    return row
