"""Weighted sums of penalties and constraints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho.penalties._base import Penalty, WarmStart
from torchortho.penalties._builtin import Builtin
from torchortho.penalties._traits import Traits, parts_of, traits_of


class Sum(Builtin):
    """``Σ weight·penalty(W)``, which is what ``P + Q`` and ``c * P`` make.

    The optimizers, ``Regularizer`` and ``solve`` use each part's own prox. A constraint among the
    parts holds whatever its weight and alpha are. In ``set_params``, ``penalties__0__k`` is the
    first part's ``k``.

    Args:
        penalties: A list of penalties and constraints, all with the same ``reduction``.
        weights: A non-negative number for each part; by default, 1.

    >>> from torchortho import L1Norm, TraceNorm
    >>> (TraceNorm() + 0.5 * L1Norm())(torch.eye(2))
    tensor(3.)
    """

    def __init__(
        self, penalties: Sequence[Penalty], weights: Sequence[float] | None = None
    ) -> None:
        super().__init__(penalties=penalties, weights=weights)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        penalties, weights = settings["penalties"], checks.native(settings["weights"])
        if not isinstance(penalties, (list, tuple)) or not penalties:
            raise TypeError(f"penalties must be a list of one or more, but got {penalties!r}.")
        weights = [1.0] * len(penalties) if weights is None else weights
        if not isinstance(weights, (list, tuple)) or len(weights) != len(penalties):
            raise ValueError(f"weights must list {len(penalties)} numbers, but got {weights!r}.")
        terms = []
        for weight, penalty in zip(weights, penalties, strict=True):
            if not isinstance(penalty, Penalty):
                raise TypeError(
                    f"Only penalties add to a penalty, but got {type(penalty).__name__}. To add "
                    "one to a loss, call it: loss + alpha * penalty(W)."
                )
            weight = checks.number("Each of weights", weight)
            terms.append((1.0 if traits_of(penalty).is_constraint else weight, penalty))
        axes = {traits_of(penalty).item_axes for penalty in penalties}
        reductions = {penalty.reduction for penalty in penalties}
        if len(reductions) > 1 or (reductions == {"none"} and len(axes) > 1):
            raise ValueError(
                f"The parts of a sum must reduce the batch alike, but got {list(penalties)}. Give "
                'them one reduction, and not "none" if some are on vectors and others on matrices.'
            )
        # Each part is an attribute of its own, which registers its parameters.
        numbered = {str(i): part for i, part in enumerate(penalties)}
        return {"_terms": tuple(terms), "reduction": reductions.pop(), **numbered}

    def _traits(self) -> Traits:
        parts = tuple((c * d, part) for c, term in self._terms for d, part in parts_of(term))
        parts = tuple((1.0 if traits_of(part).is_constraint else c, part) for c, part in parts)
        each: list[Any] = [traits_of(part) for _, part in parts]

        def of_spectrum(sigma: Tensor, side: int) -> Any:
            return sum(c * traits_of(part).of_spectrum(sigma, side) for c, part in parts)  # type: ignore[misc]

        def distance(W: Tensor) -> Tensor:
            """Return the largest distance of each item from a part's set."""
            batch = W.shape[: -stated.item_axes]
            found = [one.distance(W).reshape(*batch, -1).norm(dim=-1) for one in each]
            return torch.stack(found).amax(0)

        is_constraint = all(one.is_constraint for one in each)
        stated = Traits(
            self,
            item_axes=max(one.item_axes for one in each),
            least_axes=max(one.least_axes for one in each),
            takes_other=all(one.takes_other for one in each),
            is_builtin=all(one.is_builtin for one in each),
            builtin_operators=each[0].builtin_operators,
            missing=() if len(each) == 1 and each[0].has("prox") else ("prox",),
            of_spectrum=None if any(one.of_spectrum is None for one in each) else of_spectrum,
            parts=parts,
            is_constraint=is_constraint,
            distance=distance if is_constraint else None,
        )
        return stated

    def forward(self, W: Tensor, **options: Any) -> Tensor:
        """Return the sum at ``W``. Any ``options``, such as ``other=``, go to every part."""
        first, *rest = [weight * part(W, **options) for weight, part in self._terms]
        return sum(rest, first)

    def is_convex(self, T: int) -> bool:
        return all(traits_of(part).is_convex(T) for weight, part in self._terms if weight)

    def prox(self, W: Tensor, step: float | Tensor, *, state: WarmStart | None = None) -> Tensor:
        """Return the prox of ``c * P``. A sum of several parts has none in closed form."""
        if len(self._terms) > 1:
            raise self._lacks("exact prox", "use ProxAdam, Regularizer or solve, which take sums")
        weight, part = self._terms[0]
        step = step if isinstance(step, Tensor) else checks.number("step", step)
        return traits_of(part).prox(W, weight * step, state)


def _weighted_sum(*terms: tuple[float, Any]) -> Sum:
    """Return one flat sum, whose terms may be sums themselves."""
    flat = [
        (weight * inner, part)
        for weight, term in terms
        for inner, part in (term._terms if type(term) is Sum else [(1.0, term)])
    ]
    return Sum([part for _, part in flat], [weight for weight, _ in flat])


def _add(penalty: Penalty, other: Penalty | int) -> Sum:
    # Python's sum() starts from 0.
    others = [] if isinstance(other, int) and other == 0 else [(1.0, other)]
    return _weighted_sum((1.0, penalty), *others)


def _multiply(penalty: Penalty, factor: float) -> Sum:
    return _weighted_sum((checks.number("A penalty's factor", factor), penalty))


Penalty.__add__ = Penalty.__radd__ = _add  # type: ignore[assignment]
Penalty.__mul__ = Penalty.__rmul__ = _multiply  # type: ignore[assignment]
