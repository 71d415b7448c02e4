"""Small problems, and their optima according to cvxpy."""

import math

import numpy as np


def problem(shape=(9, 7), share=0.65, rank=2, noise=0.3, seed=0):
    """Return the observed pairs, their values, and the noiseless matrix."""
    rng = np.random.default_rng(seed)
    truth = rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1]))
    truth += 3 + rng.standard_normal((shape[0], 1)) / 2 + rng.standard_normal(shape[1]) / 2
    mask = rng.random(shape) < share
    mask[np.arange(shape[0]), np.arange(shape[0]) % shape[1]] = True
    mask[np.arange(shape[1]) % shape[0], np.arange(shape[1])] = True
    return np.argwhere(mask), truth[mask] + noise * rng.standard_normal(mask.sum()), truth


def cells(shape):
    return np.argwhere(np.ones(shape))


def optimum(pairs, y, shape, base, *, alpha=None, radius=None, bias_alpha=None):
    """The optimal value, from the dual problem, in which each norm has a plain definition."""
    import cvxpy as cp

    Z = cp.Variable(shape)
    hidden = np.ones(shape)
    hidden[tuple(pairs.T)] = 0
    Y = np.zeros(shape)
    Y[tuple(pairs.T)] = y - (y.mean() if bias_alpha else 0)
    value = cp.sum(cp.multiply(Z, Y)) - cp.sum_squares(Z) / 2
    if bias_alpha:
        value -= sum(cp.sum_squares(cp.sum(Z, axis=axis)) for axis in (0, 1)) / (2 * bias_alpha)

    # A symmetric norm of σ(Z) is its least value over sorted s that weakly majorise σ(Z).
    length = min(shape)
    s = cp.Variable(length, nonneg=True)
    dilation = cp.bmat([[np.zeros((shape[0],) * 2), Z], [Z.T, np.zeros((shape[1],) * 2)]])
    top = min(math.ceil(base.k), length)
    constraints = [cp.multiply(hidden, Z) == 0, s[:-1] >= s[1:]]
    constraints += [cp.lambda_sum_largest(dilation, r) <= cp.sum(s[:r]) for r in range(1, top + 1)]
    weights = np.clip(base.k - np.arange(length), 0, 1)
    if hasattr(base, "a"):
        parts = [base.a**0.5 * cp.vec(Z, "C"), cp.multiply(((base.b - base.a) * weights) ** 0.5, s)]
        dual = cp.norm(cp.hstack(parts))
    elif base.p == 1:
        dual = s[0]
    else:
        q = 1 if base.p == math.inf else base.p / (base.p - 1)
        dual = cp.pnorm(cp.multiply(weights ** (1 / q), s), q)
    if radius:
        value -= radius * dual
    elif base.squared:
        value -= cp.square(dual) / (2 * alpha)
    else:
        constraints.append(dual <= alpha)
    return cp.Problem(cp.Maximize(value), constraints).solve(solver="CLARABEL")
