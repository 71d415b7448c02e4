"""The atomic norm Ω_O of Vervier et al., on matrices of two rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchortho._core import checks
from torchortho._core.numerics import NOISE, accumulator, nonzero, power, widen
from torchortho.penalties._norm import Goal, Norm, as_penalty
from torchortho.penalties._orthogonality import omega
from torchortho.penalties._prox.step_search import Path, Point, follow, step_at

Weights = tuple[float, float]


def _check_weights(weights: Any) -> Weights:
    if isinstance(weights, Tensor) and weights.requires_grad:
        raise ValueError("weights get no gradient; detach them, or scale the rows of W by them.")
    pair = checks.native(weights)
    if not isinstance(pair, (list, tuple)) or len(pair) != 2:
        raise ValueError(f"weights must be two positive numbers, one per row; got {weights!r}.")
    first, second = (checks.number(f"weights[{i}]", pair[i], strict=True) for i in (0, 1))
    return first, second


def check_rows(name: str, W: Tensor) -> Tensor:
    """Return ``W`` if each of its items has two rows."""
    if checks.penalised(name, W, 2).shape[-2] != 2:
        raise ValueError(
            f"The atomic norm needs two rows, (..., 2, d), but {name} has shape {tuple(W.shape)}. "
            f'Pass `{name}.mT` for two columns, or use Orthogonality(gamma="convex") for more rows.'
        )
    return W


def _scale_rows(W: Tensor, first: float, second: float) -> Tensor:
    if first == second == 1:
        return W
    W = W.to(accumulator(W.dtype))
    return torch.stack([W[..., 0, :] * first, W[..., 1, :] * second], -2)


def sum_and_difference(W: Tensor) -> Tensor:
    """Return the sum and the difference of two rows, which are equally long for an atom."""
    return torch.stack([W[..., 0, :] + W[..., 1, :], W[..., 0, :] - W[..., 1, :]], -2)


def _norms(W: Tensor, weights: Weights) -> Tensor:
    # Ω_O is Ω_K with K all ones (Theorem 1), which settles the gradient at orthogonal rows too.
    return omega(_scale_rows(W, *weights))


def _squared_prox(Z: Tensor, step: Tensor, weights: Weights) -> Tensor:
    """Return (I + step·D [[1, c], [c, 1]] D)⁻¹ Z, where D holds the weights.

    c makes the rows orthogonal, the root of a quadratic, or stops at ±1 if that is not enough.
    """
    u, v = weights
    first, second = Z[..., 0, :], Z[..., 1, :]
    a, b, reach = 1 + step * u * u, 1 + step * v * v, step * u * v
    x, y = b.sqrt() * first, a.sqrt() * second
    plus = torch.linalg.vector_norm(x + y, dim=-1, keepdim=True)
    minus = torch.linalg.vector_norm(x - y, dim=-1, keepdim=True)
    wanted = a.sqrt() * b.sqrt() * (plus - minus) / nonzero(plus + minus)
    c = torch.where(wanted.abs() >= reach, wanted.detach().sign(), wanted / nonzero(reach))
    determinant = a + b - 1 + reach * (1 - c) * reach * (1 + c)
    rows = [
        first + step * v * (v * first - c * u * second),
        second + step * u * (u * second - c * v * first),
    ]
    return torch.stack(rows, -2) / determinant.unsqueeze(-1)


def _trace(z: Tensor, weights: Weights) -> Path:
    def point(s: Tensor) -> Point:
        step = step_at(s)
        X = _squared_prox(z.unflatten(-1, (2, -1)), step, weights)
        lengths = torch.linalg.vector_norm(sum_and_difference(_scale_rows(X, *weights)), dim=-1)
        return Point(X.flatten(-2), lengths.amax(-1, keepdim=True).log(), step.log())

    return point


def atomic_norm(
    W: Tensor, weights: Sequence[float] = (1, 1), *, squared: bool = False, reduction: str = "sum"
) -> Tensor:
    """Return ``AtomicNorm(weights, ...)(W)`` for rows ``(..., 2, d)``."""
    return as_penalty(_norms(check_rows("W", W), _check_weights(weights)), squared, reduction)


class AtomicNorm(Norm):
    """The tightest convex penalty for two orthogonal rows, ``(..., 2, d)``.

    It is ``Ω_O(W) = max(‖w₁ + w₂‖, ‖w₁ − w₂‖)``, whose unit ball is the hull of the matrices with
    orthogonal rows and unit Frobenius norm (Vervier et al., Theorem 1). Its dual is
    ``(‖g₁ + g₂‖ + ‖g₁ − g₂‖)/2``. Every operator costs O(d).

    The rows are first scaled by the two positive ``weights``. ``squared`` gives half the square.

    >>> AtomicNorm()(torch.tensor([[3.0, 0.0], [0.0, 4.0]]))
    tensor(5.)
    """

    def __init__(
        self, weights: Sequence[float] = (1, 1), *, squared: bool = False, reduction: str = "sum"
    ) -> None:
        super().__init__(weights=weights, squared=squared, reduction=reduction)

    def _derive(self, **settings: Any) -> dict[str, Any]:
        return {"_weights": _check_weights(settings["weights"])}

    def _checked(self, name: str, W: Tensor) -> Tensor:
        return check_rows(name, W)

    def _norm(self, W: Tensor) -> Tensor:
        return _norms(W, self._weights)

    def _dual_formula(self, G: Tensor) -> tuple[Tensor, Tensor]:
        inverse = 1 / self._weights[0], 1 / self._weights[1]
        parts = sum_and_difference(_scale_rows(G, *inverse))
        lengths = power(parts.square().sum(-1, keepdim=True), 0.5)
        # The direction of a part that is only rounding error would be noise.
        counts = lengths > NOISE * torch.finfo(G.dtype).eps * lengths.sum(-2, keepdim=True)
        atom = _scale_rows(sum_and_difference(parts / nonzero(lengths) * counts) / 2, *inverse)
        return lengths.where(counts, lengths.detach()).sum((-2, -1)) / 2, atom

    def _shrink_unit(self, W: Tensor, amount: Tensor, goal: Goal) -> Tensor:
        if goal == "squared":
            return _squared_prox(W, widen(amount, 1), self._weights)
        limit = (self._dual if goal == "norm" else self._norm)(W.detach())
        x = follow(lambda z: _trace(z, self._weights), W.flatten(-2), amount, goal, limit)
        return x.unflatten(-1, (2, -1))
