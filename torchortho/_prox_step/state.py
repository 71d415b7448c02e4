"""What the proximal step keeps between steps, how that is saved, and the checks on loading it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchortho._core.numerics import accumulator, widest
from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import Traits, parts_of, traits_of

#: A state as it is saved: tensors, and any plain values that a user's prox keeps, by name.
Entries = dict[str, Any]
Shape = tuple[int, ...]

_WARM = "warm_start."


@dataclass
class ProxState:
    """The state for rows ``(..., T, d)``. A field is None until the step first needs it."""

    # These have the shape of the rows.
    #: U/alpha, so that alpha may change.
    subgradient: Tensor | None = None
    #: The rows at the start of the open cycle; None between cycles.
    origin: Tensor | None = None
    #: What rounding the last result to half precision lost.
    remainder: Tensor | None = None

    # These have one number for each batch item, and keep the item's axes.
    #: The greatest length of the gradient, U included, in the open cycle.
    gradient_length: Tensor | None = None
    #: The greatest recent length of the loss's own gradient, divided by alpha.
    peak: Tensor | None = None
    #: The running means whose ratio is the rate h.
    mean_step: Tensor | None = None
    mean_gradient: Tensor | None = None
    #: The number of cycles that U averages over.
    window: Tensor | None = None
    #: The stiffness of the pull towards the origin.
    spring: Tensor | None = None
    #: The length of the last result, by which a later change of the weights is noticed.
    size: Tensor | None = None
    #: Ones while the last result is only near the structure, and None once it is exact.
    unsettled: Tensor | None = None
    #: The relative distance from a constraint's set when its ramp began.
    first_distance: Tensor | None = None

    #: What the prox itself keeps, such as the multipliers of orthogonal rows.
    warm_start: Entries = field(default_factory=dict)

    def entries(self, prefix: str = "") -> Entries:
        """Return the fields that are set, under their saved names."""
        own = {k: v for k, v in vars(self).items() if k != "warm_start" and v is not None}
        own |= {_WARM + key: value for key, value in self.warm_start.items()}
        return {prefix + key: value for key, value in own.items()}

    @staticmethod
    def of(entries: Mapping[str, Any], prefix: str = "") -> "ProxState":
        """Invert `entries`. Names of other states are passed over."""
        warm = prefix + _WARM
        return ProxState(
            **{key: entries.get(prefix + key) for key in (*_LIKE_ROWS, *_PER_ITEM)},
            warm_start={k.removeprefix(warm): v for k, v in entries.items() if k.startswith(warm)},
        )


_LIKE_ROWS = ("subgradient", "origin", "remainder")
_PER_ITEM = tuple(key for key in vars(ProxState()) if key not in (*_LIKE_ROWS, "warm_start"))


def in_turn(penalty: Penalty) -> list[tuple[str, float, Penalty]]:
    """Return, for each part of a penalty, a suffix for its state's name, its weight and the part.

    Only the last prox of a step is exact, so the constraints come last. Part 0 has no suffix.
    """
    parts = [(f"#{index}" if index else "", *part) for index, part in enumerate(parts_of(penalty))]
    return sorted(parts, key=lambda part: traits_of(part[2]).is_constraint)


def adapted(name: str, value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Return an entry of a state as a weight of that device and dtype needs it."""
    if not isinstance(value, Tensor):
        return value
    exact = _WARM in name and (value.dtype != torch.float64 or widest(device) == torch.float64)
    return value.to(device, value.dtype if exact else accumulator(dtype))


def prox_shapes(traits: Traits, rows: Shape) -> dict[str, Shape]:
    """Return the shape of each entry that a `ProxState` may have for such rows."""
    batch, item = rows[: -traits.item_axes], rows[-traits.item_axes :]
    shapes = dict.fromkeys(_LIKE_ROWS, rows) | dict.fromkeys(_PER_ITEM, batch + (1,) * len(item))
    if multipliers := traits.multipliers and traits.multipliers(item):
        side = item[1] if multipliers.transposed else item[0]
        shapes[_WARM + "multipliers"] = (*batch, side, side)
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
