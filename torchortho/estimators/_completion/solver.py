"""Minimise a ``Reduced`` on the factors of W = U diag(σ) Vᵀ, in O(entries × rank) a step.

Each step works on one side of W, and the next on the other. `_regress` is as in softImpute-ALS
(Hastie et al., 2015), and `_shrink` as in AIS-Impute (Yao and Kwok, 2019); the manual says why both
are needed. A step that raises the objective is repeated without momentum, and then with more
*caution* c: the regression goes 2⁻ᶜ of its way, and the gradient step is 2ᶜ times shorter.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from torchortho.estimators._completion import linalg
from torchortho.estimators._completion.entries import Side
from torchortho.estimators._completion.problem import Factors, Reduced

_MOMENTUM = 0.6  # the share of the last move that a step repeats
_SPARE = 16  # the fewest spare directions
_WIDTH = 40  # the fewest directions in all
_MOST_CAUTION = 12  # the caution at which a step is a plain proximal-gradient step

#: A = U diag(σ), the biases, and the residual that they leave.
Regressed = tuple[Tensor, tuple[Tensor, Tensor], Tensor]


def _with_width(factors: Factors, other: Side, width: int, generator: torch.Generator) -> Factors:
    """Give the right basis ``width`` columns, by dropping spare ones or adding random ones."""
    basis = factors.bases[1][:, :width]
    if basis.shape[1] < width:
        shape = len(basis), width - basis.shape[1]
        noise = torch.randn(shape, generator=generator, device="cpu").to(basis)
        basis = torch.cat([basis, linalg.extension(basis, noise * other.occupied[:, None])], dim=1)
    return replace(factors, bases=(factors.bases[0], basis.contiguous()))


def _regress(
    problem: Reduced, factors: Factors, residual: Tensor, pull: Tensor, reach: float
) -> Regressed:
    """Move A and b ``reach`` of the way to their ridge fit, by preconditioned conjugate gradients.

    ``pull`` is the residual matrix times V.
    """
    side, other = problem.sides
    (left, design), (b, c) = factors.vectors, factors.biases
    weights = left * factors.spectrum.to(left)
    if not reach or not (factors.rank or problem.bias_ridge):
        return weights, (b, c), residual
    ridge = factors.ridges.to(left)
    if problem.bias_ridge:
        weights = torch.cat([weights, b[:, None]], dim=1)
        design = torch.cat([design, torch.ones_like(c)[:, None]], dim=1)
        ridge = torch.cat([ridge, ridge.new_tensor([problem.bias_ridge])])
        pull = torch.cat([pull, side.row_sums(residual)[:, None]], dim=1)

    tiny = torch.finfo(left.dtype).tiny
    design = design.contiguous()
    diagonal = side.times(None, design.square()).add_(ridge + 1e-12)
    descent = torch.addcmul(pull, weights, ridge, value=-1)
    direction = descent / diagonal
    energy = torch.linalg.vecdot(descent, direction)
    # V is orthonormal, so a long row's Hessian is nearly diagonal, and one step is enough.
    long_rows = len(residual) > 32 * weights.numel()
    for remaining in (0,) if long_rows else (1, 0):
        image = side.sample(direction, design)
        curvature = side.row_sums(image.square()) + direction.square() @ ridge
        length = energy / (curvature + tiny)
        weights.addcmul_(direction, length[:, None], value=reach)
        residual = torch.addcmul(residual, image, length.index_select(0, side.rows), value=-reach)
        if remaining:
            curved = side.times(image, design).addcmul_(direction, ridge)
            descent.addcmul_(curved, length[:, None], value=-1)
            scaled = descent / diagonal
            energy, before = torch.linalg.vecdot(descent, scaled), energy
            direction = scaled.addcmul_(direction, (energy / (before + tiny))[:, None])
    if not problem.bias_ridge:
        return weights, (b, c), residual

    # Adding s to every row of A and taking V s from the column biases leaves the fit unchanged.
    # Alternation is slow to find the s of least penalty, so solve for it.
    design = design * other.occupied[:, None]
    system = problem.bias_ridge * linalg.gram(design) + (ridge * side.occupied.sum()).diag().cpu()
    target = problem.bias_ridge * (c @ design) - ridge * (side.occupied @ weights)
    shift, singular = torch.linalg.solve_ex(system, target.double().cpu())
    if not singular:
        weights.addr_(side.occupied, shift.to(left), alpha=reach)
        c = c - reach * (design @ shift.to(left))
    return weights[:, :-1], (weights[:, -1].clone(), c), residual


def _curvature(side: Side, factors: Factors) -> float:
    """The loss's curvature along W's own directions: about the share of them that is observed.

    On sparse data this is far below the bound of 1 that holds in every direction.
    """
    density = len(side.values) / math.prod(side.shape)
    if not factors.bases[0].shape[1]:
        return density
    left, right = (basis.square().mean(1) for basis in factors.bases)
    return max(density, linalg.inner(left, side.row_sums(right.index_select(0, side.columns))))


def _shrink(
    problem: Reduced, factors: Factors, regressed: Regressed, past: Factors | None, curvature: float
) -> Factors:
    """Take a proximal-gradient step among the matrices whose rows lie in the right basis's span.

    It drops directions, and takes up spare ones as needed. Those left over have undergone a power
    iteration, and so track the residual's leading directions.
    """
    side, basis, rank = problem.sides[0], factors.bases[1], factors.rank
    weights, biases, residual = regressed
    target = side.times(residual, basis) / curvature
    target[:, :rank].add_(weights, alpha=1 + _MOMENTUM if past else 1)
    if past:
        left, right = past.vectors
        target.addmm_(left, past.spectrum.to(left)[:, None] * (right.mT @ basis), alpha=-_MOMENTUM)
    left, values, rotation = linalg.thin_svd(target.mul_(side.occupied[:, None]))
    values = values[: problem.max_rank]
    spectrum = problem.shrinkage.prox(values, 1 / curvature) if len(values) else values
    spectrum = spectrum[spectrum > 1e-14 * values[:1]]
    subgradient = curvature * (values[: len(spectrum)] - spectrum).clamp_min(0)
    return Factors((left, basis @ rotation), biases, spectrum, subgradient)


def _residual_duals(
    problem: Reduced, factors: Factors, residual: Tensor, accuracy: float
) -> Iterator[float]:
    """Rising estimates of the residual matrix's dual norm. The last errs on the high side."""
    side, other = problem.sides
    length = side.shape[1]
    if length > side.shape[0]:
        flipped = problem.transposed(), factors.transposed(), side.transposed(residual)
        yield from _residual_duals(*flipped, accuracy)
        return
    width = factors.bases[1].shape[1] + 4
    width = length if 3 * width >= length else width
    start = _with_width(factors, other, width, torch.Generator().manual_seed(1)).bases[1]
    dual = 0.0
    for depth, values in enumerate(linalg.lanczos(side, other, residual, start), 1):
        dual, before = problem.shrinkage.dual(values, length), dual
        change = abs(dual - before)
        if len(values) < length and (depth == 10 or (depth > 2 and change <= accuracy * dual)):
            yield dual + change
            return
        yield dual


