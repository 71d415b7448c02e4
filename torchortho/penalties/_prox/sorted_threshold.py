"""The sorted-threshold search behind the box, k-support and (k, p)-support norms.

Each of them places a window on the magnitudes z, so that Σ clip((z − low)/(high − low), 0, 1) = k.
The sum is piecewise linear in the window's position, so sorted magnitudes and their running sum
tell which entries lie below, inside and above it. The rest is a closed form that autograd follows.
This is the breakpoint search of McDonald, Pontil and Stamos, with a many-way split for bisection.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchortho._core.numerics import is_plain, nonzero

#: The search tests about this many candidates at once, over the whole batch.
_CANDIDATES = 4096


def magnitudes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return |x| and the signs. Zero is positive, so that a slope survives ``sign * f(|x|)``."""
    sign = torch.ones_like(x).copysign(x.detach())
    return x * sign, sign


def ascending(z: Tensor, *, host_sort: bool) -> Tensor:
    """Sort the last axis, as a constant. ``host_sort`` lets NumPy sort a CPU tensor, far faster."""
    z = z.detach().contiguous()
    if host_sort and z.device.type == "cpu" and is_plain(z):
        return torch.from_numpy(np.sort(z.numpy()))
    return z.sort().values


def largest(z: Tensor, k: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ⌈k⌉ largest entries, their places, and weights of 1 but for k's fraction."""
    k = min(k, z.shape[-1])
    values, index = z.topk(math.ceil(k))
    ranks = torch.arange(math.ceil(k), dtype=z.dtype, device=z.device)
    return values, index, (k - ranks).clamp_max(1)


class Window(NamedTuple):
    """Which entries lie above and inside a window, and how those inside are spread."""

    above: Tensor
    inside: Tensor
    #: The mean magnitude inside the window, and the mean of the fractions there.
    mean: Tensor
    share: Tensor
    #: Each magnitude minus ``mean``, exact for ties.
    excess: Tensor

    def fractions(self, width: Tensor, below: Tensor | float = 0.0) -> Tensor:
        """Return clip((z − low)/width, 0, 1), with ``below`` for entries under the window."""
        inside = torch.addcdiv(self.share, self.excess, width).clamp(0, 1)
        return torch.where(self.inside, inside, torch.where(self.above, 1.0, below))


class Ranked:
    """Magnitudes ``z`` of shape ``(..., d)``, sorted once for any number of searches."""

    def __init__(self, z: Tensor, k: float, *, host_sort: bool = False) -> None:
        self.z, self.k, d = z, min(k, z.shape[-1]), z.shape[-1]
        self.sorted = ascending(z, host_sort=host_sort)
        #: The least width, relative to the magnitudes, that the running sum's rounding resolves.
        self.narrowest = torch.finfo(z.dtype).eps ** 0.7
        self.sums = torch.nn.functional.pad(self.sorted.cumsum(-1), (1, 0))
        zeros = torch.searchsorted(self.sorted, torch.zeros_like(self.sorted[..., :1]), right=True)
        #: The part of k that the non-zero entries can take up, and what is left for each zero.
        self.filled = (d - zeros).to(z.dtype).clamp_max(self.k)
        self.spare = (self.k - self.filled) / zeros.clamp_min(1)

    def proportional(self, offset: Tensor) -> tuple[Window, Tensor]:
        """Return the window whose lower edge is ``offset`` times its width, and that width."""
        offset = offset.clamp(torch.finfo(offset.dtype).tiny ** 0.3, 1 / self.narrowest)
        window = self._place(1 + 1 / offset.detach(), 0.0, self.filled)
        return window, nonzero(window.mean) / (offset + window.share)

    def of_width(self, width: Tensor) -> tuple[Window, Tensor]:
        """Return a window of about this width, and its width. Its lower edge may be negative."""
        width = width.maximum(self.narrowest * self.sorted[..., -1:])
        return self._place(1.0, width.detach(), torch.full_like(self.filled, self.k)), width

    def _place(self, ratio: Tensor | float, shift: Tensor | float, k: Tensor) -> Window:
        """Find the highest window with high = ratio·low + shift whose fractions sum to k."""
        d = self.z.shape[-1]
        under_low, under_high = self._count(ratio, shift, k)
        first = self.sorted.gather(-1, under_low.clamp_max(d - 1))
        last = self.sorted.gather(-1, (under_high - 1).clamp_min(0))
        count, budget = under_high - under_low, k - (d - under_high)
        above = self.z > last
        inside = (self.z >= torch.where(count > 0, first, torch.inf)) & ~above
        offsets = self.z - last
        count = count.clamp_min(1)
        shortfall = torch.where(inside, offsets, 0.0).sum(-1, keepdim=True) / count
        # If the budget gives every entry inside a fraction of 1, they count as above the window.
        full = budget >= count
        above, inside = above | (inside & full), inside & ~full
        return Window(above, inside, last + shortfall, budget / count, offsets - shortfall)

    def _count(
        self, ratio: Tensor | float, shift: Tensor | float, k: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Count the entries that are at most the lower edge, and at most the upper edge.

        An entry is one of them if the window with that edge on it still sums to k or more. Both
        counts come from one search that splits its range many ways in a fixed number of rounds.
        """
        d, items = self.z.shape[-1], max(1, math.prod(self.z.shape[:-1]))
        rounds = math.ceil(math.log(d + 1, max(4, _CANDIDATES // items)))
        ways = math.ceil((d + 1) ** (1 / rounds) + 1e-9)
        steps = torch.arange(1, ways, device=self.z.device)
        counts = torch.zeros((*self.z.shape[:-1], 2, 1), dtype=torch.long, device=self.z.device)
        for level in reversed(range(rounds)):
            tried = (counts + steps * ways**level).flatten(-2)
            as_low, as_high = self.sorted.gather(-1, tried.clamp_max(d) - 1).chunk(2, -1)
            low = torch.cat([as_low, (as_high - shift) / ratio], -1)
            high = torch.cat([as_low * ratio + shift, as_high], -1)
            start = torch.searchsorted(self.sorted, low, right=True)
            stop = torch.searchsorted(self.sorted, high).maximum(start)
            inner = self.sums.gather(-1, stop) - self.sums.gather(-1, start) - (stop - start) * low
            enough = ((d - stop - k) * (high - low) + inner.clamp_min(0) >= 0) & (tried <= d)
            passed = enough.unflatten(-1, (2, ways - 1)).sum(-1, keepdim=True)
            counts = counts + passed * ways**level
        under_high = counts[..., 1, :]
        return counts[..., 0, :].minimum(under_high), under_high
