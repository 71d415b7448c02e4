"""The last prox of weights that have several structures, from a sum or from several regularizers.

Each prox spoils what the others left, so after them the structures are settled together.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchortho._core.numerics import working
from torchortho._core.warn import warn_caller
from torchortho._prox_step.driver import Driver, Target
from torchortho.constraints import Constraint
from torchortho.penalties._settle import lacking, settle


def sharing(targets: Sequence[Target]) -> list[list[Target]]:
    """Group the targets that have a parameter in common, directly or through others."""
    group_of: dict[Tensor, list[Target]] = {}
    for target in targets:
        met = {id(group_of[p]): group_of[p] for p in target.parameters if p in group_of}
        group = [*[one for own in met.values() for one in own], target]
        group_of |= {p: group for one in group for p in one.parameters}
    return list({id(group): group for group in group_of.values()}.values())


def finish_together(driver: Driver, group: Sequence[Target]) -> None:
    """Make every constraint hold, and keep the penalties' zeros and rank where that is possible."""
    if len(group) == 1:
        return driver.close(group, final=True)
    if not any(one.step.is_pending(*one.read(), coarse=one.is_update) for one in group):
        return
    # Settling uses one target's rows. Of a structure in another layout, only zeros can be kept.
    main = max(group, key=lambda one: (math.prod(one.step.shape), _needs_its_rows(one)))
    before, own = [one.rows().clone() for one in group], main.rows()
    alike = [one for one in group if one.source == main.source and one.rows().equal(own)]
    shape = main.step.shape if alike == list(group) else (-1, main.step.shape[-1])
    kept, others = [], []
    for one in group:
        # Another prox may have filled in its zeros, by too little to change the rows' length.
        one.state.unsettled = torch.ones_like(one.step.length(one.rows()))
        driver.close([one], final=True)
        if one.step.constrains:
            continue
        # Zeros are the same in any layout, but those of W − W₀ are not those of W.
        has_own_rows = one in alike and len(shape) == len(main.step.shape)
        if has_own_rows or not (_needs_its_rows(one) or one.is_update or main.is_update):
            kept.append((one.step.traits.penalty, main.rows().reshape(shape).clone()))
        else:
            others.append((one, one.rows().clone()))
    sets = [
        one.step.traits.penalty if alike == list(group) else _Through(main, one)
        for one in group
        if one.step.constrains
    ]
    try:
        rows, lost = settle(main.rows().reshape(shape).clone(), sets, kept)
    except ValueError as error:
        for one, old in zip(group, before, strict=True):
            one.write(old)
        raise ValueError(f"{next(iter(main.names.values()))}: {error}") from None
    main.write(rows.reshape(main.step.shape))
    for one in group:
        one.state.size = one.step.length(one.rows())
    for one, point in others:
        lost += lacking(one.rows(), one.step.traits.penalty, point)
    if lost:
        warn_caller(
            f"The structures on {next(iter(main.names.values()))} cannot all hold exactly, so "
            f"finish() gave up {' and '.join(lost)}. Every constraint holds."
        )


def _needs_its_rows(target: Target) -> bool:
    """Say whether it is a penalty that gives a rank or orthogonal rows."""
    step = target.step
    return bool(step.vector_prox or step.traits.pairs == "products") and not step.constrains


class _Through(Constraint):
    """The constraint of ``other`` on the rows of ``main``, converted by writing to the weights."""

    def __init__(self, main: Target, other: Target) -> None:
        super().__init__()
        self.main, self.other = main, other

    def __repr__(self) -> str:
        return repr(self.other.step.traits.penalty)

    def nearest(self, W: Tensor) -> Tensor:
        self.main.write(W.reshape(self.main.step.shape))
        self.other.write(self.other.step.traits.penalty.prox(working(self.other.rows()), 1.0))
        return self.main.rows().reshape(W.shape).clone()