def minimise(
    problem: Reduced, start: Factors | None, *, tol: float, max_iter: int, certify: bool
) -> tuple[Factors, float, int]:
    """Return the factors, the dual norm of their residual matrix, and the number of steps.

    It steps until the gap is within ``tol`` of the objective, or ``max_rank`` halts progress.
    The spare directions give a low estimate of the gap for free. ``certify`` checks it by Lanczos.
    """
    factors, past = start or problem.zero(), None
    length = min(problem.sides[0].shape)
    limit = min(problem.max_rank or length, length)
    spectrum, subgradient = factors.spectrum[:limit], factors.subgradient[:limit]
    factors = replace(factors, spectrum=spectrum, subgradient=subgradient)
    generator = torch.Generator().manual_seed(0)
    residual = factors.residual(problem.sides[0])
    noise = 8 * torch.finfo(residual.dtype).eps
    objectives = [math.inf] * 3
    steps, next_check, caution = 0, 3, 0.0
    while True:
        side, other = problem.sides
        rank, objective = factors.rank, objectives[-1]
        width = max(_WIDTH, rank + max(_SPARE, rank // 2))
        factors = _with_width(factors, other, min(width, limit + _SPARE // 2, length), generator)
        pull = side.times(residual, factors.bases[1])

        stalled = objectives[-3] - objective <= problem.slack(objective, tol / 10)
        limited = rank == limit < length  # The gap is then unlikely to close.
        last = steps == max_iter or (stalled and limited)
        if last or (steps >= next_check and not limited):
            coefficients = problem.dual_coefficients(residual)
            enough = objective - problem.slack(objective, tol)
            dual = problem.shrinkage.dual(linalg.roots(linalg.gram(pull)), length)
            if certify and (last or problem.shrinkage.lower_bound(*coefficients, dual) >= enough):
                for dual in _residual_duals(problem, factors, residual, tol / 4):
                    if not last and problem.shrinkage.lower_bound(*coefficients, dual) < enough:
                        break
                next_check = steps + 2 + steps // 8
            if last or problem.shrinkage.lower_bound(*coefficients, dual) >= enough:
                return factors.transposed() if steps % 2 else factors, dual, steps

        curvature = 1.5 * _curvature(side, factors)
        while True:
            # A warm start's ridges belong to another problem, until a proximal step renews them.
            plain = caution >= _MOST_CAUTION or (start is not None and not steps)
            reach = 0.0 if plain else 0.5**caution
            regressed = _regress(problem, factors, residual, pull[:, :rank], reach)
            assumed = 1.0 if caution >= _MOST_CAUTION else min(1.0, curvature * 2**caution)
            moved = _shrink(problem, factors, regressed, past, assumed)
            after = moved.residual(side)
            value = problem.objective(moved, after)
            if value <= objective * (1 + noise) or (past is None and caution >= _MOST_CAUTION):
                break
            caution, past = caution + (past is None), None
        steps, caution = steps + 1, max(0.0, min(0.75 * caution, caution - 0.25))
        objectives = [*objectives[1:], value]
        past = factors.transposed() if steps > 2 else None
        problem, factors = problem.transposed(), moved.transposed()
        residual = side.transposed(after)
