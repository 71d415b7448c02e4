"""The checks on a saved state, which run before any of it is loaded."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchortho._prox_step.step import WARM
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of

Shape = tuple[int, ...]

_LIKE_ROWS = ("subgradient", "origin", "remainder")
_PER_ITEM = (
    *("mean_step", "mean_gradient", "window", "gradient_length"),
    *("size", "spring", "unsettled", "first_distance"),
)


def prox_shapes(penalty: Penalty, rows: Shape) -> dict[str, Shape]:
    """Return the shape of each entry that a `ProxStep` may keep for such rows."""
    traits = traits_of(penalty)
    batch, item = rows[: -traits.item_axes], rows[-traits.item_axes :]
    shapes = dict.fromkeys(_LIKE_ROWS, rows) | dict.fromkeys(_PER_ITEM, batch + (1,) * len(item))
    if multipliers := traits.multipliers and traits.multipliers(item):
        side = item[1] if multipliers.transposed else item[0]
        shapes[WARM + "multipliers"] = (*batch, side, side)
    return shapes


def check_entries(owner: str, entries: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
    """Raise if an entry is not finite, or if it is one of ``shapes`` and has another."""
    for key, value in entries.items():
        found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        # torch's SGD keeps None for a momentum that it does not use.
        if value is not None and found != shapes.get(key, found):
            raise ValueError(
                f"The saved {key} of {owner} is {found}, but a tensor of shape {shapes[key]} is "
                "needed. Nothing was loaded; use the weights, layout and penalty that it was "
                "saved with."
            )
        if not _is_finite(value):
            raise ValueError(
                f"The saved {key} of {owner} is not finite, and would spoil the weights. Nothing "
                "was loaded; take an earlier checkpoint, or load the model's weights alone."
            )


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        # A shard is left alone, or one rank would raise and the others would wait for it.
        return value.is_meta or hasattr(value, "placements") or bool(value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)
