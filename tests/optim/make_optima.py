"""Write optima.json, cvxpy's answers to small convex problems: python -m tests.optim.make_optima"""

import itertools
import json
from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("optima.json")
N, T, D = 24, 3, 5


def make():
    import cvxpy as cp

    rng = np.random.default_rng(0)
    # Uneven feature scales, so that Adam's preconditioner is far from a multiple of the identity.
    X = (rng.standard_normal((N, D)) * [2.0, 1.5, 1.0, 1.0, 0.6]).round(2)
    truth = np.array([[1, 0, 0.8, 0, 0], [0, -1, 0, 0.7, 0], [0.5, -0.5, 0.4, 0.3, 0]])
    Y = (X @ truth.T + 0.3 * rng.standard_normal((N, T))).round(2)

    W = cp.Variable((T, D))
    squares = cp.sum_squares(Y - X @ W.T) / (2 * N)
    hinge = cp.sum(cp.pos(1 - cp.multiply(np.sign(Y), X @ W.T))) / N

    def orthogonality(gamma):
        pairs = sum(
            cp.maximum(cp.sum_squares(W[i] + W[j]), cp.sum_squares(W[i] - W[j]))
            for i, j in itertools.combinations(range(T), 2)
        )
        return (pairs + (gamma - T + 1) * cp.sum_squares(W)) / 2

    def disjoint(gamma):
        return (cp.sum_squares(cp.sum(cp.abs(W), axis=0)) + (gamma - 1) * cp.sum_squares(W)) / 2

    # The squared k-support norm of a row is the least Σ w²/θ over 0 ≤ θ ≤ 1 with Σθ ≤ k.
    theta = cp.Variable((T, D), nonneg=True)
    k_support = sum(cp.quad_over_lin(W[i, j], theta[i, j]) for i in range(T) for j in range(D)) / 2

    problems = {
        "trace": (squares + 0.5 * cp.normNuc(W), []),
        "lasso": (squares + 0.3 * cp.sum(cp.abs(W)), []),
        "k-support": (squares + 0.3 * k_support, [theta <= 1, cp.sum(theta, axis=1) <= 2]),
        "orthogonality": (squares + 0.3 * orthogonality(2), []),
        "disjoint": (squares + 0.5 * disjoint(1), []),
        "hinge orthogonality": (hinge + 0.2 * orthogonality(3), []),
        "hinge disjoint": (hinge + 0.2 * disjoint(2), []),
        "trace ball": (squares, [cp.normNuc(W) <= 1.5]),
        "lasso balls": (squares, [cp.norm1(W, axis=1) <= 0.8]),
    }
    optima = {}
    for name, (objective, constraints) in problems.items():
        problem = cp.Problem(cp.Minimize(objective), constraints)
        problem.solve(solver="CLARABEL")
        assert problem.status == "optimal", name
        optima[name] = {"objective": round(problem.value, 9), "W": W.value.round(6).tolist()}
    return {"X": X.tolist(), "Y": Y.tolist(), **optima}


if __name__ == "__main__":
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in make().items()]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
