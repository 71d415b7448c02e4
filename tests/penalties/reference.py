"""Slow float64 transcriptions of the papers' definitions, one unbatched item at a time.

They share no code with the library. Autograd differentiates them: where a norm is a minimum over
θ, the gradient at the best θ is the norm's own.
"""

import math

import torch


def uniform(T, gamma):
    return torch.ones(T, T, dtype=torch.float64) + (gamma - 1) * torch.eye(T, dtype=torch.float64)


def unit_rows(W):
    length = W.norm(dim=1, keepdim=True)
    return W / torch.where(length > 0, length, 1)


def orthogonality(W, K, power=1, target=0.0, normalize=False, average=False):
    T = len(W)
    eye = torch.eye(T, dtype=torch.float64)
    if normalize:
        W, K = unit_rows(W), K * (1 - eye)
    value = (K * (W @ W.T - target * eye).abs() ** power).sum() / 2
    return value / max(1, T * (T - 1) / 2) if average else value


def cross(W, V, power=1, normalize=False, average=False):
    if normalize:
        W, V = unit_rows(W), unit_rows(V)
    terms = (W @ V.T).abs() ** power
    return terms.mean() if average else terms.sum()


def disjoint(W, K):
    return orthogonality(W.abs(), K)


def atomic(W, weights=(1, 1)):
    first, second = weights[0] * W[0], weights[1] * W[1]
    return torch.maximum((first + second).norm(), (first - second).norm())


def best_theta(w, a, b, k):
    """Bisect for the θ = clip(β|w|, a, b) that spends the budget."""
    z = w.detach().abs().numpy()
    z = z / z.max()
    budget = len(z) * a + min(k, len(z)) * (b - a)
    low, high = -30.0, 120.0
    for _ in range(60):
        middle = (low + high) / 2
        if (math.exp(middle) * z).clip(a, b).sum() < budget:
            low = middle
        else:
            high = middle
    return torch.from_numpy((math.exp(high) * z).clip(a, b))


def k_support(w, k, p=2.0):
    if p == math.inf:
        return torch.maximum(w.abs().max(), w.abs().sum() / min(k, len(w)))
    if not w.any():
        return w.sum()
    w = w[w != 0]
    return (w.abs() ** p / best_theta(w, 0, 1, k) ** (p - 1)).sum() ** (1 / p)


def box(w, a, b, k):
    if not w.any():
        return w.sum()
    theta = best_theta(w, a, b, k)
    return (w[theta > 0] ** 2 / theta[theta > 0]).sum().sqrt()


def spectral(W, base, *args):
    return base(torch.linalg.svdvals(W), *args)


def grouped(W, base, *args):
    return base(W.norm(dim=1), *args)


def l1(w):
    return w.abs().sum()


def root(value):
    """Return √(2·value), with a gradient of 0 at 0."""
    return (2 * value).sqrt() if value else value


def cluster(W, a, b, k, mean_weight=0.0):
    mean = W.mean(0)
    squares = spectral(W - mean, box, a, b, k) ** 2 + mean_weight * len(W) * mean.square().sum()
    return squares.sqrt()


def coherence(W, neighbors=1, power=2, signed=False, average=False):
    units, terms = unit_rows(W), []
    for i, row in enumerate(units):
        cosines = torch.cat([units[:i], units[i + 1 :]]) @ row
        sizes = cosines.relu() if signed else cosines.abs()
        terms.append(sizes.sort(descending=True).values[:neighbors] ** power)
    return torch.cat(terms).mean() if average else torch.cat(terms).sum()


def k_sparse(w, k):
    return (k_support(w, k) ** 2 - w.square().sum()) / 2


def low_rank(W, k):
    """A matrix that has rank k but for the rounding of float32 has rank k."""
    sigma = torch.linalg.svdvals(W)
    return k_sparse(sigma, k) * (sigma[k] > 1e-6 * sigma[0])
