"""ADMM for least squares, whose prox is exact in the singular vectors of its designs.

It runs as the Douglas–Rachford iteration on V = W + U/ρ, where U is the penalty's subgradient
(Eckstein and Bertsekas, 1992), with Anderson acceleration.
"""

import functools
import math

import torch
from torch import Tensor

from torchortho._linalg.anderson import Anderson
from torchortho.losses._spectrum import Spectrum
from torchortho.solvers._problem import Problem, length
from torchortho.solvers._stopping import Run

_MEMORY = 10  # steps that Anderson's extrapolation mixes
_RELAXATION = 1.5  # 1 is plain ADMM, and any value below 2 converges
_REVIEW = 12  # steps between reviews of ρ, after those at steps 2, 4 and 8
_MAX_WIDTH = 1000  # for `_mean_inverse`, which inverts a d × d matrix


def _mean_inverse(spectrum: Spectrum, T: int, rho: float) -> Tensor:
    """Return the map from the sum of the loss's prox's moves to the shift that cancels it.

    The cluster norm ignores the mean row, which plain ADMM would then move only at the pace of the
    design's weakest direction. So all rows are shifted alike, to where that prox leaves it alone.
    """
    weights = spectrum.sigma / (spectrum.sigma.square() + rho).sqrt()
    rows = (weights.unsqueeze(-1) * spectrum.basis).flatten(0, 1)
    return torch.linalg.pinv(rows.T @ rows * (T / len(weights)), hermitian=True)


def admm(problem: Problem, run: Run, W: Tensor) -> None:
    """Iterate, dropping any extrapolation that raises the residual.

    ρ changes when a review finds a value that is over a factor of 2 away. The first reviews take
    the geometric mean of the penalty's curvature, ‖U‖/‖W‖, and the loss's. Later ones move halfway
    to ‖ΔU‖/‖ΔW‖ since the last review, as the primal weight of PDLP does (Applegate et al., 2021).
    """
    spectrum, warm = problem.loss.spectrum, problem.warm
    squares = spectrum.sigma[spectrum.sigma > 0].square()
    squares = squares if len(squares) else W.new_ones(1)
    rho = warm.get("rho", squares.log().mean().exp().item())
    V = W + warm["subgradient"] / rho if "subgradient" in warm else spectrum.prox(W, 1 / rho)
    free = problem.conjugate is not None and problem.conjugate.free_mean
    inverse = functools.lru_cache(1)(functools.partial(_mean_inverse, spectrum, len(W)))
    anderson, safe, least, review = Anderson(W, _MEMORY), None, math.inf, 2
    anchor = W, W

    def penalised(W: Tensor) -> float:
        return length(W - W.mean(0) if free else W) or 1e-300

    for age in run:
        W = problem.prox(V, 1 / rho, rough=not run.due)
        if free and W.shape[1] <= _MAX_WIDTH:
            shift = inverse(rho) @ (spectrum.prox(2 * W - V, 1 / rho) - (2 * W - V)).sum(0)
            V, W = V + shift, W + shift
        X = spectrum.prox(2 * W - V, 1 / rho)
        U, residual = rho * (V - W), X - W
        size = length(residual)
        if run.due:
            at = problem.tangent(X)
            slope = None if problem.provable else at.gradient + U
            # The prox's rounding errors can outweigh the whole weight of a huge column.
            iterate = min(W, problem.feasible(X), key=problem.objective) if spectrum.graded else W
            run.check(iterate, at, slope, excess=length(U) * size)
        if safe is not None and size > least:
            V, safe, anderson.count = safe, None, 0
            continue
        if age >= review:
            review = age + min(age, _REVIEW)
            if age >= 8:
                ratio = length(U - anchor[1]) / penalised(W - anchor[0]) / rho
                best = rho * math.sqrt(min(max(ratio, 1e-4), 1e4))
            elif 0 < (secant := length(U) / max(penalised(W), penalised(X))) < 1e200:
                # The penalty alone decides flatter directions, and the loss far steeper ones.
                typical = squares.clamp(secant, 1e4 * secant).log().mean().exp().item()
                best = math.sqrt(secant) * math.sqrt(typical)
            else:
                best = rho / 100
            anchor, best = (W, U), max(best, 1e-12 * squares.min().item())
            if not 0.5 < best / rho < 2:
                V, rho, safe, anderson.count = X + U / best, best, None, 0
                continue
        image, least = V.add(residual, alpha=_RELAXATION), size
        V = anderson.next(image, residual)
        safe = None if V is image else image
    warm.update(rho=rho, subgradient=U)
