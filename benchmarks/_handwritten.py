"""The penalties as users write them by hand, for autograd to differentiate.

Each is the obvious formula with no needless work: no K is built where a sum will do.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize as unit_rows


def orthogonality(
    W: Tensor, gamma: float = 1.0, power: int = 1, target: float = 0.0, normalize: bool = False
) -> Tensor:
    """½ Σ K_ij |G_ij − target·δ_ij|^power, with gamma on K's diagonal and 1 elsewhere."""
    if normalize:
        W, gamma = unit_rows(W, dim=-1), 0.0
    G = W @ W.mT
    if target:
        G = G - target * torch.eye(W.shape[-2], dtype=W.dtype, device=W.device)
    terms = G.abs() if power == 1 else G.square()
    if gamma == 1:
        return terms.sum() / 2
    return (terms.sum() + (gamma - 1) * terms.diagonal(dim1=-2, dim2=-1).sum()) / 2


def cross(W: Tensor, V: Tensor) -> Tensor:
    """Σ |w_i · v_j| over the rows of two matrices."""
    return (W @ V.mT).abs().sum()


def disjoint_support(W: Tensor, gamma: float = 1.0) -> Tensor:
    """The paper's ½Ω_K(|W|)², through the Gram matrix of |W|."""
    return orthogonality(W.abs(), gamma)


def k_support_squared(z: Tensor, k: int) -> Tensor:
    """½‖z‖² of magnitudes that are sorted downward."""
    tails = z.flip(-1).cumsum(-1).flip(-1)[..., :k]
    slots = k - torch.arange(math.ceil(k), dtype=z.dtype, device=z.device)
    tau = (tails / slots).amin(-1, keepdim=True)
    return (z * torch.maximum(z, tau)).sum() / 2


def spectral_k_support_squared(W: Tensor, k: int) -> Tensor:
    """Half the squared spectral k-support norm, through ``svdvals``."""
    return k_support_squared(torch.linalg.svdvals(W), k)


def trace_norm(W: Tensor) -> Tensor:
    """The sum of the singular values."""
    return torch.linalg.svdvals(W).sum()
