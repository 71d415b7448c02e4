"""Orthogonal and orthonormal rows in training, from matrix products alone.

Both have a subgradient M W for a symmetric T × T matrix M of Lagrange multipliers, which changes
little from step to step. After an optimizer's step a few Newton rounds W ← (I − E) W put the rows
back, and the sum of the E tells how M should change. With G = W Wᵀ, a round takes

    E_ij = G_ij/(G_ii + G_jj), as far as |M_ij| ≤ K_ij allows     for orthogonal rows,
    E = (G/scale² − I)/2, which is Newton–Schulz's iteration      for orthonormal rows.

Either squares the error of nearly orthogonal rows, at the cost of two products. An item that the
rounds do not settle is handed to the exact prox. Everything here has one leading batch axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchortho._core.lockstep import Task
from torchortho._core.numerics import NOISE, certainly_on_cpu, irregular
from torchortho._core.products import add_product, has_mixed_products

#: The most rounds before the exact prox takes over: in a step, and when training ends.
_MOST_ROUNDS, _MOST_FINAL_ROUNDS = 40, 60
#: In a step, a round is the last if it moves no row by more than this share of its length. It
#: leaves errors of about the square, divided by √T when they are spread over a row.
_LAST_MOVE = 1.5e-3
#: A round is also the last if its moves are this share of the cosines that a weak alpha leaves.
_NEGLIGIBLE = 0.05
#: A row counts as at least this share of the longest: in a step, and when training ends.
_SHORTEST_ROW, _SHORTEST_FINAL_ROW = 1e-5, 1e-7
#: The number of entries that are moved to part two equal rows.
_NUDGED = 16
#: From this many entries an item, a GPU multiplies bfloat16 parts of it on its tensor cores.
_SPLIT_FROM = 2**17


class Restored(NamedTuple):
    rows: Tensor
    #: The sum of the corrections E, in the convention that W was (I + ΣE) times ``rows``.
    correction: Tensor
    #: About how far that moved each item: the length of ΣE times the rows, taken as orthogonal.
    distance: Tensor


def _splits(W: Tensor) -> bool:
    large = W.dtype == torch.float32 and W.shape[1] * W.shape[2] >= _SPLIT_FROM
    return large and has_mixed_products(torch.bfloat16, W.device)


def times(M: Tensor, W: Tensor) -> Tensor:
    """Return M W with W's strides. It serves as a gradient, so bfloat16 factors are enough."""
    left, right = (W.mT, M.mT) if W.stride(-1) != 1 else (M, W)
    if _splits(W):
        left, right = left.bfloat16(), right.bfloat16()
    product = add_product(W.new_empty(*left.shape[:2], right.shape[2]), left, right, 0.0)
    return product.mT if W.stride(-1) != 1 else product


def _gram(W: Tensor, precise: bool) -> tuple[Tensor, Tensor]:
    """Return W Wᵀ, and W in the dtype in which to multiply it by a correction."""
    if precise or not _splits(W):
        return torch.bmm(W, W.mT), W
    high = W.bfloat16()
    low = torch.sub(W, high, out=torch.empty_like(high))
    half = add_product(W.new_empty(*W.shape[:2], W.shape[1]), high, high.mT, 0.0, 0.5)
    add_product(half, high, low.mT)
    return half + half.mT, high


def _subtract(W: Tensor, E: Tensor, factor: Tensor) -> Tensor:
    """Return W − E·factor with W's strides, in place unless ``factor`` is W itself."""
    W, E = W.clone() if factor is W else W, E.to(factor.dtype)
    if W.stride(-1) != 1:
        return add_product(W.mT, factor.mT, E.mT, alpha=-1.0).mT
    return add_product(W, E, factor, alpha=-1.0)


def _spectral_radius(M: Tensor) -> Tensor:
    """Estimate ‖M‖₂ of symmetric matrices from below, by three steps of the power method."""
    v = torch.bmm(irregular(M.shape[1], M).expand(len(M), 1, -1), M)
    v = torch.bmm(v, M)
    size = torch.linalg.vector_norm(v, dim=2, keepdim=True)
    return torch.linalg.vector_norm(torch.bmm(v / size, M), dim=2, keepdim=True).nan_to_num_(0, 0)


