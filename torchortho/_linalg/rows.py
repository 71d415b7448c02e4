"""The lengths of rows, and rows rescaled to new lengths."""

import torch
from torch import Tensor

from torchortho._core.autograd import differentiate, entry_point
from torchortho._core.numerics import accumulator, is_plain, nonzero, peak, power


def _at_any_scale(rows: Tensor) -> Tensor:
    scale = peak(rows, 1).to(accumulator(rows.dtype))
    return torch.linalg.vector_norm(rows / scale, dim=-1) * scale[..., 0]


def _rule(_: tuple[bool], rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not (rows.is_cpu and is_plain(rows)):
        found = _at_any_scale(rows)
    else:
        # A CPU can look at the result, and so rescales only the rows whose squares left the range.
        found = torch.linalg.vector_norm(rows, dim=-1, dtype=accumulator(rows.dtype))
        if (extreme := found != found.clamp(1e-12, 1e12)).any():
            found[extreme] = _at_any_scale(rows[extreme])
    return found, rows.detach(), nonzero(found)


def _pullback(upstream: Tensor, rows: Tensor, divisors: Tensor) -> tuple[Tensor]:
    return (rows * (upstream / divisors).unsqueeze(-1),)


def _twin(rows: Tensor, *_: Tensor) -> list[Tensor]:
    scale = peak(rows, 1).to(accumulator(rows.dtype))
    return [power((rows / scale).square().sum(-1), 0.5) * scale[..., 0]]


@entry_point
def lengths(rows: Tensor) -> Tensor:
    """Return the Euclidean length of each row, at any scale and with gradient 0 at 0."""
    return differentiate(_rule, rows, pullback=_pullback, twin=_twin)


def rescaled(rows: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Return ``rows``, of lengths ``old``, scaled to the lengths ``new``. A zero row stays zero."""
    return rows * (new / nonzero(old)).to(accumulator(rows.dtype)).unsqueeze(-1)
