"""The prox of ½ Σ K_ij |x_i·x_j|, through the T × T dual."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from torchortho.penalties._prox import gram_dual
from torchortho.penalties._prox.gram_dual import VANISHED, Ascent, Quadratic, orthogonalised

_MAX_EVALUATIONS = 2000
_TRACKING_EVALUATIONS = 4  # For a call that starts from the last one's solution.


def orthogonality_prox(
    Z: Tensor, K: Tensor, step: Tensor, state: dict[str, Tensor] | None = None, tol: float = 0.0
) -> Tensor:
    """Return argmin ½‖X − Z‖² + step·½ Σ K_ij |x_i·x_j| for Z of shape (..., T, d).

    The result is the global minimum wherever the duality gap closes, and otherwise a stationary
    point. ``state`` receives the multipliers, and a later call starts from them. Cosines are
    settled to the rounding of Z's dtype, or to ``tol`` if that is larger.

    With T > d the descent can need hundreds of evaluations, too many for a training step. So below
    float64, a call whose Z is near the one in ``state`` takes a few and leaves the rest to the
    calls that follow.
    """
    if Z.device.type == "meta" or Z.numel() == 0:
        return Z.clone()
    if Z.is_mps:  # Apple's GPUs have no float64.
        host = {key: value.cpu() for key, value in (state or {}).items()}
        X = orthogonality_prox(Z.cpu(), K.cpu().double(), step.cpu().double(), host, tol)
        if state is not None:
            state.update({key: value.float().to(Z.device) for key, value in host.items()})
        return X.to(Z.device)
    T, d = Z.shape[-2:]
    rows = Z.reshape(-1, T, d).to(torch.float64)
    t = step.expand(Z.shape[:-2]).reshape(-1, 1, 1)
    size = rows.abs().amax((-2, -1), keepdim=True)
    finite = size.isfinite() & t.isfinite()
    idle = ~finite | (size == 0) | (t == 0)
    size, t = size.masked_fill(idle, 1.0), t.masked_fill(idle, 1.0)
    B = (rows / size).masked_fill_(idle, 0.0)
    # Dividing by the least shrinkage keeps the solution near unit scale at any step.
    shrinkage = 1 + t * K.diagonal().min()
    strength = t / shrinkage
    basis = None
    if d > 2 * T:
        basis, triangle = torch.linalg.qr(B.mT)
        B = triangle.mT
    problem = Quadratic(B, shrinkage.reciprocal(), (strength * K).clamp_max_(1e100))

    S, previous = _recall(state, "multipliers", problem.coupling), None
    if S is not None:
        present = B.any(-1, keepdim=True)
        S = (0.5 * strength * (S + S.mT)).mul_(present & present.mT)
        previous = _recall(state, "solution", B) if d < T else None
    if previous is not None:
        previous = previous * (shrinkage / size)
    is_double = Z.dtype == torch.float64
    budget = _MAX_EVALUATIONS if is_double else _TRACKING_EVALUATIONS
    W, S = _minimise(problem, S, previous, max(tol, 4e-15 if is_double else 6e-8), budget)

    X = (W if basis is None else W @ basis.mT) * (size / shrinkage)
    if state is not None:
        _remember(state, "multipliers", S / strength, idle, Z.shape[:-2])
        if d < T:
            _remember(state, "solution", X, idle, Z.shape[:-2])
    if idle.any():
        X = torch.where(idle, rows, X).masked_fill_(~finite, math.nan)
    return X.reshape(Z.shape).to(Z.dtype)


def _recall(state: dict[str, Tensor] | None, key: str, like: Tensor) -> Tensor | None:
    """Return a saved tensor, unless it belongs to a problem of another shape."""
    saved = None if state is None else state.get(key)
    if saved is None or saved.numel() != like.numel() or saved.shape[-2:] != like.shape[-2:]:
        return None
    return saved.to(like).reshape(like.shape).nan_to_num(0.0, 0.0, 0.0)


def _remember(
    state: dict[str, Tensor], key: str, value: Tensor, idle: Tensor, batch: torch.Size
) -> None:
    """Save ``value``, but keep what was known about the items that had nothing to solve."""
    if idle.any():
        saved = _recall(state, key, value)
        value = torch.where(idle, 0.0 if saved is None else saved, value)
    state[key] = value.reshape(batch + value.shape[-2:]).clone()


def _minimise(
    problem: Quadratic, S: Tensor | None, previous: Tensor | None, tol: float, budget: int
) -> tuple[Tensor, Tensor]:
    """Return W and S for every item: by the ascent where it succeeds, else by descent."""
    if S is not None and previous is not None:
        # The saved pair solved the problem at (aI + S) W, so it tells how far Z has moved since.
        drift = problem.curvature * previous + S @ previous - problem.linear
        near = drift.square().sum((-2, -1)) <= 0.1 * problem.linear.square().sum((-2, -1))
        tracking = near.cpu().numpy()
        W, unsolved = previous.clone(), tracking.copy()
        if not tracking.all():
            rest = ~tracking
            W[rest], S[rest], unsolved[rest] = _ascend(problem.select(rest), S[rest], tol)
    else:
        W, S, unsolved = _ascend(problem, S, tol)
        tracking = np.zeros_like(unsolved)
    for i in unsolved.nonzero()[0]:
        item = slice(i, i + 1)
        one = problem.select(item)
        start = W[item] if tracking[i] else gram_dual.starting_point(one, W[item])
        allowed = budget if tracking[i] else _MAX_EVALUATIONS
        W[item], S[item] = _descend(one, start, S[item], tol, allowed)
    return W, S


def _ascend(problem: Quadratic, S: Tensor | None, tol: float) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return W, S, and the mask of the items that the dual could not settle."""
    ascent = Ascent(problem, S)
    W, S = torch.empty_like(problem.linear), torch.empty_like(problem.coupling)
    # The ascent gives up once its linear system is this many times worse conditioned. With T ≤ d
    # it usually recovers from that, and with T > d the optimum is usually singular.
    condition = 1e7 if W.shape[-2] <= W.shape[-1] else 1e2
    index, unsolved = np.arange(len(W)), np.zeros(len(W), dtype=bool)
    best, stale = np.full(len(W), math.inf), np.zeros(len(W))
    for count in itertools.count():
        residual = ascent.residual(max(tol, VANISHED))
        stale = np.where(residual < 0.9 * best, 0, stale + 1)
        best = np.minimum(best, residual)
        # An ill-conditioned system has a floor of rounding error above tol.
        solved = (residual <= tol) | ((stale > 20) & (residual <= 1e-11))
        done = solved | ascent.jammed(condition) | (count >= _MAX_EVALUATIONS)
        if done.any():
            W[index[done]] = ascent.primal(max(tol, VANISHED))[done]
            S[index[done]], unsolved[index[done]] = ascent.point.S[done], ~solved[done]
            if done.all():
                break
            index, best, stale = index[~done], best[~done], stale[~done]
            ascent.keep(~done)
        ascent.step()
    return W, S, unsolved


def _descend(
    problem: Quadratic, start: Tensor, S: Tensor, tol: float, budget: int
) -> tuple[Tensor, Tensor]:
    """Descend until W is stationary to ``tol``, or the budget is spent."""
    vanished = max(tol, VANISHED)
    lengths = torch.linalg.vector_norm(problem.linear, dim=-1)
    allowed = vanished * lengths + 1e-14 * lengths.max()
    for count, (ascent, gradient) in enumerate(gram_dual.descend(problem, start, S), 1):
        still = (torch.linalg.vector_norm(gradient, dim=-1) <= allowed).all()
        if count >= budget or (still and ascent.residual(vanished)[0] <= max(tol, 1e-13)):
            break
    W = ascent.primal(vanished)
    if count >= _MAX_EVALUATIONS:
        # At a huge step, even the last digits of the cosines can dominate the objective.
        W = problem.best(W, orthogonalised(W), start, orthogonalised(start))
    return W, ascent.point.S