def curvature_of(M: Tensor) -> Tensor:
    """Estimate ‖M‖₂. The diagonal is taken apart, as a large one would slow the power method."""
    diagonal = M.diagonal(dim1=1, dim2=2)
    kept = diagonal.clone()
    diagonal.zero_()
    radius = _spectral_radius(M)
    diagonal.copy_(kept)
    return radius.add_(kept.abs_().amax(1)[:, None, None])


def _damping(error: Tensor) -> Tensor:
    """Return what to divide E by. Undamped, it overshoots once I + error has an eigenvalue of 2."""
    return _spectral_radius(error).add_(1).div_(1.5).clamp_min_(1)


def _longest_row(M: Tensor) -> Tensor:
    return torch.linalg.vector_norm(M, dim=2, keepdim=True).amax(1, keepdim=True)


#: The next correction, and whether that settles each item.
_Outcome = tuple[Tensor, Tensor]
#: In ``one_round(G, total, brake)``, ``total`` sums the earlier corrections. Dividing by ``brake``,
#: 1 or ∞, stops the items that are settled.
_Round = Callable[[Tensor, Tensor | None, Tensor | None], _Outcome]


def _iterate(
    W: Tensor, one_round: _Round, exact: Callable[[Tensor], tuple[Tensor, Tensor]], final: bool
) -> Task[Restored]:
    """Correct W, which may be overwritten. ``exact`` solves the items of an index afresh.

    An item stops when it has settled, so its result does not depend on the others.
    """
    total = settled = None
    for _ in range(_MOST_FINAL_ROUNDS if final else _MOST_ROUNDS):
        G, factor = _gram(W, final)
        E, last = one_round(G, total, None if settled is None else (~settled).reciprocal())
        W, total = _subtract(W, E, factor), E if total is None else total.add_(E)
        settled = last if settled is None else settled | last
        del G, factor, E  # Other batches go on while this one waits.
        if not any((yield ~settled.flatten())):
            break
    else:
        assert total is not None and settled is not None
        index = (~settled).flatten().nonzero()[:, 0]
        W[index], total[index] = exact(index)
    assert total is not None
    norm = torch.linalg.vector_norm
    return Restored(W, total, norm(norm(total, dim=2) * norm(W, dim=2), dim=1))


def _tolerances(dtype: torch.dtype, final: bool) -> tuple[float, float]:
    """Return the limits that end the rounds. They are tightest in float64 and after training."""
    if final or dtype == torch.float64:
        return NOISE * torch.finfo(dtype).eps, 0.0
    return _LAST_MOVE, _NEGLIGIBLE


