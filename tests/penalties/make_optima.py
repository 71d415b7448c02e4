"""Write optima.json: cvxpy's proxes, projections and dual norms for the table of penalties.

    python -m tests.penalties.make_optima

Each norm is written as a cone constraint ‖X‖ ≤ r from its definition in the papers.
"""

import json
import math
from pathlib import Path

import cvxpy as cp
import numpy as np
import torch

import torchortho as to
from tests.penalties.cases import CASES

STEP, RADIUS = 0.4, 1.5
PATH = Path(__file__).with_name("optima.json")


def vector_bound(norm, x, r):
    d = x.shape[0]
    if isinstance(norm, to.KSupportNorm):
        a, b, k, p = 0, 1, min(norm.k, d), norm.p
    else:
        a, b, k, p = norm.a, norm.b, min(norm.k, d), 2
    if p == 1:
        return [cp.norm1(x) <= r]
    if p == math.inf:
        return [cp.norm_inf(x) <= r, cp.norm1(x) <= k * r]
    theta, terms = cp.Variable(d), cp.Variable(d)
    box = [theta >= a * r, theta <= b * r, cp.sum(theta) <= (d * a + k * (b - a)) * r]
    return [*box, cp.PowCone3D(terms, theta, x, 1 / p), cp.sum(terms) <= r]


def spectral_bound(base, X, r):
    """A symmetric norm of σ is at most r if that of a sorted vector which majorises σ is."""
    T, d = X.shape
    dilation = cp.bmat([[np.zeros((T, T)), X], [X.T, np.zeros((d, d))]])
    v = cp.Variable(min(T, d), nonneg=True)
    fan = [cp.lambda_sum_largest(dilation, j) <= cp.sum(v[:j]) for j in range(1, min(T, d) + 1)]
    return [*fan, v[:-1] >= v[1:], *vector_bound(base, v, r)]


def bound(norm, X, r):
    if isinstance(norm, to.AtomicNorm):
        first, second = norm.weights[0] * X[0], norm.weights[1] * X[1]
        return [cp.norm(first + second) <= r, cp.norm(first - second) <= r]
    if isinstance(norm, to.Spectral):
        return spectral_bound(norm.base, X, r)
    if isinstance(norm, to.Grouped):
        lengths = cp.Variable(X.shape[0])
        return [cp.norm(X, axis=1) <= lengths, *vector_bound(norm.base, lengths, r)]
    if isinstance(norm, to.ClusterNorm):
        T, spread = X.shape[0], cp.Variable(1)
        mean = math.sqrt(norm.mean_weight / T) * cp.sum(X, axis=0)
        box = spectral_bound(to.BoxNorm(norm.a, norm.b, norm.k), (np.eye(T) - 1 / T) @ X, spread[0])
        return [*box, cp.norm(cp.hstack([spread, mean])) <= r]
    return vector_bound(norm, X, r)


def coupled(penalty, X):
    """Return a convex ½Ω_K² of X or of |X|, and its constraints."""
    T = X.shape[0]
    K = penalty._coupling(T).dense().numpy()
    if isinstance(penalty, to.DisjointSupport):
        V = cp.Variable(X.shape)
        values, vectors = np.linalg.eigh(K)
        return cp.sum_squares((vectors * np.sqrt(values.clip(0))).T @ V) / 2, [cp.abs(X) <= V]
    # For a diagonally dominant K, a sum of squared atomic norms (Theorem 2) and a ridge.
    K = K * penalty._factor(T)
    total = sum((2 * K[i, i] - K[i].sum()) * cp.sum_squares(X[i]) for i in range(T))
    for i, j in zip(*np.triu_indices(T, 1), strict=True):
        total += K[i, j] * cp.maximum(cp.sum_squares(X[i] + X[j]), cp.sum_squares(X[i] - X[j]))
    return total / 2, []


def solve(objective, constraints, variable):
    problem = cp.Problem(cp.Minimize(objective), constraints)
    problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    assert problem.status.startswith("optimal"), problem.status
    return np.round(variable.value, 7).tolist()


def optima(case, Z):
    penalty, X, r = case.penalty, cp.Variable(case.shape), cp.Variable()
    distance = cp.sum_squares(X - Z) / 2
    if case.operators == "prox":
        value, constraints = coupled(penalty, X)
        return {"prox": solve(distance + STEP * value, constraints, X)}
    ball = bound(penalty, X, r)
    result = {
        "prox": solve(distance + STEP * (cp.square(r) / 2 if penalty.squared else r), ball, X),
        "project": solve(distance, [*ball, r == RADIUS], X),
    }
    if case.operators == "norm":
        product = cp.sum(cp.multiply(X, Z))
        result["dual"] = solve(-product, [*ball, r == 1], product)
    return result


def main():
    torch.manual_seed(0)
    lines = []
    for case in CASES:
        if case.operators and case.penalty.is_convex(case.shape[0]):
            Z = case.draw().round(decimals=1).numpy()
            entry = {"input": Z.tolist(), "step": STEP, "radius": RADIUS, **optima(case, Z)}
            lines.append(f"{json.dumps(case.name)}: {json.dumps(entry, separators=(',', ':'))}")
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
