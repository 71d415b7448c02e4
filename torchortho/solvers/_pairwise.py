"""The pairwise dual of Vervier et al. (2014), equation 17."""

import torch
from torch import Tensor

from torchortho._core.numerics import dot
from torchortho.penalties._atomic import AtomicNorm
from torchortho.penalties._sdp import AtomicDualSDP
from torchortho.solvers._problem import Problem


def check_pairwise(problem: Problem) -> None:
    """Raise unless the penalty is a sum of squared atomic norms over pairs of rows."""
    K = problem.K
    coupled = K is not None and problem.alpha and problem.loss.convex and K.diagonal().min() > 0
    if coupled and torch.allclose(2 * K.diagonal(), K.sum(1), 1e-6, 0):
        return
    raise ValueError(
        "pairwise= needs a convex loss, alpha above 0 and Orthogonality with a K whose "
        'positive diagonal equals the sum of the rest of each row, as with gamma="convex"; got '
        f"{problem.penalty!r}. The solution's gap needs none of this."
    )


def pairwise_bound(problem: Problem, W: Tensor, method: str) -> float:
    """Return −f*(−Σ Z_ij) − Σ Ω_O*(Z_ij)²/(2·alpha·K_ij), for pair variables built from W.

    At the optimum Z_ij is alpha·(K_ij w_i + S_ij w_j, K_ij w_j + S_ij w_i), and these sum to minus
    the loss's gradient. Elsewhere the pairs share out what is missing, in proportion to K_ij.
    """
    at = problem.tangent(W)
    offset, G, W = at.value - dot(at.gradient, W), at.gradient.double(), W.double()
    problem.find_multipliers(at)
    S, K = problem.warm["prox"]["multipliers"], problem.K
    sums = K.sum(1) - K.diagonal()
    # A diagonal that was rounded below the sum of its row must not overstate the penalty.
    share = min((K.diagonal() / sums).min().item(), 1.0)
    K, S = (problem.alpha * share * M.triu(1) for M in (K, S))
    rest = (-G - (S + S.T) @ W) / (problem.alpha * share * sums.unsqueeze(1))
    dual = AtomicDualSDP() if method == "sdp" else AtomicNorm().dual
    total = 0.0
    for pairs in K.nonzero().split(max(1, 2**22 // W.shape[1])):
        k, s = (M[pairs[:, 0], pairs[:, 1]] for M in (K, S))
        Z = k[:, None, None] * rest[pairs] + s[:, None, None] * W[pairs.flip(1)]
        total += (dual(Z).square() / (2 * k)).sum().item()
    return offset - total
