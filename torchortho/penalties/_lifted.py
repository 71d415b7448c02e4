"""What ``Spectral`` and ``Grouped`` share: they apply a vector penalty, the base, to a matrix."""

from typing import Any

import torch
from torch import Tensor

from torchortho.penalties._base import Penalty
from torchortho.penalties._norm import Goal, Norm
from torchortho.penalties._traits import Traits, traits_of


def check_base(base: Penalty) -> None:
    """Raise unless ``base`` is a penalty that takes a vector."""
    if not isinstance(base, Penalty):
        raise TypeError(f"base must be a Penalty such as KSupportNorm(3), but got {base!r}.")
    if traits_of(base).least_axes != 1:
        raise TypeError(
            f"base must be a penalty on vectors, such as KSupportNorm or BoxNorm, but "
            f"{type(base).__name__} is one on matrices."
        )


def each(base: Penalty, name: str, sizes: Tensor, *amounts: Tensor) -> Tensor:
    """Call a method of ``base`` on every vector. A user's method gets one at a time."""
    traits = traits_of(base)
    method = base if name == "forward" else traits.operator(name)
    if name in traits.builtin_operators or sizes.ndim == 1 or sizes.numel() == 0:
        return method(sizes, *amounts)
    columns = [sizes.flatten(0, -2), *[amount.flatten() for amount in amounts]]
    results = torch.stack([method(*item) for item in zip(*columns, strict=True)])
    return results.unflatten(0, sizes.shape[:-1])


def _is_l1(traits: Traits) -> bool:
    """Say whether the penalty is the sum of the magnitudes, unsquared."""
    family = traits.family
    if family is None or family.squared or family.mean_weight is not None:
        return False
    return 1 in (family.k, family.p) and (family.a, family.b) == (0, 1)


def base_values(base: Penalty, sizes: Tensor) -> Tensor:
    """Return ``base`` of each vector of non-negative ``sizes``."""
    traits = traits_of(base)
    if _is_l1(traits) or sizes.numel() == 0:
        return sizes.sum(-1)
    return each(base, "forward", sizes) if traits.values is None else traits.values(sizes)


class Lifted(Norm):
    """A penalty on matrices that has the operators, and the ``squared``, of its base."""

    def __getattr__(self, name: str) -> Any:
        if name == "squared" and "base" in self.__dict__:
            return getattr(self.base, "squared", False)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "squared" and name not in self._settings:
            kind = type(self).__name__
            raise AttributeError(f"{kind} takes squared from its base; set base.squared instead.")
        super().__setattr__(name, value)

    def is_convex(self, T: int) -> bool:
        return traits_of(self.base).is_convex(T)

    def _traits(self) -> Traits:
        base, stated = traits_of(self.base), super()._traits()
        return stated._replace(
            missing=base.missing,
            squared=base.squared,
            critical_step=base.critical_step,
            conjugate=stated.conjugate if base.conjugate is not None and base.has("dual") else None,
        )

    def _shrink_values(self, sigma: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        base = traits_of(self.base)
        if goal == "norm" and _is_l1(base) and "prox" in base.builtin_operators:
            # The base's own prox gives the same, but its checks take twenty times the operations.
            return (sigma - amount.unsqueeze(-1)).clamp_min(0)
        return each(self.base, "project" if goal == "ball" else "prox", sigma, amount)
