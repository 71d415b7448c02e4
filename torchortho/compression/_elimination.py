"""Choosing the hidden units to keep, and refitting the layer W that reads them.

This is Hassibi and Stork's optimal brain surgeon (1993), applied to whole units. Let C be the
units' covariance, and P the inverse of C + λ·diag C. Dropping unit j and refitting the others by
least squares adds ‖W[:, j]‖² / P[j, j] to the squared error of the layer's outputs. W's rows are
first scaled to outputs of one size, or a transformer's few huge channels would decide alone.
"""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from torchortho._core.numerics import accumulator, full_precision, nonzero
from torchortho.compression._batches import Reader
from torchortho.compression._blocks import Block
from torchortho.compression._prune import by_output

#: The most units that one step drops, as a share of the block's.
_STEP = 0.03
#: The least λ, which keeps C invertible although it was summed in float32.
_LEAST_DAMPING = 1e-4
#: The share of the mean variance below which a unit counts as constant.
_CONSTANT = 1e-10
#: The share of the median variance below which an output is not scaled up any further.
_SMALL = 0.01


class Statistics(Reader):
    """Keeps the mean of each block's units, and the sum of products of their deviations from it."""

    def __init__(self, model: nn.Module, blocks: Iterable[Block]) -> None:
        super().__init__(model)
        self.sums: dict[Block, tuple[int, Tensor, Tensor]] = {}
        for block in blocks:
            weight, width = block.down.weight, block.width
            products = weight.new_zeros(width, width, dtype=accumulator(weight.dtype))
            self.sums[block] = 0, products.new_zeros(width), products
            down = block.within(model, self.model).down
            down.register_forward_pre_hook(functools.partial(self._record, block))

    def _record(self, block: Block, _: nn.Module, inputs: Sequence[Tensor]) -> None:
        """Merge a batch by Chan's formula, in which a large mean cancels no digits."""
        seen, means, products = self.sums[block]
        rows = self.tokens(inputs[0]).to(products)
        if len(rows):
            total, own = seen + len(rows), rows.mean(0)
            deviations = rows - own + (own - means) * (seen / total) ** 0.5
            with full_precision(rows.device):
                products.addmm_(deviations.mT, deviations)
            self.sums[block] = total, means.lerp(own, len(rows) / total), products

    def check(self) -> None:
        for block, (_, _, products) in self.sums.items():
            if not products.isfinite().all():
                raise ValueError(
                    f"The inputs of {block.name} are not finite. Check the batches for NaN, and "
                    "run a float16 model in bfloat16 or float32."
                )

    def fit(self, block: Block, width: int, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the units to keep, the weight that reads them, and the means of all the units.

        The fewer positions there were, the less C can be trusted. So λ is ``ridge`` times the
        ratio of units to positions.
        """
        seen, means, products = self.sums[block]
        device = torch.device("cpu") if products.is_mps else products.device
        C, mean, W = (x.to(device).double() for x in (products, means, by_output(block.down)))
        C = C / max(1, seen)
        if block.down.bias is None:
            C += mean.outer(mean)
        floor = _CONSTANT * nonzero(C.diagonal().mean())
        # A dead unit goes before one that merely did not fire on these batches.
        dead = block.zero_rows().any(0).to(device) & (C.diagonal() < floor)
        scale, outputs = (C.diagonal() + floor).sqrt(), (W @ C * W).sum(1, keepdim=True)
        W = W / (sizes := nonzero(outputs.maximum(_SMALL * outputs.median())).sqrt())
        C = C.div_(scale).div_(scale.unsqueeze(1))
        C.diagonal().add_(max(_LEAST_DAMPING, ridge * block.width / max(1, seen)))
        kept, W = _eliminate(W * scale * ~dead, torch.linalg.cholesky(C).cholesky_inverse(), width)
        return kept.to(means.device), W * sizes / scale[kept], means


def _eliminate(W: Tensor, P: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Drop the cheapest units a few at a time. Return the rest, and their refitted weight."""
    kept, step = torch.arange(len(P), device=P.device), max(1, round(_STEP * len(P)))
    while len(kept) > width:
        costs = W.square().sum(0) / P.diagonal()
        S = costs.argsort(stable=True)[: min(step, len(kept) - width)]
        # Each of two like units is cheap only while the other stays. So a unit waits if it would
        # cost much more once those before it have gone.
        lower = torch.linalg.cholesky(P[S][:, S])
        in_turn = torch.linalg.solve_triangular(lower, W[:, S].mT, upper=False).square().sum(1)
        S = S[in_turn <= 2 * costs[S].max()]
        R = torch.ones_like(kept).index_fill(0, S, 0).nonzero().flatten()
        across = P[S][:, R]
        X = torch.linalg.solve(P[S][:, S], across)
        W = W[:, R].addmm_(W[:, S], X, alpha=-1)
        P = P[R.unsqueeze(1), R].addmm_(across.mT, X, alpha=-1)
        kept = kept[R]
    return kept, W
