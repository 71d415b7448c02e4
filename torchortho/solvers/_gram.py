"""Least squares with Orthogonality, through the T × T dual."""

import math

import torch
from torch import Tensor

from torchortho._core.numerics import dot, fixed_noise
from torchortho.penalties._prox import gram_dual as dual
from torchortho.solvers._problem import Problem, length
from torchortho.solvers._stopping import Run


class _Diagonalised:
    """The problem in the eigenbasis of XᵀX."""

    def __init__(self, problem: Problem, run: Run, W: Tensor) -> None:
        self.run, self.alpha, self.warm = run, problem.alpha, problem.warm
        self.basis, self.sigma, self.target, self.rest, _ = problem.loss.spectrum
        (T, d), rank = W.shape, len(self.basis)
        if not problem.convex and rank < d:
            # Moving within X's null space can make rows orthogonal at no loss; T axes suffice.
            extra = min(T, d - rank)
            noise = fixed_noise((d, extra), W)
            unseen = torch.linalg.qr(torch.cat([self.basis.T, noise], 1)).Q[:, rank:]
            for _ in range(2):  # QR leaves errors of eps, which a huge column would see.
                unseen = unseen - self.basis.T @ (self.basis @ unseen)
            self.basis = torch.cat([self.basis, unseen.T])
            self.sigma = torch.nn.functional.pad(self.sigma, (0, extra))
            self.target = torch.nn.functional.pad(self.target, (0, extra))
        curvature = self.sigma.square()
        C = problem.alpha * problem.K
        # The dual needs some curvature everywhere. This much is lost beside both terms.
        least = 1e-16 * (min(curvature.max().item(), 1e3 * C.max().item()) or 1.0)
        curvature = curvature.masked_fill(curvature == 0, least)
        self.quadratic = dual.Quadratic((self.sigma * self.target)[None], curvature[None], C[None])
        self.constant = self.rest + dot(self.target, self.target) / 2

    def report(self, ascent: dual.Ascent, bound: float, residual: float = math.inf) -> None:
        W = ascent.primal(dual.VANISHED)
        misfit = W * self.sigma - self.target
        objective = dot(misfit, misfit) / 2 + self.rest + self.quadratic.penalty(W).item()
        self.run.report(W[0] @ self.basis, objective, self.constant + float(bound), residual)
        if self.run.objective == objective:
            self.warm["prox"]["multipliers"] = ascent.point.S[0] / self.alpha

    def bound_near(self, S: Tensor) -> float:
        """Return the dual value at S, drawn towards its diagonal until it is in the domain."""
        diagonal = torch.diag_embed(self.quadratic.diagonal()[..., 0])
        scale = (self.quadratic.diagonal() + self.quadratic.curvature.min()).rsqrt()
        reach = -torch.linalg.eigvalsh(scale * (S - diagonal) * scale.mT)[0, 0].item()
        shares = [1.0] if reach < 1 - 1e-9 else []
        shares += [(1 - margin) / max(reach, 1) for margin in (1e-9, 1e-6, 1e-3) if reach > 0.999]
        return max(dual.evaluate(self.quadratic, diagonal.lerp(S, s)).bound[0] for s in shares)

    def descend(self, W: Tensor, S: Tensor) -> None:
        steps = dual.descend(self.quadratic, W, S)
        for _, (ascent, gradient) in zip(self.run, steps, strict=False):
            if self.run.due:
                S, W, G = ascent.point[:3]
                slack = self.quadratic.penalty(ascent.primal(dual.VANISHED)).item() - dot(S, G) / 2
                residual = length(gradient) * length(W) + abs(slack)
                self.report(ascent, self.bound_near(S), residual)


@torch.inference_mode()
def gram(problem: Problem, run: Run, W: Tensor) -> None:
    """Ascend the dual, and go on by primal descent if its gap stays open."""
    if problem.unpenalised:
        spectrum = problem.loss.spectrum
        W = spectrum.outward(torch.where(spectrum.sigma > 0, spectrum.target / spectrum.sigma, 0.0))
        next(iter(run))
        run.report(W, problem.objective(W), spectrum.rest)
        return
    reduced = _Diagonalised(problem, run, W)
    given = (W @ reduced.basis.T)[None]
    if run.n_iter:  # A restart: the ascent would only repeat itself.
        reduced.descend(given, torch.diag_embed(reduced.quadratic.diagonal()[..., 0]))
        return
    S = problem.warm["prox"].get("multipliers")
    ascent = dual.Ascent(reduced.quadratic, None if S is None else problem.alpha * S[None])
    patience = 400 if problem.convex else 40  # steps that may pass without halving the gap
    least, stale = math.inf, 0
    for age in run:
        if age > 1:
            ascent.step()
        reduced.report(ascent, ascent.point.bound[0])
        gap = run.objective - run.lower
        least, stale = (gap, 0) if gap < 0.5 * least else (least, stale + 1)
        if ascent.jammed(1e12 if problem.convex else 1e3)[0] or stale > patience:
            break
    if not run.finished:
        start = dual.starting_point(reduced.quadratic, ascent.point.W, given)
        reduced.descend(start, ascent.point.S)