class OrthogonalRows:
    """The multipliers of ½ Σ K_ij |wᵢ·wⱼ|, for no more rows than columns."""

    #: Whether the multipliers pair the columns instead.
    transposed = False

    def __init__(self, coupling: Callable[[Tensor], Tensor], prox: Callable[..., Tensor]) -> None:
        self.coupling, self.prox = coupling, prox

    def start(self, W: Tensor) -> Tensor:
        """Return the multipliers before any pair has been drawn together or apart."""
        return self.coupling(W).diagonal().diag_embed().repeat(len(W), 1, 1)

    def restore(self, W: Tensor, M: Tensor, step: Tensor, final: bool) -> Task[Restored]:
        """Return about the prox at (I + step·M) W, whose multipliers are M + correction/step."""
        K, (last_move, negligible) = self.coupling(W), _tolerances(W.dtype, final)
        M.diagonal(dim1=1, dim2=2).copy_(K.diagonal())
        M.clamp_(-K, K)
        low, high = (M + K).mul_(-step), (K - M).mul_(step)
        # A row that is dying never settles relative to its own length.
        shortest = _SHORTEST_FINAL_ROW if final else _SHORTEST_ROW
        repeated: list[Tensor] = []
        start = W.clone() if _splits(W) else W

        def one_round(G: Tensor, total: Tensor | None, brake: Tensor | None) -> _Outcome:
            squares = G.diagonal(dim1=1, dim2=2).clamp_min(torch.finfo(G.dtype).tiny).unsqueeze(2)
            G.diagonal(dim1=1, dim2=2).zero_()
            lengths = squares.sqrt()
            cosines = (G / lengths).div_(lengths.mT)
            damping, remaining = _damping(cosines), _longest_row(cosines)
            if total is None and not final:
                # Two equal rows are a saddle of the penalty wherever K_ij exceeds K_ii.
                closest = cosines.amax(2, keepdim=True).maximum(-cosines.amin(2, keepdim=True))
                has_saddle = (K.diagonal() < K.amax(1)).unsqueeze(1)
                repeated.append((closest > 1 - 1e-6) & has_saddle)
            squares = squares * (damping if brake is None else damping * brake)
            E = G.div_(torch.add(squares, squares.mT, out=cosines))
            if total is None:
                E.clamp_(low, high)
            else:
                E.add_(total).clamp_(low, high).sub_(total)
            moves = torch.linalg.vector_norm(torch.mul(E, lengths.mT, out=cosines), dim=2)
            lengths = lengths.maximum(shortest * lengths.amax(1, keepdim=True))
            move = (moves.unsqueeze(2) / lengths).amax(1, keepdim=True) * damping
            return E, ~(move > (negligible * remaining).clamp_min_(last_move))

        def exact(index: Tensor) -> tuple[Tensor, Tensor]:
            # A step at which I + step·M is indefinite would make another point the prox.
            old, rows = M[index], start[index]
            safe = torch.fmin(step[index], 0.5 / curvature_of(old))
            warm = {"multipliers": old}
            result = self.prox(rows + safe * (old @ rows), safe.flatten(), state=warm)
            return result, safe * (warm["multipliers"].to(old) - old)

        result = yield from _iterate(W, one_round, exact, final)
        if repeated and not certainly_on_cpu(~repeated[0]):
            # Equal rows would stay equal for ever, so a few of their entries get a fixed nudge.
            entries = result.rows[:, :, :_NUDGED]
            pattern = irregular(entries[0].numel(), W).view(entries.shape[1:])
            sizes = torch.linalg.vector_norm(result.rows, dim=2, keepdim=True)
            entries.addcmul_(sizes * repeated[0], pattern, value=3e-4)
        return result


class OrthonormalRows:
    """The multipliers of the constraint W Wᵀ = scale²·I, for no more rows than columns."""

    def __init__(self, scale: float, project: Callable[[Tensor], Tensor], transposed: bool) -> None:
        self.square, self.project, self.transposed = scale**2, project, transposed

    def start(self, W: Tensor) -> Tensor:
        """Return the multipliers of a loss that is not known yet."""
        return W.new_zeros(*W.shape[:2], W.shape[1])

    def restore(self, W: Tensor, M: Tensor, step: Tensor, final: bool) -> Task[Restored]:
        """Return the projection of W, whose multipliers are M + correction/step."""
        last_move = _tolerances(W.dtype, final)[0]
        start = W.clone() if _splits(W) else W

        def one_round(G: Tensor, total: Tensor | None, brake: Tensor | None) -> _Outcome:
            G.diagonal(dim1=1, dim2=2).sub_(self.square)
            error = G if self.square == 1 else G.div_(self.square)
            last, divisor = ~(_longest_row(error) > 2 * last_move), 2 * _damping(error)
            return error.div_(divisor if brake is None else divisor * brake), last

        def exact(index: Tensor) -> tuple[Tensor, Tensor]:
            result = self.project(start[index])
            half = (start[index] - result) @ result.mT / (2 * self.square)
            return result, half + half.mT

        return (yield from _iterate(W, one_round, exact, final))


Multipliers = OrthogonalRows | OrthonormalRows
